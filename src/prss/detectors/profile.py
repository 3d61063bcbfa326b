"""What ordinary runs look like, and how far a run departs from them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from ..core.calibration import TINY, Array, robust_spread
from ..core.errors import ThresholdsError

# The share of a run that is rehearsed when the call's guidance is not the calibrated one.
REHEARSAL = 0.3


def rehearsal_steps(steps: int) -> int:
    return max(1, int(steps * REHEARSAL))


def _running_mean(values: Array) -> Array:
    mean: Array = values.cumsum(-1) / np.arange(1, values.shape[-1] + 1)
    return mean


@dataclass(frozen=True)
class Profile:
    """By timestep: log m's centre and spread, and the spread of its standardised running mean."""

    timesteps: Sequence[float]
    centre: Sequence[float]
    spread: Sequence[float]
    running_spread: Sequence[float]

    def __post_init__(self) -> None:
        curves = (self.timesteps, self.centre, self.spread, self.running_spread)
        if len({len(curve) for curve in curves}) != 1 or not self.timesteps:
            raise ThresholdsError("The profile's curves must have one value for each timestep.")
        if not np.isfinite(curves).all() or min(*self.spread, *self.running_spread) <= 0:
            raise ThresholdsError("The profile must be finite, and its spreads positive.")

    def starting_at(self, timestep: float) -> "Profile":
        """For a run that starts later. Its first step still sees pure noise, as ours did."""
        if timestep >= self.timesteps[0]:
            return self
        shrunk = tuple(each * timestep / self.timesteps[0] for each in self.timesteps)
        return replace(self, timesteps=shrunk)

    def _at(self, curve: Sequence[float], timesteps: ArrayLike) -> Array:
        return np.asarray(np.interp(np.asarray(timesteps), self.timesteps[::-1], curve[::-1]))

    def standardise(self, timesteps: ArrayLike, magnitudes: ArrayLike) -> Array:
        logs = np.log(np.maximum(magnitudes, TINY))
        scores: Array = (logs - self._at(self.centre, timesteps)) / self._at(self.spread, timesteps)
        return scores

    def magnitude_at(self, timesteps: ArrayLike, deviations: float) -> Array:
        """The m that lies so many standard deviations above the ordinary."""
        logs = self._at(self.centre, timesteps) + deviations * self._at(self.spread, timesteps)
        return np.asarray(np.exp(logs))

    def evidence(self, timesteps: ArrayLike, magnitudes: ArrayLike) -> Array:
        """The highest standardised running mean so far, at each step of each run."""
        running = _running_mean(self.standardise(timesteps, magnitudes))
        return np.maximum.accumulate(running / self._at(self.running_spread, timesteps), axis=-1)


def fit_profile(timesteps: Sequence[float], magnitudes: Array) -> Profile:
    """From ordinary runs, one a row."""
    logs = np.log(np.maximum(magnitudes, TINY))
    centre, spread = np.median(logs, axis=0), robust_spread(logs)
    running_spread = robust_spread(_running_mean((logs - centre) / spread))
    return Profile(timesteps, centre.tolist(), spread.tolist(), running_spread.tolist())
