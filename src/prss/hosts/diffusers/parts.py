"""A pipeline's parts from files of their own, as ComfyUI's users have them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from ...core.errors import InputError
from ...options import LoadingOptions
from ...runtime.pretrained import load_pretrained, with_hub
from .single_file import read_checkpoint

# What ComfyUI packs in with a text encoder, or no pipeline reads.
_UNUSED = ("logit_scale", "spiece_model", "tekken_model", "position_ids", "lm_head.weight")


def has_its_vae(names: Iterable[str]) -> bool:
    return any(name.startswith(("first_stage_model.", "vae.")) for name in names)


def _diffusers_part(kind: Any, path: str, base: str, part: str, dtype: torch.dtype) -> Any:
    from diffusers import GGUFQuantizationConfig

    options: dict[str, Any] = {"subfolder": part, "dtype": dtype}
    if path.lower().endswith(".gguf"):
        options["quantization_config"] = GGUFQuantizationConfig(compute_dtype=dtype)
    model = with_hub(
        lambda name, **hub: kind.from_single_file(path, config=name, **options | hub), base
    )
    if lacking := [name for name, weight in model.named_parameters() if weight.is_meta]:
        raise InputError(f"{path} is no whole {kind.__name__} of {base}: it lacks {lacking[0]}.")
    return model


def _text_encoder(
    path: str, base: str, kinds: dict[str, Any], dtype: torch.dtype
) -> tuple[str, Any]:
    """The first of the pipeline's encoders that the file gives every weight of."""
    from transformers import AutoConfig

    tensors, causes = dict(read_checkpoint(path)), []
    for part, kind in kinds.items():
        config = load_pretrained(AutoConfig, base, subfolder=part)
        try:
            given = {"config": config, "state_dict": dict(tensors), "dtype": dtype}
            model, found = kind.from_pretrained(None, output_loading_info=True, **given)
        except RuntimeError:
            causes.append(f"its sizes are not {part}'s")
            continue
        if not (lacking := sorted(x for x in found["missing_keys"] if not x.endswith(_UNUSED))):
            return part, model
        causes.append(f"it lacks {part}'s {lacking[0]}")
    raise InputError(f"{path} is none of the text encoders of {base}: {'; '.join(causes)}.")


def from_files(
    base: str, dtype: torch.dtype, denoiser: str | None, how: LoadingOptions
) -> dict[str, Any]:
    """The parts that were given as files, by name. `base` has their configurations."""
    if not (denoiser or how.vae or how.text_encoder):
        return {}
    import diffusers
    import transformers

    index = with_hub(diffusers.DiffusionPipeline.load_config, base)
    names = {part: x[1] for part, x in index.items() if isinstance(x, list) and x[1]}
    files = {"vae": how.vae, "unet" if "unet" in names else "transformer": denoiser}
    loaded = {
        part: _diffusers_part(getattr(diffusers, names[part]), str(path), base, part, dtype)
        for part, path in files.items()
        if path
    }
    for path in map(str, how.text_encoder or ()):
        if Path(path).suffix.lower() == ".gguf":
            raise InputError(
                f"{path} is quantised, and only a denoiser may be. Give its safetensors."
            )
        left = (part for part in names if "text_encoder" in part and part not in loaded)
        kinds = {part: getattr(transformers, names[part]) for part in left}
        loaded.update([_text_encoder(path, base, kinds, dtype)])
    return loaded
