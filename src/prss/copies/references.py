"""Images that must not be reproduced, embedded once and kept in an index."""

import json
import logging
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..core.errors import InputError
from ..core.reports import Match
from ..io.files import digest, replacing
from ..io.images import UnreadableImage, image_files, read_image
from ..io.pretrained import cache_folder
from ..io.progress import batched, track
from .descriptors import DEFAULT_DESCRIPTOR, Descriptor

INDEX_VERSION = "1"
SHARD = 512
BATCH = 32

logger = logging.getLogger("prss")


def _stamp(path: Path) -> str:
    """Changes whenever the file does."""
    try:
        status = path.stat()
    except OSError:
        return f"missing {path}"
    return f"{status.st_size} {status.st_mtime_ns} {path.absolute()}"


class References:
    """The images below a folder, or the listed files. Only new or changed ones are embedded.

    `unreadable` names each file that was skipped, with the cause.
    """

    def __init__(
        self,
        images: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        descriptor: str | Descriptor = DEFAULT_DESCRIPTOR,
        *,
        weights: str | None = None,
        threshold: float | None = None,
        index: str | os.PathLike[str] | None = None,
    ) -> None:
        if isinstance(descriptor, str):
            descriptor = Descriptor(descriptor, weights, threshold)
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
        source = _stamp(weights_file) if weights_file.is_file() else descriptor.weights
        parent = Path(index) if index else cache_folder("indexes") / digest(home.absolute())[:16]
        self._folder = parent / f"{descriptor.name}-{digest(source)[:12]}"
        self.unreadable: list[str] = []

        stamps = {_stamp(file): file for file in files}
        found = {stamp: row for stamp, row in self._stored() if stamp in stamps}
        missing = [(stamp, file) for stamp, file in stamps.items() if stamp not in found]
        for shard in batched(track(missing, "Indexing images", len(missing)), SHARD):
            found |= self._embed_and_store(shard)
        if not found:
            raise InputError(f"{home} holds no readable JPEG, PNG or WebP image.")
        self.paths = [file for stamp, file in stamps.items() if stamp in found]
        self.embeddings = torch.stack([found[stamp] for stamp in stamps if stamp in found])
        self.identity: Any = [descriptor.identity, digest(list(stamps))]

    def _stored(self) -> Iterator[tuple[str, Tensor]]:
        for shard in sorted(self._folder.glob("*.safetensors")):
            try:
                with safe_open(shard, "pt") as file:
                    if (metadata := file.metadata())["version"] == INDEX_VERSION:
                        stamps = json.loads(metadata["stamps"])
                        yield from zip(stamps, file.get_tensor("embeddings"), strict=True)
            except SafetensorError:
                logger.warning("Part of the index is damaged and will be made again: %s", shard)
                shard.unlink()

    def _embed_and_store(self, files: list[tuple[str, Path]]) -> dict[str, Tensor]:
        embedded: dict[str, Tensor] = {}
        for batch in batched(self._prepared(files), BATCH):
            stamps, pixels = zip(*batch, strict=True)
            embedded.update(zip(stamps, self.descriptor.embed_prepared(pixels), strict=True))
        if embedded:
            metadata = {"version": INDEX_VERSION, "stamps": json.dumps(list(embedded))}
            with replacing(self._folder / f"{uuid.uuid4().hex}.safetensors") as scratch:
                save_file({"embeddings": torch.stack(list(embedded.values()))}, scratch, metadata)
        return embedded

    def _prepared(self, files: list[tuple[str, Path]]) -> Iterator[tuple[str, Tensor]]:
        for stamp, file in files:
            try:
                yield stamp, self.descriptor.prepare(read_image(file))
            except UnreadableImage as error:
                logger.warning("Skipped %s", error)
                self.unreadable.append(str(error))

    def nearest(self, images: Sequence[Image]) -> list[Match]:
        similarities, rows = (self.descriptor.embed(images) @ self.embeddings.T).max(1)
        pairs = zip(rows.tolist(), similarities.tolist(), strict=True)
        return [Match(str(self.paths[row]), similarity) for row, similarity in pairs]
