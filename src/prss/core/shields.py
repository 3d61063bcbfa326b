"""The latents that an image must keep away from."""

import torch
from torch import Tensor

from .case import Case

# So many references are encoded whole. Of more, only those that were matched.
MAX_ENCODED = 64
# SPELL's radius, as a share of a picture's own contrast. From 1, it would shield the mean picture.
RADIUS = 0.8


def shielded(case: Case, like: Tensor) -> Tensor | None:
    """The references as latents, where the host can encode them."""
    if case.references is None:
        return None
    paths = case.known.paths
    if len(paths) > MAX_ENCODED:
        readings = (each for attempt in case.readings for each in attempt.values())
        paths = [each.match.path for each in readings if each.match and each.objects]
    if not (key := tuple(dict.fromkeys(map(str, paths)))):
        return None
    if key not in (memo := case.request.first[0].memo):
        memo[key] = case.host.latents_of(case.request, key, like)
    latents: Tensor | None = memo[key]
    return latents


def _centred(latents: Tensor) -> Tensor:
    """Each less its mean colour, as a vector."""
    places = (1,) if latents.ndim == 3 else (2, 3)
    return (latents - latents.mean(places, keepdim=True)).flatten(1)


def intrusions(x0: Tensor, shields: Tensor) -> Tensor:
    """For each shield, how many times further away `x0` would have to be to leave it, less 1."""
    distances = (x0 - shields).flatten(1).norm(dim=1).clamp(min=torch.finfo(x0.dtype).eps)
    ratios: Tensor = RADIUS * _centred(shields).norm(dim=1) / distances
    return (ratios - 1).relu()
