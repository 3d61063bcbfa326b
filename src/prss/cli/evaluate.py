import math
from pathlib import Path
from typing import Annotated, Any

import typer

from ..options import Column, DescriptorOptions, ModelOptions, ParaphraseOptions
from .models import values_of
from .output import say, show_table

Baseline = Annotated[str, typer.Option(help="The method that the others are compared with.")]
AtClip = Annotated[
    str | None,
    typer.Option(help="The CLIP scores at which to compare the methods, separated by commas."),
]


def _listed(text: str) -> Any:
    return typer.Option(help=f"{text} Separate them by commas.", rich_help_panel="Sweep")


def _counted(text: str) -> Any:
    return typer.Option(min=1, max=1024, help=text, rich_help_panel="Sweep")


def evaluate(
    options: ModelOptions,
    paraphrase_options: ParaphraseOptions,
    descriptor_options: DescriptorOptions,
    out: Annotated[
        Path,
        typer.Option(file_okay=False, help="The run's folder. Give it again to resume or extend."),
    ],
    dataset: Annotated[
        Path | None, typer.Option(help="The memorized prompts, with their training pictures.")
    ] = None,
    references: Annotated[
        Path | None, typer.Option(help="The folder of pictures, if --dataset is a table.")
    ] = None,
    ordinary: Annotated[
        Path | None, typer.Option(help="A file of ordinary prompts, to measure side effects on.")
    ] = None,
    column: Column = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Use only this many prompts of each kind.")
    ] = None,
    preset: Annotated[
        str | None,
        typer.Option(
            help="A prepared experiment: sd14 (the paper's Fig. 6), sd14-quick, paper, or a "
            "TOML file."
        ),
    ] = None,
    methods: Annotated[
        str | None,
        _listed(
            "The methods to compare. The default is the paper's four, and watch if it can run."
        ),
    ] = None,
    signals: Annotated[
        str | None,
        _listed("The signals to compare: magnitude, masked, anisotropy or anisotropy-sd2."),
    ] = None,
    flags: Annotated[
        str | None, _listed("The thresholds to try, as values of the first-step signal.")
    ] = None,
    false_alarms: Annotated[
        str | None, _listed("The thresholds to try, as false-alarm rates.")
    ] = None,
    ramps: Annotated[
        str | None,
        _listed(
            "The re-anchoring ramps: fixed, as in the authors' code, or from-flag, as "
            "in their Eq. 16."
        ),
    ] = None,
    images: Annotated[
        int | None, _counted("How many images to draw of each memorized prompt.")
    ] = None,
    ordinary_images: Annotated[
        int | None, _counted("How many images to draw of each ordinary prompt.")
    ] = None,
    batch_size: Annotated[
        int | None, _counted("How many images are drawn and stored together.")
    ] = None,
    clip: Annotated[str | None, typer.Option(help="The CLIP model that scores utility.")] = None,
    save_images: Annotated[bool, typer.Option("--save-images", help="Keep every image.")] = False,
    baseline: Baseline = "none",
    at_clip: AtClip = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Check the options, and state a preset's time and disk."),
    ] = False,
) -> None:
    """Sweep methods, signals and thresholds over a dataset, and write the report."""
    values = values_of(options) | vars(paraphrase_options) | vars(descriptor_options)
    from ..workflows.evaluate import run as workflow

    lines = workflow.evaluate(
        out=out,
        dataset=dataset,
        references=references,
        ordinary=ordinary,
        column=column,
        limit=limit,
        preset=preset,
        methods=methods,
        signals=signals,
        flags=flags,
        false_alarms=false_alarms,
        ramps=ramps,
        images=images,
        ordinary_images=ordinary_images,
        batch_size=batch_size,
        clip=clip,
        save_images=save_images,
        baseline=baseline,
        at_clip=at_clip,
        dry_run=dry_run,
        **values,
    )
    if lines is not None:
        show_run(run=out, out=out, lines=lines)


def show_run(run: Path, out: Path, lines: Any) -> None:
    from ..workflows.evaluate.points import curve_name, level_name
    from ..workflows.evaluate.results import read_about
    from ..workflows.evaluate.tables import MISSING

    about = read_about(run)

    def cells(x: Any) -> list[object]:
        forms = {
            "copies": ".1%",
            "similarity": ".2f",
            "clip": ".1f",
            "cost": ".2f",
            "changed": ".1%",
        }
        numbers = (MISSING if math.isnan(x[k]) else f"{x[k]:{v}}" for k, v in forms.items())
        name = curve_name(x["method"], x["signal"], x["ramp"])
        return [name, level_name(x), *numbers, x["unresolved"]]

    columns = [
        "method",
        "threshold",
        "copies",
        "similarity",
        "CLIP",
        "cost",
        "changed",
        "unresolved",
    ]
    for kind, own in lines.groupby("kind", sort=False):
        title = f"{about['model']['model']}, {kind} prompts, {own.images.iloc[0]} images a point"
        show_table(title, columns, map(cells, own.to_dict("records")))
    if links := about.get("links"):
        say(f"{links['dead']} of {links['tried']} links were dead. Their prompts are left out.")
    if unreadable := about["unreadable_references"]:
        say(f"{len(unreadable)} references are missing or unreadable. The report lists them.")
    if black := lines.blacked_out.sum():
        say(f"{black} images were blacked out. Their prompts are left out at those points.")
    if conclusion := lines.attrs["conclusion"]:
        say(conclusion)
    say(f"Report: {out / 'report.html'}")
