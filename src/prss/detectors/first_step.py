"""The paper's trigger: the first-step signal of the user's prompt is above the flag."""

from ..core.case import Case, Detector, Reading
from ..core.frame import Frame
from ..core.plan import STOCK


class FirstStep(Detector):
    name = "first step"

    def on_frame(self, case: Case, frame: Frame) -> Reading | None:
        # The mask is known only once an unguarded run has ended.
        if case.plan is not STOCK or (case.signal.masked and case.first.mask is None):
            return None
        score, flag = case.score(), case.limits.flag
        reason = f"first-step signal {score:.3g} is above {flag:.3g}"
        return Reading(score, flag, reason, among=case.limits.scores)
