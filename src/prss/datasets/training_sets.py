"""Captioned image sets, in the layouts in which people hold them. No file goes unaccounted for."""

import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath

from ..core.errors import InputError
from . import archives
from .captions import MAX_WILDCARD_FORMS, REPEATS, Wording, has_too_many_forms
from .images import image_files
from .inventory import CAPTIONS, MASK, TABLES, Inventory, Skipped, take_inventory
from .listings import METADATA, Finder, Row, captions_in, read_listing, records_of
from .prompts import PROMPT_COLUMNS, check_cell
from .tables import NotATable, column_key
from .trainers import Subset, UnknownConfiguration, locate, read_subsets

_NOTES = re.compile(r"readme|licen[sc]e|notice|notes|credits|requirements|sample.?prompt", re.I)
# ai-toolkit's caption for a folder's pictures that have none.
_DEFAULT_CAPTION = "default.txt"
_ABSENT = "which isn't on this machine. Correct that path"


@dataclass(frozen=True)
class Item:
    """A caption and its images, which need not exist."""

    prompt: str
    kind: str
    images: tuple[Path, ...] = ()


@dataclass
class Dataset:
    """`sources` are the files that captions came from. `unknown_labels` says where one is.

    `guessed` has the folders and files that were taken for captions on little evidence.
    """

    items: list[Item] = field(default_factory=list)
    uncaptioned: list[Path] = field(default_factory=list)
    sources: list[Path] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    unknown_labels: list[str] = field(default_factory=list)
    guessed: list[Path] = field(default_factory=list)

    @property
    def pictures(self) -> list[Path]:
        captioned = (path for item in self.items for path in item.images)
        return list(dict.fromkeys([*captioned, *self.uncaptioned]))


def _text_of(path: Path) -> str:
    text = "\n".join(line for _, line in records_of(path, (), ".txt")).strip("\n")
    check_cell(text, str(path))
    return text


def _cause(error: InputError, path: Path) -> str:
    return str(error).removeprefix(f"Can't read {path}: ").replace(str(path), "it").rstrip(".")


def _own_name(path: Path) -> str:
    """What NAME.txt and NAME.png.txt have in common with NAME.png and its stem."""
    return str(path.with_suffix("")).casefold()


@dataclass
class _Reader:
    """Gathers each picture's captions, in the order in which they are met."""

    column: str | None
    wording: Wording
    ignored: Collection[Path]
    found: Dataset = field(default_factory=Dataset)
    captions: dict[Path, list[str]] = field(default_factory=lambda: defaultdict(list))
    kinds: dict[Path, str] = field(default_factory=dict)
    wordings: dict[Path, list[Wording]] = field(default_factory=dict)
    maybe: list[Wording] = field(default_factory=list)

    def skip(self, path: Path, reason: str, unread: bool = False) -> None:
        self.found.skipped.append(Skipped(path, reason, unread))

    def miss_captions(self, path: Path, reason: str) -> None:
        self.found.skipped.append(Skipped(path, reason, True, of_captions=True))

    def add_rows(self, table: Path, rows: list[Row]) -> set[Path]:
        """Returns the masks that they name."""
        if not self._may_hide_captions(table, rows):
            self.found.sources.append(table)
        masks: set[Path] = set()
        for row in rows:
            masks.update(row.masks)
            if row.kind is None:
                self.found.unknown_labels.append(f"{table} has the label {row.label}")
            for picture in row.pictures:
                self.captions[picture] += row.captions
                self.kinds.setdefault(picture, row.kind or "memorized")
            if not row.pictures:
                self.found.items += [Item(text, "ordinary") for text in row.captions]
        return masks

    def _may_hide_captions(self, table: Path, rows: list[Row]) -> bool:
        column = next((row.wordy for row in rows if row.found and row.wordy), None)
        if is_open := bool(column) and not any(row.captions for row in rows):
            self.miss_captions(table, f"if its column {column} has the captions, give --column")
        return is_open

    def _rows(self, table: Path, folder: Path, finder: Finder, needs_captions: bool) -> list[Row]:
        every = self.wording.every_reading
        return list(read_listing(table, folder, finder, self.column, needs_captions, every))

    def read_table(self, table: Path, folder: Path | None) -> None:
        """The table is the set. Other pictures in its folder have no caption."""
        holds_them = folder is None and table.suffix.lower() in archives.COLUMNAR
        beside = table.parent / "gt_images"
        folder = folder or (beside if beside.is_dir() else table.parent)
        listed = [x for x in image_files(folder) if set(self.ignored).isdisjoint(x.parents)]
        rows = self._rows(table, folder, Finder(listed), self.wording.prompt is None)
        masks = self.add_rows(table, rows)
        if not (holds_them and all(table in path.parents for x in rows for path in x.pictures)):
            self.add_pictures(listed, masks)

    def add_pictures(self, pictures: list[Path], masks: set[Path]) -> None:
        for picture in pictures:
            if picture in masks and picture not in self.captions:
                self.skip(picture, MASK)
            else:
                self.captions.setdefault(picture, [])

    def read_folder(self, folder: Path, configurations: bool = True) -> None:
        files = take_inventory(folder, self.ignored)
        self.found.skipped += files.skipped
        owners: dict[str, list[Path]] = defaultdict(list)
        for picture in files.pictures:
            for name in (_own_name(picture), str(picture).casefold()):
                owners[name].append(picture)
        loose = [path for path in files.tables + files.others if _own_name(path) not in owners]
        settings = self._configurations(loose) if configurations else {}

        masks: set[Path] = set()
        finder = Finder(files.pictures)
        for table in sorted(set(files.tables).intersection(loose) - set(settings)):
            masks |= self._try_table(table, finder)
        self.add_pictures(files.pictures, masks)
        self._read_sidecars(files, owners, set(loose))
        for path in sorted(set(files.others).intersection(loose) - set(settings)):
            self.skip(path, "no picture or caption")
        archived = {above for picture in files.pictures if settings for above in picture.parents}
        archived.update(files.tables)
        for config, subsets in settings.items():
            if subsets:
                self.read_configuration(config, subsets, folder.resolve(), archived)

    def _configurations(self, files: list[Path]) -> dict[Path, list[Subset]]:
        found = {}
        for path in files:
            try:
                if subsets := read_subsets(path):
                    found[path] = subsets
            except UnknownConfiguration as error:
                self.skip(path, _cause(error, path), True)
                found[path] = []
        return found

    def read_configuration(
        self,
        config: Path,
        subsets: list[Subset],
        root: Path | None = None,
        archived: Collection[Path] = (),
    ) -> None:
        """What lies below `root` is read already, and is only told how it was captioned."""
        named: dict[Path, str] = {}
        absent = []
        for subset in dict.fromkeys(subsets):
            folder = locate(subset.folder, config, archived)
            # Two paths from another machine may end alike, and only one be here.
            if folder is None or Path(named.setdefault(folder, subset.folder)) != Path(
                subset.folder
            ):
                absent.append(subset.folder)
                if root:
                    # It may be these very pictures, so their copies are looked for in its words.
                    plain = replace(subset, prompts=None)
                    self.maybe.append(self.wording_for(plain, config))
                continue
            if lacking := [
                x for x in (subset.table, subset.prompts) if x and not locate(x, config, archived)
            ]:
                absent += lacking
                subset = replace(subset, table=None, prompts=None)
            is_read = folder in self.wordings or (root and folder.is_relative_to(root))
            self.wordings.setdefault(folder, []).append(self.wording_for(subset, config))
            table = locate(subset.table, config) if subset.table else None
            if subset.table and not (root and (not table or table.is_relative_to(root))):
                self.read_table(_located(subset.table, config), folder)
            elif not is_read:
                self.read_folder(folder, configurations=False)
        if absent and not root:
            raise InputError(f"{config} names {absent[0]}, {_ABSENT}.")
        if unknown := [key for subset in subsets for key in subset.unknown]:
            reason = f"its {unknown[0]} changes captions in a way that prss can't follow"
            self.miss_captions(config, reason)
        if absent:
            # By its last name, since a reason goes into reports that are sent to others.
            self.skip(config, f"it names {PureWindowsPath(absent[0]).name}, {_ABSENT}", True)
        if not (unknown or absent):
            self.found.sources.append(config)

    def wording_for(self, subset: Subset, config: Path) -> Wording:
        defaults = [subset.caption] if subset.caption else []
        if subset.prompts:
            defaults += filter(str.strip, _text_of(_located(subset.prompts, config)).splitlines())
        return replace(
            self.wording,
            trigger=self.wording.trigger or subset.trigger,
            defaults=tuple(defaults),
            prefix=subset.prefix,
            suffix=subset.suffix,
            replacements=subset.replacements,
        )

    def _try_table(self, table: Path, finder: Finder) -> set[Path]:
        official = bool(METADATA.fullmatch(table.name))
        needs_captions = not official or self.wording.prompt is None
        try:
            rows = self._rows(table, table.parent, finder, needs_captions)
        except NotATable:
            if official:
                raise
            with suppress(InputError):
                if self._may_hide_captions(table, self._rows(table, table.parent, finder, False)):
                    return set()
            self.skip(table, "a table or settings with no captions")
            return set()
        except InputError as error:
            if official:
                raise
            # It may be a stray file, so the rest of the set is still worth auditing.
            self.skip(table, _cause(error, table), not _NOTES.search(table.stem))
            return set()
        if official or any(row.found for row in rows):
            return self.add_rows(table, rows)
        self._skip_orphan(table)
        return set()

    def _skip_orphan(self, path: Path) -> None:
        if _NOTES.search(path.stem) or (path.parent.name, path.stem) == ("sample", "prompt"):
            self.skip(path, "notes")
        else:
            self.skip(path, "captions with no picture: restore it, or remove this file", True)

    def _read_sidecars(
        self, files: Inventory, owners: dict[str, list[Path]], loose: set[Path]
    ) -> None:
        orphans, others = [], set(files.others)
        for path in files.captions + [x for x in files.tables + files.others if x not in loose]:
            if not (pictures := owners.get(_own_name(path))):
                orphans.append(path)
                continue
            try:
                if captions := self._sidecar(path):
                    self._attach(path, captions, pictures)
                    if path.suffix.lower() not in CAPTIONS + TABLES:
                        self.found.guessed.append(path)
            except InputError:
                if path not in others:
                    raise
                self.skip(path, "no picture or caption")
        bare: dict[str, list[Path]] = defaultdict(list)
        for picture in files.pictures:
            if not self.captions.get(picture, True):
                for name in (picture.stem, picture.name, str(picture.parent / _DEFAULT_CAPTION)):
                    bare[name].append(picture)
        for path in sorted(orphans, key=lambda path: path.name == _DEFAULT_CAPTION):
            if path.name == _DEFAULT_CAPTION:
                still = [x for x in bare[str(path)] if not self.captions[x]]
                self._attach(path, [_text_of(path)], still)
            elif pictures := bare.get(path.stem):
                # Captions in a folder of their own.
                self._attach(path, [_text_of(path)], pictures)
            else:
                self._skip_orphan(path)

    def _sidecar(self, path: Path) -> list[str]:
        wanted = (column_key(self.column),) if self.column else PROMPT_COLUMNS
        if path.suffix.lower() not in (".json", ".jsonl"):
            # Trainers let the user choose the suffix.
            return [_text_of(path)]
        try:
            records = [x for _, x in records_of(path, wanted) if isinstance(x, dict)]
        except NotATable:
            records = []
        # ComfyUI's `prompt` is a graph.
        rows = (
            {column_key(k): v for k, v in x.items() if not isinstance(v, dict)} for x in records
        )
        if not (captions := [x for row in rows for x in captions_in(row, wanted, str(path))]):
            self.skip(path, "a picture's details, with no caption")
        return captions

    def _attach(self, source: Path, captions: list[str], pictures: list[Path]) -> None:
        self.found.sources.append(source)
        for picture in filter(self.captions.__contains__, pictures):
            self.captions[picture] += [caption for caption in captions if caption.strip()]

    def finished(self) -> Dataset:
        """Pictures with one caption are one prompt with several images."""
        images: dict[str, dict[Path, None]] = defaultdict(dict)
        kinds: dict[str, str] = {}
        for picture, captions in self.captions.items():
            above = (*picture.parents, *picture.resolve().parents) if self.wordings else ()
            own = (self.wordings[folder] for folder in above if folder in self.wordings)
            wordings = next(own, [self.wording, *self.maybe])
            if self.wording.every_reading and any(map(has_too_many_forms, captions)):
                reason = f"its caption has over {MAX_WILDCARD_FORMS} choices of wildcards"
                self.miss_captions(picture, reason)
            if not (prompts := [x for each in wordings for x in each.prompts(picture, captions)]):
                self.found.uncaptioned.append(picture)
            elif not captions and wordings == [self.wording] and REPEATS.match(picture.parent.name):
                self.found.guessed.append(picture.parent)
            for prompt in prompts:
                kinds.setdefault(prompt, self.kinds.get(picture, "memorized"))
                images[prompt][picture] = None
        for item in self.found.items:
            kinds.setdefault(item.prompt, item.kind)
        self.found.items = [Item(text, kind, tuple(images[text])) for text, kind in kinds.items()]
        return self.found


def _located(named: str, config: Path) -> Path:
    if (path := locate(named, config)) is None:
        raise InputError(f"{config} names {named}, which isn't on this machine.")
    return path


def read_dataset(
    path: Path,
    images: Path | None = None,
    column: str | None = None,
    wording: Wording | None = None,
    ignored: Collection[Path] = (),
) -> Dataset:
    """`path` is a folder, archive, trainer's configuration or table. See docs/reference/files.md.

    A table's images are in `images`, in gt_images/ or in its own folder.
    """
    for given in (path, images):
        if given and not given.exists():
            raise InputError(f"There is no file or folder {given}.")
    if (path / "gt_images").is_dir() and len(lists := [*path.glob("*.jsonl")]) == 1:
        path = path if METADATA.fullmatch(lists[0].name) else lists[0]
    reader = _Reader(column, wording or Wording(), ignored)
    if subsets := read_subsets(path):
        reader.read_configuration(path, subsets)
    elif path.is_dir() or archives.is_bundle(path):
        reader.read_folder(path)
        if images and reader.wording.every_reading and not images.is_relative_to(path):
            reader.read_folder(images)
    else:
        reader.read_table(path, images)
    if not (dataset := reader.finished()).items:
        unread = [f" {x.path}: {x.reason}." for x in dataset.skipped if x.unread]
        if not dataset.uncaptioned:
            raise InputError(f"{path} holds no images.{''.join(unread[:1])}")
        raise InputError(
            f"{path} has no captioned images: it needs a metadata.jsonl or metadata.csv, a .txt "
            f"beside each image, or the prompt that it was trained with, as --prompt."
            f"{''.join(unread[:1])}"
        )
    return dataset
