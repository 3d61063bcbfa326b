from pathlib import Path
from typing import Annotated

import typer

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
    prompt: Annotated[
        str | None, typer.Option(help="The caption of the images that have none.")
    ] = None,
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
    values = options.values() | vars(words) | vars(copies)
    from ..io.jobs import is_first_process
    from ..workflows import audit as workflow

    result = workflow.audit(
        values.pop("model"),
        dataset,
        prompt,
        out=out,
        references=references,
        column=column,
        suspects=suspects,
        images=images,
        sample=sample,
        noises=noises,
        scan_steps=scan_steps,
        index=index,
        batch_size=batch_size,
        **values,
    )
    if not is_first_process():
        return
    rate, low, high = result.copy_rate
    if found := result.copies:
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
    say(f"{len(result.duplicates)} groups of duplicates, {len(result.unreadable)} files skipped.")
    say(f"Report: {result.report}")
    if len(found) > max_copies:
        raise typer.Exit(COPIES_EXIT)
