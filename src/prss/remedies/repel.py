"""Steering each step's x0 away from pictures that must not come back."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..core.case import Case
from ..core.latents import nearby, packed_like, planes
from ..core.plan import Plan
from ..core.shields import intrusions, shielded


def spell(case: Case) -> Iterator[Plan]:
    """Sparse Repellency (Kirchhof et al., ICML 2025): push x0 to the edge of each shield."""
    shields = shielded(case, case.drawn[-1])
    assert shields is not None

    def steer(x0: Tensor) -> Tensor:
        return x0 + torch.einsum("k,k...->...", intrusions(x0, shields), x0 - shields)

    yield Plan("spell", steer=steer)


def away(case: Case, kept: float) -> Callable[[Tensor], Tensor] | None:
    """Cuts the nearest reference's detail to a share of `kept`, wherever x0 has more of it.

    The coarse layout stays, since that is mostly what the prompt asked for. Where the references
    can't be encoded, what the rejected attempts drew stands for them.
    """
    if not case.drawn:
        return None
    shields, size = shielded(case, case.drawn[-1]), case.request.conditions

    def detail(latents: Tensor) -> Tensor:
        return (whole := planes(latents, size)) - nearby(whole)

    avoided = detail(torch.cat(case.drawn) if shields is None else shields)
    energies = avoided.square().sum(1, keepdim=True) + torch.finfo(avoided.dtype).eps

    def steer(x0: Tensor) -> Tensor:
        overlaps = (detail(x0) * avoided).sum(1, keepdim=True)
        nearest = (overlaps.sum((1, 2, 3)) / energies.sum((1, 2, 3))).argmax()[None]
        shares = nearby(overlaps[nearest]) / nearby(energies[nearest])
        return x0 - packed_like((shares - kept).relu() * avoided[nearest], x0)

    return steer
