import shutil
from pathlib import Path
from typing import Annotated

import typer

from .. import testbed
from ..core.errors import InputError
from ..io.prompts import read_prompts
from .options import BatchSize, Column, DescriptorOptions, ModelOptions, ReferenceFolder
from .output import say, show_table

OUTLIERS_SHOWN = 10


def ordinary_prompts(options: ModelOptions) -> Path:
    from ..workflows.calibrate import ORDINARY_PROMPTS

    return testbed.DATA / "calibration.txt" if options.is_testbed else ORDINARY_PROMPTS


def calibrate(
    options: ModelOptions,
    copies: DescriptorOptions,
    prompts: Annotated[
        Path | None, typer.Option(help="Ordinary prompts, like your users'. Default: our own set.")
    ] = None,
    column: Column = None,
    false_alarms: Annotated[
        float, typer.Option(help="The share of ordinary images to flag.")
    ] = 0.01,
    signal: Annotated[
        list[str] | None, typer.Option(help="Default: magnitude. May be repeated.")
    ] = None,
    references: ReferenceFolder = None,
    batch_size: BatchSize = 8,
    out: Annotated[Path, typer.Option(dir_okay=False, help="The file to write.")] = Path(
        "thresholds.json"
    ),
    add: Annotated[
        bool, typer.Option("--add", help="Add to an existing file, such as another image size.")
    ] = False,
) -> None:
    """Set thresholds from ordinary prompts, for a chosen false-alarm rate."""
    from ..io.thresholds import Thresholds
    from ..method.registry import signal_named
    from ..workflows import calibrate as calibration

    texts = read_prompts(prompts or ordinary_prompts(options), column)
    calibration.check_sample(texts, false_alarms)
    for name in signal or []:
        signal_named(name)
    if out.exists() and not add:
        raise InputError(f"{out} exists. Give another --out, or --add to extend or update it.")
    earlier = Thresholds.load(out) if out.exists() else None
    model = options.build()
    known, pipe = copies.references(references, model), model.pipe
    (checkpoint := out.with_name(f"{out.name}.partial")).mkdir(parents=True, exist_ok=True)

    thresholds = calibration.calibrate(
        pipe,
        texts,
        false_alarms,
        signal=signal or "magnitude",
        seed=options.seed,
        batch_size=batch_size,
        references=known,
        checkpoint=checkpoint,
        **model.arguments,
    )
    (earlier.merge(thresholds) if earlier else thresholds).save(out)
    shutil.rmtree(checkpoint)

    show_table(
        f"{model.name}: {len(texts)} prompts, {false_alarms:.2%} false alarms",
        ["signal", "flag", "ramp", "whole-run limit"],
        [
            (
                x.signal,
                f"{x.flag:.3g}",
                f"{x.ramp_start:.3g} to {x.ramp_end:.3g}",
                f"{x.evidence_limit():.3g}" if x.profile else "",
            )
            for x in thresholds.entries()
        ],
    )
    if outliers := thresholds.outliers:
        title = f"{len(outliers)} prompts look memorized (the file lists them all)"
        show_table(title, ["prompt"], [[prompt] for prompt in outliers[:OUTLIERS_SHOWN]])
    say(f"Wrote {out}. Use it with --thresholds {out}.")
