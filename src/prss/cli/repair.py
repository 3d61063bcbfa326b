from pathlib import Path
from typing import Annotated

import typer

from ..core.errors import InputError, RepairError
from ..options import Clip, DescriptorOptions, HidePictures, ModelOptions, TestPrompts
from .audit import show_audit
from .findings import exit_with
from .groups import first_in_help
from .models import values_of
from .output import say


@first_in_help("model", "lora", "out", "trigger", "prompt", "masks")
def repair(
    options: ModelOptions,
    descriptor_options: DescriptorOptions,
    dataset: Annotated[
        Path,
        typer.Argument(
            help="The training set. Give a folder, an archive, a table or your trainer's "
            "settings file."
        ),
    ],
    out: Annotated[
        Path | None, typer.Option(help="The file to write. The default is fixed.safetensors.")
    ] = None,
    trigger: Annotated[
        str | None, typer.Option(help="The trigger word, if the trainer added it to the captions.")
    ] = None,
    prompt: Annotated[
        str | None, typer.Option(help="The caption of pictures that have none.")
    ] = None,
    masks: Annotated[
        Path | None,
        typer.Option(
            help="A folder of your own masks, named as the pictures are. White marks the subject."
        ),
    ] = None,
    masks_only: Annotated[
        bool,
        typer.Option(
            "--masks-only",
            help="Only write the subject's masks, into the folder --out. This needs no model.",
        ),
    ] = False,
    kind: Annotated[
        str | None,
        typer.Option(
            help="Whether the LoRA is of a subject or a style. By default, the pictures decide."
        ),
    ] = None,
    train_steps: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="The number of training steps. The default is 1,000, or 300 at sizes up to "
            "128 px.",
        ),
    ] = None,
    learning_rate: Annotated[
        float | None,
        typer.Option(
            help="The learning rate. By default, it follows from the size of the LoRA's weights."
        ),
    ] = None,
    images: Annotated[
        int,
        typer.Option(
            min=1, max=4096, help="How many images to audit the result with, at each strength."
        ),
    ] = 128,
    test_prompt: TestPrompts = None,
    clip: Clip = None,
    hide_pictures: HidePictures = False,
) -> None:
    """Train a LoRA anew on what its pictures have in common, so that it copies none of them."""
    if not masks_only and len(options.lora or ()) != 1:
        raise InputError("Give the one LoRA to repair, as --lora.")
    values = values_of(options) | vars(descriptor_options)
    from ..workflows.repair import run as workflow

    if masks_only:
        has_subject = workflow.only_masks(
            dataset, masks, folder := out or Path("prss-masks"), options.device
        )
        say(f"The masks are in {folder}, for kohya and for OneTrainer. Look before you train.")
        if not has_subject:
            say("These pictures seem to share no subject, so the masks are of little use.")
        return
    try:
        result = workflow.repair(
            values.pop("model"),
            dataset,
            lora=values.pop("lora")[0],
            out=out or "fixed.safetensors",
            prompt=prompt,
            trigger=trigger,
            masks=masks,
            kind=kind,
            train_steps=train_steps,
            learning_rate=learning_rate,
            images=images,
            test_prompt=test_prompt or None,
            clip=clip,
            hide_pictures=hide_pictures,
            **values,
        )
    except RepairError as error:
        if error.result is None:
            raise
        result = error.result
    show_audit(result.audit)
    say(f"The {'failed' if result.faults else 'new'} file: {result.path}")
    exit_with(result.copies_remain, not result.faults)
