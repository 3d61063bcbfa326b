"""Methods against each other: on the same images, and at the same utility."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from typing import Any

import numpy as np
import pandas as pd

from ...core.calibration import Array
from ...core.errors import InputError
from . import intervals
from .points import BASELINE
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


def _fewest_copies(curve: list[tuple[float, Array]], utility: float) -> intervals.Estimate:
    """`curve` has each point's CLIP score and copies. Between two points, both are mixed."""
    reached = [copies for clip, copies in curve if clip >= utility]
    for (clip, copies), (next_clip, next_copies) in pairwise(curve):
        if min(clip, next_clip) < utility < max(clip, next_clip):
            way = (utility - clip) / (next_clip - clip)
            reached.append(copies + way * (next_copies - copies))
    return min(map(intervals.share, reached), default=intervals.UNKNOWN)


def matched(rows: pd.DataFrame, utilities: Sequence[float] = ()) -> pd.DataFrame:
    """The fewest copies on each curve at a CLIP score of at least each of `utilities`."""

    def measured(point: pd.DataFrame) -> tuple[float, Array]:
        return intervals.mean(by_prompt(point, "clip"))[0], by_prompt(point, "copies")

    lines = []
    for kind, own in rows[rows.kind != "ordinary"].groupby("kind", sort=False):
        start = measured(own[own.method == BASELINE])
        for key, curve in own[own.method != BASELINE].groupby(CURVE, sort=False):
            points = (point for _, point in curve.groupby(POINT, dropna=False))
            # From the most lenient threshold, beyond which lies no guard at all.
            ordered = sorted(points, key=lambda x: (x.flagged.mean(), -np.nan_to_num(x.flag.max())))
            path = [start, *map(measured, ordered)]
            for utility in utilities or [share * start[0] for share in USUAL_UTILITIES]:
                line = {"kind": kind, **dict(zip(CURVE, key, strict=True)), "clip": utility}
                lines.append(line | named("copies", _fewest_copies(path, utility)))
    return pd.DataFrame(lines)
