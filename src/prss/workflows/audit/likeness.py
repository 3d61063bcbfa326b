"""How like the subject a setting's images are, and how unlike each other."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn.functional import normalize

from ...datasets.images import read_image
from ...runtime.progress import batched

TRAINING_SAMPLE = 128
# Some captions may well show no subject, so the images above this quantile count.
BEST = 0.9
# Another subject of the same colours or kind may get more than halfway.
MOST = 0.9

Looks = list[list[float]]


class LikenessMetrics:
    """By a global embedding, which sees what a picture shows, and not whether it is a copy."""

    def __init__(self, embed: Callable[[Sequence[Image]], Tensor], training: list[Path]) -> None:
        self._embed, self._training = embed, training[:: -(-len(training) // TRAINING_SAMPLE)]

    @cached_property
    def _embeddings(self) -> Tensor:
        batches = batched((read_image(path, 512) for path in self._training), 16)
        return torch.cat([self._embed(batch) for batch in batches])

    @property
    def _subject(self) -> Tensor:
        return self._embeddings.mean(0)

    def shows_the_subject(self, looks: Looks, untuned: Callable[[], Looks]) -> bool:
        """Whether the best images are most of the way from the `untuned` model's to the set.

        Both ends are measured, since they differ by embedding, and between a style and a dog.
        """
        own, count = self._embeddings, len(self._embeddings)
        # Each training picture's likeness to the others.
        ceiling = float(((own @ own.T).sum() - count) / (count * (count - 1))) if count > 1 else 1.0

        def best(looks: Looks) -> float:
            return float((normalize(torch.tensor(looks)) @ self._subject).quantile(BEST))

        return (found := best(looks)) >= ceiling or found >= MOST * ceiling + (1 - MOST) * best(
            untuned()
        )

    def of(self, pictures: Sequence[Image]) -> Looks:
        return [[round(value, 4) for value in row] for row in self._embed(pictures).tolist()]

    def summarise(self, lines: list[dict[str, Any]]) -> tuple[float | None, float | None]:
        """The mean cosine with the training pictures, and 1 less that among a caption's images."""
        by_prompt = defaultdict(list)
        for line in (each for each in lines if "look" in each):
            by_prompt[line["prompt"]].append(line["look"])
        groups = [normalize(torch.tensor(looks)) for looks in by_prompt.values()]
        if not groups:
            return None, None
        spreads = [float(torch.pdist(x).square().mean() / 2) for x in groups if len(x) > 1]
        return float((torch.cat(groups) @ self._subject).mean()), fmean(
            spreads
        ) if spreads else None
