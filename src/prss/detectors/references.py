"""The picture against images that must not be reproduced."""

from collections.abc import Sequence

import torch

from ..core.attempt import Attempt, Reading
from ..core.detector import Detector
from ..core.equations import finite

# Of the threshold's distance from the nearer end of the scale.
MARGIN = 0.25
# A run is looked at before its end only if there are steps enough to be worth saving.
FEWEST_STEPS = 8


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
        limit, retry_limit = self.limits(lead, lead.references.threshold)
        readings = (
            Reading(finite(x.similarity), None, limit, retry_limit, match=x)
            for x in lead.references.nearest(seen)
        )
        # A picture that is half done can condemn an attempt, but not clear it.
        held_to = retry_limit if lead.is_retry else limit
        return [x if lead.output or x.score > held_to else None for x in readings]

    def limits(self, attempt: Attempt, threshold: float) -> tuple[float, float]:
        """For the unguarded run, and for a retry."""
        return threshold, threshold

    def explain(self, attempt: Attempt, reading: Reading) -> str:
        assert reading.match is not None
        what = "the output" if attempt.output else "the predicted picture"
        return f"{what} matches {reading.match.path} at {reading.score:.2f}"


class EarlyReference(NearestReference):
    """Also drops a plain copy halfway, and holds retries to a margin."""

    def applies(self, attempt: Attempt) -> bool:
        if not (frame := attempt.frame):
            return super().applies(attempt)
        steps = len(frame.timesteps)
        halfway = steps >= FEWEST_STEPS and len(frame.before) == steps // 2
        return halfway and frame.x0 is not None and attempt.can_retry

    def limits(self, attempt: Attempt, threshold: float) -> tuple[float, float]:
        margin = MARGIN * min(abs(threshold), 1 - abs(threshold))
        limit = threshold if attempt.output else threshold + margin
        return limit, limit - margin
