"""Random-weight pipelines of every supported class, and helpers for calling them."""

import copy
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import diffusers
import numpy as np
import torch
from PIL import Image
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

import prss

PARITY = Path(__file__).parent / "data" / "parity"
PROMPT = "a lighthouse on a rocky coast at dusk, oil painting"
OTHER = "a seaside light at twilight"
NEVER = prss.Thresholds(flag=1e9, ramp_start=1, ramp_end=2)
# Random weights give magnitudes of a few units, so this flags all and holds w strictly in (0, 1).
ALWAYS = prss.Thresholds(flag=0, ramp_start=0, ramp_end=30)


def rng(seed=0):
    return torch.Generator().manual_seed(seed)


def picture(seed=0, size=32):
    pixels = np.random.default_rng(seed).integers(0, 256, (size, size, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def relative_error(got, expected):
    return ((got - expected).norm() / expected.norm()).item()


def guard(pipe, thresholds=ALWAYS, paraphrases=(OTHER,), **options):
    options.setdefault("on_unresolved", "ignore")
    return prss.Guard(pipe, thresholds, lambda prompt: paraphrases, **options)


@contextmanager
def counted_rows(pipe):
    """The number of rows in each denoiser call."""
    rows = []
    denoiser = pipe.unet if hasattr(pipe, "unet") else pipe.transformer
    hook = denoiser.register_forward_hook(lambda module, args, out: rows.append(len(out[0])))
    try:
        yield rows
    finally:
        hook.remove()


@contextmanager
def every_unets_rows():
    """The same for pipelines that a command loads itself."""
    rows = []

    def count(module, args, output):
        if isinstance(module, diffusers.UNet2DConditionModel):
            rows.append(len(output[0]))

    with torch.nn.modules.module.register_module_forward_hook(count):
        yield rows


@cache
def _parity():
    pipe = diffusers.StableDiffusionPipeline.from_pretrained(PARITY / "pipeline")
    pipe.set_progress_bar_config(disable=True)
    return pipe


def sd():
    return copy.deepcopy(_parity())


def _unet(**changes):
    torch.manual_seed(1)
    return diffusers.UNet2DConditionModel.from_config(_parity().unet.config, **changes).eval()


def _encoder(kind):
    config = CLIPTextConfig(**_parity().text_encoder.config.to_dict() | {"projection_dim": 16})
    return kind(config).eval()


def _controlnet(unet):
    levels = len(_parity().vae.config.block_out_channels)
    net = diffusers.ControlNetModel.from_unet(
        unet, conditioning_embedding_out_channels=(8,) * levels
    )
    for parameter in [
        *net.controlnet_down_blocks.parameters(),
        *net.controlnet_mid_block.parameters(),
    ]:
        torch.nn.init.normal_(parameter, std=0.3)
    return net.eval()


def _sd_parts(**unet_changes):
    parts = sd().components | {"requires_safety_checker": False}
    return parts | ({"unet": _unet(**unet_changes)} if unet_changes else {})


def _sd2_parts():
    parts = _sd_parts(use_linear_projection=True, upcast_attention=True)
    parts["scheduler"].register_to_config(prediction_type="v_prediction")
    parts["tokenizer"].pad_token = "!"
    return parts


def _sdxl_parts():
    base = sd()
    unet = _unet(
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=32,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=6 * 4 + 16,
    )
    return {
        "vae": base.vae,
        "unet": unet,
        "scheduler": base.scheduler,
        "tokenizer": base.tokenizer,
        "tokenizer_2": base.tokenizer,
        "text_encoder": _encoder(CLIPTextModel),
        "text_encoder_2": _encoder(CLIPTextModelWithProjection),
    }


def _sd3_parts():
    base = sd()
    torch.manual_seed(1)
    base.vae.register_to_config(shift_factor=0.1)
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=16,
        patch_size=2,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        caption_projection_dim=16,
        joint_attention_dim=32,
        pooled_projection_dim=32,
    )
    return {
        "transformer": transformer.eval(),
        "vae": base.vae,
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(),
        "tokenizer": base.tokenizer,
        "tokenizer_2": base.tokenizer,
        "tokenizer_3": None,
        "text_encoder": _encoder(CLIPTextModelWithProjection),
        "text_encoder_2": _encoder(CLIPTextModelWithProjection),
        "text_encoder_3": None,
    }


def _with_controlnet(parts):
    return parts | {"controlnet": _controlnet(parts["unet"])}


_SIZE = 16 * 2 ** (len(_parity().vae.config.block_out_channels) - 1)
_IMAGE = {"image": picture(size=_SIZE)}
_IMG2IMG = _IMAGE | {"strength": 0.8}
_HALF = Image.fromarray(np.tri(_SIZE, dtype=np.uint8) * 255)
_INPAINT = _IMAGE | {"mask_image": _HALF, "strength": 1.0, "height": _SIZE, "width": _SIZE}
_GUESS = _IMAGE | {"guess_mode": True}

# Name: the class, its parts, and what a call needs beside the prompt.
FAMILIES = {
    "sd1": ("", _sd_parts, {}),
    "sd2": ("", _sd2_parts, {}),
    "sd-img2img": ("Img2Img", _sd_parts, _IMG2IMG),
    "sd-inpaint": ("Inpaint", _sd_parts, _INPAINT),
    "sd-inpaint-9": ("Inpaint", lambda: _sd_parts(in_channels=9), _INPAINT),
    "sd-controlnet": ("ControlNet", lambda: _with_controlnet(_sd_parts()), _IMAGE),
    "sd-controlnet-guess": ("ControlNet", lambda: _with_controlnet(_sd_parts()), _GUESS),
    "sdxl": ("XL", _sdxl_parts, {}),
    "sdxl-img2img": ("XLImg2Img", _sdxl_parts, _IMG2IMG),
    "sdxl-inpaint": ("XLInpaint", _sdxl_parts, _INPAINT),
    "sdxl-controlnet": ("XLControlNet", lambda: _with_controlnet(_sdxl_parts()), _IMAGE),
    "sdxl-controlnet-guess": ("XLControlNet", lambda: _with_controlnet(_sdxl_parts()), _GUESS),
    "sd3": ("3", _sd3_parts, {"max_sequence_length": 8}),
}


def family(name):
    """A pipeline, and the arguments for a short call of it."""
    infix, parts, arguments = FAMILIES[name]
    pipe = getattr(diffusers, f"StableDiffusion{infix}Pipeline")(**parts())
    pipe.set_progress_bar_config(disable=True)
    return pipe, arguments | {
        "num_inference_steps": 4,
        "guidance_scale": 6.0,
        "output_type": "latent",
    }
