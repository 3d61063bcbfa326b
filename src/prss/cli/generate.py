from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..core.errors import InputError
from ..options import (
    BatchSize,
    Column,
    DescriptorOptions,
    GuardOptions,
    ModelOptions,
    ParaphraseOptions,
)
from .models import model_of
from .output import say, show_table

if TYPE_CHECKING:
    from ..workflows.generate.run import Made

UNRESOLVED_EXIT = 3


class OnUnresolved(StrEnum):
    error = "error"
    warn = "warn"
    ignore = "ignore"


def generate(
    options: ModelOptions,
    guarding: GuardOptions,
    paraphrase_options: ParaphraseOptions,
    descriptor_options: DescriptorOptions,
    prompt: Annotated[
        str | None, typer.Argument(help="One prompt, if the model takes one.")
    ] = None,
    prompts: Annotated[
        Path | None, typer.Option(help="A file of prompts, in place of the one prompt.")
    ] = None,
    column: Column = None,
    negative_prompt: Annotated[
        str | None, typer.Option(help="What the images should not show.")
    ] = None,
    images: Annotated[
        int, typer.Option(min=1, max=100_000, help="How many images to draw of each prompt.")
    ] = 1,
    batch_size: BatchSize = 1,
    out: Annotated[
        Path, typer.Option(file_okay=False, help="The folder that the images are added to.")
    ] = Path("prss-output"),
    on_unresolved: Annotated[
        OnUnresolved | None,
        typer.Option(
            help="What to do with an image that may still be a copy. The default, error, tries "
            "other seeds, then withholds it and exits with status 3. The others write it."
        ),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Skip what this command has already made in --out.")
    ] = False,
) -> None:
    """Generate guarded images, with a report on each. Image number k has the seed --seed + k."""
    if guarding.observe and on_unresolved == "error":
        raise InputError("--observe delivers every image, so leave out --on-unresolved error.")
    from ..workflows.generate import run as workflow

    texts = workflow.prompts_from(prompt, prompts, column)
    withhold = on_unresolved in (None, "error") and not guarding.observe
    made = workflow.generate(
        model_of(options),
        guarding,
        paraphrase_options,
        descriptor_options,
        texts,
        out,
        negative_prompt=negative_prompt,
        images=images,
        batch_size=batch_size,
        withhold=withhold,
        resume=resume,
    )
    if made is None:
        return say(f"Nothing is left to make in {out}.")
    _summarise(made)
    if made.cut:
        typer.echo(f"Notice: {made.cut} prompts were cut at the tokenizer's limit.", err=True)
    if (unresolved := made.statuses["unresolved"]) and on_unresolved != "ignore":
        fate = "were withheld" if withhold else "may be copies"
        fate += ", since --observe treats none" * guarding.observe
        typer.echo(f"Warning: {unresolved} images are unresolved and {fate}.", err=True)
        raise typer.Exit(UNRESOLVED_EXIT if withhold else 0)


def _cells(line: dict[str, Any]) -> dict[str, Any]:
    remedy = line["applied"] if line["flagged"] else ""
    if line["seed_used"] is not None:
        remedy += f", seed {line['seed_used']}"
    if outcome := line["would_have"]:
        remedy += f"; would have been {outcome['status']}, by {outcome['applied']}"
    if line["paraphraser_error"]:
        remedy += f", since {line['paraphraser_error']}"
    return {
        "file": line["file"] or "withheld",
        "status": "blacked out" if line["blacked_out"] else line["status"],
        "first-step signal": None if line["magnitude"] is None else f"{line['magnitude']:.2f}",
        "prompt": line["prompt"],
        "flagged because": line["reason"],
        "remedy": remedy,
        "what changed": "\n".join(line["changes"]),
    }


def _summarise(made: "Made") -> None:
    if rows := [_cells(line) for line in made.shown]:
        columns = [name for name in rows[0] if any(row[name] for row in rows)]
        cells = ([row[name] or "" for name in columns] for row in rows)
        show_table(f"Guarded by {made.method}", columns, cells)
    statuses = made.statuses
    counts = ", ".join(f"{statuses[name]} {name}" for name in ("clean", "mitigated", "unresolved"))
    if black := statuses["blacked out"]:
        counts += f", {black} blacked out by a safety checker or an overflow"
    say(f"{statuses.total()} images: {counts}. Report: {made.report}")
