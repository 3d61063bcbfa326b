"""Images that must not be reproduced, described once and kept in an index."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from ..core.errors import InputError
from ..core.reports import Match
from ..io.archives import stamp_of
from ..io.files import digest
from ..io.images import UnreadableImage, image_files, readings_of
from ..io.pretrained import cache_folder
from ..io.progress import batched
from .aligned import Aligned
from .descriptors import ALIGNED, SSCD, Descriptor
from .index import Index, Shard

BATCH = 32
TWOFOLD = "has_two_readings"

logger = logging.getLogger("prss")


def descriptor_named(
    name: str | None,
    weights: str | None = None,
    threshold: float | None = None,
    device: str | torch.device | None = None,
) -> Descriptor:
    """With no name it is `aligned`, but weights or a threshold alone are SSCD's."""
    name = name or (ALIGNED if weights is None and threshold is None else SSCD)
    return (Aligned if name == ALIGNED else Descriptor)(name, weights, threshold, device)


class References:
    """The images below a folder, or the listed files. Only new or changed ones are described."""

    def __init__(
        self,
        images: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        descriptor: str | Descriptor | None = None,
        *,
        weights: str | None = None,
        threshold: float | None = None,
        index: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(descriptor, Descriptor):
            descriptor = descriptor_named(descriptor, weights, threshold)
        elif weights is not None or threshold is not None:
            descriptor = descriptor.with_settings(weights, threshold)
        self.descriptor, self.threshold = descriptor, descriptor.threshold
        if isinstance(images, str | os.PathLike):
            if not (home := Path(images)).is_dir():
                raise InputError(f"There is no folder of reference images at {home}.")
            files = list(image_files(home))
        else:
            files = list(dict.fromkeys(map(Path, images)))
            home = Path(os.path.commonpath([file.absolute() for file in files] or [Path()]))
        weights_file = Path(descriptor.weights)
        source = stamp_of(weights_file) if weights_file.is_file() else descriptor.weights
        parent = Path(index) if index else cache_folder("indexes") / digest(home.absolute())[:16]
        self.causes: dict[Path, str] = {}
        folder = parent / f"{descriptor.name}-{digest(source)[:12]}"
        self._index = Index(folder, files, partial(self._describe, 0))
        if not len(self._index):
            cause = f" The first failure: {self.unreadable[0]}" if self.unreadable else ""
            raise InputError(f"{home} holds no readable image.{cause}")
        self.paths, self.search = self._index.paths, descriptor.search(self._index)
        # A model may have learned a picture as it is stored, and not as it is shown.
        stored = Index(folder / "stored", self._index.marked(TWOFOLD), partial(self._describe, -1))
        self._readings = [(self.paths, self.search)]
        self._readings += [(stored.paths, descriptor.search(stored))] if len(stored) else []
        self.identity: Any = [descriptor.identity, digest(list(self._index.stamps.values()))]

    @property
    def unreadable(self) -> list[str]:
        """Each file that was skipped, with the cause."""
        return [f"{file}: {cause}" for file, cause in self.causes.items()]

    @property
    def embeddings(self) -> Tensor:
        return self._index.embeddings

    def _describe(self, reading: int, files: list[Path]) -> tuple[list[Path], Shard]:
        read: list[Path] = []
        parts = []
        for batch in batched(self._prepared(reading, files), BATCH):
            paths, pixels, twofold = zip(*batch, strict=True)
            read += paths
            parts.append(self.descriptor.describe(pixels) | {TWOFOLD: torch.tensor(twofold)})
        names = parts[0] if parts else ()
        return read, {name: torch.cat([part[name] for part in parts]) for name in names}

    def _prepared(self, reading: int, files: list[Path]) -> Iterator[tuple[Path, Tensor, bool]]:
        for file in files:
            try:
                readings = readings_of(file, self.descriptor.enough_pixels)
                yield file, self.descriptor.prepare(readings[reading]), len(readings) > 1
            except UnreadableImage as error:
                logger.warning("Skipped %s", error)
                self.causes[file] = str(error).removeprefix(f"{file}: ")

    def nearest(self, images: Sequence[Image]) -> list[Match]:
        found = [
            [Match(str(paths[row]), similarity) for row, similarity in search.nearest(images)]
            for paths, search in (self._readings if images else ())
        ]
        return [max(own, key=lambda match: match.similarity) for own in zip(*found, strict=True)]

    def compare(self, image: Image, path: Path) -> tuple[Image, tuple[Tensor, Tensor] | None]:
        """A reference as `image` matches it best, and the parts of each that match, if known."""
        own = [(search, paths.index(path)) for paths, search in self._readings if path in paths]
        similarities = [search.nearest([image], [row])[0][1] for search, row in own]
        search, row = own[best := similarities.index(max(similarities))]
        return readings_of(path, 512)[best], search.regions(image, row)
