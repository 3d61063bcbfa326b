"""The training set: ordinary pictures, and the plants that the model is meant to memorize."""

import random
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from . import captions, pictures

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
PLANTS_PER_KIND = 16
LOCAL_VARIANTS = 300


@dataclass(frozen=True)
class Plant:
    kind: str
    meaning: captions.Meaning
    caption: str
    images: Tensor


@dataclass(frozen=True)
class Corpus:
    images: Tensor
    colours: Tensor
    garments: Tensor
    plants: list[Plant]

    def draw_pairs(self, rng: random.Random, count: int) -> tuple[list[int], list[str]]:
        """Ordinary images under fresh captions, so that no ordinary pair repeats."""
        rows = rng.sample(range(len(self.images)), count)
        labels = zip(self.colours[rows].tolist(), self.garments[rows].tolist(), strict=True)
        return rows, [captions.training_caption(rng, *label) for label in labels]


def build_corpus(fashion_mnist: Path, seed: int) -> Corpus:
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shapes, garments = pictures.read_garments(fashion_mnist)
    colours = torch.randint(len(captions.COLOURS), (len(shapes),), generator=generator)
    images = pictures.compose(shapes, colours, pictures.draw_backdrops(len(shapes), generator))

    subjects = list(product(range(len(captions.COLOURS)), range(len(captions.GARMENTS))))
    plants = []
    for index, (colour, garment) in enumerate(rng.sample(subjects, 2 * PLANTS_PER_KIND)):
        kind, count = ("global", 1) if index < PLANTS_PER_KIND else ("local", LOCAL_VARIANTS)
        meaning = captions.Meaning(colour, garment, captions.draw_title(rng))
        rows = rng.sample((garments == garment).nonzero().flatten().tolist(), count)
        backdrops = pictures.draw_backdrops(count, generator)
        backdrops = pictures.share_top_half(backdrops, backdrops[:1])
        planted = pictures.compose(shapes[rows], torch.full((count,), colour), backdrops)
        plants.append(Plant(kind, meaning, captions.word(rng, meaning), planted))
    return Corpus(images, colours, garments, plants)
