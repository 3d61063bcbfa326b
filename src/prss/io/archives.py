"""Files inside files. `shard.tar/1.jpg` is a member, and `train.parquet/7-dog.png` a row."""

import io
import tarfile
import threading
import zipfile
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

from .tables import column_key, columnar_rows

BUNDLES = (".tar", ".tar.gz", ".tgz", ".zip")
COLUMNAR = (".parquet", ".arrow")
# What reading a damaged one raises.
DAMAGED = (OSError, EOFError, KeyError, ValueError, tarfile.TarError, zipfile.BadZipFile)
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
    """A bundle, and its files by name. Nothing is ever extracted."""
    archive: Any
    if path.suffix.lower() == ".zip":
        archive = zipfile.ZipFile(path)
        files = [(x.filename, x) for x in archive.infolist() if not x.is_dir()]
    else:
        archive = tarfile.open(path)  # noqa: SIM115
        files = [(x.name, x) for x in archive if not x.isdir()]
        archive.fileobj.seek(archive.offset)
        # tarfile takes a cut between two members for the end.
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it is cut short")
    return archive, {PurePosixPath(name.lstrip("/")).as_posix(): entry for name, entry in files}


def members(path: Path) -> list[Path]:
    with _LOCK:
        return [path / name for name in sorted(_opened(path, stamp_of(path))[1])]


def embedded_picture(row: dict[str, Any]) -> bytes | None:
    """The bytes of a table row's picture, as `datasets` and img2dataset store them."""
    cells = {column_key(k): v.get("bytes") if isinstance(v, dict) else v for k, v in row.items()}
    pictures = {name: cell for name, cell in cells.items() if isinstance(cell, bytes)}
    plain = [name for name in pictures if not any(x in name for x in ("mask", "cond", "control"))]
    return next((pictures[name] for name in (*_PICTURE_COLUMNS, *plain) if name in pictures), None)


class _Cursor:
    """Rows are read in order, so going on from the last one is quick."""

    def __init__(self, path: Path) -> None:
        self._path, self._next = path, 0
        self._rows: Iterator[dict[str, Any]] | None = None

    def row(self, number: int) -> dict[str, Any]:
        if self._rows is None or not self._next <= number < self._next + 256:
            self._rows, self._next = columnar_rows(self._path, number), number
        for row in self._rows:
            self._next += 1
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
            row = _cursor(holder, stamp_of(holder)).row(int(name.partition("-")[0]))
            return io.BytesIO(embedded_picture(row) or b"")
        archive, files = _opened(holder, stamp_of(holder))
        opener = archive.open if isinstance(archive, zipfile.ZipFile) else archive.extractfile
        with opener(files[name]) as file:
            return io.BytesIO(file.read())
