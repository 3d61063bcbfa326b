"""Loads a text-to-image pipeline from a hub id, a folder or a single file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ...core.errors import InputError, ModelError, UnsupportedError, first_line
from ...io.pretrained import load_error, load_pretrained
from .families import PIPELINES, refusal

SCHEDULERS: dict[str, tuple[str, dict[str, Any]]] = {
    "ddim": ("DDIMScheduler", {}),
    "ddpm": ("DDPMScheduler", {}),
    "pndm": ("PNDMScheduler", {"skip_prk_steps": True}),
    "euler": ("EulerDiscreteScheduler", {}),
    "euler-a": ("EulerAncestralDiscreteScheduler", {}),
    "heun": ("HeunDiscreteScheduler", {}),
    "dpm++": ("DPMSolverMultistepScheduler", {}),
    "dpm++-karras": ("DPMSolverMultistepScheduler", {"use_karras_sigmas": True}),
    "unipc": ("UniPCMultistepScheduler", {}),
}
_CHECKPOINTS = (".safetensors", ".ckpt")


def check_names(model: str, scheduler: str | None, loras: Sequence[str]) -> None:
    """Everything that can be refused before a model is loaded."""
    if scheduler is not None and scheduler not in SCHEDULERS:
        raise InputError(
            f"There is no scheduler {scheduler!r}. Choose from: {', '.join(SCHEDULERS)}."
        )
    for name in (model, *(split_lora(lora)[0] for lora in loras)):
        is_path = name.startswith((".", "/", "~")) or name.lower().endswith(_CHECKPOINTS)
        if not name.strip() or (is_path and not Path(name).exists()):
            raise InputError(f"There is no file or folder {name!r}.")


def split_lora(lora: str) -> tuple[str, float]:
    """`name` or `name:scale`."""
    name, _, scale = lora.rpartition(":")
    return (name, float(scale)) if name and scale.replace(".", "", 1).isdecimal() else (lora, 1.0)


def _pipeline_class(source: str) -> Any:
    """Read from the index alone, so that an unsupported model is refused before it downloads."""
    import diffusers

    try:
        name = str(diffusers.DiffusionPipeline.load_config(source)["_class_name"])
    except Exception as error:
        raise load_error(source, error) from error
    if name not in PIPELINES:
        raise refusal(name)
    if (task := PIPELINES[name][1]) != "text-to-image":
        raise UnsupportedError(f"{source} is for {task}. Guard it from Python, with prss.Guard.")
    return getattr(diffusers, name)


def _from_single_file(path: str, config: str | None, dtype: torch.dtype) -> Any:
    from diffusers.loaders import single_file_utils as utils

    try:
        if config is None:
            recognised = utils.fetch_diffusers_config(utils.load_single_file_checkpoint(path))
            config = recognised["pretrained_model_name_or_path"]
        pipe = _pipeline_class(config).from_single_file(path, config=config, dtype=dtype)
    except UnsupportedError:
        raise
    except Exception as error:
        raise ModelError(
            f"Can't load {path}: {first_line(error)} A single file needs its architecture's "
            "configuration, from the hub or from --model-config."
        ) from error
    pipe.register_to_config(_name_or_path=path)
    return pipe


def load_pipeline(
    model: str,
    device: torch.device,
    dtype: torch.dtype,
    scheduler: str | None = None,
    loras: Sequence[str] = (),
    config: str | None = None,
) -> Any:
    check_names(model, scheduler, loras)
    if Path(model).is_file():
        pipe = _from_single_file(model, config, dtype)
    else:
        pipe = load_pretrained(_pipeline_class(model), model, dtype=dtype)
    if scheduler:
        use_scheduler(pipe, scheduler)
    if loras:
        _load_loras(pipe, dict(map(split_lora, loras)))
    pipe.set_progress_bar_config(disable=True)
    return pipe.to(device)


def use_scheduler(pipe: Any, scheduler: str) -> None:
    import diffusers

    name, options = SCHEDULERS[scheduler]
    chosen = getattr(diffusers, name)
    if chosen not in pipe.scheduler.compatibles:
        raise UnsupportedError(f"The scheduler {scheduler} does not suit {type(pipe).__name__}.")
    pipe.scheduler = chosen.from_config(pipe.scheduler.config, **options)


def _load_loras(pipe: Any, scales: dict[str, float]) -> None:
    names = [f"lora{number}" for number in range(1, len(scales) + 1)]
    for name, source in zip(names, scales, strict=True):
        path = Path(source)
        where = {"weight_name": path.name} if path.is_file() else {}
        try:
            pipe.load_lora_weights(
                str(path.parent) if where else source, adapter_name=name, **where
            )
        except Exception as error:
            raise load_error(source, error) from error
        if not any(name in loaded for loaded in pipe.get_list_adapters().values()):
            raise ModelError(f"{source} holds no LoRA weights for this model.")
    pipe.set_adapters(names, list(scales.values()))
