"""When to flag and how hard to steer, with the conditions under which those numbers hold."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from numbers import Real
from typing import Self

from .conditions import Conditions
from .equations import conformal_limit
from .errors import ThresholdsError
from .plan import Ramp
from .profile import Profile
from .snapping import Snapping

# The proportions of the authors' ramp, from 3 to 5.
RAMP_RATIO = 5 / 3
# Told apart from a NaN of the user's by its identity.
_FROM_FLAG = float("nan")


@dataclass(frozen=True)
class Limits:
    """`flag` is the paper's lambda; re-anchoring ramps up from `ramp_start` to `ramp_end`.

    Left out, the ramp starts at `flag`, as in the paper's supplement.
    Thresholds made by hand hold for any call. Calibrated ones know their `signal` and `conditions`,
    and may carry `others` for further signals and image sizes.
    """

    flag: float
    ramp_start: float = _FROM_FLAG
    ramp_end: float = _FROM_FLAG
    signal: str | None = None
    false_alarms: float | None = None
    conditions: Conditions | None = field(default=None, repr=False)
    scores: tuple[float, ...] = field(default=(), repr=False)
    profile: Profile | None = field(default=None, repr=False)
    outliers: tuple[str, ...] = field(default=(), repr=False)
    others: tuple[Self, ...] = field(default=(), repr=False)
    pictures: Snapping | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name in ("flag", "ramp_start", "ramp_end"):
            if (value := getattr(self, name)) is _FROM_FLAG:
                value = self._default(name)
            if not isinstance(value, Real) or not math.isfinite(value):
                raise ThresholdsError(f"{name} must be a finite number, not {value!r}.")
            if value < 0 and name != "flag":
                raise ThresholdsError(f"{name} is a magnitude, so it can't be {value}.")
            object.__setattr__(self, name, float(value))
        if self.ramp_start >= self.ramp_end:
            raise ThresholdsError(
                f"ramp_start ({self.ramp_start:g}) must be below ramp_end ({self.ramp_end:g})."
            )
        if self.profile and self.false_alarms is None:
            raise ThresholdsError("Thresholds with a profile need a false-alarm rate.")

    def _default(self, name: str) -> float:
        if name == "ramp_start":
            return max(self.flag, 0)
        return max(RAMP_RATIO * self.ramp_start, math.nextafter(self.ramp_start, math.inf))

    @property
    def ramp(self) -> Ramp:
        return Ramp(self.ramp_start, self.ramp_end)

    @property
    def ordinary(self) -> Profile:
        if self.profile is None:
            raise ThresholdsError("These thresholds have no profile. Make some with calibrate.")
        return self.profile

    @property
    def ordinary_pictures(self) -> Snapping:
        assert self.pictures is not None
        return self.pictures

    def joint_limit(self, at_least: float = 0.0) -> float:
        """What ordinary runs exceed, by picture or by guidance, at the calibrated rate or more."""
        rate = max(self.false_alarms or 0, at_least)
        return conformal_limit(self.ordinary_pictures.scores, rate)

    @cached_property
    def _evidence_limits(self) -> dict[tuple[bool, float], float]:
        return {}

    def evidence_limit(self, rehearsing: bool = False, at_least: float = 0.0) -> float:
        """The evidence that ordinary runs exceed at the calibrated rate, or a higher one."""
        key = rehearsing, max(self.false_alarms or 0, at_least)
        if key not in self._evidence_limits:
            scores = self.ordinary.rehearsal_scores if rehearsing else self.ordinary.scores
            self._evidence_limits[key] = conformal_limit(scores, key[1])
        return self._evidence_limits[key]

    def entries(self) -> Iterator[Self]:
        """Each signal and image size on its own."""
        yield replace(self, others=()) if self.others else self
        yield from self.others

    def at(self, false_alarms: float) -> Self:
        """The same calibration at another false-alarm rate."""
        if not self.scores:
            raise ThresholdsError("Only calibrated thresholds can be set by false-alarm rate.")
        flag = conformal_limit(self.scores, false_alarms)
        others = tuple(other.at(false_alarms) for other in self.others)
        return replace(self, flag=flag, false_alarms=false_alarms, others=others)

    @property
    def lowest_rate(self) -> float:
        """The lowest false-alarm rate that every limit has scores enough for."""
        samples = (
            x.scores for each in self.entries() for x in (each, each.profile, each.pictures) if x
        )
        return 1 / (min(map(len, samples)) + 1)

    def lent_to(self, task: str) -> Self:
        """These, and their text-to-image entries for a task that starts from a picture.

        A finished picture snaps back however it was made. Its guidance is no guide there.
        """
        entries = list(self.entries())
        own = {(x.width, x.height) for e in entries if (x := e.conditions) and x.task == task}
        lent = (
            replace(
                entry,
                conditions=replace(then, task=task),
                pictures=replace(entry.pictures, guided=False, sketch=None),
            )
            for entry in entries
            if entry.pictures and (then := entry.conditions) and then.task == "text-to-image"
            if (then.width, then.height) not in own
        )
        return replace(self, others=(*self.others, *lent))

    def merge(self, newer: Self) -> Self:
        """One set that covers the conditions of both. Where both cover the same, `newer` wins."""
        added = list(newer.entries())
        kept = [old for old in self.entries() if not any(map(old._covers_the_same_as, added))]
        first, *rest = kept + added
        return replace(first, others=tuple(rest))

    def _covers_the_same_as(self, other: Self) -> bool:
        if self.conditions is None or other.conditions is None:
            raise ThresholdsError("Only calibrated thresholds can be merged.")
        differences = self.conditions.differences(other.conditions, any_schedule=False)
        alike = self.signal == other.signal and self.conditions.same_dtype(other.conditions)
        return alike and not differences

    def for_signal(
        self, signal: str, *, with_profile: bool = False, with_pictures: bool = False
    ) -> list[Self]:
        fitting = [entry for entry in self.entries() if entry.signal in (None, signal)]
        if not fitting:
            made_for = ", ".join(dict.fromkeys(str(entry.signal) for entry in self.entries()))
            raise ThresholdsError(
                f"These thresholds were made for the signal {made_for}, not {signal}. "
                f"Calibrate with --signal {signal}."
            )
        if with_profile and not (fitting := [entry for entry in fitting if entry.profile]):
            raise ThresholdsError(
                "This method judges whole runs, and these thresholds have no profile. "
                "Make some with `prss calibrate`, or use the method prss."
            )
        if with_pictures and not (fitting := [entry for entry in fitting if entry.pictures]):
            raise ThresholdsError(
                "This method judges finished pictures, and these thresholds know none. "
                "Make new ones with `prss calibrate`, or use the method watch."
            )
        return fitting

    def select(
        self,
        signal: str,
        now: Conditions,
        *,
        with_profile: bool = False,
        with_pictures: bool = False,
    ) -> Self:
        """The entry that holds under `now`.

        A profile also holds for other steps and samplers, and pictures for any run of the model.
        """
        entries = self.for_signal(signal, with_profile=with_profile, with_pictures=with_pictures)
        reaches = range(1 + with_profile + with_pictures)
        choices = sorted(product(reaches, entries), key=lambda x: not x[1].same_dtype(now))
        for reach, entry in choices:
            if not entry._misfits(now, reach):
                if reach:
                    return replace(entry, profile=entry.ordinary.starting_at(now.first_timestep))
                return entry
        closest = min((entry._misfits(now, reaches[-1]) for entry in entries), key=len)
        raise ThresholdsError(
            f"These thresholds were made for {'; and for '.join(closest)}. "
            "Magnitudes don't carry over: use the calibrated settings, or calibrate for these."
        )

    def same_dtype(self, now: Conditions) -> bool:
        return self.conditions is None or self.conditions.same_dtype(now)

    def _misfits(self, now: Conditions, reach: int) -> list[str]:
        """At a reach of 1 the schedule may differ, and at 2 the LoRAs and the strength too."""
        if (then := self.conditions) is None:
            return []
        if reach > 1:
            now = replace(now, loras=then.loras, first_timestep=then.first_timestep)
        return then.differences(now, any_schedule=reach > 0)
