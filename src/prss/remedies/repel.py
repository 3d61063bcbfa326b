"""Steering each step's x0 away from pictures that must not come back."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..core.attempt import Attempt, History
from ..core.latents import nearby, packed_like, planes
from ..core.plan import Plan
from ..detectors.shield import intrusions, shielded


def spell(attempt: Attempt, history: History) -> Iterator[Plan]:
    """Sparse Repellency (Kirchhof et al., ICML 2025): push x0 to the edge of each shield."""
    like = history.rejected[-1].latent
    shields = None if like is None else shielded(attempt, like)
    assert shields is not None

    def steer(x0: Tensor) -> Tensor:
        return x0 + torch.einsum("k,k...->...", intrusions(x0, shields), x0 - shields)

    yield Plan("spell", steer=steer)


def away(attempt: Attempt, history: History, kept: float) -> Callable[[Tensor], Tensor] | None:
    """Cuts the nearest reference's detail to a share of `kept`, wherever x0 has more of it.

    The coarse layout stays, since that is mostly what the prompt asked for. Where the references
    can't be encoded, what the rejected attempts drew stands for them.
    """
    if not (drawn := [each.latent for each in history.rejected if each.latent is not None]):
        return None
    shields, size = shielded(attempt, drawn[-1], history.rejected), attempt.request.conditions

    def detail(latents: Tensor) -> Tensor:
        return (whole := planes(latents, size)) - nearby(whole)

    avoided = detail(torch.cat(drawn) if shields is None else shields)
    energies = avoided.square().sum(1, keepdim=True) + torch.finfo(avoided.dtype).eps

    def steer(x0: Tensor) -> Tensor:
        overlaps = (detail(x0) * avoided).sum(1, keepdim=True)
        nearest = (overlaps.sum((1, 2, 3)) / energies.sum((1, 2, 3))).argmax()[None]
        shares = nearby(overlaps[nearest]) / nearby(energies[nearest])
        return x0 - packed_like((shares - kept).relu() * avoided[nearest], x0)

    return steer
