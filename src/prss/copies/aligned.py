"""The descriptor `aligned`: a shortlist by a global embedding, then a check of the patches."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy.fft import dct
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize, pad

from ..runtime.pretrained import load_pretrained
from .alignment import Alignment, Patches, align, promise
from .descriptors import IMAGENET, Descriptor, Search
from .index import Index

# Later layers say what a thing is, and not how it looks.
LAYERS = 5
PATCH = 14
# References are stored at the first size. The second lets a picture match part of one.
SIDES = (16, 12)
MAX_ASPECT = 4
# Each stored patch is so many signs.
BITS = 224
# The standard deviation of pixels, from 0 to 1, above which a patch counts in full.
FULL_DETAIL = 0.03
SHORTLIST = 96
VERIFIED = 12
WHITENED = 256


@cache
def _rotation(width: int) -> Tensor:
    """Spreads every channel over all the bits. It is fixed, since indexes depend on it."""
    return torch.from_numpy(dct(np.eye(width), norm="ortho")[:, :BITS]).float()


class Aligned(Descriptor):
    enough_pixels = 2 * SIDES[0] * PATCH

    @cached_property
    def network(self) -> Any:
        from transformers import Dinov2Model

        return load_pretrained(Dinov2Model, self.weights, num_hidden_layers=LAYERS).to(self.device)

    def prepare(self, image: Image.Image, side: int = SIDES[0]) -> Tensor:
        """With about `side` squared patches, in the picture's own proportions."""
        stretch = min(max(image.width / image.height, 1 / MAX_ASPECT), MAX_ASPECT) ** 0.5
        columns = round(side * stretch)
        rows = min(round(side / stretch), side**2 // columns)
        resized = image.resize((columns * PATCH, rows * PATCH), Image.Resampling.BICUBIC)
        return torch.from_numpy(np.array(resized)).permute(2, 0, 1) / 255

    @torch.no_grad()
    def _look(self, pixels: Tensor) -> tuple[Tensor, list[Patches]]:
        """Global embeddings and patches, for a batch of one shape."""
        mean, std = (torch.tensor(values)[:, None, None] for values in IMAGENET)
        states = self.network(((pixels - mean) / std).to(self.device), output_hidden_states=True)
        tokens = states.hidden_states[LAYERS][:, 1:].float().cpu()
        spread, centre = (x.squeeze(1) for x in torch.std_mean(tokens, 1, keepdim=True))
        spread = spread.clamp(min=1e-6)
        # The picture's own mean and spread are its colour and style, which a redrawing changes.
        tokens = (tokens - centre[:, None]) / spread[:, None] @ _rotation(tokens.shape[-1])
        halved = avg_pool2d(pixels, 2)
        variance = avg_pool2d(halved**2, PATCH // 2) - avg_pool2d(halved, PATCH // 2) ** 2
        # A plain background matches any other, so it hardly counts.
        detail = (variance.clamp(min=0).mean(1).sqrt() / FULL_DETAIL).clamp(1 / 255, 1)
        grid = detail.shape[1], detail.shape[2]
        pairs = zip(normalize(tokens, dim=-1), detail.flatten(1), strict=True)
        logs = spread.log()
        embeddings = torch.cat([normalize(logs - logs.mean(1, keepdim=True)), normalize(centre)], 1)
        return normalize(embeddings), [Patches(own, grid, weights) for own, weights in pairs]

    def describe_batch(self, pixels: Tensor) -> dict[str, Tensor]:
        embeddings, patches = self._look(pixels)
        spare = SIDES[0] ** 2 - len(patches[0].tokens)
        signs = np.packbits(torch.stack([each.tokens > 0 for each in patches]).numpy(), axis=-1)
        return {
            "embeddings": embeddings.half(),
            "signs": pad(torch.from_numpy(signs), (0, 0, 0, spare)),
            "detail": pad(
                torch.stack([255 * x.detail for x in patches]).round().byte(), (0, spare)
            ),
            "grid": torch.tensor([each.grid for each in patches], dtype=torch.uint8),
        }

    def views(self, image: Image.Image) -> tuple[Tensor, list[Patches]]:
        """The picture at each size, as it is and mirrored."""
        embeddings, views = [], []
        for pixels in (self.prepare(image.convert("RGB"), side) for side in SIDES):
            own, (plain, mirrored) = self._look(torch.stack([pixels, pixels.flip(2)]))
            embeddings.append(own)
            views += [plain, Patches(mirrored.tokens, mirrored.grid, mirrored.detail, True)]
        return torch.cat(embeddings), views

    def search(self, index: Index) -> "AlignedSearch":
        return AlignedSearch(self, index)


def _unpacked(stored: Mapping[str, Tensor]) -> tuple[Tensor, list[Patches]]:
    """Stored rows' tokens, with zeros past each one's end, and each one's patches."""
    signs = torch.from_numpy(np.unpackbits(stored["signs"].numpy(), axis=-1))
    tokens = (2 * signs.float() - 1) / BITS**0.5
    patches = []
    for own, (rows, columns), detail in zip(
        tokens, stored["grid"].tolist(), stored["detail"], strict=True
    ):
        own[rows * columns :] = 0
        patches.append(
            Patches(own[: rows * columns], (rows, columns), detail[: rows * columns] / 255)
        )
    return tokens, patches


class AlignedSearch(Search):
    def __init__(self, descriptor: Aligned, index: Index) -> None:
        super().__init__(descriptor, index)
        self._aligned = descriptor

    @cached_property
    def _whitening(self) -> tuple[Tensor, Tensor]:
        """Fitted to the references, so that what they all share doesn't fill the shortlist."""
        sample = self._index.embeddings[:: max(1, len(self._index) // 10_000)].float()
        variances, axes = torch.linalg.eigh(torch.cov(sample.T, correction=0))
        variances, axes = variances[-WHITENED:], axes[:, -WHITENED:]
        # With few references, the smallest variances are chance.
        floor = variances.mean() * WHITENED / len(sample) + 1e-12
        return sample.mean(0), axes / (variances.clamp(min=0) + floor).sqrt()

    def _whitened(self, embeddings: Tensor) -> Tensor:
        centre, axes = self._whitening
        return normalize((embeddings.float() - centre) @ axes)

    @cached_property
    def keys(self) -> Tensor:
        return torch.cat([self._whitened(part) for part in self._index.embeddings.split(8192)])

    @property
    def least_duplicate_cosine(self) -> float:
        return -1.0 if len(self._index) <= SHORTLIST else 0.5

    def shortlist(self, embeddings: Tensor, rows: Sequence[int] | None = None) -> list[int]:
        if len(rows := range(len(self._index)) if rows is None else rows) <= SHORTLIST:
            return list(rows)
        keys = self.keys if len(rows) == len(self._index) else self.keys[list(rows)]
        cosines = (self._whitened(embeddings) @ keys.T).amax(0)
        return [rows[at] for at in cosines.topk(SHORTLIST).indices.tolist()]

    def best(self, image: Image.Image, rows: Sequence[int] | None = None) -> tuple[int, Alignment]:
        embeddings, views = self._aligned.views(image)
        rows = self.shortlist(embeddings, rows)
        tokens, references = _unpacked(self._index.take(rows))
        promises = torch.stack([promise(view, tokens) for view in views]).flatten()
        ranked = promises.topk(min(VERIFIED, len(promises))).indices.tolist()
        pairs = (divmod(at, len(rows)) for at in ranked)
        found = [(rows[at], align(views[view], references[at])) for view, at in pairs]
        return max(found, key=lambda each: each[1].score)

    def nearest(
        self, images: Sequence[Image.Image], rows: Sequence[int] | None = None
    ) -> list[tuple[int, float]]:
        return [(row, found.score) for row, found in (self.best(x, rows) for x in images)]

    def regions(self, image: Image.Image, row: int) -> tuple[Tensor, Tensor]:
        found = self.best(image, [row])[1]
        return found.region, found.reference_region

    def similarities(self, row: int, others: Sequence[int]) -> Iterable[float]:
        _, (own, *rest) = _unpacked(self._index.take([row, *others]))
        return (1.0 if own.tokens.equal(x.tokens) else align(own, x).score for x in rest)
