"""Stored formats: written whole or not at all, and read only at a known version."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

from ..core.errors import InputError, first_line


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """A full disk's error names no file by itself."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


@contextmanager
def replacing(path: Path, folder: Path | None = None) -> Iterator[Path]:
    """A scratch path, beside `path` or in `folder`, that takes its place after the block."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = (folder or path.parent) / f".{path.name}.{uuid.uuid4().hex}.partial"
    try:
        with writing(path):
            yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def content_digest(value: Any) -> str:
    """Like `digest`, but tensors and pictures count by all their values, and not by their `str`."""

    def content(each: Any) -> Any:
        import numpy as np

        if hasattr(each, "detach"):
            each = each.detach().cpu().double()
        elif hasattr(each, "getpalette"):
            each = each.convert("RGBA")
        elif not isinstance(each, np.ndarray):
            # diffusers' callbacks have a config. Any other object is known by its address.
            return [type(each).__name__, getattr(each, "config", None) or repr(each)]
        array = np.asarray(each)
        return [array.shape, hashlib.sha256(array.tobytes()).hexdigest()]

    return hashlib.sha256(json.dumps(value, sort_keys=True, default=content).encode()).hexdigest()


def sampled_digest(path: Path) -> str:
    """Of the size and the end of a file, or of each in a folder. Weights differ throughout."""

    def sample(file: Path) -> list[Any]:
        with file.open("rb") as opened:
            opened.seek(max((size := file.stat().st_size) - 2**20, 0))
            return [size, hashlib.sha256(opened.read()).hexdigest()]

    return digest([sample(x) for x in sorted([path, *path.glob("*")]) if x.is_file()])


def relative(path: Path, root: Path) -> str:
    return Path(os.path.relpath(path, root)).as_posix()


def portable(value: Any) -> Any:
    """With each absolute path cut to its last name, so that it holds on another machine."""
    if isinstance(value, dict):
        return {name: portable(item) for name, item in value.items()}
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value


def unused_path(path: Path) -> Path:
    """Claims the first free one of `path`, name-2, name-3 and so on, as an empty file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    names = chain([path], (path.with_stem(f"{path.stem}-{number}") for number in count(2)))
    while True:
        with suppress(FileExistsError):
            (claimed := next(names)).touch(exist_ok=False)
            return claimed


def write_document(
    path: Path, kind: str, version: int, content: dict[str, Any], indent: int | None = None
) -> None:
    document = {"format": f"prss-{kind}", "version": version, **content}
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(document, indent=indent, allow_nan=False) + "\n", "utf-8")


def read_document(path: Path, kind: str, version: int) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Can't read the {kind} file {path}: {first_line(error)}") from error
    if not isinstance(document, dict) or document.pop("format", None) != f"prss-{kind}":
        raise InputError(f'{path} is not a {kind} file: it lacks "format": "prss-{kind}".')
    if (found := document.pop("version", None)) not in range(1, version + 1):
        raise InputError(
            f"{path} has format version {found}, and this prss reads up to version {version}. "
            "Upgrade prss."
        )
    return document
