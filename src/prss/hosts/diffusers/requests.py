"""From a call's arguments to a request, which is checked before anything is computed."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch

from ...core.conditions import Conditions
from ...core.errors import UnsupportedError
from ...core.frame import Guidance
from ...core.host import Request
from ...core.plan import STOCK, Conditioning
from ...datasets.prompts import check_prompt
from .adapters import adapted_layers, adapters_of
from .branches import Layout
from .calls import Call
from .encoding import Encoder
from .identity import active_loras, fingerprint, weight_sample
from .noising import Noising
from .pipeline import Pipeline
from .steps import NEGATIVE, Rows, Wording
from .tokens import clip_ids, unread
from .view import Seen, first_step


@dataclass(frozen=True, eq=False)
class DiffusersRequest(Request):
    """`rewind` puts the generators back. `rows` are the first step's, which can be made again."""

    wording: Wording
    encoder: Encoder
    rewind: Callable[[], None]
    rows: Rows
    noising: Noising | None
    # Prompts as they are encoded with some of the text encoders' LoRAs off.
    reencoded: dict[Any, Conditioning] = field(default_factory=dict)


def _texts(pipeline: Pipeline, arguments: Mapping[str, Any]) -> list[dict[str, str]]:
    """For each prompt of the call, the text for each encoder that was given one."""
    if not pipeline.takes_prompt:
        return [{}] * (pipeline.setting(arguments, "batch_size") or 1)
    prompt, embeds = arguments.get("prompt"), arguments.get("prompt_embeds")
    if prompt is None and embeds is not None:
        return [{}] * len(embeds)
    prompts = prompt if isinstance(prompt, list) else [prompt or ""]
    for text in prompts or [""]:
        check_prompt(text)
    given = {k: v for k, v in arguments.items() if re.fullmatch(r"prompt(_\d)?", k) and v}
    return [
        {k: v if isinstance(v, str) else v[index] for k, v in given.items()}
        for index in range(len(prompts))
    ]


def _negatives(pipeline: Pipeline, arguments: Mapping[str, Any]) -> list[str]:
    """The arguments that put something other than the empty prompt into the negative branch."""
    # SDXL encodes a blank negative prompt, and zeroes a missing one.
    blank_is_empty = not pipeline.stock.config.get("force_zeros_for_empty_prompt")
    return [
        name
        for name, value in arguments.items()
        if name.startswith("negative_") and "prompt" in name and value is not None
        if not (blank_is_empty and isinstance(value, str | list) and not any(map(len, value)))
    ]


def _check(pipeline: Pipeline, arguments: Mapping[str, Any]) -> None:
    for name in ("guidance_scale", "true_cfg_scale", "guidance_rescale"):
        if not math.isfinite(value := pipeline.setting(arguments, name) or 0):
            raise UnsupportedError(f"{name} must be a finite number, not {value}.")
    if getattr(pipeline.denoiser, "is_cache_enabled", False):
        raise UnsupportedError("The denoiser's step cache would mix up prompts. Disable it.")
    # The first adds a third branch, and the second draws another prompt at every run.
    for name in ("skip_guidance_layers", "caption_upsample_temperature"):
        if arguments.get(name):
            raise UnsupportedError(f"A call with {name} can't be guarded.")


def _timesteps(call: Call, seen: Seen) -> list[float]:
    """On the scheduler's scale. img2img starts late, and a refiner's base ends early."""
    schedule = [float(timestep) for timestep in seen.scheduler.timesteps.tolist()]
    steps = seen.steps or len(schedule)
    if (start := getattr(seen.scheduler, "begin_index", None)) is None:
        starts = [len(schedule) - steps, *range(len(schedule))]
        start = next((at for at in starts if schedule[at] == call.time), 0)
    return schedule[start : start + steps]


def lora_scale(arguments: Mapping[str, Any]) -> float:
    """What a call multiplies every LoRA's strength by."""
    given = (v for k, v in arguments.items() if k.endswith("attention_kwargs") and v)
    return float(next((options.get("scale", 1.0) for options in given), 1.0))


def _conditions(
    pipeline: Pipeline, arguments: Mapping[str, Any], call: Call, seen: Seen, timestep: float
) -> Conditions:
    latent, factor = call.latent(0), getattr(pipeline.stock, "vae_scale_factor", 1)
    size = latent.shape[-1] * factor, latent.shape[-2] * factor
    embedded = any(call.arguments.get(name) is not None for name in ("guidance", "timestep_cond"))
    task, place = pipeline.task, latent.device.type
    dtype = torch.get_autocast_dtype(place) if torch.is_autocast_enabled(place) else latent.dtype
    if task == "text-to-image" and arguments.get("image") is not None:
        task = "text-to-image from a picture"
    return Conditions(
        pipeline.name,
        weight_sample(pipeline.denoiser),
        task,
        # A packed latent doesn't show its shape.
        *(seen.size if latent.ndim == 3 and seen.size else size),
        timestep,
        pipeline.setting(arguments, "num_inference_steps"),
        active_loras(pipeline.stock, lora_scale(arguments)),
        fingerprint({"denoiser": pipeline.denoiser} | pipeline.text_encoders),
        pipeline.setting(arguments, "guidance_scale") if embedded else None,
        str(dtype).removeprefix("torch."),
        pipeline.takes_prompt,
    )


def open_request(
    pipeline: Pipeline, arguments: Mapping[str, Any], masks: bool = False, exact: bool = True
) -> DiffusersRequest:
    """Starts the stock call, and stops it at its first step. `masks` asks runs to read them."""
    _check(pipeline, arguments)
    prompts = _texts(pipeline, arguments)
    texts = [each for each in prompts for _ in range(arguments.get("num_images_per_prompt") or 1)]
    rewind = pipeline.snapshot(arguments.get("generator"))
    try:
        calls, seen = first_step(pipeline, arguments)
    finally:
        rewind()

    encoder = Encoder(pipeline, arguments, len(prompts))
    layout = Layout(len(texts), pipeline.family.prompt_first)
    if not pipeline.is_stock and pipeline.takes_prompt and texts[0]:
        first = encoder.prompt_comes_first(layout.prompt_first)
        layout = Layout(len(texts), first, not first and len(calls) == 2)
    branches = layout.roles(calls)
    guided = False in branches
    has_negative = guided and bool(_negatives(pipeline, arguments))

    @cache
    def encode(text: str) -> Conditioning:
        if not pipeline.takes_prompt:
            return branches[True].conditioning(0)
        if text:
            return encoder.encode([{"prompt": text}], layout.prompt_first)[0]
        if guided and not has_negative:
            return branches[False].conditioning(0)
        return encoder.empty(layout.prompt_first)

    negative = NEGATIVE if has_negative else ""
    ends = [len(clip_ids(pipeline.stock, each["prompt"])) - 1 for each in texts if masks and each]
    wording = Wording(layout, encode, negative, negative, ends, exact or masks)
    rows, timesteps = (
        Rows(wording, dict.fromkeys(range(len(texts)), STOCK), calls),
        _timesteps(calls[0], seen),
    )
    scale, rescale, true_scale = (
        float(pipeline.setting(arguments, name) or 0)
        for name in ("guidance_scale", "guidance_rescale", "true_cfg_scale")
    )
    layers = adapted_layers(pipeline.denoiser, *pipeline.text_encoders.values())
    length = pipeline.setting(arguments, "max_sequence_length")
    tails = {x["prompt"]: unread(pipeline.stock, x["prompt"], length) for x in prompts if x}
    return DiffusersRequest(
        arguments,
        texts,
        [rows.frame(image, None, (), timesteps) for image in rows.plans],
        _conditions(pipeline, arguments, calls[0], seen, timesteps[0]),
        Guidance(scale, rescale, max(true_scale, 1.0) if guided else 1.0),
        guided,
        has_negative,
        wording,
        encoder,
        rewind,
        rows,
        # Other timesteps are asked for as shares of the first.
        Noising.of(seen.scheduler) if timesteps[0] else None,
        adapters=adapters_of(layers) if lora_scale(arguments) else (),
        unread={prompt: tail for prompt, tail in tails.items() if tail},
    )


def plain_arguments(
    pipeline: Pipeline, arguments: Mapping[str, Any], guidance: Guidance
) -> dict[str, Any]:
    """Under `guidance` alone: with no negative prompt, and no callback that might change it."""
    plain = {
        name: value
        for name, value in arguments.items()
        if value is None or not re.match("negative_.*prompt|callback", name)
    }
    named = zip(("guidance_scale", "guidance_rescale", "true_cfg_scale"), guidance, strict=True)
    plain |= {k: v for k, v in named if pipeline.setting(arguments, k) is not None}
    if (prompt := plain.get("prompt")) is None:
        # Stock can't always make an empty prompt to match embeddings. The rows are replaced.
        given = [
            k for k, v in plain.items() if f"negative_{k}" in pipeline.parameters and v is not None
        ]
        plain |= {f"negative_{name}": plain[name] for name in given if "prompt" in name}
    elif guidance.true_scale > 1:
        # Such a pipeline makes a negative branch only for a negative prompt.
        plain["negative_prompt"] = "" if isinstance(prompt, str) else [""] * len(prompt)
    return plain


def rehearsal_of(
    pipeline: Pipeline, request: DiffusersRequest, guidance: Guidance
) -> DiffusersRequest:
    arguments = plain_arguments(pipeline, request.arguments, guidance)
    if request.conditions.embedded_guidance not in (None, guidance.scale):
        # The denoiser reads the scale, so what was predicted under another one is no use.
        restore = pipeline.snapshot(arguments.get("generator"))
        request.rewind()
        request = open_request(pipeline, arguments)
        restore()
    stock_negative = "" if request.texts[0] else NEGATIVE
    wording = replace(request.wording, stock_negative=stock_negative, negative="", ends=())
    return replace(
        request, arguments=arguments, guidance=guidance, wording=wording, preserve_rng=True
    )
