"""What can be refused from the options alone. Nothing here imports torch, so it takes no time."""

import os
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from .core.errors import InputError

_SCHEDULERS: dict[str, tuple[str, dict[str, Any]]] = {
    "ddim": ("DDIMScheduler", {}),
    "ddpm": ("DDPMScheduler", {}),
    "pndm": ("PNDMScheduler", {"skip_prk_steps": True}),
    "euler": ("EulerDiscreteScheduler", {}),
    "euler-a": ("EulerAncestralDiscreteScheduler", {}),
    "heun": ("HeunDiscreteScheduler", {}),
    "dpm++": ("DPMSolverMultistepScheduler", {}),
    "dpm++-karras": ("DPMSolverMultistepScheduler", {"use_karras_sigmas": True}),
    "unipc": ("UniPCMultistepScheduler", {}),
    "lcm": ("LCMScheduler", {}),
}
# Trailing steps start from pure noise, as models that were distilled for few steps need.
SCHEDULERS = _SCHEDULERS | {
    f"{name}-trailing": (_SCHEDULERS[name][0], {"timestep_spacing": "trailing"})
    for name in ("ddim", "euler", "euler-a", "dpm++")
}
CHOICES: dict[str, Collection[str]] = {
    "scheduler": SCHEDULERS,
    "offload": ("model", "group", "sequential"),
    "prediction_type": ("epsilon", "v_prediction"),
    "dtype": ("fp32", "fp16", "bf16"),
}
# The built-in ones. Their registries need torch, and a test keeps these in step.
REGISTERED: dict[str, Collection[str]] = {
    "method": (
        *("none", "auto", "watch", "prss", "ss", "pr", "pe", "random-tokens", "delayed-guidance"),
        *("initial-noise", "padding", "attenuation", "references", "spell"),
    ),
    "signal": ("magnitude", "masked", "anisotropy", "anisotropy-sd2"),
    "descriptor": ("aligned", "sscd_disc_mixup", "sscd_disc_large", "dinov2", "backdrop"),
}
CHECKPOINTS = (".safetensors", ".sft", ".ckpt", ".gguf")
_PATHS = (
    "thresholds references prompts paraphrases image mask masks dataset ordinary vae text_encoder"
)
_NAMES = "model lora model_config descriptor_weights"


def _texts(given: Any) -> list[str]:
    every = given if isinstance(given, list | tuple) else [given]
    return [os.fspath(x) for x in every if isinstance(x, str | os.PathLike)]


def _check_choice(option: str, given: str, known: Collection[str]) -> None:
    if given not in known:
        raise InputError(f"There is no {option} {given!r}. Choose from: {', '.join(known)}.")


def check_options(values: Mapping[str, Any]) -> None:
    """`values` has any of the commands' options, by their names in Python."""
    from .core.conditions import Lora

    for option, known in CHOICES.items():
        for given in _texts(values.get(option)):
            _check_choice(option, given, known)
    for option in (*_PATHS.split(), *_NAMES.split()):
        for given in _texts(values.get(option)):
            name = Lora.parse(given).name if option == "lora" else given
            # What doesn't look like a path may be a hub id.
            is_path = name.startswith((".", "/", "~")) or name.lower().endswith(CHECKPOINTS)
            is_path = is_path or option in _PATHS.split() or name.count("/") > 1
            if not name.strip() or (is_path and not Path(name).exists()):
                raise InputError(f"There is no file or folder {name!r}.")


def check_registered(values: Mapping[str, Any]) -> None:
    """A plug-in may add to them, as may a program that has imported the registries."""
    if values.get("plugin") or f"{__package__}.methods" in sys.modules:
        return
    for option, known in REGISTERED.items():
        for given in _texts(values.get(option)) + _texts(values.get(f"{option}s")):
            for name in filter(None, map(str.strip, given.split(","))):
                _check_choice(option, name, known)
