"""A LoRA knows its subject. Where it is sure of all the rest of a picture too, it has seen one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..core.case import Case, Detector, Reading
from ..core.equations import finite
from ..core.host import Host, Output, Request
from ..core.latents import GRID, planes
from ..core.plan import STOCK
from .restoration import HEAVY, MIDDLE, TINY, Picture, gains, restorations

# A copy has both. The base model is the yardstick, so they need no calibration.
CERTAINTY, REACH = 1.75, 0.62
# As a share of those: what a retry is held to, and from where a LoRA is blamed for a match.
SUSPECT = 0.8


def _both(
    host: Host, request: Request, pictures: Sequence[Picture], level: float, adapter: str
) -> Iterator[tuple[Picture, Tensor, Tensor]]:
    tuned, base = (restorations(host, request, pictures, level, x) for x in (adapter, None))
    return zip(pictures, tuned, base, strict=True)


def certainty(tuned: Tensor, base: Tensor) -> float:
    """How many times closer the LoRA's two restorations lie than the base model's.

    Only the half of the picture where it is least sure counts, since its subject fills the rest.
    """
    logs = gains(tuned.diff(dim=0), base.diff(dim=0))
    return finite(logs[GRID**2 // 2 :].mean().exp().item())


def reach(picture: Tensor, tuned: Tensor, base: Tensor) -> float:
    """How far the picture lies on the way from the base model's restoration to the LoRA's.

    A weak LoRA's picture may only recall a training picture. Exaggeration takes it beyond 1.
    """
    way = (tuned - base).mean(0)
    return finite((((picture - base.mean(0)) * way).sum() / (way.square().sum() + TINY)).item())


def best_fits(latents: Mapping[Case, Tensor]) -> dict[Case, tuple[float, str]]:
    """The lower of certainty and reach, as a share of its limit, and the LoRA that has the most."""
    if not latents or not (first := next(iter(latents))).request.adapters:
        return {}
    host, request = first.host, first.as_calibrated
    pictures = [Picture(case.image, latent, case.first.prompt) for case, latent in latents.items()]
    fits: dict[int, list[tuple[float, str]]] = {case.image: [] for case in latents}
    for adapter in request.adapters:
        scores = {
            picture: certainty(tuned, base) / CERTAINTY
            for picture, tuned, base in _both(host, request, pictures, MIDDLE, adapter)
        }
        sure = [picture for picture in pictures if scores[picture] > SUSPECT]
        for picture, tuned, base in _both(host, request, sure, HEAVY, adapter):
            reached = reach(planes(picture.latent, request.conditions), tuned, base)
            scores[picture] = min(scores[picture], reached / REACH)
        for picture, score in scores.items():
            fits[picture.image].append((score, adapter))
    return {case: max(fits[case.image]) for case in latents}


@dataclass(frozen=True)
class LoraFit(Detector):
    name = "lora"

    def on_outputs(self, outputs: Mapping[Case, Output]) -> Mapping[Case, Reading]:
        latents = {case: x.latent for case, x in outputs.items() if x.latent is not None}
        return {case: self._read(case, *fit) for case, fit in best_fits(latents).items()}

    def _read(self, case: Case, score: float, adapter: str) -> Reading:
        limit = 1 if case.plan is STOCK else SUSPECT
        reason = f"the LoRA {adapter} knows the whole picture, by {score:.2f} against {limit:g}"
        return Reading(score, limit, reason, adapter=adapter)
