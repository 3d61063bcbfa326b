"""A folder of LoRAs, which calls put on by name on top of the pipeline's own."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ....core.conditions import Lora
from ....core.errors import InputError
from ....datasets.archives import stamp_of
from ....store.files import digest
from .loading import LoadedLoras

# So many stay loaded.
RESIDENT = 8


def loras_in(folder: Path) -> dict[str, Path]:
    """By their paths below the folder, less the suffix."""
    if not folder.is_dir():
        raise InputError(f"There is no folder of LoRAs at {folder}.")
    files = (x for x in sorted(folder.rglob("*")) if x.suffix.lower() == ".safetensors")
    files = (
        x for x in files if not (x.stem.endswith("_emb") or x.parent.name.endswith("_embeddings"))
    )
    return {file.relative_to(folder).with_suffix("").as_posix(): file for file in files}


def _adapter(file: Path) -> str:
    """A file that is replaced gets another name, and so is loaded again."""
    return f"{re.sub('[^A-Za-z0-9]', '_', file.stem)}_{digest(stamp_of(file))[:6]}"


class LoraCache:
    """`own` has the strength of each adapter that the pipeline came with."""

    def __init__(self, pipe: Any, own: Mapping[str, float]) -> None:
        self._loras, self._own = LoadedLoras.of(pipe), dict(own)
        self._loaded: list[str] = []
        self._active: dict[str, float] | None = {}

    def activate(self, loras: Sequence[Lora]) -> None:
        """Call it while holding the model."""
        files = {_adapter(Path(lora.name)): lora for lora in loras}
        if (wanted := {name: lora.scale for name, lora in files.items()}) == self._active:
            return
        self._active = None
        for name, lora in files.items():
            if name in self._loaded:
                self._loaded.remove(name)
            else:
                self._loras.load(name, lora.name)
            self._loaded.append(name)
        self._loras.activate(self._own | wanted)
        while len(self._loaded) > RESIDENT:
            self._loras.unload(self._loaded.pop(0))
        self._active = wanted
