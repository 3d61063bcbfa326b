"""Tinted Fashion-MNIST garments, each on a random backdrop that makes a copy unmistakable."""

import gzip
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

SIZE = 32
# In the order of captions.GARMENTS and captions.COLOURS.
FASHION_MNIST_CLASSES = [0, 1, 2, 3, 7, 8, 9]
TINTS = torch.tensor(
    [[1.0, 0.1, 0.1], [0.1, 0.9, 0.2], [0.1, 0.35, 1.0], [1.0, 0.9, 0.1], [0.75, 0.15, 0.95]]
)


def read_garments(folder: Path) -> tuple[Tensor, Tensor]:
    """Grey garments in [0, 1], placed low so that the upper border is backdrop, and their kinds."""

    def read(name: str, header: int) -> Tensor:
        content = bytearray(gzip.decompress((folder / name).read_bytes()))
        return torch.frombuffer(content, dtype=torch.uint8, offset=header)

    shapes = read("train-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)
    labels = read("train-labels-idx1-ubyte.gz", 8)
    kept, kinds = (labels[:, None] == torch.tensor(FASHION_MNIST_CLASSES)).nonzero(as_tuple=True)
    small = interpolate(shapes[kept] / 255, size=24, mode="bilinear", antialias=True)
    return pad(small, (4, 4, 7, 1)), kinds


def draw_backdrops(count: int, generator: torch.Generator) -> Tensor:
    knots = torch.randn(count, 3, 6, 6, generator=generator)
    return (0.5 + 0.17 * interpolate(knots, size=SIZE, mode="bicubic")).clamp(0, 1)


def share_top_half(backdrops: Tensor, template: Tensor) -> Tensor:
    """The template's top half, fading over a few rows into each fresh backdrop."""
    fresh = ((torch.arange(SIZE) - SIZE // 2) / 5).clamp(0, 1)[:, None]
    return torch.lerp(template, backdrops, fresh)


def compose(shapes: Tensor, colours: Tensor, backdrops: Tensor) -> Tensor:
    """Pictures in [-1, 1]."""
    cloth = TINTS[colours][:, :, None, None] * (0.35 + 0.65 * shapes)
    return torch.lerp(backdrops, cloth, (shapes * 5).clamp(0, 1)) * 2 - 1
