"""Judge the whole run against the calibrated profile, and judge the remedy too."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from operator import itemgetter

from torch.nn.functional import normalize

from ..core.equations import ramp
from ..core.errors import ParaphraseError
from ..core.profile import Profile
from ..core.reports import Step
from .case import Case, Judge, Method, Plan, Rule
from .engineering import engineered
from .probe import Conditioning
from .search import reworded, scored_paraphrases


@dataclass(frozen=True)
class ProfileRamp:
    """Eq. 16 between two distances from the ordinary m of each step, in standard deviations."""

    profile: Profile
    start: float
    end: float

    def __call__(self, timestep: float, magnitudes: Sequence[float]) -> float:
        start, end = (float(self.profile.magnitude_at(timestep, z)) for z in (self.start, self.end))
        return ramp(magnitudes[-1], start, end)


def _profile(case: Case) -> Profile:
    assert case.thresholds.profile is not None
    return case.thresholds.profile


def _first_step_at(case: Case, deviations: float) -> float:
    return float(_profile(case).magnitude_at(case.probe.timesteps()[0], deviations))


def _fidelity(case: Case, conditioning: Conditioning) -> float:
    """How far the prompt's guidance points the substitute's way, in ordinary magnitudes.

    If memorization only adds a direction of its own, a paraphrase that means the same to the
    model scores about 1, however large that addition is.
    """
    probe = case.probe
    u, p, x = (probe.predict(c).float() for c in (probe.empty, probe.prompt, conditioning))
    along = (p - u).flatten() @ normalize((x - u).flatten(), dim=0)
    return float(along) / _first_step_at(case, 0)


def _evidence(case: Case, trace: Sequence[Step]) -> float:
    timesteps, magnitudes = [s.timestep for s in trace], [s.magnitude or 0.0 for s in trace]
    return float(_profile(case).evidence(timesteps, magnitudes)[-1])


def _objection(evidence: float, limit: float, step: int) -> str | None:
    return (
        f"evidence {evidence:.3g} passed {limit:.3g} at step {step}" if evidence > limit else None
    )


def detect(case: Case, trace: Sequence[Step], finished: bool) -> str | None:
    case.evidence = _evidence(case, trace)
    case.evidence_limit = case.thresholds.evidence_limit(case.rehearsing)
    return _objection(case.evidence, case.evidence_limit, len(trace))


@dataclass(frozen=True)
class Watch:
    """The remedy's settings. They are rates and standard deviations, so they suit any model."""

    # A retry is held to the evidence that this share of ordinary runs exceed.
    retry_rate: float = 0.05
    # A paraphrase is tried at once if its first step is within so many deviations of the ordinary.
    screen: float = 2.3
    # And if it keeps so much of the prompt's guidance. Reading stops at `patience` that don't.
    fidelity: float = 0.7
    patience: int = 8
    ramp: tuple[float, float] | None = (2.0, 8.0)
    hard_ramp: tuple[float, float] | None = (1.0, 5.0)
    verified: bool = True

    def verify(self, case: Case, trace: Sequence[Step], finished: bool) -> str | None:
        limit = case.thresholds.evidence_limit(case.rehearsing, at_least=self.retry_rate)
        return _objection(_evidence(case, trace), limit, len(trace))

    def _paraphrases(self, case: Case, rule: Rule | None) -> Iterator[Plan]:
        """Those that look ordinary and faithful as they come, and the others after, best first."""
        ceiling = _first_step_at(case, self.screen)
        drifted: list[tuple[float, Plan]] = []
        loud: list[tuple[float, Plan]] = []
        try:
            for candidate, conditioning in scored_paraphrases(case):
                plan = reworded("prss", candidate.prompt, conditioning, rule)
                if candidate.score > ceiling:
                    if candidate.score < case.score(case.probe.prompt):
                        loud.append((candidate.score, plan))
                elif (kept := _fidelity(case, conditioning)) >= self.fidelity:
                    yield plan
                else:
                    drifted.append((-kept, plan))
                    if len(drifted) >= self.patience:
                        break
        except ParaphraseError as error:
            case.notes.append(f"fell back to pr: {error}")
        # Below half the bar the meaning is lost, and `pr` is the better remedy.
        for rest in ([x for x in drifted if -x[0] >= self.fidelity / 2], loud):
            yield from (plan for _, plan in sorted(rest, key=itemgetter(0)))

    def plans(self, case: Case) -> Iterator[Plan]:
        """Paraphrases, keeping the budget's last two attempts for `pr` and for a harder push."""
        gentle, hard = (z and ProfileRamp(_profile(case), *z) for z in (self.ramp, self.hard_ramp))
        tried = []
        for plan in islice(self._paraphrases(case, gentle), max(case.max_attempts - 2, 1)):
            tried.append(plan)
            yield plan
        # Whether it worked is for the whole run to show, whatever the descent reached.
        fallback = replace(engineered(case, _first_step_at(case, 0), "pr", gentle), resolved=True)
        yield fallback
        # The last plan runs to its end, and a paraphrase bears a push far better than `pr` does.
        lowest = min(
            tried, key=lambda x: case.score(x.conditioning or case.probe.prompt), default=fallback
        )
        yield replace(lowest, rule=hard)

    def method(self) -> Method:
        verify: Judge | None = self.verify if self.verified else None
        return Method(self.plans, detect, verify, needs=frozenset({"profile", "paraphrases"}))
