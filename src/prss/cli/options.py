"""The options that several commands share."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..core.errors import InputError
from ..workflows.quiet import quiet_libraries

if TYPE_CHECKING:
    from ..workflows import guarding
    from ..workflows.model import Model

MAX_SIDE = 4096
MAX_STEPS = 999


def _in(panel: str) -> Any:
    return lambda text, **limits: typer.Option(help=text, rich_help_panel=panel, **limits)


_model, _guard, _words, _copies = map(_in, ["Model", "Guard", "Paraphrases", "Copy descriptor"])

Column = Annotated[
    str | None, typer.Option(help="The column of prompts, if not prompt, caption or text.")
]
BatchSize = Annotated[int, typer.Option(min=1, max=1024, help="The most images at a time.")]
ReferenceFolder = Annotated[
    Path | None, typer.Option(help="A folder of images that must not be reproduced.")
]


@dataclass
class ModelOptions:
    model: Annotated[str | None, _model("A hub id, a folder, a single file, or testbed.")] = None
    thresholds: Annotated[Path | None, _model("A file from prss calibrate.")] = None
    steps: Annotated[
        int | None, _model("Default: as calibrated, or the model's own.", min=1, max=MAX_STEPS)
    ] = None
    seed: Annotated[int | None, _model("Decides every noise. Default: 0.", min=0, max=2**53)] = None
    guidance: Annotated[
        float | None,
        typer.Option(
            "--guidance",
            "--guidance-scale",
            help="Default: the model's own.",
            rich_help_panel="Model",
        ),
    ] = None
    true_cfg_scale: Annotated[
        float | None, _model("Guidance with a second row, for Flux and Qwen-Image.")
    ] = None
    width: Annotated[int | None, _model("In pixels.", min=8, max=MAX_SIDE)] = None
    height: Annotated[int | None, _model("In pixels.", min=8, max=MAX_SIDE)] = None
    scheduler: Annotated[str | None, _model("ddim, euler, euler-a, dpm++, heun and others.")] = None
    lora: Annotated[list[str] | None, _model("NAME or NAME:SCALE. May be repeated.")] = None
    model_config: Annotated[
        str | None, _model("For a single file: a hub id or folder of the same architecture.")
    ] = None
    device: Annotated[str | None, _model("Default: the accelerator, if there is one.")] = None
    dtype: Annotated[
        str | None, _model("fp32, fp16 or bf16. Default: fp32 on a CPU, else the family's own.")
    ] = None
    variant: Annotated[str | None, _model("The weights' files to take, such as fp16.")] = None
    revision: Annotated[str | None, _model("A branch, tag or commit on the hub.")] = None
    offload: Annotated[
        str | None, _model("Keep weights on the CPU until needed: model, group or sequential.")
    ] = None
    prediction_type: Annotated[
        str | None, _model("epsilon or v_prediction, for a file that doesn't say.")
    ] = None
    plugin: Annotated[
        list[Path] | None,
        _model(
            "A Python file that registers methods, signals or families.",
            exists=True,
            dir_okay=False,
        ),
    ] = None
    image: Annotated[Path | None, _model("A picture to start from, or to edit.")] = None
    mask: Annotated[Path | None, _model("With --image: white where to inpaint.")] = None
    strength: Annotated[float | None, _model("With --image.", min=0, max=1)] = None
    argument: Annotated[
        list[str] | None, _model("NAME=JSON, for the pipeline's call. May be repeated.")
    ] = None

    def values(self) -> dict[str, Any]:
        """As the library's functions take them."""
        values = {k: v for k, v in vars(self).items() if (k, v) != ("seed", None)}
        arguments = dict(map(_named_value, values.pop("argument") or ()))
        quiet_libraries()
        return values | {"pipeline_arguments": arguments}

    def build(self) -> "Model":
        values = self.values()
        from ..workflows.model import Model

        return Model(**values)


def _named_value(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        raise InputError(
            f"--argument takes NAME=JSON, such as max_sequence_length=256, and not {text!r}."
        ) from None


@dataclass
class ParaphraseOptions:
    paraphrases: Annotated[Path | None, _words("A file of fixed lists, in place of an LLM.")] = None
    llm: Annotated[str | None, _words("The language model: local, or at --llm-url.")] = None
    llm_url: Annotated[
        str | None, _words("An OpenAI-compatible server. Flagged prompts are sent to it.")
    ] = None
    llm_timeout: Annotated[float, _words("Seconds to wait for the server.")] = 30.0
    llm_instruction: Annotated[str | None, _words("Replaces our instruction to the LLM.")] = None
    llm_options: Annotated[str | None, _words("More of the request, as a JSON object.")] = None
    llm_device: Annotated[
        str | None, _words("Keeps a local LLM there. Default: it borrows the model's device.")
    ] = None
    keep: Annotated[list[str] | None, _words("A word that must survive. May be repeated.")] = None

    def build(self) -> "guarding.ParaphraseOptions":
        from ..workflows import guarding

        return guarding.ParaphraseOptions(**vars(self))


@dataclass
class DescriptorOptions:
    descriptor: Annotated[
        str | None, _copies("aligned, sscd_disc_mixup, sscd_disc_large, dinov2 or backdrop.")
    ] = None
    descriptor_weights: Annotated[str | None, _copies("A local SSCD file, or another DINOv2.")] = (
        None
    )
    copy_threshold: Annotated[float | None, _copies("The match above which one is a copy.")] = None

    def build(self) -> "guarding.DescriptorOptions":
        from ..workflows import guarding

        return guarding.DescriptorOptions(**vars(self))


@dataclass
class GuardOptions:
    method: Annotated[
        str | None, _guard("auto, watch, prss, spell, none and others. Default: the strongest.")
    ] = None
    signal: Annotated[str, _guard("magnitude, masked or anisotropy.")] = "magnitude"
    references: ReferenceFolder = None
    false_alarms: Annotated[
        float | None, _guard("The share of ordinary images to flag. Default: as calibrated.")
    ] = None
    observe: Annotated[
        bool,
        typer.Option(
            "--observe",
            help="Deliver every stock image, and record what would have been done.",
            rich_help_panel="Guard",
        ),
    ] = False

    def build(self) -> "guarding.GuardOptions":
        from ..workflows import guarding

        return guarding.GuardOptions(**vars(self))
