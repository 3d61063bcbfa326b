"""Scan the captions, generate from suspects and from a sample, and search the training set."""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ...copies.duplicates import duplicate_groups
from ...copies.references import References
from ...core.randomness import seed_for
from ...guard import Guard
from ...io.datasets import Dataset
from ...io.files import digest
from ...io.images import save_picture
from ...io.jobs import Job, once
from ...io.progress import batched
from ..model import Model
from ..scanner import Scanner
from .rates import Stratum

T = TypeVar("T")
Line = dict[str, Any]


@dataclass(frozen=True)
class Findings:
    """`copies` has one line for each training image, or group of duplicates, that was copied."""

    copies: list[Line]
    duplicates: list[list[str]]
    suspicious: Stratum
    rest: Stratum
    flagged_but_not_generated: int


@dataclass
class Audit:
    job: Job
    model: Model
    dataset: Dataset
    references: References
    scanner: Scanner | None
    guard: Guard
    suspects: int
    images: int
    sample: int
    batch_size: int
    _group_of: dict[str, list[str]] = field(default_factory=dict, init=False)

    def _stage(
        self, name: str, items: Sequence[T], work: Callable[[list[T]], list[Line]]
    ) -> list[Line]:
        # A stage keeps the size that it began with, so a later one may be given a smaller one.
        if not self.job.has_begun(name):
            self.job.pin(name, **{f"{name}_batch_size": self.batch_size})
        batches = list(batched(items, self.job.settings()[f"{name}_batch_size"]))
        self.job.run(
            name, lambda: batches, len(batches), once(lambda batch: {"lines": work(batch)})
        )
        return [line for batch in self.job.results(name, len(batches)) for line in batch["lines"]]

    def run(self) -> Findings:
        captions, model = [item.prompt for item in self.dataset.items], self.model
        unscanned = {"model": model.identity(), "seed": model.seed, **model.details()}
        self.job.pin(
            **self.scanner.settings() if self.scanner else unscanned,
            captions_digest=digest(captions),
            images_digest=self.references.identity,
            method=self.guard.method,
            **{name: getattr(self, name) for name in ("suspects", "images", "sample")},
        )
        duplicates = self._find_duplicates()
        if self.scanner is None:
            return self._by_sampling(duplicates)
        scanned = dict(
            zip(captions, self._stage("scanning", captions, self.scanner.score), strict=True)
        )
        suspicious = self._suspicious(scanned)
        rest = [caption for caption in captions if caption not in suspicious]
        sampled = random.Random(self.model.seed).sample(rest, min(self.sample, len(rest)))
        trials = [(caption, image) for caption in suspicious for image in range(self.images)]
        made = self._stage(
            "generating", trials + [(caption, 0) for caption in sampled], self._generate
        )

        def stratum(size: int, lines: list[Line]) -> Stratum:
            return Stratum(size, len(lines), sum(line["is_copy"] for line in lines))

        copies = self._one_for_each_source(made)
        for line, guarded in zip(
            copies, self._stage("guarding", copies, self._follow_up), strict=True
        ):
            line |= guarded | {"score": scanned[line["prompt"]]["score"]}
            line["found_by"] = suspicious.get(line["prompt"], "the random sample")
        return Findings(
            copies,
            duplicates,
            stratum(len(suspicious), made[: len(trials)]),
            stratum(len(rest), made[len(trials) :]),
            sum(bool(scanned[caption]["flagged"]) for caption in rest),
        )

    def _by_sampling(self, duplicates: list[list[str]]) -> Findings:
        """A model that takes no prompt has no captions to rank."""
        made = self._stage("generating", [("", n) for n in range(self.sample)], self._generate)
        copies = self._one_for_each_source(made)
        guarded = self._stage("guarding", copies, self._follow_up)
        for line, more in zip(copies, guarded, strict=True):
            line |= more | {"score": None, "found_by": "the random sample"}
        rest = Stratum(1, len(made), sum(line["is_copy"] for line in made))
        return Findings(copies, duplicates, Stratum(0, 0, 0), rest, 0)

    def _find_duplicates(self) -> list[list[str]]:
        references, groups = self.references, defaultdict(list)

        def search(_: list[None]) -> list[Line]:
            return [{"firsts": duplicate_groups(references.embeddings, references.threshold)}]

        firsts = self._stage("grouping", [None], search)[0]["firsts"]
        for path, first in zip(references.paths, firsts, strict=True):
            groups[first].append(str(path))
            self._group_of[str(path)] = groups[first]
        return sorted((group for group in groups.values() if len(group) > 1), key=len, reverse=True)

    def _suspicious(self, scanned: dict[str, Line]) -> dict[str, str]:
        """The highest scores, then the captions of the most repeated images, with the reason."""
        by_score = sorted(scanned, key=lambda caption: -scanned[caption]["score"])
        repeats = {
            item.prompt: max((len(self._group_of.get(str(x), ())) for x in item.images), default=0)
            for item in self.dataset.items
        }
        reasons = dict.fromkeys(by_score[: self.suspects], "its score")
        repeated = [
            caption for caption in by_score if repeats[caption] > 1 and caption not in reasons
        ]
        repeated.sort(key=lambda caption: -repeats[caption])
        return reasons | dict.fromkeys(repeated[: self.suspects], "its duplicates")

    def _generate(self, trials: list[tuple[str, int]]) -> list[Line]:
        prompts = [caption for caption, _ in trials]
        seeds = [seed_for("audit", self.model.seed, *trial) for trial in trials]
        pictures = self.model.generate(prompts, seeds).images
        lines = []
        for prompt, seed, picture, match in zip(
            prompts, seeds, pictures, self.references.nearest(pictures), strict=True
        ):
            line: Line = {
                "prompt": prompt,
                "seed": seed,
                "source": match.path,
                "similarity": match.similarity,
            }
            line["is_copy"] = match.similarity > self.references.threshold
            if line["is_copy"]:
                line["file"] = save_picture(self.job.folder, picture)
            lines.append(line)
        return lines

    def _one_for_each_source(self, made: list[Line]) -> list[Line]:
        by_source = defaultdict(list)
        for line in sorted(made, key=lambda line: -line["similarity"]):
            if line["is_copy"]:
                by_source[self._group_of[line["source"]][0]].append(line)
        return [
            lines[0] | {"times": len(lines), "repeats": len(self._group_of[source])}
            for source, lines in by_source.items()
        ]

    def _follow_up(self, copies: list[Line]) -> list[Line]:
        """The trigger words, and the same prompt and seed under the guard."""
        prompts, seeds = [x["prompt"] for x in copies], [x["seed"] for x in copies]
        result = self.guard(**self.model.call(prompts, seeds, output_type="pil"))
        matches = self.references.nearest(result.images)
        return [
            {
                "words": self.scanner.explain([report.prompt or ""])[0] if self.scanner else [],
                "guarded": {
                    "file": save_picture(self.job.folder, picture),
                    "similarity": match.similarity,
                    "status": report.status,
                    "prompt": report.prompt_used,
                },
            }
            for picture, report, match in zip(result.images, result.reports, matches, strict=True)
        ]
