"""AdamW inside a call that runs without gradients."""

from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from ..core.equations import finite
from ..core.errors import UnsupportedError, first_line
from ..core.frame import Frame

T = TypeVar("T")


def gradients_of(loss: Tensor, inputs: list[Tensor]) -> tuple[Tensor, ...]:
    """Unlike backward(), this leaves no .grad on the user's weights."""
    try:
        return torch.autograd.grad(loss, inputs)
    except RuntimeError as error:
        if "memory" in str(error):
            raise
        raise UnsupportedError(
            f"The denoiser gives no gradients, as some quantised ones don't: {first_line(error)}"
        ) from error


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
                (point.grad,) = gradients_of(loss, [point])
                point.grad[:, :frozen] = 0
                optimizer.step()


def until(
    points: Iterator[tuple[T, float]], target: float, updates: int, frame: Frame, name: Hashable
) -> tuple[int, T, float]:
    """The first point at or below `target`, or else the last: its index, value and loss.

    The frame remembers the descent by `name`, so that a sweep seldom has to repeat it.
    """
    visited: list[tuple[T, float, set[Hashable]]] = frame.descents.setdefault(name, [])
    if len(visited) <= updates and all(loss > target for _, loss, _ in visited):
        visited.clear()
        earlier = set(frame.asked)
        for point, loss in points:
            visited.append((point, loss, frame.asked - earlier))
            earlier |= frame.asked
            if loss <= target:
                break
    index = next((at for at, (_, loss, _) in enumerate(visited) if loss <= target), updates)
    frame.asked.update(*(rows for _, _, rows in visited[: index + 1]))
    return index, *visited[index][:2]
