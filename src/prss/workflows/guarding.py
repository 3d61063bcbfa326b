"""From a command's options to its paraphraser and its guard."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from ..copies.descriptors import Descriptor
from ..copies.references import References, descriptor_named
from ..core.errors import InputError
from ..core.randomness import first_seed
from ..core.rewording import Paraphraser
from ..guard import Guard, MissingThresholds, calibration_command, choose_method
from ..hosts.diffusers.loading import split_lora
from ..io.pretrained import pick_device
from ..io.thresholds import Thresholds
from ..io.trainers import recorded_words
from ..paraphrasers.fixed import FixedParaphraser
from ..paraphrasers.llm import LlmParaphraser
from ..paraphrasers.local import DEFAULT_MODEL, LocalParaphraser
from ..treatment import Mode
from .model import AnyPath, Model

_CALIBRATED = (
    "steps guidance true_cfg_scale width height scheduler model_config image mask strength "
    "dtype variant revision offload prediction_type"
)


@dataclass
class ParaphraseOptions:
    """`paraphrases` holds fixed lists. Otherwise `llm` writes them, here or at `llm_url`."""

    paraphrases: FixedParaphraser | AnyPath | None = None
    llm: str | None = None
    llm_url: str | None = None
    llm_timeout: float = 30.0
    llm_instruction: str | None = None
    llm_options: Mapping[str, Any] | str | None = None
    keep: Sequence[str] | None = None
    llm_device: str | None = field(default=None, repr=False)

    def build(self, model: Model) -> tuple[FixedParaphraser | LlmParaphraser, str]:
        """The paraphraser, and a name for it."""
        keep, wants_llm = list(self.keep or ()), self.llm or self.llm_url
        if self.paraphrases and wants_llm:
            raise InputError("Give either --paraphrases or a language model, not both.")
        if isinstance(self.paraphrases, FixedParaphraser):
            return FixedParaphraser(self.paraphrases.lists, keep or self.paraphrases.keep), "given"
        if self.paraphrases:
            return FixedParaphraser.load(self.paraphrases, keep), Path(self.paraphrases).name
        if model.bundle and not wants_llm:
            return FixedParaphraser.load(model.bundle.paraphrases, keep), model.bundle.paraphraser
        settings: dict[str, Any] = {"keep": keep, "seed": model.seed}
        if self.llm_instruction:
            settings["instruction"] = self.llm_instruction
        if not self.llm_url:
            name = self.llm or DEFAULT_MODEL
            device = str(pick_device(self.llm_device) if self.llm_device else model.place)
            return LocalParaphraser(name, device, resident=bool(self.llm_device), **settings), name
        if not self.llm:
            raise InputError("--llm-url also needs --llm, the model's name on that server.")
        from ..paraphrasers.server import OpenAIParaphraser

        try:
            options = self.llm_options or {}
            settings["options"] = dict(json.loads(options) if isinstance(options, str) else options)
        except (ValueError, TypeError) as error:
            raise InputError(f"--llm-options must be a JSON object: {error}") from error
        return OpenAIParaphraser(self.llm, self.llm_url, self.llm_timeout, **settings), self.llm


@dataclass
class DescriptorOptions:
    descriptor: str | None = None
    descriptor_weights: str | None = None
    copy_threshold: float | None = None

    def build(self, model: Model, usual: str | None = None) -> Descriptor:
        name = self.descriptor or (model.bundle.descriptor if model.bundle else usual)
        return descriptor_named(name, self.descriptor_weights, self.copy_threshold, model.place)

    def references(self, folder: Path, model: Model, may_be_empty: bool = False) -> References:
        references = References(folder, self.build(model))
        return references if may_be_empty else references.required()


@dataclass
class GuardOptions:
    method: str | None = None
    signal: str = "magnitude"
    references: Path | None = None
    # Left out of the repr, which released reports are resumed by.
    false_alarms: float | None = field(default=None, repr=False)
    observe: bool = field(default=False, repr=False)

    def prepare(
        self, model: Model, words: ParaphraseOptions, copies: DescriptorOptions, may_be_empty: bool
    ) -> tuple[Thresholds | None, Paraphraser, References | None]:
        """All that can be had and checked before the model loads."""
        thresholds = model.calibrated
        if (
            not thresholds
            and model.bundle
            and model.image is None
            and self.method in (None, "auto")
        ):
            # They hold under any LoRA for this method alone.
            thresholds = Thresholds.load(model.bundle.thresholds)
        if self.false_alarms is not None:
            thresholds = _at_rate(thresholds, self.false_alarms)
        choose_method(self.method, self.signal, thresholds)
        keep = [*(words.keep or ()), *trigger_words(model.lora or ())]
        paraphraser, _ = replace(words, keep=keep).build(model)
        folder = self.references
        references = copies.references(folder, model, may_be_empty) if folder else None
        return thresholds, paraphraser, references

    def build(
        self,
        model: Model,
        words: ParaphraseOptions,
        copies: DescriptorOptions,
        may_be_empty: bool = False,
    ) -> Guard:
        thresholds, paraphraser, references = self.prepare(model, words, copies, may_be_empty)
        settings = thresholds, paraphraser, self.method, self.signal
        mode: Mode = "observe" if self.observe else "enforce"
        try:
            guard = Guard(model.pipe, *settings, "ignore", references, mode=mode)
            guard.thresholds_under(model.conditions)
        except MissingThresholds as error:
            raise MissingThresholds(error.cause, _command(model, self.signal)) from None
        return guard


def _at_rate(thresholds: Thresholds | None, false_alarms: float) -> Thresholds:
    if thresholds is None:
        raise InputError("--false-alarms needs calibrated --thresholds.")
    changed = thresholds.at(false_alarms)
    if false_alarms < (lowest := changed.lowest_rate):
        raise InputError(
            f"These thresholds have ordinary runs enough for --false-alarms {lowest:.2g} or more. "
            "Calibrate with more prompts."
        )
    return changed


def trigger_words(loras: Iterable[str]) -> list[str]:
    """The words that these LoRAs' files record, where they can be read."""
    found = []
    for lora in loras:
        with suppress(InputError):
            found += recorded_words(Path(split_lora(lora)[0]))[0]
    return found


def split_options(
    model: Any, options: Mapping[str, Any]
) -> tuple[Model, ParaphraseOptions, DescriptorOptions]:
    """Each option goes to the group that has it, and the rest go to the pipeline."""
    rest = dict(options)
    own, words, copies = (
        {each.name: rest.pop(each.name) for each in fields(group) if each.name in rest}
        for group in (Model, ParaphraseOptions, DescriptorOptions)
    )
    if generator := rest.pop("generator", None):
        own["seed"] = first_seed(generator)
    own["pipeline_arguments"] = rest | dict(own.get("pipeline_arguments", {}))
    return Model(model, **own), ParaphraseOptions(**words), DescriptorOptions(**copies)


def _command(model: Model, signal: str) -> str:
    """The command that makes thresholds for exactly these options."""
    options = [(name, getattr(model, name)) for name in _CALIBRATED.split()]
    options += [(name, x) for name in ("lora", "plugin") for x in getattr(model, name) or ()]
    options += [("argument", f"{k}={json.dumps(v)}") for k, v in model.pipeline_arguments.items()]
    return calibration_command(model.name, signal, options)
