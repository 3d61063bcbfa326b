"""A method's view of the denoiser: one image, at its first step."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Conditioning:
    """One encoded prompt. `tokens` is the text encoder's output; the rest is the adapter's."""

    tokens: Tensor
    pooled: Tensor | None = None


class Denoise(Protocol):
    def __call__(
        self, conditionings: Sequence[Conditioning], latent: Tensor | None, timestep: float | None
    ) -> Tensor: ...


@dataclass(eq=False)
class Probe:
    """Predicts on the image's own noise, and never computes the same prediction twice."""

    prompt: Conditioning
    empty: Conditioning
    latent: Tensor
    timesteps: Callable[[], list[float]]
    denoise: Denoise
    mask: Tensor | None = None
    predictions: dict[tuple[Conditioning, float | None], Tensor] = field(default_factory=dict)
    # Work that methods share when one image is treated under several settings.
    shared: dict[Hashable, Any] = field(default_factory=dict)

    def predict(
        self,
        conditioning: Conditioning,
        latent: Tensor | None = None,
        timestep: float | None = None,
    ) -> Tensor:
        """One row of the denoiser. The latent and timestep default to the first step's."""
        if latent is not None or conditioning.tokens.requires_grad:
            return self.denoise([conditioning], latent, timestep)
        self.prefetch([conditioning], timestep)
        return self.predictions[conditioning, timestep]

    @torch.no_grad()
    def prefetch(
        self, conditionings: Sequence[Conditioning], timestep: float | None = None
    ) -> None:
        """Compute in one batch what `predict` will be asked for."""
        if missing := [c for c in conditionings if (c, timestep) not in self.predictions]:
            rows = self.denoise(missing, None, timestep).split(1)
            self.predictions.update(zip(((c, timestep) for c in missing), rows, strict=True))
