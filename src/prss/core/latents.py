"""Latents as planes, whether or not the model packs them into tokens."""

import math

from torch import Tensor
from torch.nn.functional import avg_pool2d, pixel_shuffle, pixel_unshuffle

from .conditions import Conditions

# Pictures of any size are judged on a grid of so many cells a side.
GRID = 8
UPSIDE_DOWN, MIRRORED = (-2,), (-1,)
# A packed latent has a token for each square of so many cells a side.
PATCH = 2


def planes(latents: Tensor, size: Conditions) -> Tensor:
    """(images, channels, rows, columns). A packed latent has a token for each patch, row by row."""
    if latents.ndim == 4:
        return latents
    tokens = latents.shape[1]
    rows = max(round(math.sqrt(tokens * size.height / size.width)), 1)
    unpacked: Tensor = latents.mT.unflatten(2, (1 if tokens % rows else rows, -1))
    return unpacked


def packed_like(unpacked: Tensor, like: Tensor) -> Tensor:
    return unpacked if like.ndim == 4 else unpacked.flatten(2).mT


def flipped(latents: Tensor, axes: tuple[int, ...], size: Conditions) -> Tensor:
    """On these axes of the picture. A token's own cells are flipped too."""
    if latents.ndim == 4 or not axes:
        return latents.flip(axes)
    patch = 1 if latents.shape[-1] % PATCH**2 else PATCH
    whole = pixel_shuffle(planes(latents, size), patch)
    return packed_like(pixel_unshuffle(whole.flip(axes), patch), latents)


def nearby(values: Tensor) -> Tensor:
    """The mean of the three by three cells of the grid around each place."""
    reach = max(min(values.shape[-2:]) // GRID, 1)
    return avg_pool2d(values, 2 * reach + 1, 1, reach, count_include_pad=False)
