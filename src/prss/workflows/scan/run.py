"""Ranks prompts by how likely they are to copy."""

import hashlib
import heapq
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...core.errors import InputError
from ...core.randomness import first_seed
from ...datasets.labels import kind_of
from ...datasets.prompts import PromptRow, check_prompt, read_prompt_rows, read_prompts
from ...methods import signal_named
from ...runtime.progress import batched, track
from ...store.files import replacing
from ...store.jobs import Job, is_first_process, once
from ...store.spreadsheets import write_csv
from ...store.thresholds import Thresholds
from ..model import AnyPath, Model
from .scanner import Scanner, Words


@dataclass(frozen=True)
class ScanRow:
    """`flagged` is None without thresholds. docs/reference/research.md describes each field."""

    prompt: str
    score: float
    flagged: bool | None
    evidence: float | None = None
    words: Words | None = None


@dataclass
class ScanSummary:
    """`labels` and `scores` are those of the prompts that the file labels."""

    judged: bool
    prompts: int = 0
    flagged: int = 0
    riskiest: list[dict[str, Any]] = field(default_factory=list)
    labels: list[bool] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)


def _scanner(model: Model, signal: str, noises: int, steps: int) -> Scanner:
    signal_named(signal)
    if model.calibrated and model.thresholds is not None:
        model.calibrated.for_signal(signal)
    return Scanner(model, model.fitting_thresholds(), signal, noises, steps)


def _lines(scanner: Scanner, prompts: list[str], explain: bool) -> list[dict[str, Any]]:
    lines = scanner.score(prompts)
    for line, words in zip(lines, scanner.explain(prompts) if explain else [], strict=False):
        line["words"] = words
    return lines


def scan(
    pipe: Any,
    prompts: Iterable[str] | Path,
    thresholds: Thresholds | AnyPath | None = None,
    *,
    signal: str = "magnitude",
    noises: int = 1,
    scan_steps: int = 1,
    explain: bool = False,
    seed: int = 0,
    batch_size: int = 32,
    progress: bool = True,
    **pipeline_arguments: Any,
) -> list[ScanRow]:
    """A row for each prompt, in order, without making images. A `Path` is a file of prompts.

    The steps and size default to those that the thresholds were made for.
    """
    if isinstance(prompts, str):
        raise InputError("prompts must be a list of prompts or a Path, not one string.")
    texts = read_prompts(prompts) if isinstance(prompts, Path) else list(prompts)
    for text in texts:
        check_prompt(text)
    if min(noises, scan_steps, batch_size) < 1:
        raise InputError("noises, scan_steps and batch_size must be at least 1.")
    if generator := pipeline_arguments.pop("generator", None):
        seed = first_seed(generator)
    model = Model(pipe, thresholds, seed=seed, pipeline_arguments=pipeline_arguments)
    scanner, batches = _scanner(model, signal, noises, scan_steps), list(batched(texts, batch_size))
    return [
        ScanRow(prompt, **line)
        for batch in track(batches, "Scanning", len(batches), progress)
        for prompt, line in zip(batch, _lines(scanner, batch, explain), strict=True)
    ]


def _count_and_digest(file: Path, column: str | None) -> tuple[int, str]:
    """Reads the whole file, so that a bad line is found before any work."""
    content, count = hashlib.sha256(), 0
    for row in read_prompt_rows(file, column):
        content.update(json.dumps(row.prompt).encode())
        count += 1
    return count, content.hexdigest()


def scan_file(
    model: Model,
    file: Path,
    out: Path,
    *,
    column: str | None,
    signal: str,
    noises: int,
    scan_steps: int,
    explain: bool,
    top: int,
    batch_size: int,
) -> ScanSummary | None:
    """Streams and resumes. Of the processes that a launcher starts, only the first sums up."""
    if out.suffix.lower() not in (".jsonl", ".csv"):
        raise InputError(f"--out must end in .jsonl or .csv, and {out} doesn't.")
    count, content = _count_and_digest(file, column)
    job, total = Job(out.with_name(f"{out.name}.partial"), "scan"), -(-count // batch_size)
    with job.scratch_for(out):
        if out.exists():
            if is_first_process():
                raise InputError(f"{out} exists. Give another --out.")
            return None
        scanner = _scanner(model, signal, noises, scan_steps)
        job.pin(
            **scanner.settings(), prompts_digest=content, explain=explain, batch_size=batch_size
        )

        def score(rows: list[PromptRow]) -> dict[str, Any]:
            return {"lines": _lines(scanner, [row.prompt for row in rows], explain)}

        def batches() -> Iterator[list[PromptRow]]:
            return batched(read_prompt_rows(file, column), batch_size)

        job.run("scanning", batches, total, once(score))
        if not is_first_process():
            return None
        scored = (line for batch in job.results("scanning", total) for line in batch["lines"])
        summary = ScanSummary(scanner.thresholds is not None)
        lines = _counted(zip(read_prompt_rows(file, column), scored, strict=True), summary, top)
        # Inside the job's folder, so that what a kill leaves of it goes with that.
        with replacing(out, job.folder) as scratch:
            if out.suffix.lower() == ".csv":
                write_csv(scratch, lines)
            else:
                with scratch.open("w", encoding="utf-8") as written:
                    written.writelines(json.dumps(line) + "\n" for line in lines)
    return summary


def _counted(
    scored: Iterable[tuple[PromptRow, dict[str, Any]]], summary: ScanSummary, top: int
) -> Iterator[dict[str, Any]]:
    """The output's lines, which fill in `summary` as they pass."""
    riskiest: list[tuple[float, int, dict[str, Any]]] = []
    for row, measured in scored:
        line = {"prompt": row.prompt, **measured, "label": kind_of(row.fields)}
        summary.prompts += 1
        summary.flagged += bool(line["flagged"])
        if line["label"]:
            summary.labels.append(line["label"] != "ordinary")
            summary.scores.append(line["score"])
        keep = heapq.heappush if len(riskiest) < top else heapq.heappushpop
        keep(riskiest, (line["score"], -summary.prompts, line))
        yield line
    summary.riskiest = [line for *_, line in sorted(riskiest, reverse=True)]
