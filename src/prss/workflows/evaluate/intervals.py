"""95% intervals over prompts. Each array has a row for a prompt, and a column for an image.

A prompt's images are far from independent, so it is the prompts that are counted. Prompts that
lack the value are left out.
"""

from typing import Any

import numpy as np
from scipy import stats

from ...core.calibration import Array

Estimate = tuple[float, float, float]

RESAMPLES = 1000
TAIL = 0.025
UNKNOWN = np.nan, np.nan, np.nan


def _known(by_prompt: Array) -> Array:
    rows: Array = by_prompt[~np.isnan(by_prompt).any(1)]
    return rows


def mean(by_prompt: Array) -> Estimate:
    """Student's t."""
    if len(means := _known(by_prompt).mean(1)) < 2:
        return (float(means[0]), np.nan, np.nan) if len(means) else UNKNOWN
    reach = stats.t.isf(TAIL, len(means) - 1) * means.std(ddof=1) / np.sqrt(len(means))
    return float(means.mean()), float(means.mean() - reach), float(means.mean() + reach)


def share(by_prompt: Array) -> Estimate:
    """Clopper and Pearson's, which holds at 0 and 1, and even if a prompt's images always agree."""
    if not (count := len(shares := _known(by_prompt).mean(1))):
        return UNKNOWN
    hits = float(shares.sum())
    low = stats.beta.ppf(TAIL, hits, count - hits + 1) if hits > 0 else 0
    high = stats.beta.isf(TAIL, hits + 1, count - hits) if hits < count else 1
    return hits / count, float(low), float(high)


def share_difference(by_prompt: Array) -> Estimate:
    """Of paired differences: the share gained less the share lost, by Zou and Donner's MOVER."""
    changes = _known(by_prompt).mean(1, keepdims=True)
    gained, least_gained, most_gained = share(changes.clip(min=0))
    lost, least_lost, most_lost = share((-changes).clip(min=0))
    # A prompt that gains can't lose, so the two are correlated negatively, by this much.
    opposition = np.sqrt(gained * lost / ((1 - gained) * (1 - lost))) if gained * lost else 0

    def reach(a: float, b: float) -> float:
        return float(np.sqrt(a**2 + b**2 + 2 * opposition * a * b))

    low = gained - lost - reach(gained - least_gained, most_lost - lost)
    high = gained - lost + reach(most_gained - gained, lost - least_lost)
    return gained - lost, max(low, -1.0), min(high, 1.0)


def percentile_95(by_prompt: Array) -> Estimate:
    """Of all images, with a bootstrap, which is too narrow for a few prompts."""
    if len(rows := _known(by_prompt)) < 2:
        return (float(np.percentile(rows, 95)), np.nan, np.nan) if len(rows) else UNKNOWN

    def resampled(chosen: Any, axis: int) -> Any:
        return np.percentile(rows[chosen.astype(int)].reshape(*chosen.shape[:-1], -1), 95, axis=-1)

    settings = {"n_resamples": RESAMPLES, "batch": 100, "method": "percentile", "rng": 0}
    low, high = stats.bootstrap((np.arange(len(rows)),), resampled, **settings).confidence_interval
    return float(np.percentile(rows, 95)), float(low), float(high)
