"""How well a model restores a finished picture from noise, place by place.

This asks nothing about how the picture was made, so it holds for any sampler and guidance.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from ..core.frame import Prompt
from ..core.host import Host, Request
from ..core.latents import GRID, nearby, planes
from ..core.randomness import seed_for, seeded

# The noise's share of the mix: enough to hide a picture's texture, and to hide all but its layout.
LIGHT, HEAVY = 0.2, 0.7
_TINY = 1e-12


class Picture(NamedTuple):
    """A latent that image number `image` of a request came to, and the prompt to restore it by."""

    image: int
    latent: Tensor
    prompt: Prompt


class Misfit(NamedTuple):
    """By cell: how far two restorations, from opposite noise, lie from the picture and apart.

    `unlikeness` is the error that no change of contrast and mean colour would remove, and
    `overdrive` how many times their contrast the picture has.
    """

    error: Tensor
    spread: Tensor
    unlikeness: Tensor
    overdrive: float


def _cells(differences: Tensor) -> Tensor:
    return adaptive_avg_pool2d(differences.square().mean((0, 1))[None].cpu(), GRID)[0] + _TINY


def _misfit(picture: Tensor, pair: Tensor) -> Misfit:
    ours, theirs = (each - each.mean((2, 3), keepdim=True) for each in (picture, pair))
    energies = theirs.square().sum((1, 2, 3), keepdim=True) + _TINY
    fitted = theirs * (theirs * ours).sum((1, 2, 3), keepdim=True) / energies
    error, spread, unlikeness = map(_cells, (pair - picture, pair.diff(dim=0), fitted - ours))
    return Misfit(error, spread, unlikeness, float(ours.norm() / energies.sqrt().mean()))


def misfits(
    host: Host,
    request: Request,
    pictures: Sequence[Picture],
    level: float,
    adapter: str | None = None,
) -> list[Misfit]:
    """Two denoiser rows each, paid for once. The denoiser has `adapter` and no other LoRA."""
    slots = [(request.first[x.image].memo, (x.latent, x.prompt, level, adapter)) for x in pictures]
    missing = [
        (x, *slot) for x, slot in zip(pictures, slots, strict=True) if slot[1] not in slot[0]
    ]
    if missing:
        like, (generator,) = pictures[0].latent, seeded([seed_for("restoration", level)])
        noise = torch.randn(like.shape, generator=generator).to(like)
        rows = [(*picture, sign * noise) for picture, _, _ in missing for sign in (1, -1)]
        restored = host.restore(request, rows, level, adapter).split(2)
        for (picture, memo, key), pair in zip(missing, restored, strict=True):
            memo[key] = _misfit(*(planes(x, request.conditions) for x in (picture.latent, pair)))
    return [memo[key] for memo, key in slots]


def gains(ours: Tensor, theirs: Tensor) -> Tensor:
    """The log of how many times smaller our misfit is, around each cell, best first."""
    ratios = nearby((theirs / ours).log()[None])
    return ratios.flatten().sort(descending=True).values
