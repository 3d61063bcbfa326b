"""The options that several commands share, and what they stand for."""

import json
import math
import runpy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .. import testbed
from ..core.errors import InputError, first_line

if TYPE_CHECKING:
    from ..copies.descriptors import Descriptor
    from ..copies.references import References
    from ..guard import Guard
    from ..io.thresholds import Thresholds
    from ..paraphrasers.fixed import FixedParaphraser
    from ..paraphrasers.llm import LlmParaphraser
    from ..workflows.model import Model

MAX_SIDE = 4096
MAX_STEPS = 999


def _in(panel: str) -> Any:
    return lambda text, **limits: typer.Option(help=text, rich_help_panel=panel, **limits)


_model, _guard, _words, _copies = map(_in, ["Model", "Guard", "Paraphrases", "Copy descriptor"])

Column = Annotated[
    str | None, typer.Option(help="The column of prompts, if not prompt, caption or text.")
]
BatchSize = Annotated[int, typer.Option(min=1, max=1024, help="Images in one denoiser call.")]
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
    seed: Annotated[int, _model("Decides every noise.", min=0, max=2**53)] = 0
    guidance: Annotated[
        float | None,
        typer.Option("--guidance", "--guidance-scale", help="Above 1.", rich_help_panel="Model"),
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
        str | None, _model("fp32, fp16 or bf16. Default: fp32 on a CPU, else fp16.")
    ] = None
    plugin: Annotated[
        list[Path] | None,
        _model("A Python file that registers methods or signals.", exists=True, dir_okay=False),
    ] = None

    def __post_init__(self) -> None:
        if self.guidance is not None and not 1 < self.guidance < math.inf:
            raise InputError(f"--guidance must be a finite number above 1, not {self.guidance}.")
        if (self.width or 0) % 8 or (self.height or 0) % 8:
            raise InputError("--width and --height must be multiples of 8.")
        for path in self.plugin or []:
            try:
                runpy.run_path(str(path))
            except Exception as error:
                cause = f"{type(error).__name__}: {first_line(error)}"
                raise InputError(f"The plugin {path} failed with {cause}") from error

    @property
    def is_testbed(self) -> bool:
        return self.model == testbed.NAME

    @cached_property
    def loaded_thresholds(self) -> "Thresholds | None":
        from ..io.thresholds import Thresholds

        if self.thresholds:
            return Thresholds.load(self.thresholds)
        return testbed.load_thresholds() if self.is_testbed and not self.lora else None

    def build(self) -> "Model":
        if self.model is None:
            raise InputError("Give --model: a hub id, a folder, a single file, or testbed.")
        calibrated = self.loaded_thresholds and self.loaded_thresholds.conditions
        usual = calibrated.steps if calibrated else testbed.STEPS if self.is_testbed else None
        given = {
            "num_inference_steps": self.steps or usual,
            "guidance_scale": self.guidance,
            "width": self.width or self.height,
            "height": self.height or self.width,
        }
        arguments = {name: value for name, value in given.items() if value is not None}
        quiet_libraries()
        from ..workflows.model import Model

        return Model(
            self.model,
            arguments,
            self.scheduler,
            self.lora or (),
            self.model_config,
            self.device,
            self.dtype,
        )

    def calibration_command(self, signal: str) -> str:
        """The command that makes thresholds for exactly these options."""
        from ..guard import calibration_command

        names = ("steps", "guidance", "width", "height", "scheduler", "model_config")
        options = [(name, getattr(self, name)) for name in names]
        options += [(name, x) for name in ("lora", "plugin") for x in getattr(self, name) or []]
        return calibration_command(str(self.model), signal, options)


def quiet_libraries() -> None:
    """Their loading bars and advice would bury our own messages."""
    import diffusers
    import huggingface_hub.utils.logging
    import transformers

    huggingface_hub.utils.logging.set_verbosity_error()
    transformers.utils.logging.set_verbosity_error()
    diffusers.utils.logging.set_verbosity(diffusers.utils.logging.CRITICAL)
    diffusers.utils.logging.disable_progress_bar()
    # This also hides download bars, which a user waiting for gigabytes does want.
    transformers.utils.logging.disable_progress_bar()
    huggingface_hub.utils.enable_progress_bars()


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
    keep: Annotated[list[str] | None, _words("A word that must survive. May be repeated.")] = None

    def build(self, model: ModelOptions) -> "tuple[FixedParaphraser | LlmParaphraser, str]":
        """The paraphraser, and a name for it."""
        from ..paraphrasers.fixed import FixedParaphraser
        from ..paraphrasers.local import DEFAULT_MODEL, LocalParaphraser

        keep = self.keep or []
        if self.paraphrases and (self.llm or self.llm_url):
            raise InputError("Give either --paraphrases or a language model, not both.")
        if self.paraphrases:
            return FixedParaphraser.load(self.paraphrases, keep), self.paraphrases.name
        if model.is_testbed and not (self.llm or self.llm_url):
            return FixedParaphraser(testbed.load_paraphraser().lists, keep), "rule-made, recorded"
        settings: dict[str, Any] = {"keep": keep, "seed": model.seed}
        if self.llm_instruction:
            settings["instruction"] = self.llm_instruction
        if not self.llm_url:
            name = self.llm or DEFAULT_MODEL
            return LocalParaphraser(name, model.device, **settings), name
        if not self.llm:
            raise InputError("--llm-url also needs --llm, the model's name on that server.")
        from ..paraphrasers.server import OpenAIParaphraser

        try:
            settings["options"] = dict(json.loads(self.llm_options or "{}"))
        except (ValueError, TypeError) as error:
            raise InputError(f"--llm-options must be a JSON object: {error}") from error
        return OpenAIParaphraser(self.llm, self.llm_url, self.llm_timeout, **settings), self.llm


@dataclass
class DescriptorOptions:
    descriptor: Annotated[
        str | None, _copies("sscd_disc_mixup (default), sscd_disc_large, dinov2 or backdrop.")
    ] = None
    descriptor_weights: Annotated[str | None, _copies("A local SSCD file, or another DINOv2.")] = (
        None
    )
    copy_threshold: Annotated[float | None, _copies("The cosine above which one is a copy.")] = None

    def build(self, model: "Model") -> "Descriptor":
        from ..copies.descriptors import DEFAULT_DESCRIPTOR, Descriptor

        name = self.descriptor or ("backdrop" if model.is_testbed else DEFAULT_DESCRIPTOR)
        return Descriptor(name, self.descriptor_weights, self.copy_threshold, model.device)

    def references(self, folder: Path | None, model: "Model") -> "References | None":
        from ..copies.references import References

        return References(folder, self.build(model)) if folder else None


@dataclass
class GuardOptions:
    method: Annotated[
        str | None, _guard("watch, prss, ss, pr, pe, none and others. Default: the strongest.")
    ] = None
    signal: Annotated[str, _guard("magnitude, masked or anisotropy.")] = "magnitude"
    references: ReferenceFolder = None

    def build(
        self, options: ModelOptions, words: ParaphraseOptions, copies: DescriptorOptions
    ) -> "tuple[Guard, Model]":
        """Everything is checked before the model loads, but for what depends on the model."""
        from ..guard import Guard, MissingThresholds, choose_method

        model, thresholds = options.build(), options.loaded_thresholds
        method = choose_method(self.method, self.signal, thresholds)
        paraphraser, _ = words.build(options)
        references = copies.references(self.references, model)
        try:
            guard = Guard(
                model.pipe, thresholds, paraphraser, method, self.signal, "ignore", references
            )
        except MissingThresholds as error:
            raise MissingThresholds(error.cause, options.calibration_command(self.signal)) from None
        return guard, model
