"""When to flag and how hard to steer, with the conditions under which those numbers hold."""

import math
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

from ..core.conditions import Conditions, Lora
from ..core.equations import conformal_limit
from ..core.errors import InputError, ThresholdsError
from ..core.profile import Profile
from ..method.case import Ramp
from .files import read_document, write_document

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Thresholds:
    """`flag` is the paper's lambda; re-anchoring ramps up from `ramp_start` to `ramp_end`.

    Thresholds made by hand hold for any call. Calibrated ones know their `signal` and `conditions`,
    and may carry `others` for further signals and image sizes.
    """

    flag: float
    ramp_start: float
    ramp_end: float
    signal: str | None = None
    false_alarms: float | None = None
    conditions: Conditions | None = field(default=None, repr=False)
    scores: tuple[float, ...] = field(default=(), repr=False)
    profile: Profile | None = field(default=None, repr=False)
    outliers: tuple[str, ...] = field(default=(), repr=False)
    others: tuple["Thresholds", ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        for name in ("flag", "ramp_start", "ramp_end"):
            value = getattr(self, name)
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

    @property
    def ramp(self) -> Ramp:
        return Ramp(self.ramp_start, self.ramp_end)

    @cached_property
    def _limits(self) -> dict[tuple[bool, float], float]:
        return {}

    def evidence_limit(self, rehearsing: bool = False, at_least: float = 0.0) -> float:
        """The evidence that ordinary runs exceed at the calibrated rate, or a higher one."""
        if self.profile is None or self.false_alarms is None:
            raise ThresholdsError("These thresholds have no profile. Make some with calibrate.")
        key = rehearsing, max(self.false_alarms, at_least)
        if key not in self._limits:
            scores = self.profile.rehearsal_scores if rehearsing else self.profile.scores
            self._limits[key] = conformal_limit(scores, key[1])
        return self._limits[key]

    def entries(self) -> Iterator["Thresholds"]:
        """Each signal and image size on its own."""
        yield replace(self, others=()) if self.others else self
        yield from self.others

    def at(self, false_alarms: float) -> "Thresholds":
        """The same calibration at another false-alarm rate."""
        if not self.scores:
            raise ThresholdsError("Only calibrated thresholds can be set by false-alarm rate.")
        flag = conformal_limit(self.scores, false_alarms)
        others = tuple(other.at(false_alarms) for other in self.others)
        return replace(self, flag=flag, false_alarms=false_alarms, others=others)

    def merge(self, newer: "Thresholds") -> "Thresholds":
        """One set that covers the conditions of both. Where both cover the same, `newer` wins."""
        added = list(newer.entries())
        kept = [old for old in self.entries() if not any(map(old._covers_the_same_as, added))]
        first, *rest = kept + added
        return replace(first, others=tuple(rest))

    def _covers_the_same_as(self, other: "Thresholds") -> bool:
        if self.conditions is None or other.conditions is None:
            raise ThresholdsError("Only calibrated thresholds can be merged.")
        differences = self.conditions.differences(other.conditions, any_schedule=False)
        return self.signal == other.signal and not differences

    def for_signal(self, signal: str, *, with_profile: bool = False) -> list["Thresholds"]:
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
        return fitting

    def select(self, signal: str, now: Conditions, *, with_profile: bool = False) -> "Thresholds":
        """The entry that holds under `now`. A profile also holds for other steps and samplers."""
        entries = self.for_signal(signal, with_profile=with_profile)
        misfits = []
        for any_schedule in dict.fromkeys([False, with_profile]):
            misfits = [
                entry.conditions.differences(now, any_schedule=any_schedule)
                if entry.conditions
                else []
                for entry in entries
            ]
            if [] in misfits:
                entry = entries[misfits.index([])]
                if any_schedule and entry.profile:
                    return replace(entry, profile=entry.profile.starting_at(now.first_timestep))
                return entry
        closest = min(misfits, key=len)
        raise ThresholdsError(
            f"These thresholds were made for {'; and for '.join(closest)}. "
            "Magnitudes don't carry over: use the calibrated settings, or calibrate for these."
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        entries = [asdict(entry) for entry in self.entries()]
        for entry in entries:
            del entry["others"]
        write_document(Path(path), "thresholds", FORMAT_VERSION, {"entries": entries}, indent=1)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Thresholds":
        try:
            document = read_document(Path(path), "thresholds", FORMAT_VERSION)
        except InputError as error:
            raise ThresholdsError(str(error)) from error
        try:
            first, *rest = map(_entry_from, document["entries"])
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ThresholdsError(f"The thresholds in {path} are invalid: {error}") from error
        return replace(first, others=tuple(rest))


def _tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}


def _entry_from(fields: dict[str, Any]) -> Thresholds:
    if conditions := fields.get("conditions"):
        conditions["loras"] = [Lora(**_tuples(lora)) for lora in conditions["loras"]]
        fields["conditions"] = Conditions(**_tuples(conditions))
    if profile := fields.get("profile"):
        fields["profile"] = Profile(**_tuples(profile))
    return Thresholds(**_tuples(fields))
