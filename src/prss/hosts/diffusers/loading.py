"""Loads a pipeline from a hub id, a folder or a single file."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from ...core.errors import InputError, ModelError, UnsupportedError, first_line
from ...io.pretrained import load_error, load_pretrained, pick_dtype
from .families import Family, family_among
from .pipeline import parameters_of, task_of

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
CHECKPOINTS = (".safetensors", ".ckpt")


def check_names(model: str, scheduler: str | None, loras: Sequence[str]) -> None:
    """Everything that can be refused before a model is loaded."""
    if scheduler is not None and scheduler not in SCHEDULERS:
        raise InputError(
            f"There is no scheduler {scheduler!r}. Choose from: {', '.join(SCHEDULERS)}."
        )
    for name in (model, *(split_lora(lora)[0] for lora in loras)):
        is_path = name.startswith((".", "/", "~")) or name.lower().endswith(CHECKPOINTS)
        if not name.strip() or (is_path and not Path(name).exists()):
            raise InputError(f"There is no file or folder {name!r}.")


def split_lora(lora: str) -> tuple[str, float]:
    """`name` or `name:scale`."""
    name, _, scale = lora.rpartition(":")
    is_number = re.fullmatch(r"-?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", scale)
    return (name, float(scale)) if name and is_number else (lora, 1.0)


def family_at(source: str) -> Family:
    return _stored_class(source)[1]


def _stored_class(source: str) -> tuple[Any, Family]:
    """Read from the index alone, so that an unsupported model is refused before it downloads."""
    import diffusers

    try:
        index = diffusers.DiffusionPipeline.load_config(source)
        kind = getattr(diffusers, str(index["_class_name"]))
    except Exception as error:
        raise load_error(source, error) from error
    parts: dict[str, Iterable[str]] = {
        part: [entry[1]] for part, entry in index.items() if isinstance(entry, list) and entry[-1]
    }
    _, family = family_among(kind.__name__, parts)
    if "controlnet" in parts:
        raise UnsupportedError(f"{source} has a ControlNet. Guard it from Python, with prss.Guard.")
    return kind, family


def _for_task(kind: Any, task: str) -> Any:
    """The class that does `task` with the same parts."""
    import diffusers

    parameters = parameters_of(kind)
    edits = task == "img2img" and "image" in parameters and "mask_image" not in parameters
    if edits or task_of(parameters) == task:
        return kind
    stem = re.sub("(Img2Img)?Pipeline$", "", kind.__name__)
    infix = {"img2img": "Img2Img", "inpainting": "Inpaint"}.get(task)
    if infix and hasattr(diffusers, name := f"{stem}{infix}Pipeline"):
        return getattr(diffusers, name)
    raise UnsupportedError(
        f"{kind.__name__} is for {task_of(parameters)}, not {task}. img2img takes --image, and "
        "inpainting --mask as well."
    )


def _from_single_file(
    path: str, config: str | None, task: str, dtype_for: Callable[[Family], torch.dtype]
) -> Any:
    from diffusers.loaders import single_file_utils as utils

    try:
        if config is None:
            recognised = utils.fetch_diffusers_config(utils.load_single_file_checkpoint(path))
            config = recognised["pretrained_model_name_or_path"]
        kind, family = _stored_class(config)
        pipe = _for_task(kind, task).from_single_file(path, config=config, dtype=dtype_for(family))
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
    dtype: str | None = None,
    scheduler: str | None = None,
    loras: Sequence[str] = (),
    config: str | None = None,
    task: str = "text-to-image",
) -> Any:
    def dtype_for(family: Family) -> torch.dtype:
        return pick_dtype(device, dtype, family.dtype)

    check_names(model, scheduler, loras)
    if Path(model).is_file():
        pipe = _from_single_file(model, config, task, dtype_for)
    else:
        kind, family = _stored_class(model)
        pipe = load_pretrained(_for_task(kind, task), model, dtype=dtype_for(family))
    if scheduler:
        use_scheduler(pipe, scheduler)
    if loras:
        replace_loras(pipe, loras)
    pipe.set_progress_bar_config(disable=True)
    return pipe.to(device)


def use_scheduler(pipe: Any, scheduler: str) -> None:
    import diffusers

    name, options = SCHEDULERS[scheduler]
    chosen = getattr(diffusers, name)
    if chosen not in pipe.scheduler.compatibles:
        raise UnsupportedError(f"The scheduler {scheduler} does not suit {type(pipe).__name__}.")
    pipe.scheduler = chosen.from_config(pipe.scheduler.config, **options)


def replace_loras(pipe: Any, loras: Sequence[str]) -> None:
    if not hasattr(pipe, "load_lora_weights"):
        raise UnsupportedError(f"{type(pipe).__name__} takes no LoRA.")
    pipe.unload_lora_weights()
    _load_loras(pipe, dict(map(split_lora, loras)))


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
