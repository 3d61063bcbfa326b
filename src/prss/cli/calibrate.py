from pathlib import Path
from typing import Annotated

import typer

from ..options import BatchSize, Column, DescriptorOptions, ModelOptions, ReferenceFolder
from .models import model_of
from .output import say, show_table

OUTLIERS_SHOWN = 10


def calibrate(
    options: ModelOptions,
    descriptor_options: DescriptorOptions,
    prompts: Annotated[
        Path | None,
        typer.Option(
            help="A file of ordinary prompts, like those of your users. The default is 291 "
            "built-in prompts."
        ),
    ] = None,
    column: Column = None,
    false_alarms: Annotated[
        float, typer.Option(help="The share of ordinary images to flag.")
    ] = 0.01,
    signal: Annotated[
        list[str] | None,
        typer.Option(
            help="The first-step signal to calibrate. The default is magnitude. May be repeated."
        ),
    ] = None,
    references: ReferenceFolder = None,
    batch_size: BatchSize = 8,
    out: Annotated[Path, typer.Option(dir_okay=False, help="The file to write.")] = Path(
        "thresholds.json"
    ),
    add: Annotated[
        bool,
        typer.Option(
            "--add", help="Add these thresholds to an existing file, as for another image size."
        ),
    ] = False,
    cache: Annotated[
        bool, typer.Option(help="Keep the runs in your cache, to resume from and to reuse.")
    ] = True,
) -> None:
    """Set thresholds from ordinary prompts, for a chosen false-alarm rate."""
    model = model_of(options)
    from ..workflows.calibrate.run import calibrate_to_file

    thresholds, count = calibrate_to_file(
        model,
        descriptor_options,
        out,
        prompts=prompts,
        column=column,
        false_alarms=false_alarms,
        signals=signal or ["magnitude"],
        references=references,
        batch_size=batch_size,
        add=add,
        cache=cache,
    )
    show_table(
        f"{model.name}: {count} prompts, {false_alarms:.2%} false alarms",
        ["signal", "flag", "ramp", "detectors"],
        [
            (
                x.signal,
                f"{x.flag:.3g}",
                f"{x.ramp_start:.3g} to {x.ramp_end:.3g}",
                ", ".join(x.detectors),
            )
            for x in thresholds.entries()
        ],
    )
    if outliers := thresholds.outliers:
        title = f"{len(outliers)} prompts look memorized (the file lists them all)"
        show_table(title, ["prompt"], [[prompt] for prompt in outliers[:OUTLIERS_SHOWN]])
    say(f"Wrote {out}. Use it with --thresholds {out}.")
