import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import testbed
from ..core.errors import InputError
from .options import Column, DescriptorOptions, ModelOptions, ParaphraseOptions
from .output import say, show_table

USUAL_RATES = [0.01, 0.05, 0.2]
USUAL_FLAGS = [1, 2, 3, 4, 5]


def _listed(text: str) -> Any:
    return typer.Option(help=f"{text} Separated by commas.", rich_help_panel="Sweep")


def _counted(text: str) -> Any:
    return typer.Option(min=1, max=1024, help=text, rich_help_panel="Sweep")


def _names(text: str | None) -> list[str]:
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def _numbers(text: str | None) -> list[float]:
    try:
        return [float(name) for name in _names(text)]
    except ValueError as error:
        raise InputError(f"{text!r} is not a list of numbers such as 0.01,0.05.") from error


def _defaults(
    preset: str | None, options: ModelOptions, copies: DescriptorOptions
) -> dict[str, Any]:
    """The preset's values, after filling in those of its options that were not given."""
    presets = tomllib.loads(
        (files("prss.workflows.evaluation") / "presets.toml").read_text("utf-8")
    )
    preset = preset or ("testbed" if options.is_testbed else "default")
    if preset not in presets:
        raise InputError(f"There is no preset {preset!r}. Choose from: {', '.join(presets)}.")
    chosen: dict[str, Any] = presets["default"] | presets[preset]
    for group in (options, copies):
        for name in chosen.keys() & vars(group).keys():
            if getattr(group, name) is None:
                setattr(group, name, chosen[name])
    return chosen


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
    from ..guard import PUBLISHED
    from ..io.jobs import is_first_process
    from ..workflows.evaluation.experiment import Experiment, read_items
    from ..workflows.evaluation.metrics import ClipScore
    from ..workflows.evaluation.points import sweep

    usual = _defaults(preset, options, copies)
    if dataset is None and not options.is_testbed:
        raise InputError("Give --dataset: the memorized prompts and their training images.")
    if dataset is None:
        dataset, ordinary = testbed.PLANTED, ordinary or testbed.DATA / "ordinary.txt"
    items = read_items(dataset, references, ordinary, column, limit)
    model, thresholds = options.build(), options.loaded_thresholds or PUBLISHED
    by_flag, by_rate = _numbers(flags), _numbers(false_alarms)
    if not by_flag and not by_rate:
        calibrated = bool(thresholds.scores) and "flags" not in usual
        rates = [rate for rate in USUAL_RATES if rate >= (thresholds.false_alarms or 0)]
        by_flag, by_rate = (
            ([], rates or [thresholds.false_alarms or 0])
            if calibrated
            else (usual.get("flags", USUAL_FLAGS), [])
        )
    points = sweep(
        _names(methods) or usual["methods"] + ["watch"] * bool(by_rate and thresholds.profile),
        _names(signals) or usual["signals"],
        _names(ramps) or usual["ramps"],
        by_flag,
        by_rate,
    )
    if not options.loaded_thresholds:
        say("With no --thresholds, the ramp is the authors' 3 to 5, which was set for SD 1.4.")
    if not any(item.kind == "ordinary" for item in items):
        say("With no --ordinary prompts, side effects and detection by prompt are not measured.")
    Experiment(
        model,
        items,
        points,
        thresholds,
        *words.build(options),
        descriptor=copies.build(model),
        clip=ClipScore(clip or usual["clip"], model.device),
        images=images or usual["images"],
        ordinary_images=ordinary_images or usual["ordinary_images"],
        seed=options.seed,
        batch_size=batch_size or usual["batch_size"],
        save_images=save_images,
    ).run(out)
    if is_first_process():
        report(out)


def report(
    run: Annotated[Path, typer.Argument(help="A folder that prss evaluate wrote.")],
    out: Annotated[
        Path | None, typer.Option(file_okay=False, help="Default: the run's folder.")
    ] = None,
) -> None:
    """Write a run's page, figures and tables."""
    from ..workflows.evaluation.figures import curve_name
    from ..workflows.evaluation.report import write_report
    from ..workflows.evaluation.results import read_about

    about, lines = read_about(run), write_report(run, out or run)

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
    say(f"Report: {(out or run) / 'report.html'}")
