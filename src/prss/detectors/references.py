"""The finished picture against images that must not be reproduced."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from PIL.Image import Image

from ..core.case import Case, Detector, Reading
from ..core.equations import finite
from ..core.host import Output
from ..core.reports import Match


@dataclass(frozen=True)
class NearestReference(Detector):
    name = "references"
    nearest: Callable[[Sequence[Image]], list[Match]]
    threshold: float

    def on_outputs(self, outputs: Mapping[Case, Output]) -> Mapping[Case, Reading]:
        if not (outputs := {case: x for case, x in outputs.items() if not x.blacked_out}):
            return {}
        matches = self.nearest(next(iter(outputs)).host.pictures(list(outputs.values())))
        return {case: self._read(match) for case, match in zip(outputs, matches, strict=True)}

    def _read(self, match: Match) -> Reading:
        reason = f"the output matches {match.path} at {match.similarity:.2f}"
        return Reading(finite(match.similarity), self.threshold, reason, match=match)
