import shlex
import shutil
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import testbed
from ..core.errors import InputError
from ..options import ModelOptions
from ..runtime.quiet import quiet_libraries
from .audit import show_audit
from .models import model_of
from .output import say, show_table

DEMO_STEPS, DEMO_TRAINING = 10, 200


def _audit_the_lora(out: Path, steps: int | None, seed: int) -> None:
    from ..store.files import unused_path
    from ..workflows.audit.run import audit
    from ..workflows.repair.run import repair

    quiet_libraries()
    (folder := unused_path(out / "lora")).unlink()
    shutil.copytree(testbed.LORA, folder)
    pictures, checkpoints = folder / "pictures", folder / "checkpoints"
    drawing = {"guidance": 4, "steps": steps or DEMO_STEPS, "seed": seed}

    def shown(command: str, options: dict[str, Any]) -> dict[str, Any]:
        flags = (str(x) for k, v in options.items() for x in (f"--{k.replace('_', '-')}", v))
        say(shlex.join(["prss", command, str(pictures), "--model", testbed.NAME, *flags]))
        return options

    say("The testbed, not Stable Diffusion, with a LoRA that was taught six pictures of a bag:")
    options = {"lora": checkpoints, "lora_scale": "0.5,1", "images": 40, "out": folder / "audit"}
    show_audit(audit(testbed.NAME, pictures, **shown("audit", options | drawing)))
    say("Now the repair of the last checkpoint. Its masks come with it, so nothing is downloaded:")
    options = {"lora": checkpoints / "bag-600.safetensors", "masks": folder / "masks", "images": 40}
    options |= {"train_steps": DEMO_TRAINING, "out": folder / "fixed.safetensors"}
    show_audit(repair(testbed.NAME, pictures, **shown("repair", options | drawing)).audit)


def demo(
    model: Annotated[
        str, typer.Option(help="The demo knows the testbed's training set only.")
    ] = testbed.NAME,
    thresholds: Annotated[
        Path | None,
        typer.Option(help="A file from prss calibrate. The default is the testbed's own."),
    ] = None,
    method: Annotated[
        str | None, typer.Option(help="The guard's method. The default is auto.")
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=999,
            help="The number of denoising steps. The default is 20, or 10 with --audit.",
        ),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**53, help="The random seed.")] = 0,
    out: Annotated[
        Path, typer.Option(file_okay=False, help="The folder that the images are added to.")
    ] = Path("prss-output"),
    audit: Annotated[
        bool, typer.Option("--audit", help="Instead, audit a small LoRA and repair it.")
    ] = False,
) -> None:
    """Watch a small model copy its training images, and the guard stop it. Works offline."""
    if model != testbed.NAME:
        raise InputError(f"The demo runs on the testbed. For {model}, use prss generate or audit.")
    if audit:
        if thresholds or method:
            raise InputError("--audit takes no --thresholds or --method.")
        return _audit_the_lora(out, steps, seed)
    loaded = model_of(ModelOptions(model=model, thresholds=thresholds, steps=steps, seed=seed))
    from ..testbed.demo import demo as draw

    lines, legend, path = draw(loaded, method, out)
    show_table(
        "Unguarded -> guarded", ["prompt", "first-step magnitude", "similarity", "status"], lines
    )
    say(f"{legend} Picture: {path}")
