"""Runs a sweep over a dataset, and gathers its rows."""

import os
import platform
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from ...copies.descriptors import Descriptor
from ...copies.references import References
from ...core.errors import InputError
from ...core.randomness import seed_for
from ...datasets.images import read_image, save_picture
from ...datasets.labels import KINDS
from ...datasets.prompts import read_prompts
from ...datasets.training_sets import Item, read_dataset
from ...guard import check_fit
from ...methods import METHODS, SIGNALS, method_named
from ...paraphrasers.fixed import FixedParaphraser
from ...paraphrasers.llm import LlmParaphraser
from ...runtime.progress import batched
from ...store.drawing import THUMBNAIL
from ...store.files import digest, portable, read_document, relative, sampled_digest, write_document
from ...store.jobs import FORMAT_VERSION, Job, is_first_process
from ...store.thresholds import Thresholds
from ...treatment import warn_of_dtype
from ..model import Model
from . import freezing
from .batches import Evaluator, Sample
from .metrics import ClipScore
from .origins import digests_in, origin_of
from .points import Point
from .results import FILE_NAME, read_about, write_results

GALLERY_PROMPTS = 4
LIBRARIES = ("prss", "torch", "diffusers", "transformers", "numpy", "scikit-learn", "scipy")


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type} ({platform.machine()}, {torch.get_num_threads()} threads)"


def read_memorized(dataset: Path, images: Path | None, column: str | None) -> list[Item]:
    if unknown := (read := read_dataset(dataset, images, column)).unknown_labels:
        known = ", ".join(label for labels in KINDS.values() for label in labels)
        raise InputError(
            f"{unknown[0]}, which doesn't say whether the prompt is memorized. Rename the column, "
            f"or use: {known}."
        )
    return read.items


def with_ordinary(
    memorized: list[Item], ordinary: Path | None, column: str | None, limit: int | None
) -> list[Item]:
    """The dataset's prompts, then the ordinary ones, with at most `limit` of each kind."""
    items = {item.prompt: item for item in memorized}
    for prompt in read_prompts(ordinary, column) if ordinary else []:
        items.setdefault(prompt, Item(prompt, "ordinary"))
    seen: defaultdict[str, Iterator[int]] = defaultdict(count)
    return [item for item in items.values() if not limit or next(seen[item.kind]) < limit]


def _recorded(settings: dict[str, Any]) -> dict[str, Any]:
    """Migrates those with a digest of the thresholds' former layout. The ramp tells as much."""
    own = (
        {"thresholds": {"ramp": settings["thresholds"]["ramp"]}} if "thresholds" in settings else {}
    )
    return dict(portable(settings | own))


def evaluation_in(folder: Path) -> Job:
    return Job(folder, "evaluation", _recorded)


def earlier_points(folder: Path) -> list[Point]:
    if not (path := folder / "points.json").exists():
        return []
    return [Point(**point) for point in read_document(path, "points", FORMAT_VERSION)["points"]]


@dataclass
class Experiment:
    model: Model
    items: list[Item]
    points: list[Point]
    thresholds: Thresholds
    paraphraser: FixedParaphraser | LlmParaphraser
    paraphraser_name: str
    descriptor: Descriptor
    clip: ClipScore
    images: int
    ordinary_images: int
    batch_size: int
    save_images: bool
    # More to record, for the report.
    notes: dict[str, Any]

    def samples(self) -> Iterator[Sample]:
        shown: Counter[str] = Counter()
        for number, item in enumerate(self.items):
            shown[item.kind] += 1
            in_gallery = item.kind != "ordinary" and shown[item.kind] <= GALLERY_PROMPTS
            for image in range(self.ordinary_images if item.kind == "ordinary" else self.images):
                seed = seed_for("evaluation", self.model.seed, item.prompt, image)
                yield Sample(
                    item, number, image, seed, self.save_images or (in_gallery and not image)
                )

    def run(self, folder: Path) -> None:
        job, prompts = evaluation_in(folder), [item.prompt for item in self.items]
        job.check_folder()
        every_point = list(dict.fromkeys([*earlier_points(folder), *self.points]))
        points = [point for point in every_point if point.can_run]
        for point in points:
            point.thresholds(self.thresholds, None)
        reworded = any(method_named(point.method).paraphrases for point in points)
        if reworded and isinstance(self.paraphraser, FixedParaphraser):
            freezing.check_supplied(self.paraphraser, prompts)

        settings, references = self._load_and_check(points)
        job.pin("generating", batch_size=self.batch_size)
        job.pin(**settings | self.notes)
        frozen = (
            freezing.freeze(job, self.paraphraser, self.paraphraser_name, prompts)
            if reworded
            else None
        )
        # A local language model is no longer needed, and the sweep may want its memory.
        self.paraphraser = frozen or self.paraphraser

        root = Path(os.path.commonpath([x.absolute().parent for x in references.paths]))
        evaluator = Evaluator(
            self.model, points, self.thresholds, frozen, references, self.clip, folder, root
        )
        total = sum(1 for _ in batched(self.samples(), self.batch_size))
        job.run(
            "generating", lambda: batched(self.samples(), self.batch_size), total, evaluator.extend
        )
        if is_first_process():
            # Only now, so that a point which fails doesn't block later runs.
            content = {"points": [asdict(point) for point in every_point]}
            write_document(folder / "points.json", "points", FORMAT_VERSION, content, indent=1)
            about = job.settings() | {
                "libraries": {name: version(name) for name in LIBRARIES},
                "hardware": hardware(self.model.place),
                "unreadable_references": [
                    f"{relative(file, root)}: {cause}" for file, cause in references.causes.items()
                ],
                "sources": self._origins(job, total, every_point),
                "gallery": list(self._gallery(job, total)),
            }
            batches = (
                [row for point in every_point for row in batch["rows"][point.key]]
                for batch in job.results("generating", total)
            )
            write_results(folder, batches, about)

    def _origins(self, job: Job, total: int, points: list[Point]) -> dict[str, Any]:
        """Each method's and signal's file and digest. One that isn't loaded keeps its record."""
        known = (
            read_about(job.folder).get("sources", {}) if (job.folder / FILE_NAME).exists() else {}
        )
        digests: dict[tuple[str, str], set[str]] = defaultdict(set)
        batches = job.results("generating", total)
        for batch, point in ((batch, point) for batch in batches for point in points):
            names = ("method", point.method), ("signal", point.signal)
            for key, source in zip(names, digests_in(batch).get(point.key, ()), strict=False):
                digests[key].add(source)
        for (kind, name), sources in digests.items():
            entry = (METHODS if kind == "method" else SIGNALS).get(name)
            if len(sources) > 1 and not entry:
                raise InputError(
                    f"{job.folder} has results of two versions of the {kind} {name}, since a "
                    "command was interrupted. Give its --plugin, so that they can be finished."
                )
            record = known.setdefault(f"{kind} {name}", {"origin": "a plug-in"})
            record |= {"origin": origin_of(kind, name)} if entry else {}
            record["digest"] = " and ".join(sorted(sources))
        return dict(known)

    def _load_and_check(self, points: list[Point]) -> tuple[dict[str, Any], References]:
        """Whatever may fail does so before the folder is tied to these settings."""
        references = References(
            [path for item in self.items for path in item.images], self.descriptor, lenient=True
        ).required()
        for point in points:
            check_fit(self.model.host, point.method, point.signal)
        now = self.model.conditions
        chosen = [point.thresholds(self.thresholds, now) for point in points]
        warn_of_dtype(next((x for x in chosen if not x.same_dtype(now)), None), now)
        self.clip.parts  # noqa: B018
        readable = set(references.paths)
        described = [
            [
                item.prompt,
                item.kind,
                [[p.name, p.stat().st_size] for p in item.images if p in readable],
            ]
            for item in self.items
        ]
        settings = {
            "model": self.model.identity(),
            **self.model.details(),
            "dataset": {"prompts": len(self.items), "digest": digest(described)},
            "thresholds": {"ramp": [self.thresholds.ramp_start, self.thresholds.ramp_end]},
            "thresholds_digest": digest([[x.flag, x.scores] for x in self.thresholds.entries()]),
            "descriptor": self.descriptor.identity,
            "clip": self.clip.name,
            "images": self.images,
            "ordinary_images": self.ordinary_images,
            "seed": self.model.seed,
            "save_images": self.save_images,
        }
        # Their paths are stored by name only.
        judges = {"clip": self.clip.name, "descriptor": self.descriptor.weights}
        local = {name: Path(x) for name, x in judges.items() if Path(x).is_absolute()}
        return settings | {f"{k}_digest": sampled_digest(v) for k, v in local.items()}, references

    def _gallery(self, job: Job, total: int) -> Iterator[dict[str, Any]]:
        """Each kind's first prompts with their references and masks, so the folder stands alone."""
        shown: Counter[str] = Counter()
        for batch in job.results("generating", total):
            for row, mask in zip(next(iter(batch["rows"].values())), batch["masks"], strict=True):
                if (
                    row["kind"] == "ordinary"
                    or row["image"]
                    or shown[row["kind"]] >= GALLERY_PROMPTS
                ):
                    continue
                shown[row["kind"]] += 1
                entry = {"item": row["item"], "reference": None, "mask": None}
                if "reference" in row:
                    # By name, since the dataset may have moved since the row was made.
                    paths = {path.name: path for path in self.items[row["item"]].images}
                    reference = read_image(paths[Path(row["reference"]).name])
                    reference.thumbnail((THUMBNAIL,) * 2)
                    entry["reference"] = save_picture(job.folder, reference)
                if mask:
                    weights = torch.tensor(mask)[0, 0]
                    grey = (255 * weights / weights.max()).byte().numpy()
                    entry["mask"] = save_picture(job.folder, Image.fromarray(grey))
                yield entry
