"""How a model restores a finished picture from noise, place by place.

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

# The noise's share of the mix: from what hides a picture's texture to what leaves only its layout.
LIGHT, MIDDLE, HEAVY = 0.2, 0.5, 0.7
TINY = 1e-12


class Picture(NamedTuple):
    """A latent that image number `image` of a request came to, and the prompt to restore it by."""

    image: int
    latent: Tensor
    prompt: Prompt


def restorations(
    host: Host,
    request: Request,
    pictures: Sequence[Picture],
    level: float,
    adapter: str | None = None,
    signs: Sequence[int] = (1, -1),
) -> list[Tensor]:
    """For each picture, as planes: its x0 from one noise, and from the opposite noise.

    Each is a denoiser row, paid for once. The denoiser has `adapter` and no other LoRA.
    """
    wanted = [(picture, sign, level, adapter) for picture in pictures for sign in signs]
    for key in wanted:
        request.first[key[0].image].asked.add(key)
    if missing := [key for key in wanted if key not in request.first[key[0].image].memo]:
        like, (generator,) = pictures[0].latent, seeded([seed_for("restoration", level)])
        noise = torch.randn(like.shape, generator=generator).to(like)
        rows = [(*picture, sign * noise) for picture, sign, _, _ in missing]
        restored = planes(host.restore(request, rows, level, adapter), request.conditions)
        for key, row in zip(missing, restored, strict=True):
            request.first[key[0].image].memo[key] = row
    memos = (request.first[picture.image].memo for picture in pictures)
    return [
        torch.stack([memo[picture, sign, level, adapter] for sign in signs])
        for picture, memo in zip(pictures, memos, strict=True)
    ]


def cells(differences: Tensor) -> Tensor:
    """Their mean square in each cell of the grid."""
    return adaptive_avg_pool2d(differences.square().mean((0, 1))[None].cpu(), GRID)[0] + TINY


def gains(ours: Tensor, theirs: Tensor) -> Tensor:
    """The log of how many times smaller our differences are, around each cell, best first."""
    ratios = nearby((cells(theirs) / cells(ours)).log()[None])
    return ratios.flatten().sort(descending=True).values
