"""A folder of LoRAs, which calls put on by name on top of the pipeline's own."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...core.conditions import Lora
from ...core.errors import InputError, UnsupportedError
from ...datasets.archives import stamp_of
from ...store.files import digest
from .loading import load_lora

# So many stay loaded.
RESIDENT = 8


def loras_in(folder: Path) -> dict[str, Path]:
    """By their paths below the folder, less the suffix."""
    if not folder.is_dir():
        raise InputError(f"There is no folder of LoRAs at {folder}.")
    files = (x for x in sorted(folder.rglob("*")) if x.suffix.lower() == ".safetensors")
    return {file.relative_to(folder).with_suffix("").as_posix(): file for file in files}


def _adapter(file: Path) -> str:
    """A file that is replaced gets another name, and so is loaded again."""
    return f"{re.sub('[^A-Za-z0-9]', '_', file.stem)}_{digest(stamp_of(file))[:6]}"


class LoraCache:
    """`own` has the strength of each adapter that the pipeline came with."""

    def __init__(self, pipe: Any, own: Mapping[str, float]) -> None:
        if not hasattr(pipe, "load_lora_weights"):
            raise UnsupportedError(f"{type(pipe).__name__} takes no LoRA.")
        self._pipe, self._own = pipe, dict(own)
        self._loaded: list[str] = []
        self._active: dict[str, float] | None = {}

    def activate(self, loras: Sequence[Lora]) -> None:
        """Call it while holding the model."""
        files = {_adapter(Path(lora.name)): lora for lora in loras}
        if (wanted := {name: lora.scale for name, lora in files.items()}) == self._active:
            return
        self._active = None
        for name, lora in files.items():
            self._load(name, lora.name)
        while len(self._loaded) > RESIDENT:
            self._pipe.delete_adapters(self._loaded.pop(0))
        if active := self._own | wanted:
            self._pipe.enable_lora()
            self._pipe.set_adapters(list(active), list(active.values()))
        elif self._loaded:
            self._pipe.disable_lora()
        self._active = wanted

    def _load(self, name: str, file: str) -> None:
        if name in self._loaded:
            self._loaded.remove(name)
        else:
            try:
                load_lora(self._pipe, name, file)
            except Exception:
                # Half of it may have gone in.
                with suppress(Exception):
                    self._pipe.delete_adapters(name)
                raise
        self._loaded.append(name)
