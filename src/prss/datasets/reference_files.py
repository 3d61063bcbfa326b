"""Which files among the references are pictures. One that might hold any is never passed over."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ..core.errors import InputError, first_line
from ..store.files import replacing
from . import archives
from .images import walk
from .inventory import CACHES, CAPTIONS, is_hidden

# What lies beside the pictures of a training set.
_BESIDE = {*CAPTIONS, *CACHES, ".json", ".jsonl", ".csv", ".tsv", ".toml", ".yaml", ".yml", ".md"}
_NOTES = {"readme", "license", "licence", "notice", "thumbs.db"}


def _may_be_a_picture(path: Path, root: Path) -> bool:
    return not (
        is_hidden(path, root) or path.suffix.lower() in _BESIDE or path.name.lower() in _NOTES
    )


def _unpacked(files: Iterable[Path], causes: dict[Path, str]) -> Iterator[Path]:
    for path in files:
        if not (archives.is_bundle(path) and path.is_file()):
            yield path
            continue
        try:
            yield from (x for x in archives.members(path) if _may_be_a_picture(x, path))
        except archives.DAMAGED as error:
            causes[path] = first_line(error)


def reference_files(
    folder: Path | None, listed: Iterable[Path]
) -> tuple[list[Path], dict[Path, str]]:
    """Those below `folder` and the `listed` ones, with archives opened; and what won't open."""
    causes: dict[Path, str] = {}

    def locked(error: OSError) -> None:
        causes[Path(error.filename)] = f"the folder can't be listed: {error.strerror}"

    if folder and not folder.is_dir():
        raise InputError(f"There is no folder of reference images at {folder}.")
    below = (x for x in walk(folder, locked) if _may_be_a_picture(x, folder)) if folder else ()
    return list(dict.fromkeys(_unpacked([*below, *listed], causes))), causes


def check_still_there(folder: Path, files: Iterable[Path], record: Path) -> None:
    """A lost mount leaves an empty folder, so `record` remembers those that have held pictures."""
    held: set[str] = set()
    with suppress(FileNotFoundError, NotADirectoryError):
        held.update(json.loads(record.read_bytes()))
    for place in (folder / name for name in sorted(held)):
        if place.is_dir() and not any(place.iterdir()):
            raise InputError(
                f"{place} held references, and is now empty. If it was a mount, mount it again. "
                "To go on without them, put an empty file named .lifted in it."
            )
    parents = {x.relative_to(folder) for x in {y.parent for y in files} if x.is_relative_to(folder)}
    now = {os.fspath(x) for parent in parents for x in (parent, *parent.parents)}
    if now != held:
        with suppress(OSError), replacing(record) as scratch:
            scratch.write_text(json.dumps(sorted(now)), "utf-8")
