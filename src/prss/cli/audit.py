from pathlib import Path
from typing import Annotated

import typer

from ..io.prompts import read_prompts
from .calibrate import ordinary_prompts
from .options import BatchSize, Column, DescriptorOptions, ModelOptions, ParaphraseOptions
from .output import say, show_table
from .scan import Noises, ScanSteps

COPIES_EXIT = 4
ROWS_SHOWN = 10


def audit(
    dataset: Annotated[Path, typer.Argument(help="The training images with their captions.")],
    options: ModelOptions,
    words: ParaphraseOptions,
    copies: DescriptorOptions,
    out: Annotated[
        Path, typer.Option(file_okay=False, help="The audit's folder. Give it again to resume.")
    ] = Path("prss-audit"),
    references: Annotated[
        Path | None, typer.Option(help="The images, if DATASET is a table.")
    ] = None,
    column: Column = None,
    suspects: Annotated[
        int, typer.Option(min=1, help="How many of the highest scores to follow up.")
    ] = 200,
    images: Annotated[int, typer.Option(min=1, max=1024, help="For each suspicious caption.")] = 4,
    sample: Annotated[int, typer.Option(min=1, help="How many other captions to try once.")] = 300,
    noises: Noises = 1,
    scan_steps: ScanSteps = 1,
    index: Annotated[
        Path | None, typer.Option(help="Where to keep the index. Default: the cache.")
    ] = None,
    batch_size: BatchSize = 16,
    max_copies: Annotated[
        int, typer.Option(min=0, help="Exit with 4 if more images were copied.")
    ] = 0,
) -> None:
    """Find the training images that a fine-tune reproduces, before you release it."""
    from ..copies.references import References
    from ..guard import Guard
    from ..io.datasets import read_dataset
    from ..io.jobs import Job, is_first_process
    from ..workflows.auditing.audit import Audit
    from ..workflows.auditing.report import write_report
    from ..workflows.calibrate import calibrate
    from ..workflows.scanner import Scanner

    (job := Job(out, "audit")).check_folder()
    training = read_dataset(dataset.resolve(), references and references.resolve(), column)
    # An audit's own pictures are no training images, even where its folder lies among them.
    audits = {out.resolve(), *(path.parent for path in dataset.resolve().glob("*/audit.json"))}
    training.uncaptioned[:] = [x for x in training.uncaptioned if audits.isdisjoint(x.parents)]
    model, thresholds = options.build(), options.loaded_thresholds
    paraphraser, _ = words.build(options)
    descriptor, pipe = copies.build(model), model.pipe
    files = [path for item in training.items for path in item.images] + training.uncaptioned
    with job.lock("preparing"):
        known = References(files, descriptor, index=index)
        if thresholds is None:
            say("With no --thresholds, the audit first calibrates on our ordinary prompts.")
            prompts = read_prompts(ordinary_prompts(options))
            settings = {"seed": options.seed, "batch_size": batch_size, **model.arguments}
            thresholds = calibrate(
                pipe, prompts, references=known, checkpoint=out / "calibrating", **settings
            )
            if not job.has_begun("*"):
                thresholds.save(out / "thresholds.json")

    job.pin("guarding", paraphrases=paraphraser.settings())
    scanner = Scanner(model, thresholds, "magnitude", noises, scan_steps, options.seed)
    guard = Guard(pipe, thresholds, paraphraser, on_unresolved="ignore")
    run = Audit(job, model, training, known, scanner, guard, suspects, images, sample, batch_size)
    findings = run.run()
    if not is_first_process():
        return
    rate, low, high = write_report(run, findings)
    if found := findings.copies:
        show_table(
            "The closest copies",
            ["similarity", "guarded", "training image", "repeats", "caption"],
            [
                (
                    f"{x['similarity']:.2f}",
                    f"{x['guarded']['similarity']:.2f}",
                    Path(x["source"]).name,
                    x["repeats"],
                    x["prompt"],
                )
                for x in found[:ROWS_SHOWN]
            ],
        )
    say(f"{len(found)} training images were copied. Rate: {rate:.2%} ({low:.2%} to {high:.2%}).")
    say(f"{len(findings.duplicates)} groups of duplicates, {len(known.unreadable)} files skipped.")
    say(f"Report: {out / 'report.html'}")
    if len(found) > max_copies:
        raise typer.Exit(COPIES_EXIT)
