import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..core.errors import InputError
from ..options import DescriptorOptions, HidePictures
from .findings import ROWS_SHOWN, exit_with, show_files, show_verdict
from .output import say, show_table

if TYPE_CHECKING:
    from ..workflows.check.result import CheckResult


def check(
    descriptor_options: DescriptorOptions,
    images: Annotated[
        Path, typer.Argument(help="The samples to check. Give a folder, an archive or one file.")
    ],
    more: Annotated[list[Path] | None, typer.Argument(hidden=True, metavar="")] = None,
    against: Annotated[
        list[Path] | None,
        typer.Option(
            help="The training set. Give a folder, an archive, a table or your trainer's "
            "settings file."
        ),
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Go on checking new samples, until Ctrl-C.")
    ] = False,
    out: Annotated[
        Path | None,
        typer.Option(
            file_okay=False,
            help="The report's folder. The default is prss-check, or prss-duplicates with no"
            " --against.",
        ),
    ] = None,
    hide_pictures: HidePictures = False,
    references: Annotated[
        Path | None, typer.Option(help="The folder of pictures, if the training set is a table.")
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(
            help="The device, such as cpu or cuda:1. The default is the GPU, or the CPU with"
            " --follow."
        ),
    ] = None,
) -> None:
    """Find the samples that copy a training picture, and the step at which that starts.

    With no --against, find the duplicates in a set, before you train on it. Neither needs a GPU.
    """
    if more:
        # A shell turns --against pictures/* into one option and some arguments.
        raise InputError(
            f"{str(more[0])!r} is one argument too many. Give folders, not their files, and "
            "--against before each training set."
        )
    for path in (*(against or ()), *(() if follow else [images])):
        if not path.exists():
            raise InputError(f"There is no file or folder {str(path)!r}.")
    from ..runtime.quiet import quiet_transformers
    from ..workflows.check import run as workflow

    quiet_transformers()
    if follow and against:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        say(f"Following {images}. Press Ctrl-C to end with the verdict.")
    result = workflow.check(
        images,
        against or None,
        out=out or Path("prss-check" if against else "prss-duplicates"),
        references=references,
        hide_pictures=hide_pictures,
        follow=_Follower() if follow else None,
        # The trainer needs all of the GPU's memory.
        device=device or ("cpu" if follow else None),
        **vars(descriptor_options),
    )
    _summarise(result)
    show_verdict(result)
    exit_with(bool(result.copied or result.duplicates), result.complete)


class _Follower:
    """Says what is new: each finding, and each checkpoint's count."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def __call__(self, result: "CheckResult") -> None:
        lines = [
            f"{x.path.name} is {'a copy of' if x.verdict == 'copy' else 'close to'} "
            f"{x.reference.name}."
            for x in result.rows
            if x.reference and x.verdict != "new"
        ]
        lines += [
            f"{x.name or 'So far'}: {x.images} checked, {x.copies} copied, {x.close} close."
            for x in result.groups
            if x.images
        ]
        lines += [result.verdict] * bool(result.copied or result.close)
        for line in (x for x in [*lines, f"Report: {result.report}"] if x not in self._said):
            self._said.add(line)
            say(line)


def _summarise(result: "CheckResult") -> None:
    if len(result.groups) > 1:
        counts = ((x.name, x.images, x.copies, x.close) for x in result.groups)
        show_table("Samples by checkpoint", ["checkpoint", "images", "copies", "close"], counts)
    found = sorted((x for x in result.rows if x.verdict != "new"), key=lambda x: -x.similarity)
    if result.duplicates:
        groups = result.duplicates[:ROWS_SHOWN]
        lines = ((x[0].name, ", ".join(y.name for y in x[1:ROWS_SHOWN])) for x in groups)
        show_table("The largest groups", ["keep", "remove"], lines)
    elif found and result.groups:
        show_table(
            "The closest samples",
            ["verdict", "match", "sample", "training picture"],
            (
                (x.verdict, f"{x.similarity:.2f}", x.path.name, x.reference and x.reference.name)
                for x in found[:ROWS_SHOWN]
            ),
        )
    show_files(result.files)
