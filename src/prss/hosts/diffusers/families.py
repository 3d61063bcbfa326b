"""The pipelines that can be guarded, and how their families differ."""

from dataclasses import dataclass
from typing import Any

from ...core.errors import UnsupportedError


@dataclass(frozen=True)
class Family:
    """`pooled` is the path to the pooled text embedding among the denoiser's arguments."""

    name: str
    denoiser: str = "unet"
    latent: str = "sample"
    positional: tuple[str, ...] = ("sample", "timestep")
    prompts: tuple[str, ...] = ("prompt",)
    pooled: tuple[str, ...] = ()
    attention_kwargs: str = "cross_attention_kwargs"
    # Whether negative_prompt="" is the same as none. SDXL encodes the one and zeroes the other.
    blank_is_empty: bool = True
    offers: frozenset[str] = frozenset({"mask"})
    refuses: tuple[str, ...] = ()


SD = Family("Stable Diffusion", offers=frozenset({"mask", "padding"}))
SDXL = Family(
    "SDXL",
    prompts=("prompt", "prompt_2"),
    pooled=("added_cond_kwargs", "text_embeds"),
    blank_is_empty=False,
)
SD3 = Family(
    "SD3",
    denoiser="transformer",
    latent="hidden_states",
    positional=(),
    prompts=("prompt", "prompt_2", "prompt_3"),
    pooled=("pooled_projections",),
    attention_kwargs="joint_attention_kwargs",
    offers=frozenset(),
    refuses=("skip_guidance_layers",),
)

PIPELINES = {
    "StableDiffusionPipeline": (SD, "text-to-image"),
    "StableDiffusionImg2ImgPipeline": (SD, "img2img"),
    "StableDiffusionInpaintPipeline": (SD, "inpainting"),
    "StableDiffusionControlNetPipeline": (SD, "ControlNet text-to-image"),
    "StableDiffusionXLPipeline": (SDXL, "text-to-image"),
    "StableDiffusionXLImg2ImgPipeline": (SDXL, "img2img"),
    "StableDiffusionXLInpaintPipeline": (SDXL, "inpainting"),
    "StableDiffusionXLControlNetPipeline": (SDXL, "ControlNet text-to-image"),
    "StableDiffusion3Pipeline": (SD3, "text-to-image"),
}


def refusal(name: str) -> UnsupportedError:
    why = "prss does not know how it guides"
    if "PAG" in name:
        why = "perturbed-attention guidance (PAG) adds a third branch"
    return UnsupportedError(f"{name} can't be guarded: {why}. Supported: {', '.join(PIPELINES)}.")


def identify(pipe: Any) -> tuple[Family, str]:
    """The family and task. A subclass counts only while it keeps the stock `__call__`."""
    owner = next((cls for cls in type(pipe).__mro__ if "__call__" in vars(cls)), type(pipe))
    if owner.__name__ not in PIPELINES or not owner.__module__.startswith("diffusers."):
        raise refusal(type(pipe).__name__)
    return PIPELINES[owner.__name__]
