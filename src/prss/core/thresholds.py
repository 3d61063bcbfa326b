"""When to flag and how hard to steer, with the conditions under which those numbers hold."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Self

from .calibration import Budget, Calibration
from .conditions import Conditions, Reach
from .equations import conformal_limit
from .errors import ThresholdsError, UncalibratedError
from .plan import Ramp

# The proportions of the authors' ramp, from 3 to 5.
RAMP_RATIO = 5 / 3
# Told apart from a NaN of the user's by its identity.
_FROM_FLAG = float("nan")


@dataclass(frozen=True)
class Limits:
    """`flag` is the paper's lambda; re-anchoring ramps up from `ramp_start` to `ramp_end`.

    Left out, the ramp starts at `flag`, as in the paper's supplement.
    Thresholds made by hand hold for any call. Calibrated ones know their `signal` and `conditions`,
    have what each of the `detectors` learned, and may carry `others` for further signals and sizes.
    """

    flag: float
    ramp_start: float = _FROM_FLAG
    ramp_end: float = _FROM_FLAG
    signal: str | None = None
    false_alarms: float | None = None
    conditions: Conditions | None = field(default=None, repr=False)
    scores: tuple[float, ...] = field(default=(), repr=False)
    detectors: Mapping[str, Calibration] = field(default_factory=dict, repr=False, hash=False)
    outliers: tuple[str, ...] = field(default=(), repr=False)
    others: tuple[Self, ...] = field(default=(), repr=False)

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
        if self.detectors and self.false_alarms is None:
            raise ThresholdsError("Calibrated thresholds need a false-alarm rate.")

    def _default(self, name: str) -> float:
        if name == "ramp_start":
            return max(self.flag, 0)
        return max(RAMP_RATIO * self.ramp_start, math.nextafter(self.ramp_start, math.inf))

    @property
    def ramp(self) -> Ramp:
        return Ramp(self.ramp_start, self.ramp_end)

    @cached_property
    def _budgets(self) -> dict[tuple[str, ...], Budget]:
        return {}

    def budget(self, name: str, shared: tuple[str, ...] = ()) -> Budget:
        """That of the `shared` calibrations, if `name` is one of them, and else its own."""
        if (names := shared if name in shared else (name,)) not in self._budgets:
            self._budgets[names] = Budget({x: self.detectors[x].scores for x in names})
        return self._budgets[names]

    def limit(self, name: str, shared: tuple[str, ...] = (), at_least: float = 0.0) -> float:
        """The score that ordinary runs exceed at the calibrated rate, or at a higher one."""
        return self.budget(name, shared).limit(name, max(self.false_alarms or 0, at_least))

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
        entries = list(self.entries())
        samples = [x.scores for x in entries] + [
            y.scores for x in entries for y in x.detectors.values()
        ]
        return 1 / (min(map(len, samples)) + 1)

    def merge(self, newer: Self) -> Self:
        """One set that covers the conditions of both. Where both cover the same, `newer` wins."""
        added = list(newer.entries())
        kept = [old for old in self.entries() if not any(map(old._covers_the_same_as, added))]
        first, *rest = kept + added
        return replace(first, others=tuple(rest))

    def _covers_the_same_as(self, other: Self) -> bool:
        if self.conditions is None or other.conditions is None:
            raise ThresholdsError("Only calibrated thresholds can be merged.")
        differences = self.conditions.differences(other.conditions, Reach.EXACT)
        alike = self.signal == other.signal and self.conditions.same_dtype(other.conditions)
        return alike and not differences

    def for_signal(self, signal: str) -> list[Self]:
        fitting = [entry for entry in self.entries() if entry.signal in (None, signal)]
        if not fitting:
            made_for = ", ".join(dict.fromkeys(str(entry.signal) for entry in self.entries()))
            raise ThresholdsError(
                f"These thresholds were made for the signal {made_for}, not {signal}. "
                f"Calibrate with --signal {signal}."
            )
        return fitting

    def select(
        self, signal: str, now: Conditions, reach: Reach = Reach.EXACT, needs: Collection[str] = ()
    ) -> Self:
        """The closest entry that holds under `now`, and has the calibrations in `needs`."""
        entries = self.for_signal(signal)
        if not (holding := [x for x in entries if not x._misfits(now, reach)]):
            closest = min((entry._misfits(now, reach) for entry in entries), key=len)
            raise ThresholdsError(
                f"These thresholds were made for {'; and for '.join(closest)}. "
                "Scores don't carry over: use the calibrated settings, or calibrate for these."
            )

        def distance(entry: Self) -> tuple[bool, ...]:
            lacks = not entry.detectors.keys() >= set(needs)
            other_task = bool(entry.conditions and entry.conditions.task != now.task)
            misfits = (bool(entry._misfits(now, x)) for x in (Reach.ANY_SCHEDULE, Reach.EXACT))
            return lacks, other_task, not entry.same_dtype(now), *misfits

        chosen = min(holding, key=distance) if holding[1:] else holding[0]
        if lacking := [name for name in needs if name not in chosen.detectors]:
            raise UncalibratedError(
                f"These thresholds have no calibration of the detector {lacking[0]!r}, so "
                f"{'a LoRA' if now.loras else 'this call'} can't be judged."
            )
        return chosen

    def same_dtype(self, now: Conditions) -> bool:
        return self.conditions is None or self.conditions.same_dtype(now)

    def _misfits(self, now: Conditions, reach: Reach) -> list[str]:
        if (then := self.conditions) is None:
            return []
        then = then.reuse_for_task(now.task) if reach is Reach.ANY_RUN else then
        return then.differences(now, reach)
