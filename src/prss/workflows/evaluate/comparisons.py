"""Methods against each other: on the same images, and at the same utility."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ...core.calibration import Array
from ...core.errors import InputError
from . import intervals
from .points import BASELINE, level_name
from .summary import CURVE, POINT, by_prompt, named

# Each claim of the paper, as a method less its control.
CLAIMS = {
    ("prss", "pe"): "PRSS against prompt engineering",
    ("pr", "pe"): "re-anchoring, added to prompt engineering",
    ("prss", "ss"): "re-anchoring, added to search",
    ("ss", "pe"): "search, in place of prompt engineering",
}
# Shares of the CLIP score that the model has with no guard.
USUAL_UTILITIES = (0.99, 0.98, 0.95)
_LEVEL = ["kind", "signal", "flag", "false_alarms"]


def check_baseline(baseline: str, methods: Sequence[str]) -> None:
    if baseline not in methods:
        known = ", ".join(dict.fromkeys(methods))
        raise InputError(f"The run has no method {baseline!r} to compare with. It has: {known}.")


def _paired(rows: pd.DataFrame, pairs: Sequence[tuple[str, str]]) -> Iterator[dict[str, Any]]:
    """On the same prompts and seeds, and at the same signal and threshold if both have one."""
    unguarded = dict(iter(rows[rows.method == BASELINE].groupby("kind")))
    for key, level in rows[rows.method != BASELINE].groupby(_LEVEL, dropna=False):
        curves = dict(iter(level.groupby(["method", "ramp"], sort=False)))
        curves[BASELINE, ""] = unguarded[key[0]]
        for one, other in product(curves, repeat=2):
            if (one[0], other[0]) not in pairs or len({one[1], other[1]} - {""}) > 1:
                continue
            line = dict(zip(_LEVEL, key, strict=True)) | {"method": one[0], "baseline": other[0]}
            line["ramp"] = one[1] or other[1]
            for name in ("similarity", "copies", "clip", "cost"):
                interval = intervals.share_difference if name == "copies" else intervals.mean
                changes = by_prompt(curves[one], name) - by_prompt(curves[other], name)
                line |= named(name, interval(changes))
            yield line


def differences(rows: pd.DataFrame, baseline: str) -> pd.DataFrame:
    """Every other method less `baseline`."""
    check_baseline(baseline, methods := list(rows.method.unique()))
    return pd.DataFrame(_paired(rows, [(x, baseline) for x in methods if x != baseline]))


def contrasts(rows: pd.DataFrame) -> pd.DataFrame:
    lines = list(_paired(rows[rows.kind != "ordinary"], list(CLAIMS)))
    for line in lines:
        pair = line["method"], line["baseline"]
        line |= {"claim": CLAIMS[pair], "difference": " - ".join(pair)}
    return pd.DataFrame(lines)


class _Place(NamedTuple):
    """On a curve: at a threshold, or a mix of two. `copies` has a row for each prompt."""

    copies: Array
    clip: float
    cost: float
    unresolved: float
    changed: float
    threshold: str


def _place(point: pd.DataFrame) -> _Place:
    """Its memorized prompts give all but `changed`, which is the side effect on ordinary ones."""
    ordinary, own = (point[(point.kind == "ordinary") == x] for x in (True, False))
    clip, unresolved = intervals.mean(by_prompt(own, "clip"))[0], own.status == "unresolved"
    changed, name = ordinary.changed.astype(float).mean(), level_name(own.iloc[0])
    return _Place(by_prompt(own, "copies"), clip, own.cost.mean(), unresolved.mean(), changed, name)


def _between(one: _Place, other: _Place, clip: float) -> _Place:
    way = (clip - one.clip) / (other.clip - one.clip)
    mixed: list[Any] = [a + way * (b - a) for a, b in zip(one[:-1], other[:-1], strict=True)]  # type: ignore[operator]
    return _Place._make([*mixed, f"between {one.threshold or 'no guard'} and {other.threshold}"])


def _merit(place: _Place) -> tuple[float, ...]:
    """Lower is better: fewer copies, then fewer side effects, then less cost."""
    measures = intervals.share(place.copies)[0], place.changed, place.cost
    return tuple(np.nan_to_num(measures, nan=np.inf).round(9))


def _best_places(rows: pd.DataFrame, utility: float) -> Iterator[tuple[Any, _Place | None]]:
    """For each curve, its best place that has at least this CLIP score."""
    start = _place(rows[rows.method == BASELINE])
    for key, curve in rows[rows.method != BASELINE].groupby(CURVE, sort=False):
        points = (point for _, point in curve.groupby(POINT, dropna=False))
        # From the most lenient threshold, beyond which lies no guard at all.
        ordered = sorted(points, key=lambda x: (x.flagged.mean(), -np.nan_to_num(x.flag.max())))
        path = [start, *map(_place, ordered)]
        reached = [place for place in path if place.clip >= utility]
        for one, other in pairwise(path):
            if min(one.clip, other.clip) < utility < max(one.clip, other.clip):
                reached.append(_between(one, other, utility))
        yield dict(zip(CURVE, key, strict=True)), min(reached, key=_merit, default=None)


def _copies(place: _Place | None) -> dict[str, float]:
    return named("copies", intervals.share(place.copies) if place else intervals.UNKNOWN)


def _usual_utilities(rows: pd.DataFrame) -> list[float]:
    unguarded = _place(rows[rows.method == BASELINE]).clip
    return [share * unguarded for share in USUAL_UTILITIES]


def matched(rows: pd.DataFrame, utilities: Sequence[float] = ()) -> pd.DataFrame:
    """The fewest copies on each curve at a CLIP score of at least each of `utilities`."""
    lines = [
        {"kind": kind, **curve, "clip": utility} | _copies(place)
        for kind, own in rows[rows.kind != "ordinary"].groupby("kind", sort=False)
        for utility in utilities or _usual_utilities(own)
        for curve, place in _best_places(own, utility)
    ]
    return pd.DataFrame(lines)


def ranking(rows: pd.DataFrame, utilities: Sequence[float] = ()) -> pd.DataFrame:
    """Every curve at its best place, over all memorized prompts, at the middle of `utilities`."""
    if rows[rows.kind != "ordinary"].copies.isna().all():
        return pd.DataFrame()
    levels = sorted(utilities or _usual_utilities(rows))
    utility = levels[len(levels) // 2]
    unguarded = dict(zip(CURVE, (BASELINE, "magnitude", ""), strict=True))
    places = [(unguarded, _place(rows[rows.method == BASELINE])), *_best_places(rows, utility)]
    places.sort(key=lambda entry: _merit(entry[1]) if entry[1] else (np.inf,))
    return pd.DataFrame(
        curve | (place._asdict() if place else {}) | _copies(place) | {"at_clip": utility}
        for curve, place in places
    )
