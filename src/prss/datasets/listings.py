"""A table of captions, with the pictures that its rows name or hold."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..core.errors import InputError, first_line
from .archives import DAMAGED, embedded_pictures, source_of
from .labels import kind_of, labels_of
from .prompts import PROMPT_COLUMNS, check_cell
from .tables import NotATable, column_key, read_records

METADATA = re.compile(r"metadata\.(jsonl|csv|tsv|parquet)", re.I)
FILE_COLUMNS = (
    *("file_name", "filename", "file", "image", "image_path", "path", "image_file_name"),
    *("filepath", "file_path", "img", "img_path", "image_file", "image_name"),
)
# pandas leaves its index unnamed.
INDEX_COLUMNS = ("index", "id", "key", "image_id", "", "unnamed:_0", "__index_level_0__")
_MASK_COLUMNS = ("mask", "conditioning", "control")
_ROWS_TO_SHOW_CAPTIONS = 100
# A path from another machine is matched by so many of its last folders.
_DEPTH = 4


@dataclass(frozen=True)
class Row:
    """`pictures` need not exist. `kind` is None if the `label` isn't a known one.

    `wordy` names a column that reads like a caption, in a row that has none.
    """

    captions: list[str]
    pictures: tuple[Path, ...]
    kind: str | None
    label: str
    masks: tuple[Path, ...]
    found: bool
    wordy: str | None


def _endings(path: Path, name: str) -> list[tuple[str, ...]]:
    """The longest first."""
    parts = (*path.parent.parts[-_DEPTH:], name.casefold())
    return [parts[at:] for at in range(len(parts))]


class Finder:
    """Tables name pictures by path, by a path on another machine, by stem, or by folder."""

    def __init__(self, pictures: Sequence[Path]) -> None:
        self._pictures, self._list = set(pictures), pictures

    @cached_property
    def _places(self) -> dict[tuple[str, ...] | Path, list[Path]]:
        """The pictures by each ending of their paths, and by the folders just above them."""
        places: dict[tuple[str, ...] | Path, list[Path]] = defaultdict(list)
        for path in self._list:
            for ending in {*_endings(path, path.name), *_endings(path, path.stem)}:
                places[ending].append(path)
            for folder in path.parents[:3]:
                places[folder].append(path)
        return places

    def file(self, name: str, folder: Path, is_below: bool) -> Path:
        """`is_below` says that the picture can't lie outside `folder`."""
        given = folder / name.strip().replace("\\", "/")
        if given in self._pictures or given.is_file():
            return given
        endings = _endings(given, given.name)
        found = next((self._places[x][0] for x in endings if x in self._places), given)
        # A namesake in another folder must not hide that a file is missing.
        if given.parent != folder and given.parent.is_dir():
            return found if found.parent == given.parent else given
        return found if not is_below or folder in found.parents else given

    def indexed(self, key: str, folder: Path) -> list[Path]:
        places = folder / key, _endings(folder / "_", key)[0], (key.casefold(),)
        return next((self._places[place] for place in places if place in self._places), [])


def _first(fields: dict[str, Any], names: Sequence[str]) -> Any:
    return next((fields[name] for name in names if fields.get(name) not in (None, "")), None)


def _file_name(cell: Any) -> str | None:
    name = cell.get("path") if isinstance(cell, dict) else cell
    return name if isinstance(name, str) and name.strip() and "://" not in name else None


def _wordy(fields: dict[str, Any]) -> str | None:
    texts = ((k, v) for k, v in fields.items() if isinstance(v, str) and k not in FILE_COLUMNS)
    return next((name for name, text in texts if len(text.split()) > 2), None)


def captions_in(
    fields: dict[str, Any], wanted: Sequence[str], place: str, every_column: bool = False
) -> list[str]:
    cell = _first(fields, wanted)
    captions = [x for x in (cell if isinstance(cell, list) else [cell]) if x is not None]
    if every_column:
        captions += [x for x in map(fields.get, wanted) if isinstance(x, str) and x != cell]
    if isinstance(tags := fields.get("tags"), str) and tags.strip() and len(wanted) > 1:
        # kohya trains on the caption and the tags together.
        captions += [f"{x}, {tags}" for x in captions] or [tags]
    for caption in captions:
        check_cell(caption, place)
    return [caption for caption in captions if caption.strip()]


def records_of(path: Path, wanted: Sequence[str], suffix: str | None = None) -> Iterator[Any]:
    """Of a file that may lie in an archive."""
    try:
        source = source_of(path)
    except DAMAGED as error:
        raise InputError(f"Can't read {path}: {first_line(error)}.") from error
    return read_records(path, wanted, source if isinstance(source, io.BytesIO) else None, suffix)


def read_listing(
    table: Path,
    folder: Path,
    finder: Finder,
    column: str | None,
    needs_captions: bool,
    every_column: bool = False,
) -> Iterator[Row]:
    """A row holds its picture, names its file, or has an index that names a stem or a folder."""
    wanted = (column_key(column),) if column else PROMPT_COLUMNS
    headers = wanted if needs_captions else (*wanted, *FILE_COLUMNS)
    number, is_listing, complaint = 0, False, None
    for position, (where, record) in enumerate(records_of(table, headers)):
        if not isinstance(record, dict | str) and not (is_listing or complaint):
            raise NotATable(f"{table}, {where}, is neither text nor a row: {record!r:.80}")
        place, named = (
            f"{table}, {where},",
            record if isinstance(record, dict) else {wanted[0]: record},
        )
        fields = {column_key(name): value for name, value in named.items()}
        held, name = embedded_pictures(fields), _file_name(_first(fields, FILE_COLUMNS))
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
        captions, kind = captions_in(fields, wanted, place, every_column), kind_of(fields)
        if held:
            pictures, found = [table / f"{position}-{Path(name or 'image').name}"], True
            pictures += [table / f"{position}.{later}-image" for later in range(1, len(held))]
        elif name:
            pictures = [finder.file(name, folder, bool(METADATA.fullmatch(table.name)))]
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
        label, wordy = " or ".join(map(repr, labels)), None if captions else _wordy(fields)
        yield Row(captions, tuple(pictures), kind, label, masks, found, wordy)
    if complaint and not is_listing:
        raise complaint
    if not number and needs_captions:
        raise NotATable(f"{table} holds no prompts.")
