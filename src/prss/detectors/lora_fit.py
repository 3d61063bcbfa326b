"""A LoRA knows its subject. A picture that it knows all over, it has seen."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from ..core.case import Case, Detector, Reading
from ..core.equations import finite
from ..core.host import Host, Output, Request
from ..core.latents import GRID
from ..core.plan import STOCK
from .restoration import HEAVY, Picture, gains, misfits

HEAVIER = 0.8


def _ratios(
    host: Host, request: Request, pictures: list[Picture], level: float, adapter: str
) -> list[float]:
    """On the half of each picture where the LoRA does worst, since its subject fills the rest."""
    tuned, base = (misfits(host, request, pictures, level, each) for each in (adapter, None))
    logs = (gains(x.unlikeness, y.unlikeness) for x, y in zip(tuned, base, strict=True))
    return [math.exp(finite(each[GRID**2 // 2 :].mean().item())) for each in logs]


def best_fits(latents: Mapping[Case, Tensor]) -> dict[Case, tuple[float, str]]:
    """By how many times the best LoRA beats the base model at restoring each, and its name."""
    if not latents or not (first := next(iter(latents))).request.adapters:
        return {}
    host, request = first.host, first.as_calibrated
    pictures = [Picture(case.image, latent, case.first.prompt) for case, latent in latents.items()]
    fits: dict[Case, list[tuple[float, str]]] = {case: [] for case in latents}
    for adapter in request.adapters:
        heavier = misfits(host, request, pictures, HEAVIER, adapter)
        # High guidance or strength exaggerates a copy, until even the base model restores it.
        calmed = [
            picture._replace(latent=picture.latent / max(misfit.overdrive, 1))
            for picture, misfit in zip(pictures, heavier, strict=True)
        ]
        for own, level in ((pictures, HEAVIER), (calmed, HEAVY)):
            for case, ratio in zip(
                latents, _ratios(host, request, own, level, adapter), strict=True
            ):
                fits[case].append((ratio, adapter))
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
