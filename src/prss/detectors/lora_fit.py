"""A LoRA knows its subject. A picture that it knows all over, it has seen."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.case import Case, Detector, Reading
from ..core.equations import finite
from ..core.host import Output
from ..core.latents import GRID
from ..core.plan import STOCK
from .restoration import HEAVY, Picture, gains, misfits

LEVELS = HEAVY, 0.8


def best_fits(latents: Mapping[Case, Tensor]) -> dict[Case, tuple[float, str]]:
    """The LoRA that restores each best, and by how many times it beats the base model.

    That is on the half of the picture where it does worst, since the subject fills the rest.
    """
    if not latents or not (first := next(iter(latents))).request.adapters:
        return {}
    host, request = first.host, first.as_calibrated
    pictures = [Picture(case.image, latent, case.first.prompt) for case, latent in latents.items()]
    fits: dict[Case, list[tuple[float, str]]] = {case: [] for case in latents}
    for adapter in request.adapters:
        logs = torch.zeros(len(pictures))
        for level in LEVELS:
            both = (misfits(host, request, pictures, level, each) for each in (adapter, None))
            worst = [gains(x.error, y.error)[GRID**2 // 2 :] for x, y in zip(*both, strict=True)]
            logs += torch.stack(worst).mean(1) / len(LEVELS)
        for case, log in zip(latents, logs.tolist(), strict=True):
            fits[case].append((math.exp(finite(log)), adapter))
    return {case: max(own) for case, own in fits.items()}


@dataclass(frozen=True)
class LoraFit(Detector):
    """The base model is the yardstick, so these limits are ratios, and need no calibration."""

    name = "lora"
    limit: float = 1.6
    retry_limit: float = 1.3

    def on_outputs(self, outputs: Mapping[Case, Output]) -> Mapping[Case, Reading]:
        latents = {case: x.latent for case, x in outputs.items() if x.latent is not None}
        return {case: self._read(case, *fit) for case, fit in best_fits(latents).items()}

    def _read(self, case: Case, ratio: float, adapter: str) -> Reading:
        limit = self.limit if case.plan is STOCK else self.retry_limit
        reason = f"the LoRA {adapter} restores the picture {ratio:.2f} times as well as its base"
        return Reading(ratio, limit, reason, adapter=adapter)
