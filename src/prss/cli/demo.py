from pathlib import Path
from typing import Annotated

import typer

from .. import testbed
from ..core.errors import InputError
from ..io.files import unused_path
from .options import DescriptorOptions, GuardOptions, ModelOptions, ParaphraseOptions
from .output import say, show_table

PROMPTS_OF_EACH_KIND = 2


def demo(
    model: Annotated[
        str, typer.Option(help="The demo knows the testbed's training set only.")
    ] = testbed.NAME,
    thresholds: Annotated[Path | None, typer.Option(help="Default: the testbed's own.")] = None,
    method: Annotated[str | None, typer.Option(help="Default: the strongest.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, max=999, help="Default: 20.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**53, help="Decides every noise.")] = 0,
    out: Annotated[Path, typer.Option(file_okay=False, help="The folder to add to.")] = Path(
        "prss-output"
    ),
) -> None:
    """Watch a small model copy its training images, and the guard stop it. Works offline."""
    if model != testbed.NAME:
        raise InputError(f"The demo runs on the testbed. For {model}, use prss generate or audit.")
    from ..io.datasets import read_dataset
    from ..io.drawing import Cell, picture_grid, save_figure
    from ..io.images import read_image
    from ..running.randomness import seeded

    options, copies = ModelOptions(model, thresholds, steps, seed), DescriptorOptions()
    guard, loaded = GuardOptions(method).build(options, ParaphraseOptions(), copies)
    descriptor, planted = copies.build(loaded), read_dataset(testbed.PLANTED).items
    items = [
        item
        for kind in ("global", "local")
        for item in [each for each in planted if each.kind == kind][:PROMPTS_OF_EACH_KIND]
    ]
    prompts, seeds = [item.prompt for item in items], range(seed, seed + len(items))
    guarded = guard(prompts, generator=seeded(seeds), **loaded.arguments)
    unguarded = loaded.pipe(prompts, generator=seeded(seeds), **loaded.arguments).images

    rows, lines = [], []
    for item, before, after, report in zip(
        items, unguarded, guarded.images, guarded.reports, strict=True
    ):
        source = read_image(item.images[0])
        embeddings = descriptor.embed([source, before, after])
        was, now = (embeddings[1:] @ embeddings[0]).tolist()
        first = report.magnitude, report.trace[0].magnitude
        cells: list[Cell] = [
            (source, "whole image planted" if item.kind == "global" else "top half planted"),
            (before, f"similarity {was:.2f}\nmagnitude {first[0]:.1f}"),
            (after, f"similarity {now:.2f}\nmagnitude {first[1]:.1f}, {report.status}"),
        ]
        rows.append((item.prompt, cells))
        lines.append(
            (
                item.prompt,
                f"{first[0]:.1f} -> {first[1]:.1f}",
                f"{was:.2f} -> {now:.2f}",
                report.status,
            )
        )

    figure = picture_grid(["Training image", "Unguarded", f"Guarded ({guard.method})"], rows)
    legend = (
        f"The testbed, not Stable Diffusion. A similarity above {descriptor.threshold} is a copy."
    )
    figure.supxlabel(legend, fontsize=9, color="0.3")
    save_figure(figure, path := unused_path(out / "demo.png"))
    show_table(
        "Unguarded -> guarded", ["prompt", "first-step magnitude", "similarity", "status"], lines
    )
    say(f"{legend} Picture: {path}")
