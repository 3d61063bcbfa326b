"""What the LoRAs know of a picture: its gain in spread over the same picture upside down."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from math import inf

import torch
from torch import Tensor

from ..core.attempt import Attempt, Reading
from ..core.conditions import Conditions
from .references import is_halfway
from .restoration import Picture, variances
from .upside_down import LORA_ALLOWANCE, UNMEASURED, UpsideDown, spread_gains

# A weakened LoRA's picture passes at this share of the deviations that the LoRA's copies had.
WEAKENED_SHARE = 0.45


class LoraUpsideDown(UpsideDown):
    """A sound LoRA gains as much in shape as one that copies, so only the spread counts."""

    name = "lora"

    @property
    def key(self) -> str:
        return UpsideDown.name

    def needed(self, now: Conditions) -> bool:
        return bool(now.loras)

    def applies(self, attempt: Attempt) -> bool:
        """A copy scores less halfway than at its end, so the same limit can stop it there."""
        early = is_halfway(attempt) and not attempt.observing
        return bool(attempt.request.adapters and (attempt.output or early))

    def measure_pictures(self, pictures: Sequence[Picture]) -> Sequence[Sequence[float]]:
        levels = self.settings(pictures[0].attempt)
        return [[UNMEASURED, *gains] for gains in spread_gains(pictures, levels)]

    def measure_all(self, attempts: Sequence[Attempt]) -> Sequence[Tensor | None]:
        if attempts[0].output:
            return super().measure_all(attempts)
        frames = ((x, x.frame) for x in attempts if x.frame)
        previews = [Picture(x, frame.x0, frame.used) for x, frame in frames if frame.x0 is not None]
        return torch.tensor(self.measure_pictures(previews), dtype=torch.float64)[:, None].unbind()

    def read(self, attempts: Sequence[Attempt]) -> Sequence[Reading | None]:
        """A weakened LoRA is judged at the strength asked for, and must be far below its copies."""
        readings = []
        for attempt, reading in zip(attempts, super().read(attempts), strict=True):
            whole = (x for x in attempt.rejected if not x.plan.strengths)
            copies = [x.reading.score + LORA_ALLOWANCE for x in whole if x.detector == self.name]
            if reading and copies and attempt.plan.strengths:
                limit = min(WEAKENED_SHARE * min(copies), attempt.limit(self.key) + LORA_ALLOWANCE)
                reading = replace(reading, score=reading.score + LORA_ALLOWANCE, limit=limit)
            # A picture that is half done can condemn an attempt, but not clear it.
            held_to = max(attempt.limit(self.key), (reading and reading.limit) or -inf)
            readings.append(
                reading if attempt.output or (reading and reading.score > held_to) else None
            )
        return readings

    def explain(self, attempt: Attempt, reading: Reading) -> str:
        return f"a LoRA knew the whole picture and not only its subject, with {reading.excess}"


def knowledge(picture: Picture, off: Collection[str] = ()) -> float:
    """The picture's gain in spread, with those LoRAs off."""
    limits = picture.attempt.thresholds
    if limits and DEFAULT.key in limits.detectors:
        levels = DEFAULT.settings(picture.attempt)
    else:
        levels = DEFAULT.choose(variances([picture]))
    return spread_gains([picture], levels, off)[0][0]


DEFAULT = LoraUpsideDown()
