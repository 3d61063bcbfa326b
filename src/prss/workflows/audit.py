"""Finds the training images that a model reproduces."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..copies.references import References
from ..core.errors import InputError
from ..guard import Guard
from ..io.datasets import read_dataset
from ..io.jobs import Job, is_first_process
from ..io.prompts import check_prompt, read_prompts
from ..io.thresholds import Thresholds
from .auditing.audit import Audit
from .auditing.rates import copy_rate
from .auditing.report import write_report
from .calibrate import calibrate, ordinary_prompts
from .guarding import split_options
from .model import AnyPath, Model
from .scanner import Scanner

logger = logging.getLogger("prss")


@dataclass(frozen=True)
class AuditResult:
    """`copied` has the training files that came back, with their duplicates. `copies` says more.

    `copy_rate` is an estimate with its 95% interval. `report` is the page, if there is an `out`.
    """

    copied: list[Path]
    copies: list[dict[str, Any]]
    copy_rate: tuple[float, float, float]
    duplicates: list[list[str]]
    unreadable: list[str]
    report: Path | None


def _thresholds(model: Model, job: Job, known: References, batch_size: int) -> Thresholds:
    if thresholds := model.fitting_thresholds():
        return thresholds
    logger.warning("With no thresholds, the audit first calibrates on our ordinary prompts.")
    settings: dict[str, Any] = {"seed": model.seed, "batch_size": batch_size}
    thresholds = calibrate(
        model.pipe,
        read_prompts(ordinary_prompts(model)),
        references=known,
        checkpoint=job.folder / "calibrating",
        **settings | model.arguments,
    )
    if not job.has_begun("*"):
        thresholds.save(job.folder / "thresholds.json")
    return thresholds


def audit(
    pipe: Any,
    dataset: AnyPath,
    prompt: str | None = None,
    *,
    out: AnyPath | None = None,
    references: AnyPath | None = None,
    column: str | None = None,
    suspects: int = 200,
    images: int = 4,
    sample: int = 300,
    noises: int = 1,
    scan_steps: int = 1,
    index: AnyPath | None = None,
    batch_size: int = 16,
    **options: Any,
) -> AuditResult:
    """`pipe` is a pipeline or a model's name, and `prompt` the caption of images that have none.

    `options` are the command's others, such as `thresholds` and `descriptor`, and the pipeline's.
    With `out`, the report is written there, and an interrupted audit resumes.
    """
    if min(suspects, images, sample, noises, scan_steps, batch_size) < 1:
        raise InputError("The counts of captions, images, noises and steps must be at least 1.")
    if prompt is not None:
        check_prompt(prompt)
    model, words, copies = split_options(pipe, options)
    dataset = Path(dataset).resolve()
    with ExitStack() as stack:
        job = Job(Path(out or stack.enter_context(TemporaryDirectory())), "audit")
        job.check_folder()
        # An audit's own pictures are no training images, even where its folder lies among them.
        audits = {job.folder.resolve(), *(path.parent for path in dataset.glob("*/audit.json"))}
        folder = Path(references).resolve() if references else None
        caption = prompt if model.takes_prompt else ""
        training = read_dataset(dataset, folder, column, caption, skipped=audits)
        paraphraser, _ = words.build(model)
        descriptor, conditional = copies.build(model), model.host.pipeline.takes_prompt
        files = [path for item in training.items for path in item.images] + training.uncaptioned
        with job.lock("preparing"):
            known = References(files, descriptor, index=index)
            thresholds = _thresholds(model, job, known, batch_size) if conditional else None

        job.pin("guarding", paraphrases=paraphraser.settings())
        scanner = (
            Scanner(model, thresholds, "magnitude", noises, scan_steps) if thresholds else None
        )
        judges = {"thresholds": thresholds} if thresholds else {"references": known}
        guard = Guard(model.pipe, paraphraser=paraphraser, on_unresolved="ignore", **judges)
        run = Audit(
            job, model, training, known, scanner, guard, suspects, images, sample, batch_size
        )
        findings = run.run()
        if out and is_first_process():
            write_report(run, findings)
    groups = {path: group for group in findings.duplicates for path in group}
    sources = (path for x in findings.copies for path in groups.get(x["source"], [x["source"]]))
    return AuditResult(
        sorted(map(Path, sources)),
        findings.copies,
        copy_rate([findings.suspicious, findings.rest]),
        findings.duplicates,
        known.unreadable,
        Path(out, "report.html") if out else None,
    )
