"""A table of captions, with the pictures that its rows name or hold."""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .archives import embedded_picture, source_of
from .labels import kind_of, labels_of
from .prompts import PROMPT_COLUMNS, check_cell
from .tables import NotATable, column_key, read_records

FILE_COLUMNS = (
    *("file_name", "filename", "file", "image", "image_path", "path", "image_file_name"),
    *("filepath", "file_path", "img", "img_path", "image_file", "image_name"),
)
# pandas leaves its index unnamed.
INDEX_COLUMNS = ("index", "id", "key", "image_id", "", "unnamed:_0", "__index_level_0__")
_MASK_COLUMNS = ("mask", "conditioning", "control")
_ROWS_TO_SHOW_CAPTIONS = 100


@dataclass(frozen=True)
class Row:
    """`pictures` need not exist. `kind` is None if the `label` isn't a known one."""

    captions: list[str]
    pictures: tuple[Path, ...]
    kind: str | None
    label: str
    masks: tuple[Path, ...]
    found: bool


class Finder:
    """Tables name pictures by path, by a path on another machine, by stem, or by folder."""

    def __init__(self, pictures: Sequence[Path]) -> None:
        self._pictures, self._named = set(pictures), defaultdict(list)
        for path in pictures:
            for name in {path.name.casefold(), path.stem.casefold()}:
                self._named[name].append(path)
        self._folders: dict[Path, list[Path]] = defaultdict(list)
        for path in pictures:
            for folder in path.parents[:3]:
                self._folders[folder].append(path)

    def file(self, name: str, folder: Path) -> Path:
        given = folder / name.strip().replace("\\", "/")
        if given in self._pictures or given.is_file():
            return given

        def shared_ending(path: Path) -> int:
            pairs = zip(reversed(path.parent.parts), reversed(given.parent.parts), strict=False)
            return next((at for at, (a, b) in enumerate(pairs) if a != b), len(path.parts))

        alike = self._named.get(given.name.casefold(), ())
        return max(alike, key=shared_ending, default=given)

    def indexed(self, key: str, folder: Path) -> list[Path]:
        alike = self._named.get(key.casefold(), [])
        return self._folders.get(folder / key) or [x for x in alike if x.parent == folder] or alike


def _first(fields: dict[str, Any], names: Sequence[str]) -> Any:
    return next((fields[name] for name in names if fields.get(name) not in (None, "")), None)


def _file_name(cell: Any) -> str | None:
    name = cell.get("path") if isinstance(cell, dict) else cell
    return name if isinstance(name, str) and name.strip() and "://" not in name else None


def captions_in(fields: dict[str, Any], wanted: Sequence[str], place: str) -> list[str]:
    cell = _first(fields, wanted)
    captions = [x for x in (cell if isinstance(cell, list) else [cell]) if x is not None]
    if isinstance(tags := fields.get("tags"), str) and tags.strip() and len(wanted) > 1:
        # kohya trains on the caption and the tags together.
        captions += [f"{x}, {tags}" for x in captions] or [tags]
    for caption in captions:
        check_cell(caption, place)
    return [caption for caption in captions if caption.strip()]


def records_of(path: Path, wanted: Sequence[str], suffix: str | None = None) -> Iterator[Any]:
    """Of a file that may lie in an archive."""
    source = source_of(path)
    return read_records(path, wanted, source if isinstance(source, io.BytesIO) else None, suffix)


def read_listing(
    table: Path, folder: Path, finder: Finder, column: str | None, needs_captions: bool
) -> Iterator[Row]:
    """A row holds its picture, names its file, or has an index that names a stem or a folder."""
    wanted = (column_key(column),) if column else PROMPT_COLUMNS
    headers = wanted if needs_captions else (*wanted, *FILE_COLUMNS)
    number, is_listing, complaint = 0, False, None
    for position, (where, record) in enumerate(records_of(table, headers)):
        place, named = (
            f"{table}, {where},",
            record if isinstance(record, dict) else {wanted[0]: record},
        )
        fields = {column_key(name): value for name, value in named.items()}
        held, name = embedded_picture(fields), _file_name(_first(fields, FILE_COLUMNS))
        if not fields or fields.get("status", "success") in (
            "failed_to_download",
            "failed_to_resize",
        ):
            continue
        if fields.keys() & {*wanted, "tags"} or held or (name and not needs_captions):
            is_listing = True
        elif not (name and is_listing):
            complaint = complaint or NotATable(
                f"{place} has no column named {' or '.join(wanted)}, only {', '.join(fields)}. "
                "Name one with --column."
            )
            # In JSON, a picture with no caption may lack the key.
            if not name or position >= _ROWS_TO_SHOW_CAPTIONS:
                raise complaint
        captions, kind = captions_in(fields, wanted, place), kind_of(fields)
        if held:
            pictures, found = [table / f"{position}-{Path(name or 'image').name}"], True
        elif name:
            pictures = [finder.file(name, folder)]
            found = pictures[0] != folder / name or pictures[0].exists()
        elif captions:
            index = _first(fields, INDEX_COLUMNS)
            key = str(number if index is None else index).strip().removesuffix(".0")
            found = bool(pictures := finder.indexed(key, folder))
            pictures = pictures or ([] if kind == "ordinary" else [folder / key])
        else:
            continue
        number += 1
        labels = labels_of(fields)
        others = (_file_name(v) for k, v in fields.items() if k.startswith(_MASK_COLUMNS))
        masks = tuple(folder / each for each in others if each)
        kind = kind if labels else "memorized"
        yield Row(captions, tuple(pictures), kind, " or ".join(map(repr, labels)), masks, found)
    if complaint and not is_listing:
        raise complaint
    if not number and needs_captions:
        raise NotATable(f"{table} holds no prompts.")
