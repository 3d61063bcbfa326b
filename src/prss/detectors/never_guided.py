"""Delayed guidance can wait for ever, and then draws something that nobody asked for."""

from collections.abc import Sequence

from ..core.attempt import Attempt, Reading
from ..core.detector import Detector


class NeverGuided(Detector):
    name = "never guided"
    calibrated = False

    def applies(self, attempt: Attempt) -> bool:
        return bool((frame := attempt.frame) and frame.is_last and not frame.step.guided)

    def read(self, attempts: Sequence[Attempt]) -> Sequence[Reading]:
        return [Reading(1, limit=0)] * len(attempts)

    def explain(self, attempt: Attempt, reading: Reading) -> str:
        return "m had no local minimum, so the prompt was never applied"
