"""A LoRA knows its subject. A picture that it knows all over, it has seen."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from ..core.case import Case, Detector, Reading
from ..core.equations import finite
from ..core.host import Output
from ..core.plan import STOCK
from .restoration import GRID, HEAVY, Picture, gains, misfits


def best_fits(latents: Mapping[Case, Tensor]) -> dict[Case, tuple[float, str]]:
    """The LoRA that restores each best, and by how many times it beats the base model.

    That is on the half of the picture where it does worst, since the subject fills the rest.
    """
    if not latents or not (first := next(iter(latents))).request.adapters:
        return {}
    host, request = first.host, first.as_calibrated
    pictures = [Picture(case.image, latent, case.first.prompt) for case, latent in latents.items()]
    base = misfits(host, request, pictures, HEAVY)
    fits: dict[Case, list[tuple[float, str]]] = {case: [] for case in latents}
    for adapter in request.adapters:
        tuned = misfits(host, request, pictures, HEAVY, adapter)
        for case, ours, theirs in zip(latents, tuned, base, strict=True):
            worst = gains(ours.error, theirs.error)[GRID**2 // 2 :].mean().item()
            fits[case].append((math.exp(finite(worst)), adapter))
    return {case: max(own) for case, own in fits.items()}


@dataclass(frozen=True)
class LoraFit(Detector):
    """The base model is the yardstick, so these limits are ratios, and need no calibration."""

    name = "lora"
    limit: float = 1.5
    retry_limit: float = 1.25

    def on_outputs(self, outputs: Mapping[Case, Output]) -> Mapping[Case, Reading]:
        latents = {case: x.latent for case, x in outputs.items() if x.latent is not None}
        return {case: self._read(case, *fit) for case, fit in best_fits(latents).items()}

    def _read(self, case: Case, ratio: float, adapter: str) -> Reading:
        limit = self.limit if case.plan is STOCK else self.retry_limit
        reason = f"the LoRA {adapter} restores the picture {ratio:.2f} times as well as its base"
        return Reading(ratio, limit, reason, adapter=adapter)
