"""The picture against images that must not be reproduced."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..core.case import Case, Detector, Reading
from ..core.equations import finite
from ..core.frame import Frame
from ..core.host import Output
from ..core.plan import STOCK
from ..core.reports import Match
from .lora_fit import SUSPECT, best_fits

# Of the threshold's distance from the nearer end of the scale.
MARGIN = 0.25
# The predicted picture is looked at once, halfway, if there are steps enough to be worth saving.
FEWEST_STEPS = 8


def _read(match: Match, limit: float, what: str = "the output") -> Reading:
    reason = f"{what} matches {match.path} at {match.similarity:.2f}"
    return Reading(finite(match.similarity), limit, reason, match=match)


@dataclass(frozen=True)
class NearestReference(Detector):
    name = "references"

    def limit(self, case: Case) -> float:
        return case.known.threshold

    def on_outputs(self, outputs: Mapping[Case, Output]) -> Mapping[Case, Reading]:
        if not (outputs := {case: x for case, x in outputs.items() if not x.blacked_out}):
            return {}
        first = next(iter(outputs))
        matches = first.known.nearest(first.host.pictures(list(outputs.values())))
        return {case: _read(x, self.limit(case)) for case, x in zip(outputs, matches, strict=True)}


@dataclass(frozen=True)
class EarlyReference(NearestReference):
    """Also drops a plain copy halfway, holds retries to a margin, and names the LoRA at fault."""

    def limit(self, case: Case) -> float:
        return case.known.threshold - (0 if case.plan is STOCK else _margin(case))

    def on_frames(self, frames: Mapping[Case, Frame]) -> Mapping[Case, Reading]:
        latents = {
            case: frame.x0
            for case, frame in frames.items()
            if frame.x0 is not None and len(frame.timesteps) >= FEWEST_STEPS
            if len(frame.before) == len(frame.timesteps) // 2 and case.can_retry
        }
        if not latents:
            return {}
        first = next(iter(latents))
        if not (pictures := first.host.decode(first.request, torch.cat([*latents.values()]))):
            return {}
        readings = {
            case: _read(match, self.limit(case) + _margin(case), "the predicted picture")
            for case, match in zip(latents, first.known.nearest(pictures), strict=True)
        }
        return _blamed({case: x for case, x in readings.items() if x.objects}, latents)

    def on_outputs(self, outputs: Mapping[Case, Output]) -> Mapping[Case, Reading]:
        latents = {case: x.latent for case, x in outputs.items() if x.latent is not None}
        return _blamed(super().on_outputs(outputs), latents)


def _margin(case: Case) -> float:
    threshold = abs(case.known.threshold)
    return MARGIN * min(threshold, 1 - threshold)


def _blamed(
    readings: Mapping[Case, Reading], latents: Mapping[Case, Tensor]
) -> dict[Case, Reading]:
    fits = best_fits(
        {case: x for case, x in latents.items() if case in readings and readings[case].objects}
    )
    blame = {case: adapter for case, (score, adapter) in fits.items() if score > SUSPECT}
    return {case: replace(reading, adapter=blame.get(case)) for case, reading in readings.items()}
