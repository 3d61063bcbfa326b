"""How a model mixes a picture with noise, and what its prediction says about the picture.

A noise level is the noise's share of the mix, which means the same for every model.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

_FLOW = "flow_prediction"
# Schedules that end in pure noise or in none would divide by zero.
_LEAST = 1e-4


@dataclass(frozen=True, eq=False)
class Noising:
    """`signal` has the picture's weight at each of `timesteps`. A flow model's is a line."""

    predicts: str
    timesteps: NDArray[np.float64]
    signal: NDArray[np.float64]

    @classmethod
    def of(cls, scheduler: Any) -> "Noising | None":
        """None for the schedulers that precondition the denoiser, as EDM's and SCM's do."""
        config = scheduler.config
        predicts = config.get("prediction_type", "epsilon")
        if "sigma_data" in config or config.get("timestep_type") == "continuous":
            return None
        if predicts == _FLOW or any("FlowMatch" in x.__name__ for x in type(scheduler).__mro__):
            return cls(_FLOW, np.linspace(0, config.num_train_timesteps, 2), np.linspace(1, 0, 2))
        if predicts not in ("epsilon", "v_prediction", "sample"):
            return None
        if (variances := getattr(scheduler, "alphas_cumprod", None)) is None:
            return None
        signal = np.sqrt(np.array(variances.tolist()))
        return cls(predicts, np.arange(len(signal), dtype=float), signal)

    def weights(self, timestep: float) -> tuple[float, float]:
        """Of the picture and of the noise."""
        signal = float(np.interp(timestep, self.timesteps, self.signal))
        noise = 1 - signal if self.predicts == _FLOW else math.sqrt(1 - signal**2)
        return max(signal, _LEAST), max(noise, _LEAST)

    def timestep_at(self, level: float) -> float:
        noise = 1 - self.signal if self.predicts == _FLOW else np.sqrt(1 - self.signal**2)
        return float(np.interp(level, noise / (noise + self.signal), self.timesteps).round())

    def _terms(self, timestep: float) -> tuple[float, float]:
        """x0 is the first times the noisy latent, plus the second times the prediction."""
        signal, noise = self.weights(timestep)
        return {
            "epsilon": (1 / signal, -noise / signal),
            "v_prediction": (signal, -noise),
            "sample": (0.0, 1.0),
            _FLOW: (1.0, -noise),
        }[self.predicts]

    def x0(self, noisy: Tensor, prediction: Tensor, timestep: float) -> Tensor:
        of_latent, of_prediction = self._terms(timestep)
        return of_latent * noisy.float() + of_prediction * prediction.float()

    def prediction(self, noisy: Tensor, x0: Tensor, timestep: float) -> Tensor:
        of_latent, of_prediction = self._terms(timestep)
        return (x0 - of_latent * noisy.float()) / of_prediction


def picture_part(whole: Tensor, like: Tensor) -> Tensor | None:
    """A view of a denoiser's rows, less the frame axis, masks and further pictures in them."""
    if whole.ndim == like.ndim + 1 == 5:
        whole = whole[:, :, 0]
    if whole.ndim != like.ndim:
        return None
    part = whole[(slice(None), *map(slice, like.shape[1:]))]
    return part if part.shape[1:] == like.shape[1:] else None
