"""Judge the whole run against the calibrated profile, and judge the remedy too."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..errors import ParaphraseError
from ..reports import Step
from .case import Case, Judge, Method, Plan
from .engineering import engineered
from .equations import ramp
from .profile import Profile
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
    # A paraphrase is tried only if its first step lies within so many deviations of the ordinary.
    screen: float = 1.0
    ramp: tuple[float, float] | None = (1.0, 4.0)
    harder_ramp: tuple[float, float] | None = (0.0, 2.0)
    verified: bool = True

    def verify(self, case: Case, trace: Sequence[Step], finished: bool) -> str | None:
        limit = case.thresholds.evidence_limit(case.rehearsing, at_least=self.retry_rate)
        return _objection(_evidence(case, trace), limit, len(trace))

    def plans(self, case: Case) -> Iterator[Plan]:
        """Paraphrases while the budget lasts, keeping its last attempt for a harder push."""
        profile, first = _profile(case), case.probe.timesteps()[0]
        gentle, hard = (z and ProfileRamp(profile, *z) for z in (self.ramp, self.harder_ramp))
        ceiling = float(profile.magnitude_at(first, self.screen))
        left = case.max_attempts
        try:
            for candidate, conditioning in scored_paraphrases(case):
                if candidate.score <= ceiling:
                    yield reworded("prss", candidate.prompt, conditioning, gentle)
                    if (left := left - 1) <= 1:
                        break
        except ParaphraseError as error:
            case.notes.append(f"fell back to pr: {error}")
        for deviations in range(0, -left, -1):
            yield engineered(case, float(profile.magnitude_at(first, deviations)), "pr", hard)

    def method(self) -> Method:
        verify: Judge | None = self.verify if self.verified else None
        return Method(self.plans, detect, verify, needs=frozenset({"profile", "paraphrases"}))
