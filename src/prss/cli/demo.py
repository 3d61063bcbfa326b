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


def _audit_the_lora(out: Path, steps: int | None, seed: int) -> None:
    from ..store.files import unused_path
    from ..workflows.audit.run import audit

    quiet_libraries()
    (folder := unused_path(out / "lora")).unlink()
    shutil.copytree(testbed.LORA, folder)
    pictures, checkpoints = folder / "pictures", folder / "checkpoints"
    options: dict[str, Any] = {"lora": checkpoints, "lora_scale": "0.5,1", "images": 40}
    options |= {
        "guidance": 4,
        "steps": steps or testbed.STEPS,
        "seed": seed,
        "out": folder / "audit",
    }
    flags = (str(x) for k, v in options.items() for x in (f"--{k.replace('_', '-')}", v))
    say("The testbed, not Stable Diffusion, with a LoRA that was taught six pictures of a bag:")
    say(shlex.join(["prss", "audit", str(pictures), "--model", testbed.NAME, *flags]))
    show_audit(audit(testbed.NAME, pictures, **options))


def demo(
    model: Annotated[
        str, typer.Option(help="The demo knows the testbed's training set only.")
    ] = testbed.NAME,
    thresholds: Annotated[Path | None, typer.Option(help="Default: the testbed's own.")] = None,
    method: Annotated[str | None, typer.Option(help="Default: auto.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, max=999, help="Default: 20.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**53, help="Decides every noise.")] = 0,
    out: Annotated[Path, typer.Option(file_okay=False, help="The folder to add to.")] = Path(
        "prss-output"
    ),
    audit: Annotated[
        bool, typer.Option("--audit", help="Instead, audit the checkpoints of a small LoRA.")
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
