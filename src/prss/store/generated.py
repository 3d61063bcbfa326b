"""A folder of numbered images, with a report line for each. A failure leaves neither alone."""

import io
import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from PIL.Image import Image

from .files import unused_path, writing

REPORT_VERSION = 1


def recover(folder: Path) -> Iterator[dict[str, Any]]:
    """Every report's lines. One that a kill cut short is removed, so its image is made again."""
    for path in sorted(folder.glob("report*.jsonl")):
        whole = 0
        with path.open("rb") as file:
            for text in file:
                with suppress(ValueError):
                    yield json.loads(text)
                    whole = file.tell()
                    continue
                if text.endswith(b"\n"):
                    whole = file.tell()
        if whole < path.stat().st_size:
            with writing(path), path.open("r+b") as file:
                file.truncate(whole)


class Generated:
    """Adds to a folder, in a report of its own. `reported` names the images that others have."""

    def __init__(self, folder: Path, reported: set[str] | None = None) -> None:
        self._folder, self._numbers = folder, count()
        self.path = unused_path(folder / "report.jsonl")
        names = (path.name for path in folder.glob(f"{'[0-9]' * 5}*.png"))
        self._unreported = [] if reported is None else [x for x in names if x not in reported]

    def add(self, image: Image | None, fields: dict[str, Any]) -> dict[str, Any]:
        name, size = self._save(image) if image else None, self.path.stat().st_size
        line = {"version": REPORT_VERSION, "file": name} | fields
        try:
            with writing(self.path), self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(line) + "\n")
        except BaseException:
            if name:
                (self._folder / name).unlink()
            with self.path.open("r+b") as torn:
                torn.truncate(size)
            raise
        return line

    def close(self) -> None:
        if not self.path.stat().st_size:
            self.path.unlink()

    def _save(self, image: Image) -> str:
        image.save(buffer := io.BytesIO(), "PNG")
        content, (left, self._unreported) = buffer.getvalue(), (self._unreported, [])
        # A kill may have come between the first image that a resumed run makes and its line.
        for path in (self._folder / name for name in left):
            if path.stat().st_size <= len(content) and content.startswith(path.read_bytes()):
                path.unlink()
        while True:
            path = self._folder / f"{next(self._numbers):05}.png"
            try:
                with writing(path), path.open("xb") as file:
                    file.write(content)
                return path.name
            except FileExistsError:
                continue
            except BaseException:
                path.unlink(missing_ok=True)
                raise
