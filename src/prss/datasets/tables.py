"""Streams the records of a text, CSV, TSV, JSON, JSONL or Parquet file."""

import csv
import io
import json
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from ..core.errors import InputError, first_line
from .text import opened_as_text

# Where in the file, and either a row by column or a bare value.
Record = tuple[str, Any]

MAX_TITLE_ROWS = 50
MAX_JSON_BYTES = 512 * 2**20
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"


class NotATable(InputError):
    """The file is sound, but holds nothing that was asked for."""


def column_key(name: Any) -> str:
    """The same for `File Name`, `file-name` and `file_name`."""
    return "_".join(str(name).casefold().replace("-", " ").split())


def _lines(file: TextIO, wanted: Collection[str]) -> Iterator[Record]:
    for number, line in enumerate(file, 1):
        yield f"line {number}", line.rstrip("\r\n")


def _json_lines(file: TextIO, wanted: Collection[str]) -> Iterator[Record]:
    for place, line in _lines(file, wanted):
        if line.strip():
            try:
                yield place, json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(f"{place} is not JSON ({error.msg})") from error


def _rows_of(document: dict[str, Any], wanted: Collection[str]) -> Any:
    """One row, COCO's two lists, one list, or rows under their pictures' names as kohya has."""
    if any(column_key(k) in wanted and isinstance(v, str) for k, v in document.items()):
        return [document]
    if isinstance(document.get("images"), list) and isinstance(document.get("annotations"), list):
        files = {image.get("id"): image.get("file_name") for image in document["images"]}
        notes = [x | {"file_name": files.get(x.get("image_id"))} for x in document["annotations"]]
        # A picture with no annotation is in the set all the same.
        silent = set(files.values()) - {note["file_name"] for note in notes}
        return notes + [{"file_name": name, "caption": ""} for name in sorted(silent)]
    lists = [value for value in document.values() if isinstance(value, list)]
    if len(lists) == 1 and not all("." in key for key in document):
        return lists[0]
    if document and all(isinstance(value, dict) for value in document.values()):
        return [{"file_name": key} | value for key, value in document.items()]
    cells = (
        x for value in document.values() for x in (value if isinstance(value, list) else [value])
    )
    if document and all("." in key for key in document) and any(isinstance(x, str) for x in cells):
        return [{"file_name": key, "caption": value} for key, value in document.items()]
    return document


def _json(file: TextIO, wanted: Collection[str]) -> Iterator[Record]:
    if len(text := file.read(MAX_JSON_BYTES + 1)) > MAX_JSON_BYTES:
        raise ValueError("a JSON file is read whole, so 512 MB is its limit; use JSONL")
    document = json.loads(text) if text.strip() else None
    if isinstance(document, dict):
        document = _rows_of(document, wanted)
    if not isinstance(document, list):
        raise NotATable("it must hold one list, of prompts or of objects")
    for number, item in enumerate(document, 1):
        yield f"item {number}", item


class _Header(NamedTuple):
    """A line that names a wanted column. `filled` counts its cells that aren't blank."""

    line: int
    separator: str
    filled: int
    plural: bool
    spaced: bool


def _possible_headers(lines: list[str], wanted: Collection[str]) -> Iterator[_Header]:
    for number, line in enumerate(lines):
        for separator in [*(each for each in _SEPARATORS if each in line), _NO_SEPARATOR]:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if names := [key for key in map(column_key, cells) if key in wanted]:
                filled = sum(bool(cell.strip()) for cell in cells)
                plural = all(name[:-1] in wanted for name in names)
                yield _Header(number, separator, filled, plural, f"{separator} " in line)
                break


def _find_header(file: TextIO, wanted: Collection[str]) -> _Header:
    """The first line that names a wanted column, unless it is a title such as "Prompts"."""
    lines = list(islice(file, MAX_TITLE_ROWS))
    if not (found := list(islice(_possible_headers(lines, wanted), 2))):
        start = next((line.strip()[:100] for line in lines if line.strip()), "")
        raise NotATable(
            f"it has no header with a column named {' or '.join(wanted)} (it starts {start!r}). "
            "Name the column with --column, or save bare prompts as .txt"
        )
    first, second = found[0], found[-1]
    adjacent = not "".join(lines[first.line + 1 : second.line]).strip(_SEPARATORS + " \r\n")
    # "a sign, text, neon" is a prompt, although it names a column.
    tabular = second.filled > 1 and not second.spaced
    if first.plural and not second.plural:
        return second if adjacent or tabular else first
    return second if first.filled == 1 and adjacent and tabular else first


def _is_plain_tsv(lines: Iterator[str]) -> bool:
    """Many programs write tabs with no quoting at all, which a misplaced quote gives away."""
    try:
        deque(csv.reader(lines, delimiter="\t", strict=True), maxlen=0)
    except csv.Error:
        return True
    return False


def _delimited(file: TextIO, wanted: Collection[str]) -> Iterator[Record]:
    skipped, separator, _, _, spaced = _find_header(file, wanted)
    file.seek(0)
    unquoted = separator == "\t" and _is_plain_tsv(islice(file, skipped, None))
    file.seek(0)
    lines = islice(file, skipped, None)
    names = next(csv.reader([next(lines)], delimiter=separator, skipinitialspace=True))
    rows = csv.reader(
        lines,
        delimiter=separator,
        # "a, b" in the header means that the space is layout, and no part of the cells below.
        skipinitialspace=spaced,
        quoting=csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL,
        strict=True,
    )
    start = skipped + 2
    try:
        for cells in rows:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise csv.Error(f"it has {len(cells)} cells under {len(names)} columns")
            if any(cell.strip() for cell in cells) and cells != names:
                yield f"line {start}", dict(zip(names, cells + [""] * len(names), strict=False))
            start = skipped + 2 + rows.line_num
    except csv.Error as error:
        raise ValueError(
            f"line {start}: {error}. Quote a cell that holds a separator or a quote, and double "
            "the quotes in it"
        ) from error


def columnar_rows(path: Path, start: int = 0) -> Iterator[dict[str, Any]]:
    """Of a Parquet file, or of the Arrow file that `datasets` saves, from row `start` on."""
    import pyarrow.parquet

    with ExitStack() as stack:
        if path.suffix.lower() == ".arrow":
            mapped = stack.enter_context(pyarrow.memory_map(str(path)))
            batches = pyarrow.ipc.open_stream(mapped).read_all().to_batches(64)
        else:
            file = stack.enter_context(pyarrow.parquet.ParquetFile(path))
            groups = list(range(file.num_row_groups))
            while groups and start >= (size := file.metadata.row_group(groups[0]).num_rows):
                start, groups = start - size, groups[1:]
            batches = file.iter_batches(64, groups) if groups else ()
        for batch in batches:
            yield from batch.slice(min(start, len(batch))).to_pylist()
            start = max(start - len(batch), 0)


_TEXT_READERS = {
    ".txt": _lines,
    ".text": _lines,
    "": _lines,
    ".csv": _delimited,
    ".tsv": _delimited,
    ".json": _json,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
}
SUFFIXES = (*filter(None, _TEXT_READERS), ".parquet")


def read_records(
    path: Path,
    wanted: Collection[str],
    content: io.BytesIO | None = None,
    suffix: str | None = None,
) -> Iterator[Record]:
    """`wanted` holds column names in lower case, by which a header is recognised.

    `content` and `suffix` stand in for the file's own.
    """
    suffix = suffix or path.suffix.lower()
    try:
        if suffix in (".parquet", ".arrow") and content is None:
            yield from ((f"row {n}", row) for n, row in enumerate(columnar_rows(path), 1))
        elif suffix in _TEXT_READERS:
            with opened_as_text(content or path.open("rb")) as file:
                yield from _TEXT_READERS[suffix](file, wanted)
        else:
            raise ValueError("use .txt, .csv, .tsv, .json, .jsonl or .parquet")
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, ValueError, AttributeError, TypeError, csv.Error) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        kind = NotATable if isinstance(error, NotATable) else InputError
        raise kind(f"Can't read {path}: {cause}.") from error
