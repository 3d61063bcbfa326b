"""How ordinary pictures snap back from noise, and how far a picture departs from them."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from .errors import ThresholdsError
from .profile import Array, robust_spread


@dataclass(frozen=True)
class Snapping:
    """The centre and spread of each measure, and the spread of their standardised median.

    `scores` has, for each calibration run, the highest of its picture's score, its `sketch`'s and,
    if `guided`, its guidance's evidence. One limit on all therefore holds one false-alarm rate.
    `glance` is for the cheaper measures that come first.
    """

    centre: tuple[float, ...]
    spread: tuple[float, ...]
    median_spread: float
    guided: bool
    scores: tuple[float, ...] = ()
    glance: "Snapping | None" = None
    sketch: "Snapping | None" = None

    def __post_init__(self) -> None:
        spreads = (*self.spread, self.median_spread)
        numbers = np.array([*self.centre, *spreads, *self.scores])
        if len(self.centre) != len(self.spread) or not np.isfinite(numbers).all():
            raise ThresholdsError(
                "Each of the pictures' measures needs a finite centre and spread."
            )
        if self.glance and not self.glance.scores:
            raise ThresholdsError("The pictures' glance has no scores.")
        if min(spreads) <= 0:
            raise ThresholdsError("The spreads of the pictures' measures must be positive.")

    def score(self, measures: ArrayLike) -> Array:
        """In standard deviations, for each row of measures.

        Each can be high with no copy, as for a blurred picture, so one alone counts for nothing.
        """
        standardised = (np.asarray(measures) - self.centre) / self.spread
        return np.asarray(np.median(standardised, axis=-1) / self.median_spread)


def fit_snapping(measures: Array, guided: bool) -> Snapping:
    """From ordinary pictures, one a row. The scores are left for the caller to choose."""
    centre, spread = np.median(measures, axis=0), robust_spread(measures)
    unscaled = Snapping(tuple(centre.tolist()), tuple(spread.tolist()), 1.0, guided)
    return replace(unscaled, median_spread=float(robust_spread(unscaled.score(measures))))
