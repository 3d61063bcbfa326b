"""A memorized prompt draws its picture in one step, so most copies can be dropped before a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.case import EVIDENCE, Case, Detector, Reading
from ..core.frame import Frame, Prompt
from ..core.host import Host, Request
from ..core.plan import STOCK
from .references import FEWEST_STEPS
from .restoration import Picture
from .snap_back import glances

# The sketch starts from this share of noise whatever the schedule, so one calibration holds.
LEVEL = 0.9
# An unguarded run is sketched if its first step is so many deviations high, as 30% are. Where the
# evidence is there to stop it soon after, 10% do.
LOUD, LOUD_IF_WATCHED = 0.52, 1.28


def sketches(
    host: Host, request: Request, starts: Sequence[tuple[int, Tensor, Prompt]]
) -> list[list[float]]:
    """A glance at what each image's noise and prompt give in one step. It takes three rows."""
    rows = [(image, torch.zeros_like(noise), prompt, noise) for image, noise, prompt in starts]
    pictures = []
    for (image, _, prompt), drawn in zip(
        starts, host.restore(request, rows, LEVEL, None).split(1), strict=True
    ):
        request.first[image].asked.add(drawn)
        pictures.append(Picture(image, drawn, prompt))
    return glances(host, request, pictures)


@dataclass(frozen=True)
class Sketch(Detector):
    """It only saves rows: whatever it passes is still judged when it is finished."""

    name = "sketch"
    retry_rate: float = 0.05

    def on_frames(self, frames: Mapping[Case, Frame]) -> Mapping[Case, Reading]:
        if not (frames := {case: x for case, x in frames.items() if self._is_worth_it(case, x)}):
            return {}
        first = next(iter(frames))
        starts = [(case.image, frame.latent.float(), frame.used) for case, frame in frames.items()]
        ordinary = first.limits.ordinary_pictures.sketch
        assert ordinary is not None
        scores = ordinary.score(sketches(first.host, first.as_calibrated, starts)).tolist()
        return {case: self._read(case, score) for case, score in zip(frames, scores, strict=True)}

    def _is_worth_it(self, case: Case, frame: Frame) -> bool:
        plan, limits = case.plan, case.limits
        if not frame.is_first or len(frame.timesteps) < FEWEST_STEPS or not case.can_retry:
            return False
        # A sketch shows nothing of what these do.
        if plan.rule or plan.steer or plan.strengths or self.name in case.readings[-1]:
            return False
        if frame.x0 is None or frame.x0.shape != frame.latent.shape:
            return False
        if not limits.ordinary_pictures.sketch:
            return False
        if plan is not STOCK:
            # A LoRA's copy says nothing against the prompt.
            return not any(
                reading.adapter for reading in case.readings[-2].values() if reading.objects
            )
        (step,) = frame.measure()
        loud = LOUD_IF_WATCHED if EVIDENCE in case.readings[-1] else LOUD
        return bool(limits.ordinary.standardise(step.timestep, step.magnitude or 0) > loud)

    def _read(self, case: Case, score: float) -> Reading:
        limit = case.limits.joint_limit(0 if case.plan is STOCK else self.retry_rate)
        reason = f"a one-step sketch snaps back by {score:.3g}, above {limit:.3g}"
        return Reading(score, limit, reason, among=case.limits.ordinary_pictures.scores)
