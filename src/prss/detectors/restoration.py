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
    """By cell: how far two restorations, from opposite noise, lie from the picture and apart."""

    error: Tensor
    spread: Tensor


def _cells(squares: Tensor, request: Request) -> Tensor:
    means = planes(squares, request.conditions).mean((0, 1))
    return adaptive_avg_pool2d(means[None].cpu(), GRID)[0] + _TINY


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
            differences = pair - picture.latent, pair.diff(dim=0)
            memo[key] = Misfit(*(_cells(each.square(), request) for each in differences))
    return [memo[key] for memo, key in slots]


def gains(ours: Tensor, theirs: Tensor) -> Tensor:
    """The log of how many times smaller our misfit is, around each cell, best first."""
    ratios = nearby((theirs / ours).log()[None])
    return ratios.flatten().sort(descending=True).values
