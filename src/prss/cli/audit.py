from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..options import (
    BatchSize,
    Clip,
    Column,
    DescriptorOptions,
    HidePictures,
    ModelOptions,
    ParaphraseOptions,
    TestPrompts,
)
from .findings import ROWS_SHOWN, exit_with, show_files, show_verdict
from .groups import first_in_help
from .models import values_of
from .output import show_table
from .scan import Noises, ScanSteps

if TYPE_CHECKING:
    from ..workflows.audit.result import AuditResult, Outcome


@first_in_help("model", "lora", "lora_scale", "trigger", "prompt", "out")
def audit(
    options: ModelOptions,
    paraphrase_options: ParaphraseOptions,
    descriptor_options: DescriptorOptions,
    dataset: Annotated[
        Path | None,
        typer.Argument(
            help="The training set. Give a folder, an archive, a table or your trainer's "
            "settings file."
        ),
    ] = None,
    more_loras: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    lora_scale: Annotated[
        list[str] | None, typer.Option(help="The LoRA strengths to compare, such as 0.5,0.75,1.")
    ] = None,
    trigger: Annotated[
        str | None, typer.Option(help="The trigger word, if the trainer added it to the captions.")
    ] = None,
    prompt: Annotated[
        list[str] | None,
        typer.Option(
            help="The caption of pictures that have none. With no training set, give each "
            "prompt to draw."
        ),
    ] = None,
    out: Annotated[
        Path, typer.Option(file_okay=False, help="The audit's folder. Give it again to resume.")
    ] = Path("prss-audit"),
    test_prompt: TestPrompts = None,
    deep: Annotated[
        bool,
        typer.Option(
            "--deep",
            help="Also test whether training pictures can be recovered from a LoRA that "
            "draws no copy.",
        ),
    ] = False,
    sweep: Annotated[
        bool,
        typer.Option(
            "--sweep",
            help="Draw every image at every checkpoint and strength. This is slower than the"
            " search.",
        ),
    ] = False,
    clip: Clip = None,
    hide_pictures: HidePictures = False,
    references: Annotated[
        Path | None, typer.Option(help="The folder of pictures, if DATASET is a table.")
    ] = None,
    column: Column = None,
    suspects: Annotated[
        int,
        typer.Option(
            min=1, help="How many of the highest-scoring captions to draw several images of."
        ),
    ] = 200,
    images: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=1024,
            help="How many images to draw of each such caption. The default is 4, and at "
            "least 64 in all. With no training set, it is 128 in all.",
        ),
    ] = None,
    sample: Annotated[
        int, typer.Option(min=1, help="How many of the other captions to draw one image of.")
    ] = 300,
    noises: Noises = 1,
    scan_steps: ScanSteps = 1,
    calibrate: Annotated[
        bool | None,
        typer.Option(
            help="Make thresholds first. This is the default where there are more captions "
            "than --suspects."
        ),
    ] = None,
    index: Annotated[
        Path | None,
        typer.Option(help="Where to keep the index of the pictures. The default is your cache."),
    ] = None,
    batch_size: BatchSize = 16,
    max_copies: Annotated[
        int, typer.Option(min=0, help="Exit with status 4 if more pictures than this were copied.")
    ] = 0,
) -> None:
    """Find the training images that a fine-tune reproduces, before you release it.

    Give --lora several files, or a folder of checkpoints, to learn which of them to ship.
    With no training set, it reports the pictures that keep coming back from the trigger words.
    """
    # A shell turns --lora *.safetensors into one option and some arguments.
    named = [str(each) for each in (dataset, *(more_loras or ())) if each is not None]
    loras = [x for x in named if options.lora and x.endswith(".safetensors")]
    if len(sets := [x for x in named if x not in loras]) > 1:
        raise typer.BadParameter(
            f"{sets[1]!r} is one argument too many. Separate strengths by commas."
        )
    options.lora = [*(options.lora or ()), *loras]
    values = values_of(options) | vars(paraphrase_options) | vars(descriptor_options)
    from ..store.jobs import is_first_process
    from ..workflows.audit import run as workflow

    result = workflow.audit(
        values.pop("model"),
        sets[0] if sets else None,
        prompt,
        trigger=trigger,
        lora_scale=lora_scale,
        calibrate=calibrate,
        out=out,
        test_prompt=test_prompt or None,
        deep=deep,
        sweep=sweep,
        clip=clip,
        hide_pictures=hide_pictures,
        references=references,
        column=column,
        suspects=suspects,
        images=images,
        sample=sample,
        noises=noises,
        scan_steps=scan_steps,
        index=index,
        batch_size=batch_size,
        **values,
    )
    if not is_first_process():
        return
    show_audit(result)
    exit_with(len(result.copies) > max_copies, result.complete)


def show_audit(result: "AuditResult") -> None:
    (_summarise if result.has_training_set else _summarise_suspects)(result)
    show_verdict(result)


def _shares(outcome: "Outcome") -> list[str]:
    own = outcome.quality
    shares = (own.likeness, own.variety, own.following) if own else (None,) * 3
    return ["" if share is None else f"{share:.0%}" for share in shares]


def _summarise(result: "AuditResult") -> None:
    if len(result.settings) > 1:
        show_table(
            "Checkpoints and strengths",
            ["checkpoint", "strength", "copies", "close", "likeness", "variety", "following", ""],
            (
                (
                    x.checkpoint,
                    f"{x.scale:g}",
                    f"{x.copies} of {x.images}",
                    x.close,
                    *_shares(x),
                    "recommended" if x is result.recommended else "",
                )
                for x in result.settings
            ),
        )
    if probes := [(x, probe) for x in result.settings for probe in x.probes]:
        lines = ((x.name, y.way, f"{y.returned} of {y.tries}", y.control) for x, y in probes)
        show_table("Pictures brought back", ["setting", "way", "pictures", "control"], lines)
    if copies := result.copies[:ROWS_SHOWN]:
        rows = ((f"{x['similarity']:.2f}", Path(x["source"]).name, x["prompt"]) for x in copies)
        show_table(
            "The closest copies, over all settings", ["match", "training picture", "caption"], rows
        )
    show_files(result.files)


def _summarise_suspects(result: "AuditResult") -> None:
    if len(result.settings) > 1:
        rows = (
            (x.checkpoint, f"{x.scale:g}", f"{x.copies} of {x.images}") for x in result.settings
        )
        show_table("Checkpoints and strengths", ["checkpoint", "strength", "suspected"], rows)
    if suspects := result.copies[:ROWS_SHOWN]:
        lines = ((x["source"], x["times"], x["prompt"]) for x in suspects)
        show_table("The commonest suspected pictures", ["picture", "seeds", "prompt"], lines)
