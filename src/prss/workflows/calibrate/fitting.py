"""Turns a calibration's runs into thresholds."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ...core.calibration import OUTLIER_DEVIATIONS, Calibration, scale_of
from ...core.conditions import Conditions
from ...core.detector import Detector
from ...core.equations import conformal_limit, fewest_scores, finite
from ...core.errors import ThresholdsError
from ...store.thresholds import Thresholds

# The ramp starts where ordinary magnitudes give out.
RAMP_QUANTILE = 0.95

# One unguarded run, as plain data.
Run = dict[str, Any]

logger = logging.getLogger("prss")


def fit_thresholds(
    runs: Sequence[Run],
    detectors: Sequence[Detector],
    settings: Mapping[str, Mapping[str, Any]],
    conditions: Conditions,
    false_alarms: float,
) -> Thresholds:
    ordinary = [run for run in runs if not run["is_copy"]]
    if len(ordinary) < (needed := fewest_scores(false_alarms)):
        raise ThresholdsError(
            f"{len(runs) - len(ordinary)} of the {len(runs)} prompts copied a reference image, "
            f"and a false-alarm rate of {false_alarms:g} needs {needed} that don't. Give more."
        )
    fitted = {x.key: own for x in detectors if (own := _fitted(x, ordinary, needed))}
    if blind := [x.name for x in detectors if x.key not in fitted and x.needed(conditions)]:
        logger.warning(
            "The detector %r could not measure these runs, as under a scheduler whose noise is of "
            "an unknown kind. The thresholds serve only the methods that do without it.",
            blind[0],
        )
    voters = [fitted[x.key][1] for x in detectors if x.key in fitted and x.needed(conditions)]
    suspects = _suspects(voters, len(ordinary) - needed)
    outliers = [run["prompt"] for run in runs if run["is_copy"]]
    if outliers := outliers + [ordinary[at]["prompt"] for at in suspects]:
        logger.warning(
            "%d of %d calibration prompts look memorized, and were left out. "
            "The thresholds list them as outliers.",
            len(outliers),
            len(runs),
        )
    calibrations = {
        key: Calibration(settings[key], state, [x for at, x in own.items() if at not in suspects])
        for key, (state, own) in fitted.items()
    }
    start = float(np.quantile([run["magnitudes"] for run in ordinary], RAMP_QUANTILE))
    entries = []
    for signal in ordinary[0]["signals"]:
        scores = tuple(sorted(run["signals"][signal] for run in ordinary))
        entry = Thresholds(conformal_limit(scores, false_alarms), start, signal=signal)
        entry = replace(entry, false_alarms=false_alarms, conditions=conditions, scores=scores)
        kept = calibrations if signal == "magnitude" else {}
        entries.append(replace(entry, detectors=kept, outliers=tuple(outliers)))
    return replace(entries[0], others=tuple(entries[1:]))


def _fitted(
    detector: Detector, runs: Sequence[Run], needed: int
) -> tuple[Any, dict[int, float]] | None:
    """Its state, and the score of each run that it could measure, if those are enough."""
    measured = {
        at: torch.tensor(run["measures"][detector.key], dtype=torch.float64)
        for at, run in enumerate(runs)
        if detector.key in run["measures"]
    }
    if len(measured) < needed:
        return None
    state = Calibration(state=detector.fit(list(measured.values()))).state
    return state, {at: finite(detector.score_ordinary(x, state)) for at, x in measured.items()}


def _suspects(scores: Sequence[Mapping[int, float]], spare: int) -> list[int]:
    """The runs that look like copies, worst first. A few of them would otherwise set the limit."""
    deviations: dict[int, float] = {}
    for own in scores:
        centre, spread = scale_of(list(own.values()))
        for at, score in own.items():
            deviations[at] = max(deviations.get(at, 0), (score - centre) / spread)
    outliers = [at for at, x in deviations.items() if x > OUTLIER_DEVIATIONS]
    if stuck := len(outliers[spare:]):
        logger.warning(
            "There are too few prompts to leave out all that look memorized: %d stayed in. That "
            "raises the limit, so copies may pass. Calibrate with more prompts.",
            stuck,
        )
    return sorted(outliers, key=lambda at: -deviations[at])[:spare]
