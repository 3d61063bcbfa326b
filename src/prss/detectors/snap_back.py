"""A copy snaps back: its prompt restores it from noise far better than the empty prompt does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from ..core.case import Case, Detector, Reading
from ..core.equations import finite
from ..core.host import Host, Output, Request
from ..core.latents import GRID
from ..core.plan import STOCK
from .restoration import HEAVY, LIGHT, Picture, gains, misfits

# A template is copied in part, so only the places that fit best count.
BEST_CELLS = round(0.3 * GRID**2)


def measures(host: Host, request: Request, pictures: Sequence[Picture]) -> list[list[float]]:
    """With no LoRA, so that the base model's calibration holds whatever is loaded."""
    unprompted = [picture._replace(prompt="") for picture in pictures]
    light, light_empty, heavy, heavy_empty = (
        misfits(host, request, each, level)
        for level in (LIGHT, HEAVY)
        for each in (pictures, unprompted)
    )
    found = []
    for at in range(len(pictures)):
        pairs = [*zip(light[at], light_empty[at], strict=True)]
        pairs.append((heavy[at].error, heavy_empty[at].error))
        best = torch.stack([gains(*pair)[:BEST_CELLS].mean() for pair in pairs])
        found.append(list(map(finite, best.tolist())))
    return found


@dataclass(frozen=True)
class SnapBack(Detector):
    """A retry is held to the score that `retry_rate` of ordinary runs exceed."""

    name = "picture"
    retry_rate: float = 0.05

    def on_outputs(self, outputs: Mapping[Case, Output]) -> Mapping[Case, Reading]:
        pictures = {
            case: Picture(case.image, output.latent, output.prompt)
            for case, output in outputs.items()
            if output.latent is not None and output.prompt is not None
        }
        if not pictures:
            return {}
        first = next(iter(pictures))
        measured = measures(first.host, first.as_calibrated, list(pictures.values()))
        scores = first.limits.ordinary_pictures.score(measured).tolist()
        return {case: self._read(case, x) for case, x in zip(pictures, scores, strict=True)}

    def _read(self, case: Case, score: float) -> Reading:
        limit = case.limits.joint_limit(0 if case.plan is STOCK else self.retry_rate)
        return Reading(score, limit, f"the picture snaps back by {score:.3g}, above {limit:.3g}")
