"""How to read each kind of denoiser. Pipelines that share one, such as img2img, come free."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from ...core.errors import InputError, UnsupportedError


@dataclass(frozen=True)
class Family:
    """Names of a denoiser's arguments. A dot reaches into one that is a dict."""

    name: str
    latent: str = "hidden_states"
    timestep: str = "timestep"
    # The text encoder's output, or None for a model that takes no prompt.
    tokens: str | None = "encoder_hidden_states"
    pooled: str | None = None
    # Whatever else changes with the prompt, such as masks and position ids.
    extras: tuple[str, ...] = ()
    # Tensors that serve the whole batch, and lists that have an entry a row.
    shared: tuple[str, ...] = ()
    listed: tuple[str, ...] = ()
    # Whether the prompt's rows come before the negative ones, in one call or in two.
    prompt_first: bool = True
    # The timestep of a finished picture: 1 for a model that counts upwards.
    clean_time: float = 0.0
    # Whether the second half of the output's channels may be a variance.
    variance: bool = False
    # What to add to `guidance_scale` to get the paper's s.
    scale_offset: float = 0.0
    # Whether `tokens` begins with a CLIP encoder's, one for each token of the prompt.
    clip_tokens: bool = False
    # The dtype that the commands load it in on an accelerator.
    dtype: str = "bf16"
    # The argument that sets its guidance, unless the denoiser reads `guidance_scale` itself.
    guidance: str = "guidance_scale"


_FLUX = Family("Flux", extras=("txt_ids",), shared=("txt_ids", "img_ids"))
_MASKED = ("encoder_attention_mask",)

FAMILIES = {
    "UNet2DConditionModel": Family(
        "Stable Diffusion",
        "sample",
        pooled="added_cond_kwargs.text_embeds",
        shared=("ip_adapter_masks",),
        prompt_first=False,
        clip_tokens=True,
        dtype="fp16",
    ),
    "SD3Transformer2DModel": Family(
        "SD3", pooled="pooled_projections", prompt_first=False, clip_tokens=True, dtype="fp16"
    ),
    "PixArtTransformer2DModel": Family(
        "PixArt", extras=_MASKED, prompt_first=False, variance=True, dtype="fp16"
    ),
    "SanaTransformer2DModel": Family("Sana", extras=_MASKED, prompt_first=False, variance=True),
    "FluxTransformer2DModel": replace(_FLUX, pooled="pooled_projections"),
    "Flux2Transformer2DModel": Family("Flux 2", extras=("txt_ids",)),
    "ChromaTransformer2DModel": replace(_FLUX, name="Chroma", extras=("txt_ids", "attention_mask")),
    "QwenImageTransformer2DModel": Family(
        "Qwen-Image",
        extras=("encoder_hidden_states_mask",),
        listed=("img_shapes",),
        guidance="true_cfg_scale",
    ),
    "Lumina2Transformer2DModel": Family("Lumina 2", extras=_MASKED, clean_time=1),
    "ZImageTransformer2DModel": Family(
        "Z-Image",
        "x",
        "t",
        "cap_feats",
        listed=("x", "cap_feats"),
        clean_time=1,
        scale_offset=1,
    ),
    "UNet2DModel": Family("DDPM", "sample", tokens=None, dtype="fp32"),
}
_DENOISERS = ("unet", "transformer")


def register_family(denoiser: type | str, family: Family) -> None:
    """Let every pipeline whose denoiser has this class, or a subclass of it, be guarded."""
    name = denoiser if isinstance(denoiser, str) else denoiser.__name__
    if FAMILIES.setdefault(name, family) != family:
        raise InputError(f"There is already a family for {name}.")


def unwrapped(module: Any) -> Any:
    """The model inside `torch.compile`'s wrapper and PEFT's."""
    module = getattr(module, "_orig_mod", module)
    return module.get_base_model() if hasattr(module, "get_base_model") else module


def family_among(pipeline: str, parts: dict[str, Iterable[str]]) -> tuple[str, Family]:
    """The part that is the denoiser, and its row. `parts` has each one's class and its bases."""
    if "PAG" in pipeline:
        raise UnsupportedError(
            f"{pipeline} can't be guarded: perturbed-attention guidance (PAG) adds a third branch."
        )
    for part, classes in parts.items():
        for name in classes:
            if name in FAMILIES:
                return part, FAMILIES[name]
    unknown = next((next(iter(parts[part])) for part in _DENOISERS if part in parts), None)
    raise UnsupportedError(
        f"prss has no row for {pipeline}'s denoiser{f', {unknown}' if unknown else ''}. Add one "
        f"with prss.extend.register_family({unknown or 'ItsClass'!r}, prss.extend.Family(...)), "
        "naming the arguments that hold its latent, timestep and text; commands take that from a "
        f"--plugin file. See docs/reference/models.md. Known denoisers: {', '.join(FAMILIES)}."
    )
