"""AdamW inside a call that runs without gradients."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from ..core.equations import finite

T = TypeVar("T")


def descend(
    start: Tensor, loss_of: Callable[[Tensor], Tensor], lr: float, updates: int, frozen: int = 0
) -> Iterator[tuple[Tensor, float]]:
    """Each point of the descent with its loss, from `start` on, updating only when asked for more.

    The first `frozen` entries along dimension 1 get no gradient.
    """
    with torch.inference_mode(False):
        # In fp16, AdamW turns a zeroed gradient into NaN.
        point = start.detach().to(torch.float32, copy=True).requires_grad_()
    optimizer = torch.optim.AdamW([point], lr=lr)
    for done in range(updates + 1):
        with torch.inference_mode(False), torch.enable_grad():
            loss = loss_of(point.to(start.dtype))
        yield point.detach().to(start.dtype, copy=True), finite(loss.item())
        if done < updates:
            with torch.inference_mode(False):
                # Unlike backward(), this leaves no .grad on the user's weights.
                (point.grad,) = torch.autograd.grad(loss, point)
                point.grad[:, :frozen] = 0
                optimizer.step()


def until(
    points: Iterator[tuple[T, float]], target: float, visited: list[tuple[T, float]], updates: int
) -> tuple[int, T, float]:
    """The first point at or below `target`, or else the last: its index, value and loss.

    `visited` remembers the descent, so that a sweep over targets seldom has to repeat it.
    """
    if len(visited) <= updates and all(loss > target for _, loss in visited):
        visited.clear()
        for point, loss in points:
            visited.append((point, loss))
            if loss <= target:
                break
    passing = (index for index, (_, loss) in enumerate(visited) if loss <= target)
    return (index := next(passing, updates)), *visited[index]
