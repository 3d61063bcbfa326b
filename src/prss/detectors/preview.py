"""A memorized prompt draws its picture in one step, so most copies can be dropped before a run."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..core.attempt import Attempt, Reading
from ..core.conditions import Conditions
from ..core.detector import Detector
from ..core.host import Restoring
from .references import FEWEST_STEPS
from .restoration import Picture, RestoringDetector, as_calibrated
from .snap_back import glances


class FirstMagnitude(Detector):
    name = "first magnitude"

    def applies(self, attempt: Attempt) -> bool:
        """Every retry of a long run is worth a preview."""
        return not attempt.is_retry or len(attempt.first.timesteps) < FEWEST_STEPS

    def measure(self, attempt: Attempt) -> Tensor | None:
        if attempt.is_retry and attempt.frame:
            return torch.tensor(attempt.frame.measure()[0].magnitude)
        return torch.tensor(attempt.score())


class OneStepPreview(RestoringDetector):
    """It only saves evaluations: whatever it passes is still judged when it is finished."""

    name = "sketch"
    needs_prompt = True
    prefilter = FirstMagnitude()

    def needed(self, now: Conditions) -> bool:
        return False

    def applies(self, attempt: Attempt) -> bool:
        frame, plan, then = attempt.frame, attempt.plan, attempt.limits.conditions
        if not frame or not frame.is_first:
            return False
        # A preview shows nothing of what these do.
        if plan.rule or plan.steer or plan.strengths or self.name in attempt.readings:
            return False
        return attempt.can_retry and bool(then and then.task == attempt.request.conditions.task)

    def measure_all(self, attempts: Sequence[Attempt]) -> Sequence[Tensor | None]:
        """A glance at what each image's noise and prompt give in one step."""
        lead, frames = attempts[0], [x.frame or x.first for x in attempts]
        host, levels, latent = lead.host, self.settings(lead), lead.latent
        if latent is None or latent.shape != frames[0].latent.shape or not host.starts_from_noise:
            return [None] * len(attempts)
        rows = [
            Restoring(attempt.image, torch.zeros_like(latent), frame.used, frame.latent.float())
            for attempt, frame in zip(attempts, frames, strict=True)
        ]
        drawn = host.restore(as_calibrated(lead), rows, levels["blank"], lead.request.adapters)
        pictures = []
        for attempt, frame, own in zip(attempts, frames, drawn.split(1), strict=True):
            attempt.first.asked.add(object())
            pictures.append(Picture(attempt, own, frame.used))
        return torch.tensor(glances(pictures, levels["light"]))[:, None].unbind()

    def explain(self, attempt: Attempt, reading: Reading) -> str:
        return f"a one-step preview looked memorized, with {reading.excess}"


DEFAULT = OneStepPreview()
