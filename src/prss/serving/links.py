"""Pictures that wait to be fetched by URL, in the cache, where every replica finds them."""

import re
import secrets
import time
from contextlib import suppress

from ..runtime.pretrained import cache_folder
from ..store.files import replacing

LIFETIME_SECONDS = 3600
SWEEP_SECONDS = 60
_NAME = re.compile(r"[0-9a-f]{32}\.(png|jpeg|webp)")


class Links:
    def __init__(self) -> None:
        self._folder, self._swept = cache_folder("links"), 0.0

    def store(self, content: bytes, kind: str) -> str:
        """A name that can't be guessed, since the link itself is the permission."""
        self.sweep()
        with replacing(path := self._folder / f"{secrets.token_hex(16)}.{kind}") as scratch:
            scratch.write_bytes(content)
        return path.name

    def fetch(self, name: str) -> bytes | None:
        path = self._folder / name
        with suppress(FileNotFoundError):
            if _NAME.fullmatch(name) and time.time() - path.stat().st_mtime < LIFETIME_SECONDS:
                return path.read_bytes()
        return None

    def sweep(self) -> None:
        if (now := time.time()) - self._swept < SWEEP_SECONDS:
            return
        self._swept = now
        for path in self._folder.glob("*"):
            with suppress(OSError):
                if now - path.stat().st_mtime > LIFETIME_SECONDS:
                    path.unlink()
