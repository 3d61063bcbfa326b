"""The picture against images that must not be reproduced."""

from collections.abc import Sequence

import torch

from ..core.attempt import Attempt, Reading, ReferenceSet
from ..core.detector import Detector
from ..core.equations import finite

# Of the threshold's distance from the nearer end of the scale.
MARGIN = 0.25
# A run is looked at before its end only if there are steps enough to be worth saving.
FEWEST_STEPS = 8


def is_halfway(attempt: Attempt) -> bool:
    """Whether this step's predicted picture is worth a look that might save the rest of the run."""
    if not (frame := attempt.frame) or frame.x0 is None or not attempt.can_retry:
        return False
    return len(frame.timesteps) >= FEWEST_STEPS and len(frame.before) == len(frame.timesteps) // 2


class NearestReference(Detector):
    name = "references"
    calibrated = False

    def applies(self, attempt: Attempt) -> bool:
        return attempt.output is not None and not attempt.output.blacked_out

    def read(self, attempts: Sequence[Attempt]) -> Sequence[Reading | None]:
        lead = attempts[0]
        assert lead.references is not None
        if lead.output:
            pictures = lead.host.pictures(lead.request, [x.output for x in attempts if x.output])
        else:
            latents = torch.cat([x.latent for x in attempts if x.latent is not None])
            pictures = lead.host.decode(lead.request, latents)
        if not (seen := [picture for picture in pictures if picture]):
            return [None] * len(attempts)
        limit, retry_limit = self.limits(lead, lead.references)
        readings = (
            Reading(finite(x.similarity), None, limit, retry_limit, match=x)
            for x in lead.references.nearest(seen)
        )
        # A picture that is half done can condemn an attempt, but not clear it.
        held_to = retry_limit if lead.is_retry else limit
        return [x if lead.output or x.score > held_to else None for x in readings]

    def limits(self, attempt: Attempt, references: ReferenceSet) -> tuple[float, float]:
        """For the unguarded run, and for a retry. A close image is flagged, as a copy is."""
        return references.close_threshold, references.close_threshold

    def explain(self, attempt: Attempt, reading: Reading) -> str:
        assert reading.match is not None
        what = "the output" if attempt.output else "the predicted picture"
        how = "is close to" if reading.match.verdict == "close" else "matches"
        return f"{what} {how} {reading.match.path} with a similarity of {reading.score:.2f}"


class EarlyReference(NearestReference):
    """Also drops a plain copy halfway, and holds retries to a margin."""

    def applies(self, attempt: Attempt) -> bool:
        return is_halfway(attempt) or super().applies(attempt)

    def limits(self, attempt: Attempt, references: ReferenceSet) -> tuple[float, float]:
        threshold, close = references.threshold, references.close_threshold
        margin = MARGIN * min(abs(threshold), 1 - abs(threshold))
        if attempt.output:
            return close, min(close, threshold - margin)
        return threshold + margin, threshold
