"""`watch`'s remedies. Their settings are standard deviations of the profile, so suit any model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from operator import itemgetter

from torch.nn.functional import normalize

from ..core.attempt import Attempt, History
from ..core.equations import ramp
from ..core.errors import ParaphraseError, UnsupportedError
from ..core.plan import Conditioning, Plan, Rule
from ..detectors.evidence import profile_of
from ..detectors.profile import Profile
from .engineering import engineered
from .search import scored


def _profile(attempt: Attempt) -> Profile:
    profile = profile_of(attempt.limits, attempt.first.step.timestep)
    assert profile is not None
    return profile


def _profile_ramp(attempt: Attempt, deviations: tuple[float, float] | None) -> Rule | None:
    """Eq. 16 between two distances from the ordinary m of each step."""
    if deviations is None:
        return None

    profile = _profile(attempt)

    def rule(timestep: float, magnitudes: Sequence[float]) -> float:
        start, end = (float(profile.magnitude_at(timestep, z)) for z in deviations)
        return ramp(magnitudes[-1], start, end)

    return attempt.anchoring(rule)


def has_profile(attempt: Attempt) -> bool:
    return bool(attempt.thresholds and profile_of(attempt.thresholds))


def first_step_at(attempt: Attempt, deviations: float) -> float:
    """The m that lies so many standard deviations above an ordinary first step's."""
    return float(_profile(attempt).magnitude_at(attempt.first.step.timestep, deviations))


def worth_a_run(attempt: Attempt, deviations: float) -> float:
    """The highest m of a substitute. Some subjects pull hard in any wording, so half will do."""
    return max(first_step_at(attempt, deviations), attempt.score() / 2)


def fidelity(attempt: Attempt, substitute: Conditioning) -> float:
    """How far the prompt's guidance points the substitute's way, in ordinary magnitudes.

    If memorization only adds a direction of its own, a paraphrase that means the same to the
    model scores about 1, however large that addition is.
    """
    u, p, x = (
        attempt.first.predict(each).float() for each in ("", attempt.first.prompt, substitute)
    )
    along = (p - u).flatten() @ normalize((x - u).flatten(), dim=0)
    return float(along) / first_step_at(attempt, 0)


@dataclass(frozen=True)
class Watch:
    # A paraphrase is tried at once if its first step is within so many deviations of the ordinary.
    screen: float = 2.3
    # And if it keeps so much of the prompt's guidance. Reading stops at `patience` that don't.
    fidelity: float = 0.7
    patience: int = 8
    ramp: tuple[float, float] | None = (2.0, 8.0)
    hard_ramp: tuple[float, float] | None = (1.0, 5.0)

    def rule(self, attempt: Attempt) -> Rule | None:
        return _profile_ramp(attempt, self.ramp)

    def ranked(self, attempt: Attempt, history: History) -> Iterator[Plan]:
        """Those that look ordinary and faithful as they come, and the others after, best first."""
        drifted: list[tuple[float, Plan]] = []
        loud: list[tuple[float, Plan]] = []
        try:
            for plan, score in scored(attempt, history, "prss", self.rule(attempt)):
                assert plan.conditioning is not None
                if score > first_step_at(attempt, self.screen):
                    if score < attempt.score():
                        loud.append((score, plan))
                elif (kept := fidelity(attempt, plan.conditioning)) >= self.fidelity:
                    yield plan
                else:
                    drifted.append((-kept, plan))
                    if len(drifted) >= self.patience:
                        break
        except ParaphraseError as error:
            history.notes.append(f"went on without paraphrases: {error}")
        # Below half the bar the meaning is lost, and the next remedy is the better one.
        for rest in ([x for x in drifted if -x[0] >= self.fidelity / 2], loud):
            yield from (plan for _, plan in sorted(rest, key=itemgetter(0)))

    def paraphrases(self, attempt: Attempt, history: History) -> Iterator[Plan]:
        """The budget's last two attempts are kept for the remedies below."""
        return islice(self.ranked(attempt, history), max(history.max_attempts - 2, 1))

    def engineering(self, attempt: Attempt, history: History) -> Iterator[Plan]:
        """Whether it worked is for the whole run to show, whatever the descent reached."""
        try:
            plan = engineered(attempt, history, first_step_at(attempt, 0), "pr", self.rule(attempt))
        except UnsupportedError as error:
            history.notes.append(f"went on without pr: {error}")
        else:
            yield replace(plan, resolved=True)

    def harder(self, attempt: Attempt, history: History) -> Iterator[Plan]:
        """The last plan runs to its end, and a paraphrase bears a push far better than `pr`."""
        *earlier, present = (each.plan for each in history.rejected)
        worded = [plan for plan in earlier if plan.prompt is not None]
        lowest = min(worded, key=lambda plan: attempt.score(plan.conditioning), default=present)
        yield replace(lowest, rule=_profile_ramp(attempt, self.hard_ramp))
