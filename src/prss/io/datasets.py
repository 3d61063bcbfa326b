"""Captioned image sets, in the layouts in which people hold them."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..core.errors import InputError
from .images import SUFFIXES, image_files
from .prompts import PromptRow, read_prompt_rows
from .tables import read_records

FILE_COLUMNS = ("file_name", "filename", "file", "image", "image_path", "path")
KIND_COLUMNS = ("kind", "type", "overfit_type", "label", "memorized")
METADATA = ("metadata.jsonl", "metadata.csv", "metadata.tsv", "metadata.parquet")
# VM, MV and RV are verbatim copies in the published lists; TM and TV are templates.
KINDS = {
    "global": ("global", "vm", "mv", "rv", "verbatim"),
    "local": ("local", "tm", "tv", "template"),
    "memorized": ("memorized", "memorised", "1", "1.0", "true", "yes"),
    "ordinary": ("ordinary", "unmemorized", "non-memorized", "0", "0.0", "false", "no"),
}


@dataclass(frozen=True)
class Item:
    """A caption and its images, which need not exist."""

    prompt: str
    kind: str
    images: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Dataset:
    items: list[Item]
    uncaptioned: list[Path] = field(default_factory=list)


def kind_of(row: PromptRow) -> str | None:
    """How the row is labelled, if in one of the known ways."""
    labels = (str(row.fields.get(column)).strip().casefold() for column in KIND_COLUMNS)
    return next((kind for label in labels for kind in KINDS if label in KINDS[kind]), None)


def _from_table(table: Path, folder: Path, column: str | None) -> Iterator[Item]:
    """A row names its file, or else has an index that names a folder or a file's stem."""
    by_index: dict[str, list[Path]] | None = None
    for number, row in enumerate(read_prompt_rows(table, column)):
        kind = kind_of(row) or "memorized"
        if isinstance(name := row.first_of(FILE_COLUMNS), str):
            yield Item(row.prompt, kind, (folder / name.strip().replace("\\", "/"),))
            continue
        if by_index is None:
            by_index = defaultdict(list)
            for file in image_files(folder):
                top = file.relative_to(folder).parts[0]
                by_index[file.stem if top == file.name else top].append(file)
        index = row.first_of(("index", "id"))
        key = str(number if index is None else index).strip().removesuffix(".0")
        absent = () if kind == "ordinary" else (folder / key,)
        yield Item(row.prompt, kind, tuple(by_index.get(key, absent)))


def _from_sidecars(folder: Path, files: list[Path]) -> Iterator[Item]:
    texts = {path.with_suffix(""): path for path in folder.rglob("*.[tT][xX][tT]")}
    for file in files:
        if sidecar := texts.get(file.with_suffix("")):
            caption = "\n".join(line for _, line in read_records(sidecar, ())).strip("\n")
            if caption.strip():
                yield Item(caption, "memorized", (file,))


def _merged(items: Iterator[Item]) -> list[Item]:
    """Rows with one caption are one prompt with several images."""
    images: dict[str, dict[Path, None]] = defaultdict(dict)
    kinds: dict[str, str] = {}
    for item in items:
        kinds.setdefault(item.prompt, item.kind)
        images[item.prompt].update(dict.fromkeys(item.images))
    return [Item(prompt, kind, tuple(images[prompt])) for prompt, kind in kinds.items()]


def read_dataset(
    path: Path,
    images: Path | None = None,
    column: str | None = None,
    prompt: str | None = None,
    skipped: Collection[Path] = (),
) -> Dataset:
    """`path` is a folder, or a table whose images are in `images`, gt_images/ or its own folder.

    `prompt` is the caption of a folder's images that have none. Those below `skipped` are left out.
    """
    for given in (path, images):
        if given and not given.exists():
            raise InputError(f"There is no file or folder {given}.")
    if path.is_file():
        beside = path.parent / "gt_images"
        folder = images or (beside if beside.is_dir() else path.parent)
        return Dataset(_merged(_from_table(path, folder, column)))

    files = [file for file in image_files(path) if set(skipped).isdisjoint(file.parents)]
    tables = sorted(file for file in path.rglob("[mM]*.*") if file.name.lower() in METADATA)
    if not tables and (path / "gt_images").is_dir() and len(lists := [*path.glob("*.jsonl")]) == 1:
        return read_dataset(lists[0], images, column)
    rows = (item for table in tables for item in _from_table(table, table.parent, column))
    items = _merged(rows if tables else _from_sidecars(path, files))
    captioned = {image for item in items for image in item.images}
    uncaptioned = [file for file in files if file not in captioned]
    if prompt is not None and uncaptioned:
        return Dataset(_merged(iter([*items, Item(prompt, "memorized", tuple(uncaptioned))])))
    if not items:
        raise InputError(
            f"{path} has no captioned images: it needs a metadata.jsonl or metadata.csv, a .txt "
            f"beside each image ({', '.join(sorted(SUFFIXES))}), or --prompt."
        )
    return Dataset(items, uncaptioned)
