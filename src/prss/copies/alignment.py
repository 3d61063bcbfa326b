"""Whether two pictures' patches match under one shift and scale.

A new picture of a subject has patches like its photographs', but not in the same places.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

SCALES = 2 ** (torch.arange(-8, 9) / 8)
# Distances are in patches. A match is located between patches by a softmax over its neighbours.
SOFTNESS = 0.05
TOLERANCE = 0.55
REFITS = (1.3, 0.8)
FEWEST_TO_FIT = 9
# A plain picture has few patches to go by, so more of them must agree.
PLAIN_EXPONENT = 0.3


@dataclass(frozen=True)
class Patches:
    """A unit vector for each patch of a (rows, columns) `grid`, and its `detail` from 0 to 1."""

    tokens: Tensor
    grid: tuple[int, int]
    detail: Tensor
    mirrored: bool = False


@dataclass(frozen=True)
class Alignment:
    """`score` is about the share of the picture's detail that lies where the reference has it.

    The regions are grids, true where a patch takes part, for the picture and for the reference.
    """

    score: float
    region: Tensor
    reference_region: Tensor


@cache
def _centres(grid: tuple[int, int]) -> Tensor:
    rows, columns = (torch.arange(side) + 0.5 - side / 2 for side in grid)
    return torch.cartesian_prod(rows, columns)


def promise(picture: Patches, references: Tensor) -> Tensor:
    """For a stack of references' tokens, a quick guess at which deserve `align`."""
    similarities = picture.tokens @ references.mT
    best = similarities.amax(2)
    mutual = (similarities >= similarities.amax(1, keepdim=True)) & (
        similarities >= best[..., None]
    )
    return (mutual.any(2) * best * picture.detail).sum(1) / picture.detail.sum()


def _fit(here: Tensor, there: Tensor, trusted: Tensor) -> Tensor:
    """Where each patch would lie under the shift and scale that most trusted matches agree on."""
    shifts = there[trusted] - SCALES[:, None, None] * here[trusted]
    proposals = shifts[:, ::3]
    votes = (torch.cdist(shifts, proposals) <= 1).sum(1)
    scale, shift = divmod(int(votes.argmax()), votes.shape[1])
    expected = SCALES[scale] * here + proposals[scale, shift]
    for reach in REFITS:
        close = trusted & ((expected - there).norm(dim=1) <= reach)
        if close.sum() >= FEWEST_TO_FIT:
            # A line for each axis, since a copy may be stretched a little.
            x, y = here[close] - here[close].mean(0), there[close] - there[close].mean(0)
            slope = (x * y).sum(0) / (x * x).sum(0).clamp(min=1e-6)
            expected = slope * (here - here[close].mean(0)) + there[close].mean(0)
    return expected


def align(picture: Patches, reference: Patches) -> Alignment:
    here, places = _centres(picture.grid), _centres(reference.grid)
    similarities = picture.tokens @ reference.tokens.T
    nearest = similarities.argmax(1)
    around = torch.cdist(places[nearest], places) < 1.5
    there = (similarities / SOFTNESS).masked_fill(~around, -torch.inf).softmax(1) @ places
    # How far from each patch its match's own best match lies.
    round_trip = (here[similarities.argmax(0)[nearest]] - here).norm(dim=1)
    error = (_fit(here, there, round_trip == 0) - there).norm(dim=1)
    agreement = (round_trip < 1.2) * torch.exp(-((error / TOLERANCE) ** 4))
    share = (agreement * picture.detail).sum() / picture.detail.sum()
    score = float(share ** (picture.detail.mean().clamp(min=0.02) ** -PLAIN_EXPONENT))

    region, seen = (agreement > 0.5).view(picture.grid), torch.zeros(len(places), dtype=torch.bool)
    seen[nearest[agreement > 0.5]] = True
    return Alignment(
        score, region.flip(1) if picture.mirrored else region, seen.view(reference.grid)
    )
