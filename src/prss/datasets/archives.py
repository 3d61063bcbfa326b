"""Files inside files. `shard.tar/1.jpg` is a member, and `train.parquet/7-dog.png` a row."""

import gzip
import io
import shutil
import tarfile
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

from .tables import column_key, columnar_rows

BUNDLES = (".tar", ".tar.gz", ".tgz", ".zip")
COLUMNAR = (".parquet", ".arrow")
# What reading a damaged one raises.
DAMAGED = (
    OSError,
    EOFError,
    KeyError,
    ValueError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)
_PICTURE_COLUMNS = ("image", "img", "jpg", "png", "webp", "jpeg", "picture", "image_bytes")
# An open archive has one position.
_LOCK = threading.Lock()


def is_bundle(path: Path) -> bool:
    return path.name.lower().endswith(BUNDLES)


def _holder(path: Path) -> Path | None:
    holders = (x for x in path.parents if x.name.lower().endswith(BUNDLES + COLUMNAR))
    return next(filter(Path.is_file, holders), None)


def stamp_of(path: Path) -> str:
    """Changes whenever the file does."""
    try:
        status = (_holder(path) or path).stat()
    except OSError:
        return f"missing {path}"
    return f"{status.st_size} {status.st_mtime_ns} {path.absolute()}"


@lru_cache(2)
def _opened(path: Path, stamp: str) -> tuple[Any, dict[str, Any]]:
    """A bundle, and its files by name. No member is ever written under its own name."""
    archive: Any
    if path.suffix.lower() == ".zip":
        archive = zipfile.ZipFile(path)
        files = [(x.filename, x) for x in archive.infolist() if not x.is_dir()]
    else:
        plain = None
        if path.suffix.lower() != ".tar":
            # Each seek backwards in a gzip stream reads it again from its start.
            with gzip.open(path) as packed:
                shutil.copyfileobj(packed, plain := tempfile.TemporaryFile())  # noqa: SIM115
            plain.seek(0)
        archive = tarfile.open(path, fileobj=plain)  # noqa: SIM115
        files = [(x.name, x) for x in archive if not x.isdir()]
        archive.fileobj.seek(archive.offset)
        # tarfile takes a cut between two members for the end.
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it is cut short")
    return archive, {PurePosixPath(name.lstrip("/")).as_posix(): entry for name, entry in files}


def members(path: Path) -> list[Path]:
    with _LOCK:
        return [path / name for name in sorted(_opened(path, stamp_of(path))[1])]


def embedded_pictures(row: dict[str, Any]) -> list[bytes]:
    """A table row's pictures but for masks, as `datasets` and img2dataset store them."""
    cells = {column_key(name): cell for name, cell in row.items()}
    plain = [name for name in cells if not any(x in name for x in ("mask", "cond", "control"))]
    pictures: list[bytes] = []
    for name in dict.fromkeys(x for x in (*_PICTURE_COLUMNS, *plain) if x in cells):
        for cell in cells[name] if isinstance(cells[name], list) else [cells[name]]:
            if isinstance(cell, dict) and isinstance(cell.get("bytes"), bytes):
                pictures.append(cell["bytes"])
            # Bare bytes beside a picture are more often a hash or an embedding.
            elif isinstance(cell, bytes) and (name in _PICTURE_COLUMNS or not pictures):
                pictures.append(cell)
    return pictures


class _Cursor:
    """Rows are read in order, so going on from the last one is quick."""

    def __init__(self, path: Path) -> None:
        self._path, self._next = path, 0
        self._rows: Iterator[dict[str, Any]] | None = None
        self._last: dict[str, Any] = {}

    def row(self, number: int) -> dict[str, Any]:
        if self._rows and number == self._next - 1:
            return self._last
        if self._rows is None or not self._next <= number < self._next + 256:
            self._rows, self._next = columnar_rows(self._path, number), number
        for row in self._rows:
            self._next, self._last = self._next + 1, row
            if self._next > number:
                return row
        raise KeyError(f"it has no row {number}")


@lru_cache(2)
def _cursor(path: Path, stamp: str) -> _Cursor:
    return _Cursor(path)


def source_of(path: Path) -> Path | io.BytesIO:
    """What to open for `path`: itself, or its bytes if it lies inside another file."""
    if (holder := _holder(path)) is None:
        return path
    name = path.relative_to(holder).as_posix()
    with _LOCK:
        if not is_bundle(holder):
            number, _, later = name.partition("-")[0].partition(".")
            row = _cursor(holder, stamp_of(holder)).row(int(number))
            return io.BytesIO(embedded_pictures(row)[int(later or 0)])
        archive, files = _opened(holder, stamp_of(holder))
        opener = archive.open if isinstance(archive, zipfile.ZipFile) else archive.extractfile
        with opener(files[name]) as file:
            return io.BytesIO(file.read())
