"""From a command's options to its paraphraser and its guard."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from ..copies.descriptors import Descriptor
from ..copies.references import References, descriptor_named
from ..core.conditions import Lora
from ..core.errors import InputError, UncalibratedError
from ..core.randomness import first_seed
from ..core.rewording import Paraphraser
from ..datasets.lora_files import recorded_words
from ..guard import Guard, calibration_command, check_method
from ..methods import AUTO
from ..options import DescriptorOptions, GuardOptions, ParaphraseOptions
from ..paraphrasers.fixed import FixedParaphraser
from ..paraphrasers.llm import LlmParaphraser
from ..paraphrasers.local import DEFAULT_MODEL, LocalParaphraser
from ..runtime.pretrained import pick_device
from ..store.thresholds import Thresholds
from ..treatment import Mode
from .model import Model

_CALIBRATED = (
    "steps guidance true_cfg_scale width height scheduler model_config image mask strength "
    "dtype variant revision offload prediction_type vae"
)


def paraphraser_for(
    given: ParaphraseOptions, model: Model
) -> tuple[FixedParaphraser | LlmParaphraser, str]:
    """The paraphraser, and a name for it."""
    keep, wants_llm = list(given.keep or ()), given.llm or given.llm_url
    if given.paraphrases and wants_llm:
        raise InputError("Give either --paraphrases or a language model, not both.")
    if isinstance(given.paraphrases, FixedParaphraser):
        return FixedParaphraser(given.paraphrases.lists, keep or given.paraphrases.keep), "given"
    if given.paraphrases:
        return FixedParaphraser.load(given.paraphrases, keep), Path(given.paraphrases).name
    if model.bundle and not wants_llm:
        return FixedParaphraser.load(model.bundle.paraphrases, keep), model.bundle.paraphraser
    settings: dict[str, Any] = {"keep": keep, "seed": model.seed}
    if given.llm_instruction:
        settings["instruction"] = given.llm_instruction
    if not given.llm_url:
        name = given.llm or DEFAULT_MODEL
        device = str(pick_device(given.llm_device) if given.llm_device else model.place)
        return LocalParaphraser(name, device, resident=bool(given.llm_device), **settings), name
    if not given.llm:
        raise InputError("--llm-url also needs --llm, the model's name on that server.")
    from ..paraphrasers.server import OpenAIParaphraser

    try:
        options = given.llm_options or {}
        settings["options"] = dict(json.loads(options) if isinstance(options, str) else options)
    except (ValueError, TypeError) as error:
        raise InputError(f"--llm-options must be a JSON object: {error}") from error
    return OpenAIParaphraser(given.llm, given.llm_url, given.llm_timeout, **settings), given.llm


def descriptor_for(given: DescriptorOptions, model: Model, usual: str | None = None) -> Descriptor:
    name = given.descriptor or (model.bundle.descriptor if model.bundle else usual)
    return descriptor_named(name, given.descriptor_weights, given.copy_threshold, model.place)


def references_for(
    given: DescriptorOptions, folder: Path, model: Model, may_be_empty: bool = False
) -> References:
    references = References(folder, descriptor_for(given, model))
    return references if may_be_empty else references.required()


def prepare_guard(
    given: GuardOptions,
    model: Model,
    paraphrase_options: ParaphraseOptions,
    descriptor_options: DescriptorOptions,
    may_be_empty: bool,
) -> tuple[Thresholds | None, Paraphraser, References | None]:
    """All that can be had and checked before the model loads."""
    thresholds = model.calibrated
    if not thresholds and model.bundle and model.image is None and given.method in (None, AUTO):
        # They hold under any LoRA for this method alone.
        thresholds = Thresholds.load(model.bundle.thresholds)
    if given.false_alarms is not None:
        thresholds = _at_rate(thresholds, given.false_alarms)
    if thresholds or given.method:
        check_method(given.method or AUTO, given.signal, thresholds)
    keep = [*(paraphrase_options.keep or ()), *trigger_words(model.lora or ())]
    paraphraser, _ = paraphraser_for(replace(paraphrase_options, keep=keep), model)
    folder = given.references
    references = references_for(descriptor_options, folder, model, may_be_empty) if folder else None
    return thresholds, paraphraser, references


def guard_for(
    given: GuardOptions,
    model: Model,
    paraphrase_options: ParaphraseOptions,
    descriptor_options: DescriptorOptions,
    may_be_empty: bool = False,
) -> Guard:
    mode: Mode = "observe" if given.observe else "enforce"
    try:
        thresholds, paraphraser, references = prepare_guard(
            given, model, paraphrase_options, descriptor_options, may_be_empty
        )
        settings = thresholds, paraphraser, given.method, given.signal
        guard = Guard(model.pipe, *settings, "ignore", references, mode=mode)
        guard.thresholds_under(model.conditions)
    except UncalibratedError as error:
        raise UncalibratedError(error.cause, _command(model, given)) from None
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
            found += recorded_words(Path(Lora.parse(lora).name)).triggers
    return found


def split_options(
    model: Any, options: Mapping[str, Any]
) -> tuple[Model, ParaphraseOptions, DescriptorOptions]:
    """Each option goes to the group that has it, and the rest go to the pipeline."""
    rest = dict(options)
    own, paraphrase_options, descriptor_options = (
        {each.name: rest.pop(each.name) for each in fields(group) if each.name in rest}
        for group in (Model, ParaphraseOptions, DescriptorOptions)
    )
    if generator := rest.pop("generator", None):
        own["seed"] = first_seed(generator)
    own["pipeline_arguments"] = rest | dict(own.get("pipeline_arguments", {}))
    return (
        Model(model, **own),
        ParaphraseOptions(**paraphrase_options),
        DescriptorOptions(**descriptor_options),
    )


def _command(model: Model, given: GuardOptions) -> str:
    """The command that makes thresholds for exactly these options."""
    options = [(name, getattr(model, name)) for name in _CALIBRATED.split()]
    # The default guard's calibration of the base model holds under any LoRA.
    repeated = ["plugin", "text_encoder", *["lora"] * (given.method not in (None, AUTO))]
    options += [(name, x) for name in repeated for x in getattr(model, name) or ()]
    options += [("argument", f"{k}={json.dumps(v)}") for k, v in model.pipeline_arguments.items()]
    return calibration_command(model.name, given.signal, options)
