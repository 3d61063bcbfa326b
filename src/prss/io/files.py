"""Stored formats: written whole or not at all, and read only at a known version."""

import hashlib
import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

from ..core.errors import InputError, first_line


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path that takes the place of `path` once the block has finished."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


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
    if (found := document.pop("version", None)) != version:
        raise InputError(
            f"{path} has format version {found}, and this prss reads version {version}. "
            "Upgrade prss."
        )
    return document
