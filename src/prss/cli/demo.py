from pathlib import Path
from typing import Annotated

import typer

from .. import testbed
from ..core.errors import InputError
from .options import ModelOptions
from .output import say, show_table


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
    loaded = ModelOptions(model, thresholds, steps, seed).build()
    from ..testbed.demo import demo as draw

    lines, legend, path = draw(loaded, method, out)
    show_table(
        "Unguarded -> guarded", ["prompt", "first-step magnitude", "similarity", "status"], lines
    )
    say(f"{legend} Picture: {path}")
