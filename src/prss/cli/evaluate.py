from pathlib import Path
from typing import Annotated, Any

import typer

from .options import Column, DescriptorOptions, ModelOptions, ParaphraseOptions
from .output import say, show_table


def _listed(text: str) -> Any:
    return typer.Option(help=f"{text} Separated by commas.", rich_help_panel="Sweep")


def _counted(text: str) -> Any:
    return typer.Option(min=1, max=1024, help=text, rich_help_panel="Sweep")


def evaluate(
    options: ModelOptions,
    words: ParaphraseOptions,
    copies: DescriptorOptions,
    out: Annotated[
        Path,
        typer.Option(file_okay=False, help="The run's folder. Give it again to resume or extend."),
    ],
    dataset: Annotated[
        Path | None, typer.Option(help="Memorized prompts with their images.")
    ] = None,
    references: Annotated[
        Path | None, typer.Option(help="The images, if --dataset is a table.")
    ] = None,
    ordinary: Annotated[
        Path | None, typer.Option(help="Ordinary prompts, for side effects.")
    ] = None,
    column: Column = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Only the first prompts of each kind.")
    ] = None,
    preset: Annotated[str | None, typer.Option(help="paper: the papers' SD 1.4 protocol.")] = None,
    methods: Annotated[
        str | None, _listed("Default: the paper's four, and watch if it can run.")
    ] = None,
    signals: Annotated[str | None, _listed("magnitude, masked, anisotropy.")] = None,
    flags: Annotated[str | None, _listed("Thresholds as values of flag.")] = None,
    false_alarms: Annotated[str | None, _listed("Thresholds as calibrated rates.")] = None,
    ramps: Annotated[str | None, _listed("fixed (the authors' code), from-flag (Eq. 16).")] = None,
    images: Annotated[int | None, _counted("For each memorized prompt.")] = None,
    ordinary_images: Annotated[int | None, _counted("For each ordinary prompt.")] = None,
    batch_size: Annotated[int | None, _counted("Images in a unit of work.")] = None,
    clip: Annotated[str | None, typer.Option(help="The CLIP model that scores utility.")] = None,
    save_images: Annotated[bool, typer.Option("--save-images", help="Keep every image.")] = False,
) -> None:
    """Sweep methods, signals and thresholds over a dataset, and write the report."""
    values = options.values() | vars(words) | vars(copies)
    from ..workflows import evaluate as workflow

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
        **values,
    )
    if lines is not None:
        _show(run=out, out=out, lines=lines)


def report(
    run: Annotated[Path, typer.Argument(help="A folder that prss evaluate wrote.")],
    out: Annotated[
        Path | None, typer.Option(file_okay=False, help="Default: the run's folder.")
    ] = None,
) -> None:
    """Write a run's page, figures and tables."""
    from ..workflows.evaluation.report import write_report

    _show(run, out or run, write_report(run, out or run))


def _show(run: Path, out: Path, lines: Any) -> None:
    from ..workflows.evaluation.figures import curve_name
    from ..workflows.evaluation.results import read_about

    about = read_about(run)

    def cells(x: Any) -> list[object]:
        level = f"{x.false_alarms:.1%} alarms" if x.false_alarms > 0 else f"flag {x.flag:g}"
        numbers = f"{x.copies:.1%}", f"{x.similarity:.2f}", f"{x.clip:.1f}", f"{x.changed:.1%}"
        name = curve_name(x.method, x.signal, x.ramp)
        return [name, "" if name == "unguarded" else level, *numbers, x.unresolved]

    columns = ["method", "threshold", "copies", "similarity", "CLIP", "changed", "unresolved"]
    for kind, own in lines.groupby("kind", sort=False):
        title = f"{about['model']['model']}, {kind} prompts, {own.images.iloc[0]} images a point"
        show_table(title, columns, map(cells, own.itertuples()))
    if unreadable := about["unreadable_references"]:
        say(f"{len(unreadable)} references are missing or unreadable. The report lists them.")
    if black := lines.blacked_out.sum():
        say(f"{black} images were blacked out. Their prompts are left out at those points.")
    say(f"Report: {out / 'report.html'}")
