"""SPELL's trigger: the predicted picture has come within a reference's shield."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..core.attempt import Attempt, Reading, Rejection
from ..core.detector import Detector
from ..core.errors import UnsupportedError

# So many references are encoded whole. Of more, only those that were matched.
MAX_ENCODED = 64
# SPELL's radius, as a share of a picture's own contrast. From 1, it would shield the mean picture.
RADIUS = 0.8


def shielded(attempt: Attempt, like: Tensor, rejected: Iterable[Rejection] = ()) -> Tensor | None:
    """The references as latents, where the host can encode them."""
    paths, request = attempt.references.paths if attempt.references else [], attempt.request
    if len(paths) > MAX_ENCODED:
        paths = [each.reading.match.path for each in rejected if each.reading.match]
    if not (key := tuple(dict.fromkeys(map(str, paths)))):
        return None
    if key not in request.encoded_pictures:
        request.encoded_pictures[key] = attempt.host.latents_of(request, key, like)
    return request.encoded_pictures[key]


def _centred(latents: Tensor) -> Tensor:
    """Each less its mean colour, as a vector."""
    places = (1,) if latents.ndim == 3 else (2, 3)
    return (latents - latents.mean(places, keepdim=True)).flatten(1)


def intrusions(x0: Tensor, shields: Tensor) -> Tensor:
    """For each shield, how many times further away `x0` would have to be to leave it, less 1."""
    distances = (x0 - shields).flatten(1).norm(dim=1).clamp(min=torch.finfo(x0.dtype).eps)
    ratios: Tensor = RADIUS * _centred(shields).norm(dim=1) / distances
    return (ratios - 1).relu()


class Shield(Detector):
    name = "shield"
    calibrated = False

    def applies(self, attempt: Attempt) -> bool:
        return attempt.frame is not None and not attempt.is_retry

    def read(self, attempts: Sequence[Attempt]) -> Sequence[Reading]:
        return [Reading(self._depth(attempt), limit=0) for attempt in attempts]

    def _depth(self, attempt: Attempt) -> float:
        if (x0 := attempt.latent) is None or (shields := shielded(attempt, x0)) is None:
            raise UnsupportedError(
                f"The method spell needs at most {MAX_ENCODED} references, and a pipeline that "
                "draws pixels or has an AutoencoderKL which is not offloaded."
            )
        return intrusions(x0, shields).max().item()

    def explain(self, attempt: Attempt, reading: Reading) -> str:
        return f"step {len(attempt.trace)} came within a reference's shield"
