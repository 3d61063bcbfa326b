"""Which files among the references are pictures. One that might hold any is never passed over."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ..core.errors import InputError, first_line
from ..store.files import replacing
from . import archives
from .images import is_image, pages_of, walk
from .inventory import CACHES, CAPTIONS

# What lies beside the pictures of a training set.
_BESIDE = {*CAPTIONS, ".json", ".jsonl", ".csv", ".tsv", ".toml", ".yaml", ".yml", ".md", ".log"}
_NOTES = {"readme", "license", "licence", "notice"}
# Where references go that were lifted on purpose.
LIFTED = ".lifted"


def _may_be_a_picture(path: Path) -> bool:
    if path.name.startswith(".") or path.name.lower() in _NOTES:
        return False
    return is_image(path) if path.suffix.lower() in CACHES else path.suffix.lower() not in _BESIDE


def _unpacked(files: Iterable[Path], causes: dict[Path, str]) -> Iterator[Path]:
    for path in files:
        if not (archives.is_bundle(path) and path.is_file()):
            yield path
            continue
        try:
            yield from (x for x in archives.members(path) if _may_be_a_picture(x))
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
    below = (x for x in walk(folder, locked) if _may_be_a_picture(x)) if folder else ()
    files = list(dict.fromkeys(_unpacked([*below, *listed], causes)))
    scans = (x for x in files if x.suffix.lower() in (".tif", ".tiff") and pages_of(x) > 1)
    return files, causes | dict.fromkeys(scans, "it has several pages, and only one is read")


def check_still_there(folder: Path, files: Iterable[Path], record: Path) -> None:
    """A lost mount leaves an empty folder, so `record` remembers those that have held pictures."""
    held: set[str] = set()
    with suppress(FileNotFoundError, NotADirectoryError):
        held.update(json.loads(record.read_bytes()))
    parents = {x.relative_to(folder) for x in {y.parent for y in files} if x.is_relative_to(folder)}
    now = {os.fspath(x) for parent in parents for x in (parent, *parent.parents)}
    for place in (folder / name for name in sorted(held - now)):
        if place.is_dir() and not any(place.rglob(LIFTED)):
            raise InputError(
                f"{place} held references, and now has none. If it was a mount, mount it again. "
                f"To go on without them, put an empty folder named {LIFTED} in it."
            )
    if now != held:
        with suppress(OSError), replacing(record) as scratch:
            scratch.write_text(json.dumps(sorted(now)), "utf-8")
