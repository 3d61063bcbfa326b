"""`watch`'s remedies. Their settings are standard deviations of the profile, so suit any model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from operator import itemgetter

from torch.nn.functional import normalize

from ..core.case import Case
from ..core.equations import ramp
from ..core.errors import ParaphraseError, UnsupportedError
from ..core.plan import Conditioning, Plan, Rule
from .engineering import engineered
from .search import scored


def _profile_ramp(case: Case, deviations: tuple[float, float] | None) -> Rule | None:
    """Eq. 16 between two distances from the ordinary m of each step."""
    if deviations is None:
        return None

    def rule(timestep: float, magnitudes: Sequence[float]) -> float:
        start, end = (float(case.limits.ordinary.magnitude_at(timestep, z)) for z in deviations)
        return ramp(magnitudes[-1], start, end)

    return case.anchoring(rule)


def _first_step_at(case: Case, deviations: float) -> float:
    return float(case.limits.ordinary.magnitude_at(case.first.step.timestep, deviations))


def _fidelity(case: Case, substitute: Conditioning) -> float:
    """How far the prompt's guidance points the substitute's way, in ordinary magnitudes.

    If memorization only adds a direction of its own, a paraphrase that means the same to the
    model scores about 1, however large that addition is.
    """
    u, p, x = (case.first.predict(each).float() for each in ("", case.first.prompt, substitute))
    along = (p - u).flatten() @ normalize((x - u).flatten(), dim=0)
    return float(along) / _first_step_at(case, 0)


@dataclass(frozen=True)
class Watch:
    # A paraphrase is tried at once if its first step is within so many deviations of the ordinary.
    screen: float = 2.3
    # And if it keeps so much of the prompt's guidance. Reading stops at `patience` that don't.
    fidelity: float = 0.7
    patience: int = 8
    ramp: tuple[float, float] | None = (2.0, 8.0)
    hard_ramp: tuple[float, float] | None = (1.0, 5.0)

    def rule(self, case: Case) -> Rule | None:
        return _profile_ramp(case, self.ramp)

    def ranked(self, case: Case) -> Iterator[Plan]:
        """Those that look ordinary and faithful as they come, and the others after, best first."""
        drifted: list[tuple[float, Plan]] = []
        loud: list[tuple[float, Plan]] = []
        try:
            for plan, score in scored(case, "prss", self.rule(case)):
                assert plan.conditioning is not None
                if score > _first_step_at(case, self.screen):
                    if score < case.score():
                        loud.append((score, plan))
                elif (kept := _fidelity(case, plan.conditioning)) >= self.fidelity:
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

    def paraphrases(self, case: Case) -> Iterator[Plan]:
        """The budget's last two attempts are kept for the remedies below."""
        return islice(self.ranked(case), max(case.max_attempts - 2, 1))

    def engineering(self, case: Case) -> Iterator[Plan]:
        """Whether it worked is for the whole run to show, whatever the descent reached."""
        try:
            plan = engineered(case, _first_step_at(case, 0), "pr", self.rule(case))
        except UnsupportedError as error:
            case.notes.append(f"went on without pr: {error}")
        else:
            yield replace(plan, resolved=True)

    def harder(self, case: Case) -> Iterator[Plan]:
        """The last plan runs to its end, and a paraphrase bears a push far better than `pr`."""
        worded = [plan for plan in case.tried if plan.prompt is not None]
        lowest = min(worded, key=lambda plan: case.score(plan.conditioning), default=case.plan)
        yield replace(lowest, rule=_profile_ramp(case, self.hard_ramp))
