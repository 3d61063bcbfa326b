"""Loads a pipeline from a hub id, a folder or a single file."""

import inspect
import re
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from ...core.conditions import Lora
from ...core.errors import InputError, ModelError, UnsupportedError, first_line
from ...options import LoadingOptions
from ...runtime.pretrained import load_error, load_pretrained, pick_dtype, with_hub
from . import single_file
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
OFFLOADING = ("model", "group", "sequential")
PREDICTIONS = ("epsilon", "v_prediction")


def check(model: str, how: LoadingOptions) -> None:
    """Everything that can be refused before a model is loaded."""
    choices = {"scheduler": SCHEDULERS, "offload": OFFLOADING, "prediction_type": PREDICTIONS}
    for option, known in choices.items():
        if (given := getattr(how, option)) not in (None, *known):
            raise InputError(f"There is no {option} {given!r}. Choose from: {', '.join(known)}.")
    if how.revision and Path(model).exists():
        raise InputError(f"--revision is for a model on the hub, and {model} is on this disk.")
    if how.variant and Path(model).is_file():
        raise InputError(f"--variant is for a hub id or a folder, and {model} is one file.")
    if model.lower().endswith(".gguf"):
        raise UnsupportedError(f"{model} is quantised. Load it in Python, and guard that.")
    check_names(model, how.lora or ())


def check_names(model: str, loras: Sequence[str]) -> None:
    sources = [Lora.parse(lora).name for lora in loras]
    for name in (model, *sources):
        is_path = name.startswith((".", "/", "~")) or name.lower().endswith(CHECKPOINTS)
        if not name.strip() or (is_path and not Path(name).exists()):
            raise InputError(f"There is no file or folder {name!r}.")
    for source in sources:
        kind = _lycoris_kind(source)
        if kind == "LoHa" or (kind and not _takes_lokr(model)):
            raise UnsupportedError(
                f"{source} is a {kind}, which diffusers can't load into this model. Export it as "
                "a plain LoRA, or merge it into the checkpoint."
            )


def _lycoris_kind(source: str) -> str | None:
    try:
        with safe_open(source, "pt") as file:
            names = " ".join(file.keys())
    except Exception:  # Whatever else it is, loading it will say.
        return None
    return "LoHa" if ".hada_w" in names else "LoKr" if ".lokr_w" in names else None


def _takes_lokr(model: str) -> bool:
    """A single file's family shows only as it loads."""
    return Path(model).is_file() or family_at(model).lokr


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
    path: str, device: torch.device, task: str, how: LoadingOptions
) -> tuple[Any, dict[str, Any]]:
    """The pipeline, and the changes that its scheduler needs."""
    try:
        tensors = single_file.read_checkpoint(path)
        config = how.model_config or single_file.guessed_config(tensors)
        schedule = single_file.declared_schedule(path, tensors)
        del tensors
        kind, family = _stored_class(config)
        load = partial(_for_task(kind, task).from_single_file, path)
        dtype = pick_dtype(device, how.dtype, family.dtype)
        pipe = with_hub(lambda name, **hub: load(config=name, dtype=dtype, **hub), config)
    except UnsupportedError:
        raise
    except Exception as error:
        raise ModelError(
            f"Can't load {path}: {first_line(error)} A single file needs its architecture's "
            "configuration, from the hub or from --model-config."
        ) from error
    pipe.register_to_config(_name_or_path=path)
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
        pipe = load_pretrained(_for_task(kind, task), model, dtype=dtype, **version)
        schedule = {"prediction_type": how.prediction_type} if how.prediction_type else {}
    if schedule:
        _reschedule(pipe, schedule)
    if how.scheduler:
        use_scheduler(pipe, how.scheduler)
    if how.lora:
        replace_loras(pipe, how.lora)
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
    if chosen not in pipe.scheduler.compatibles:
        raise UnsupportedError(f"The scheduler {scheduler} does not suit {type(pipe).__name__}.")
    return chosen.from_config(pipe.scheduler.config, **options)


def use_scheduler(pipe: Any, scheduler: str) -> None:
    pipe.scheduler = scheduler_for(pipe, scheduler)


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


def replace_loras(pipe: Any, loras: Sequence[str]) -> None:
    if not hasattr(pipe, "load_lora_weights"):
        raise UnsupportedError(f"{type(pipe).__name__} takes no LoRA.")
    pipe.unload_lora_weights()
    named = by_adapter(loras)
    for adapter, lora in named.items():
        load_lora(pipe, adapter, lora.name)
    pipe.set_adapters(list(named), [lora.scale for lora in named.values()])


def by_adapter(loras: Sequence[str]) -> dict[str, Lora]:
    """Each `--lora` under its name in the pipeline. Of a repeated one, the last counts."""
    distinct = {lora.name: lora for lora in map(Lora.parse, loras)}
    return {f"lora{number}": lora for number, lora in enumerate(distinct.values(), 1)}


def load_lora(pipe: Any, name: str, source: str) -> None:
    path = Path(source)
    where = {"weight_name": path.name} if path.is_file() else {}
    try:
        origin = str(path.parent) if where else source
        with_hub(pipe.load_lora_weights, origin, adapter_name=name, **where)
    except ModelError as error:
        if kind := _lycoris_kind(source):
            raise UnsupportedError(f"{source} is a {kind} that doesn't suit this model.") from error
        if where:
            raise load_error(source, error.__cause__ or error) from error
        raise
    if not any(name in loaded for loaded in pipe.get_list_adapters().values()):
        raise ModelError(f"{source} holds no LoRA weights for this model.")
