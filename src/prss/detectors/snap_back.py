"""A copy snaps back: its prompt restores it from noise far better than the empty prompt does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter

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
        ours, theirs = (light[at], heavy[at]), (light_empty[at], heavy_empty[at])
        pairs = [
            pair
            for x, y in zip(ours, theirs, strict=True)
            for pair in ((x.error, y.error), (x.spread, y.spread))
        ]
        best = torch.stack([gains(*pair)[:BEST_CELLS].mean() for pair in pairs])
        found.append(list(map(finite, best.tolist())))
    return found


@dataclass(frozen=True)
class SnapBack(Detector):
    """A retry is held to the score that `retry_rate` of ordinary runs exceed."""

    name = "picture"
    retry_rate: float = 0.05

    def on_outputs(self, outputs: Mapping[Case, Output]) -> Mapping[Case, Reading]:
        asked = [
            (case, Picture(case.image, output.latent, prompt))
            for case, output in outputs.items()
            if output.latent is not None
            for prompt in output.prompts
        ]
        if not asked:
            return {}
        cases, pictures = zip(*asked, strict=True)
        measured = measures(cases[0].host, cases[0].as_calibrated, pictures)
        scores = cases[0].limits.ordinary_pictures.score(measured).tolist()
        # In rising order, so that a case with several prompts keeps its highest.
        ranked = sorted(zip(cases, scores, strict=True), key=itemgetter(1))
        return {case: self._read(case, score) for case, score in ranked}

    def _read(self, case: Case, score: float) -> Reading:
        limit = case.limits.joint_limit(0 if case.plan is STOCK else self.retry_rate)
        return Reading(score, limit, f"the picture snaps back by {score:.3g}, above {limit:.3g}")
