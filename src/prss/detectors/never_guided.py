"""Delayed guidance can wait for ever, and then draws something that nobody asked for."""

from ..core.case import Case, Detector, Reading
from ..core.frame import Frame


class NeverGuided(Detector):
    name = "never guided"

    def on_frame(self, case: Case, frame: Frame) -> Reading | None:
        if frame.is_last and not frame.step.guided:
            return Reading(1, 0, "m had no local minimum, so the prompt was never applied")
        return None
