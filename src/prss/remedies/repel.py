"""Steering each step's x0 away from pictures that must not come back."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..core.case import Case
from ..core.plan import Plan
from ..core.shields import centred, intrusions, shielded


def spell(case: Case) -> Iterator[Plan]:
    """Sparse Repellency (Kirchhof et al., ICML 2025): push x0 to the edge of each shield."""
    shields = shielded(case, case.drawn[-1])
    assert shields is not None

    def steer(x0: Tensor) -> Tensor:
        return x0 + torch.einsum("k,k...->...", intrusions(x0, shields), x0 - shields)

    yield Plan("spell", steer=steer)


def away(case: Case, kept: float) -> Callable[[Tensor], Tensor] | None:
    """From the references, or else from what the rejected attempts drew."""
    if not case.drawn:
        return None
    shields = shielded(case, case.drawn[-1])
    avoided = torch.cat(case.drawn) if shields is None else shields
    # What they share, such as a fine-tune's subject, is what was asked for.
    own = centred(
        avoided - avoided.mean(0) if shields is not None and len(avoided) > 2 else avoided
    )
    origin = avoided.flatten(1) - own
    lengths = own.square().sum(1).clamp(min=1e-12)

    def steer(x0: Tensor) -> Tensor:
        shares = ((x0.flatten(1) - origin) * own).sum(1) / lengths
        share, nearest = shares.max(0)
        return x0 - ((share - kept).relu() * own[nearest]).view_as(x0)

    return steer
