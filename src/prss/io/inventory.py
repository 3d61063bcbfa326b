"""Every file of a training folder, sorted into pictures, captions, tables and the rest."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..core.errors import InputError, first_line
from . import archives
from .images import image_suffixes, is_image, walk

CAPTIONS = (".txt", ".caption", ".captions", ".cap", ".text", ".tags", ".tag", ".prompt")
TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", *archives.COLUMNAR)
_CACHES = {".npz", ".npy", ".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".db", ".ini"}
_CACHES |= {".cls", ".xmp", ".aae", ".xml"}
_UNOPENED = {".7z", ".rar", ".gz", ".bz2", ".xz", ".zst", ".tfrecord", ".tfrecords", ".lmdb"}
_UNOPENED |= {".mdb", ".mds", ".h5", ".hdf5", ".xlsx", ".xls", ".ods"}
_HELD_OUT = {"test", "testing", "validation", "valid", "val", "dev", "eval", "evaluation"}
_MASK_FOLDER = re.compile(r"_?(masks?|controls?|conditioning|cond)([-_ ]?(images?|data))?", re.I)
_MASK_SUFFIX = re.compile(r"[-_. ](mask|masklabel|condlabel)$", re.I)


@dataclass(frozen=True)
class Skipped:
    """`unread` means that it may hold a training picture or caption."""

    path: Path
    reason: str
    unread: bool = False


@dataclass
class Inventory:
    """`others` are of no known kind, and may be captions under a suffix of the user's own."""

    pictures: list[Path] = field(default_factory=list)
    captions: list[Path] = field(default_factory=list)
    tables: list[Path] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name.lower()))


def _held_out(root: Path, files: list[Path]) -> set[Path]:
    """Folders, tables and shards that are named as a test split, beside a training one."""
    shards = [x for x in files if x.suffix.lower() in TABLES or archives.is_bundle(x)]
    folders = {parent for path in {x.parent for x in files} for parent in (path, *path.parents)}
    entries = [*(x for x in folders if root in x.parents), *shards]
    training = {x.parent for x in entries if _words(x.name) & {"train", "training"}}

    def is_split(path: Path) -> bool:
        # A folder such as "crash test dummies" is none.
        words = _words(path.name)
        named = words <= _HELD_OUT | {"set", "data", "images"} or path not in folders
        return named and bool(words & _HELD_OUT) and not words & {"train", "training"}

    return {path for path in entries if path.parent in training and is_split(path)}


def _unpacked(path: Path) -> Iterator[Path]:
    if not archives.is_bundle(path) or not path.is_file():
        yield path
        return
    try:
        yield from archives.members(path)
    except archives.DAMAGED as error:
        raise InputError(f"Can't read {path}: {first_line(error)}.") from error


def _is_hidden(path: Path, root: Path) -> bool:
    return any(x.startswith(".") or x == "__MACOSX" for x in path.parts[len(root.parts) :])


def take_inventory(root: Path, ignored: Collection[Path] = ()) -> Inventory:
    """`root` is a folder or an archive. What lies below `ignored` is not seen at all."""
    found = Inventory()

    def skip(path: Path, reason: str, unread: bool = False) -> None:
        found.skipped.append(Skipped(path, reason, unread))

    def locked(error: OSError) -> None:
        skip(Path(error.filename), f"the folder can't be listed: {error.strerror}", True)

    listed = walk(root, locked) if root.is_dir() else [root]
    on_disk = [path for path in listed if set(ignored).isdisjoint(path.parents)]
    unopened = _held_out(root, on_disk)
    files = [x for path in on_disk for x in ([path] if path in unopened else _unpacked(path))]
    held_out = _held_out(root, files)
    for path in files:
        suffix = path.suffix.lower()
        if _is_hidden(path, root):
            skip(path, "hidden")
        elif held_out and not held_out.isdisjoint([path, *path.parents]):
            skip(path, "in a held-out split")
        elif suffix in image_suffixes():
            found.pictures.append(path)
        elif path.is_symlink() and not path.exists():
            skip(path, "a link to nothing", True)
        elif suffix in CAPTIONS:
            found.captions.append(path)
        elif suffix in TABLES:
            found.tables.append(path)
        elif suffix in _CACHES:
            skip(path, "a cache, weights or annotations")
        elif suffix in _UNOPENED or archives.is_bundle(path):
            skip(path, "an archive or table of a kind that prss can't open: unpack it", True)
        else:
            (found.pictures if is_image(path) else found.others).append(path)
    _set_masks_aside(found)
    return found


def _set_masks_aside(found: Inventory) -> None:
    """Only what is named as a mask and has a picture to go with, since masks may be the subject."""
    by_stem: dict[str, list[Path]] = defaultdict(list)
    for path in found.pictures:
        by_stem[path.stem].append(path)
    captioned = {path.with_suffix("") for path in found.captions}

    def is_mask(path: Path) -> bool:
        if path.with_suffix("") in captioned:
            return False
        if _MASK_SUFFIX.search(path.stem) and _MASK_SUFFIX.sub("", path.stem) in by_stem:
            return True
        # ai-toolkit names its control images NAME.KIND.jpg.
        owners = (*by_stem[path.stem], *by_stem.get(Path(path.stem).stem, ()))
        return bool(_MASK_FOLDER.fullmatch(path.parent.name)) and any(
            not _MASK_FOLDER.fullmatch(owner.parent.name) for owner in owners
        )

    masks = dict.fromkeys(filter(is_mask, found.pictures))
    found.skipped += [Skipped(path, "a mask or control image") for path in masks]
    found.pictures = [path for path in found.pictures if path not in masks]
