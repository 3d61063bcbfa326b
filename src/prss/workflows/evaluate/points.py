"""The points of a sweep: a method and a signal at one threshold."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import product
from typing import Any

from ...core.conditions import Conditions
from ...core.errors import InputError
from ...guard import check_method
from ...methods import METHODS, SIGNALS, method_named, signal_named
from ...store.thresholds import Thresholds

RAMPS = ("fixed", "from-flag")
BASELINE = "none"


def curve_name(method: str, signal: str, ramp: str) -> str:
    extras = [signal] * (signal != "magnitude") + [f"ramp {ramp}"] * (ramp == "from-flag")
    return ", ".join([method, *extras])


def level_name(line: Mapping[str, Any]) -> str:
    if line.get("method") == BASELINE:
        return ""
    rate = line["false_alarms"]
    return f"{100 * rate:.3g}% false alarms" if rate > 0 else f"flag {line['flag']:.3g}"


@dataclass(frozen=True)
class Point:
    """The threshold is a `flag` or a rate of `false_alarms`. The baseline has neither.

    `ramp` is "fixed" as in the authors' code, or starts "from-flag" as in their supplement.
    """

    method: str
    signal: str
    ramp: str | None = None
    flag: float | None = None
    false_alarms: float | None = None

    @property
    def key(self) -> str:
        return " ".join(map(str, astuple(self)))

    @property
    def can_run(self) -> bool:
        """An earlier command's may need a plug-in that is not loaded."""
        return self.method in METHODS and self.signal in SIGNALS

    def thresholds(self, base: Thresholds, now: Conditions | None) -> Thresholds:
        """Without `now`, checks all that can be checked before a model is loaded."""
        method = method_named(self.method)
        # A flag given by hand needs the ramp only, which is the same for every signal.
        signal = (base.signal or self.signal) if self.false_alarms is None else self.signal
        if now:
            chosen = base.select(signal, now, method.reach, method.needs(now))
        else:
            check_method(self.method, signal, base)
            chosen = base.for_signal(signal)[0]
        if self.false_alarms is not None:
            chosen = chosen.at(self.false_alarms)
            for name in chosen.detectors if method.calibrated else ():
                chosen.limit(name)
        elif self.flag is not None:
            chosen = replace(chosen, flag=self.flag)
        if self.ramp == "from-flag":
            end = max(chosen.ramp_end, math.nextafter(chosen.flag, math.inf))
            chosen = replace(chosen, ramp_start=max(chosen.flag, 0), ramp_end=end)
        return chosen


def _points_of(
    name: str, signals: Sequence[str], ramps: Sequence[str], levels: list[dict[str, float]]
) -> Iterator[Point]:
    method = method_named(name)
    if method.calibrated:
        signals, levels = ["magnitude"], [level for level in levels if "false_alarms" in level]
        if not levels:
            raise InputError(f"The method {name} is swept by --false-alarms, not by --flags.")
    for signal, ramp, level in product(signals, ramps if method.ramp else [None], levels):
        yield Point(name, signal, ramp, **level)


def sweep(
    methods: Sequence[str],
    signals: Sequence[str],
    ramps: Sequence[str],
    flags: Sequence[float],
    false_alarms: Sequence[float],
) -> list[Point]:
    """The baselines, then each method from its strictest threshold, whose work the others reuse."""
    for signal in signals:
        signal_named(signal)
    for ramp in set(ramps) - set(RAMPS):
        raise InputError(f"There is no ramp {ramp!r}. Choose from: {', '.join(RAMPS)}.")
    levels = [{"flag": float(flag)} for flag in sorted(flags)]
    levels += [{"false_alarms": rate} for rate in sorted(false_alarms, reverse=True)]
    points = [Point(BASELINE, signal) for signal in ("magnitude", *signals)]
    for name in methods:
        if name != BASELINE:
            points += _points_of(name, signals, ramps, levels)
    return list(dict.fromkeys(points))
