"""SPELL's trigger: the predicted picture has come within a reference's shield."""

from ..core.case import Case, Detector, Reading
from ..core.errors import UnsupportedError
from ..core.frame import Frame
from ..core.plan import STOCK
from ..core.shields import MAX_ENCODED, intrusions, shielded


class Shield(Detector):
    name = "shield"

    def on_frame(self, case: Case, frame: Frame) -> Reading | None:
        if case.plan is not STOCK:
            return None
        if frame.x0 is None or (shields := shielded(case, frame.x0)) is None:
            raise UnsupportedError(
                f"The method spell needs at most {MAX_ENCODED} references, and a pipeline that "
                "draws pixels or has an AutoencoderKL which is not offloaded."
            )
        depth = intrusions(frame.x0, shields).max().item()
        return Reading(depth, 0, f"step {len(frame.before) + 1} came within a reference's shield")
