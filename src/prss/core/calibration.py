"""What a detector learned from ordinary runs, and one false-alarm rate for several of them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .equations import conformal_limit, rarity
from .errors import ThresholdsError

Array = NDArray[np.float64]

TINY = 1e-9
# A calibration's run that lies so many deviations above the median is taken for a copy.
OUTLIER_DEVIATIONS = 5.0


def robust_spread(values: ArrayLike) -> Array:
    """A standard deviation down the first axis that a few copies among the runs can't inflate."""
    deviation = np.median(np.abs(values - np.median(np.asarray(values), axis=0)), axis=0)
    spread: Array = np.maximum(deviation / NormalDist().inv_cdf(0.75), TINY)
    return spread


@dataclass(frozen=True)
class Calibration:
    """One detector's, all plain data. `scores` has each ordinary run's, in the runs' order."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    state: Any = None
    scores: Sequence[float] = ()

    def __post_init__(self) -> None:
        try:
            plain = [dict(self.settings), self.state, list(map(float, self.scores))]
            stored = json.loads(json.dumps(plain, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise ThresholdsError(
                f"A detector's calibration must be plain data with finite numbers: {error}"
            ) from error
        # So that a detector gets the same before and after a file.
        vars(self).update(zip(("settings", "state", "scores"), stored, strict=True))


class Budget:
    """Each detector's scores are standardised, and a run counts with the highest of them.

    One conformal limit on that holds one false-alarm rate, however many detectors there are.
    """

    def __init__(self, scores: Mapping[str, Sequence[float]]) -> None:
        self._scales = {name: scale_of(own) for name, own in scores.items()}
        columns = ([self._standard(name, x) for x in own] for name, own in scores.items())
        self.joint = [max(run) for run in zip_longest(*columns, fillvalue=-np.inf)]

    def _standard(self, name: str, score: float) -> float:
        centre, spread = self._scales[name]
        return (score - centre) / spread

    def limit(self, name: str, false_alarms: float) -> float:
        centre, spread = self._scales[name]
        return centre + spread * conformal_limit(self.joint, false_alarms)

    def rarity(self, name: str, score: float) -> float:
        return rarity(self._standard(name, score), self.joint)


def scale_of(scores: Sequence[float]) -> tuple[float, float]:
    """Where most scores are equal, as counts can be, their median deviation is of no use."""
    spread = float(robust_spread(scores))
    return float(np.median(scores)), spread if spread > TINY else float(np.std(scores)) or 1.0
