"""Guidance as users mean it. Pipelines take settings that they then ignore."""

from collections.abc import Callable, Mapping
from typing import Any

from .pipeline import Pipeline

TRUE_SCALE = "true_cfg_scale"


def _has_true_scale(pipeline: Pipeline) -> bool:
    """Chroma's inpainting has the argument, and never reads it."""
    return TRUE_SCALE in pipeline.parameters and pipeline.family.name != "Chroma"


def _scale_name(pipeline: Pipeline) -> str:
    embeds = pipeline.denoiser.config.get("guidance_embeds")
    return "guidance_scale" if embeds else pipeline.family.guidance


def as_meant(pipeline: Pipeline, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The scale goes to the argument that reads it, with the negative prompt that turns it on."""
    meant = dict(arguments)
    if _scale_name(pipeline) == TRUE_SCALE and meant.get("guidance_scale") is not None:
        meant.setdefault(TRUE_SCALE, meant.pop("guidance_scale"))
    if (pipeline.setting(meant, TRUE_SCALE) or 0) > 1 and meant.get("negative_prompt") is None:
        meant["negative_prompt"] = ""
    return meant


def without_effect(
    pipeline: Pipeline, arguments: Mapping[str, Any], heeds_guidance: Callable[[], bool]
) -> dict[str, str]:
    """A scale of 1 or less asks for no guidance, which any model can give."""
    causes, meant = {}, as_meant(pipeline, arguments)
    scale, true_scale = (arguments.get(name) for name in ("guidance_scale", TRUE_SCALE))
    if (scale or 0) > 1 and not heeds_guidance():
        other = f", but {TRUE_SCALE} adds a second pass" * (_has_true_scale(pipeline))
        causes["guidance_scale"] = f"this model runs without guidance{other}"
    elif _scale_name(pipeline) == TRUE_SCALE and len({scale, true_scale} - {None}) > 1:
        causes["guidance_scale"] = f"here it is another name for {TRUE_SCALE}, so give one of them"
    if (true_scale or 0) > 1 and not _has_true_scale(pipeline):
        causes[TRUE_SCALE] = "this model doesn't take it"
    if arguments.get("negative_prompt"):
        name = TRUE_SCALE if _has_true_scale(pipeline) else "guidance_scale"
        if "negative_prompt" not in pipeline.parameters:
            causes["negative_prompt"] = "this model doesn't take it"
        elif (pipeline.setting(meant, name) or 0) + pipeline.family.scale_offset <= 1:
            causes["negative_prompt"] = f"it needs a higher {name}"
    return causes
