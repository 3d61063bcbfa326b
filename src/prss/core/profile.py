"""What ordinary runs look like, and how far a run departs from them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .errors import ThresholdsError
from .frame import Guidance

Array = NDArray[np.float64]

# The share of a run that is rehearsed when the call's guidance is not the calibrated one.
REHEARSAL = 0.3
_TINY = 1e-9


def rehearsal_steps(steps: int) -> int:
    return max(1, int(steps * REHEARSAL))


def robust_spread(values: Array) -> Array:
    """A standard deviation down the first axis that a few copies among the runs can't inflate."""
    deviation = np.median(np.abs(values - np.median(values, axis=0)), axis=0)
    spread: Array = np.maximum(deviation / NormalDist().inv_cdf(0.75), _TINY)
    return spread


def _running_mean(values: Array) -> Array:
    mean: Array = values.cumsum(-1) / np.arange(1, values.shape[-1] + 1)
    return mean


@dataclass(frozen=True)
class Profile:
    """By timestep: the centre and spread of log m, and the spread of its standardised running mean.

    `scores` and `rehearsal_scores` hold the evidence of each calibration run, over all of it and
    over its opening, so that a limit can be had for any false-alarm rate.
    """

    timesteps: tuple[float, ...]
    centre: tuple[float, ...]
    spread: tuple[float, ...]
    running_spread: tuple[float, ...]
    guidance_scale: float
    guidance_rescale: float = 0.0
    scores: tuple[float, ...] = ()
    rehearsal_scores: tuple[float, ...] = ()
    true_cfg_scale: float = 1.0

    def __post_init__(self) -> None:
        curves = (self.timesteps, self.centre, self.spread, self.running_spread)
        if len({len(curve) for curve in curves}) != 1 or not self.timesteps:
            raise ThresholdsError("The profile's curves must have one value for each timestep.")
        numbers = np.concatenate([*curves, self.scores, self.rehearsal_scores])
        if not np.isfinite(numbers).all() or min(self.spread + self.running_spread) <= 0:
            raise ThresholdsError("The profile must be finite, and its spreads positive.")

    @property
    def guidance(self) -> Guidance:
        return Guidance(self.guidance_scale, self.guidance_rescale, self.true_cfg_scale)

    def starting_at(self, timestep: float) -> "Profile":
        """For a run that starts later. Its first step still sees pure noise, as ours did."""
        if timestep >= self.timesteps[0]:
            return self
        shrunk = tuple(each * timestep / self.timesteps[0] for each in self.timesteps)
        return replace(self, timesteps=shrunk)

    def _at(self, curve: Sequence[float], timesteps: ArrayLike) -> Array:
        return np.asarray(np.interp(np.asarray(timesteps), self.timesteps[::-1], curve[::-1]))

    def standardise(self, timesteps: ArrayLike, magnitudes: ArrayLike) -> Array:
        logs = np.log(np.maximum(magnitudes, _TINY))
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


def fit_profile(timesteps: Sequence[float], magnitudes: Array, guidance: Guidance) -> Profile:
    """From ordinary runs, one a row. The scores are left for the caller to choose."""
    logs = np.log(np.maximum(magnitudes, _TINY))
    centre, spread = np.median(logs, axis=0), robust_spread(logs)
    running_spread = robust_spread(_running_mean((logs - centre) / spread))
    return Profile(
        tuple(timesteps),
        tuple(centre.tolist()),
        tuple(spread.tolist()),
        tuple(running_spread.tolist()),
        guidance.scale,
        guidance.rescale,
        true_cfg_scale=guidance.true_scale,
    )
