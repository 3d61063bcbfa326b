"""Loads a pipeline from a hub id, a folder or a single file."""

import inspect
import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...core.conditions import Lora
from ...core.errors import InputError, ModelError, UnsupportedError, first_line
from ...datasets.lora_files import check_header
from ...options import LoadingOptions
from ...preflight import SCHEDULERS, check_options
from ...runtime.pretrained import load_error, load_pretrained, pick_dtype, with_hub
from . import parts, single_file
from .families import Family, family_among
from .lora.loading import LoadedLoras
from .pipeline import parameters_of, task_of

# A speed LoRA's name, and the scheduler that it was distilled for, at up to so many steps.
_SPEED = {"lcm|dmd2": "lcm", "lightning|hyper-?sd|turbo": "euler-trailing"}
FEW_STEPS = 8

logger = logging.getLogger("prss")


def check(model: str, how: LoadingOptions) -> None:
    """Everything that can be refused before a model is loaded."""
    check_options({x.name: getattr(how, x.name) for x in fields(LoadingOptions)} | {"model": model})
    if how.revision and Path(model).exists():
        raise InputError(f"--revision is for a model on the hub, and {model} is on this disk.")
    if how.variant and Path(model).is_file():
        raise InputError(f"--variant is for a hub id or a folder, and {model} is one file.")
    if how.model_config and not Path(model).is_file():
        raise InputError(f"--model-config is for a single file, and {model} is none.")
    for lora in how.lora or ():
        check_header(Path(Lora.parse(lora).name))


def family_at(source: str, revision: str | None = None) -> Family:
    return _stored_class(source, revision)[1]


def _stored_class(source: str, revision: str | None = None) -> tuple[Any, Family]:
    """Read from the index alone, so that an unsupported model is refused before it downloads."""
    import diffusers

    index = with_hub(diffusers.DiffusionPipeline.load_config, source, revision=revision)
    try:
        kind = getattr(diffusers, str(index["_class_name"]))
    except (KeyError, AttributeError) as error:
        raise load_error(source, error) from error
    held: dict[str, Iterable[str]] = {
        part: [entry[1]] for part, entry in index.items() if isinstance(entry, list) and entry[-1]
    }
    _, family = family_among(kind.__name__, held)
    if "controlnet" in held:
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
    path: str, device: torch.device, task: str, how: LoadingOptions
) -> tuple[Any, dict[str, Any]]:
    """The pipeline, and the changes that its scheduler needs."""
    try:
        tensors = single_file.read_checkpoint(path)
        config = how.model_config or single_file.guessed_config(tensors)
        schedule = single_file.declared_schedule(path, tensors)
        is_whole = parts.has_its_vae(tensors)
        del tensors
        kind, family = _stored_class(config)
        kind, dtype = _for_task(kind, task), pick_dtype(device, how.dtype, family.dtype)
        given = parts.from_files(config, dtype, None if is_whole else path, how)
        if is_whole:
            load = partial(kind.from_single_file, path, dtype=dtype, **given)
            pipe = with_hub(lambda name, **hub: load(config=name, **hub), config)
        else:
            pipe = load_pretrained(kind, config, dtype=dtype, **given)
    except InputError:
        raise
    except Exception as error:
        raise ModelError(
            f"Can't load {path}: {first_line(error)} A single file needs its architecture's "
            "configuration, and the parts that it lacks, from the hub or from --model-config."
        ) from error
    pipe.register_to_config(_name_or_path=path)
    if "prediction_type" not in pipe.scheduler.config:
        # Trainers mark flow models' files as if they predicted noise.
        schedule = {}
    if how.prediction_type:
        schedule["prediction_type"] = how.prediction_type
    if not how.model_config and config.startswith(single_file.SD2_MIRROR):
        _tell_sd2_apart(pipe, schedule)
    return pipe, schedule


def _tell_sd2_apart(pipe: Any, schedule: dict[str, Any]) -> None:
    """The 512 px model predicts noise and the 768 px one v, and their files look alike."""
    if "prediction_type" not in schedule:
        noise = single_file.predicts_noise(pipe.unet)
        schedule["prediction_type"] = "epsilon" if noise else "v_prediction"
    if schedule["prediction_type"] == "epsilon":
        pipe.unet.register_to_config(sample_size=single_file.SD2_BASE_LATENT)


def _reschedule(pipe: Any, changes: dict[str, Any]) -> None:
    import diffusers

    kind = type(pipe.scheduler)
    if "prediction_type" in changes.keys() - pipe.scheduler.config.keys():
        raise UnsupportedError(f"{kind.__name__} has no prediction type to set.")
    if "rescale_betas_zero_snr" in changes.keys() - pipe.scheduler.config.keys():
        # PNDM, which SD 1 and 2 come with, can't start from pure noise.
        kind = diffusers.DDIMScheduler
    pipe.scheduler = kind.from_config(pipe.scheduler.config, **changes)


def load_pipeline(
    model: str, device: torch.device, how: LoadingOptions | None = None, task: str = "text-to-image"
) -> Any:
    check(model, how := how or LoadingOptions())
    if Path(model).is_file():
        pipe, schedule = _from_single_file(model, device, task, how)
    else:
        kind, family = _stored_class(model, how.revision)
        dtype = pick_dtype(device, how.dtype, family.dtype)
        version = {"variant": how.variant, "revision": how.revision}
        given = parts.from_files(model, dtype, None, how)
        pipe = load_pretrained(_for_task(kind, task), model, dtype=dtype, **version | given)
        schedule = {"prediction_type": how.prediction_type} if how.prediction_type else {}
    if schedule:
        _reschedule(pipe, schedule)
    if how.scheduler:
        use_scheduler(pipe, how.scheduler)
    if how.lora:
        LoadedLoras.of(pipe).replace(how.lora)
    pipe.set_progress_bar_config(disable=True)
    _place(pipe, device, how.offload)
    return pipe


def _place(pipe: Any, device: torch.device, offload: str | None) -> None:
    if offload == "model":
        pipe.enable_model_cpu_offload(device=device)
    elif offload == "group":
        pipe.enable_group_offload(device, offload_type="leaf_level")
    elif offload and device.type != "cpu":
        pipe.enable_sequential_cpu_offload(device=device)
    else:
        pipe.to(device)


def scheduler_for(pipe: Any, scheduler: str) -> Any:
    import diffusers

    name, options = SCHEDULERS[scheduler]
    chosen = getattr(diffusers, name)
    # LCM's is in no list, and suits what DDIM suits.
    listed = diffusers.DDIMScheduler if scheduler == "lcm" else chosen
    if listed not in pipe.scheduler.compatibles and not isinstance(pipe.scheduler, chosen):
        raise UnsupportedError(f"The scheduler {scheduler} does not suit {type(pipe).__name__}.")
    return chosen.from_config(pipe.scheduler.config, **options)


def use_scheduler(pipe: Any, scheduler: str) -> None:
    pipe.scheduler = scheduler_for(pipe, scheduler)


def use_speed_scheduler(pipe: Any, loras: Sequence[str], steps: int | None) -> None:
    """Under the model's own scheduler, a speed LoRA draws blurs, which would pass for no copies."""
    names = " ".join(Path(lora).name.lower() for lora in loras)
    chosen = next((x for sign, x in _SPEED.items() if re.search(sign, names)), None)
    if chosen and hasattr(pipe, "unet") and steps and steps <= FEW_STEPS:
        logger.warning("A LoRA is named as a speed LoRA, so --scheduler is %s.", chosen)
        use_scheduler(pipe, chosen)


def pipeline_for(pipe: Any, task: str) -> Any:
    """One that does `task` with the very same parts. `from_pipe` would cast them to fp32."""
    if (kind := _for_task(type(pipe), task)) is type(pipe):
        return pipe
    held = {name: vars(pipe).get(name, value) for name, value in pipe.config.items()}
    other = kind(**{k: held[k] for k in inspect.signature(kind).parameters if k in held})
    other.register_to_config(_name_or_path=pipe.name_or_path)
    other.set_progress_bar_config(disable=True)
    # Offloading stays the first pipeline's business.
    hooks = getattr(pipe, "_all_hooks", [])
    vars(other).update(_all_hooks=hooks, maybe_free_model_hooks=pipe.maybe_free_model_hooks)
    return other
