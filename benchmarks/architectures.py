"""Full-size models with random weights, which cost what the real ones do."""

from typing import Any

import torch
from diffusers import (
    AutoencoderKL,
    FluxPipeline,
    FluxTransformer2DModel,
    StableDiffusionPipeline,
    UNet2DConditionModel,
)
from transformers import CLIPTextConfig, CLIPTextModel, T5Config, T5EncoderModel

from prss import testbed
from prss.runtime.pretrained import pick_device

SD14_UNET_PARAMETERS = 859_520_964
# Flux has 19 and 38, and T5-XXL 24 layers. One in 19 of each keeps their proportion, nearly.
DOUBLE_BLOCKS, SINGLE_BLOCKS, T5_LAYERS = 1, 2, 1


def _vae(**changes: Any) -> Any:
    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
        sample_size=512,
        **changes,
    ).eval()


def _clip(layers: int = 12) -> Any:
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
    return CLIPTextModel(CLIPTextConfig(num_hidden_layers=layers, **sizes)).eval()


def sd14() -> tuple[Any, dict[str, Any]]:
    """The pipeline, and the arguments of a call at 512 px."""
    small = testbed.load_pipeline()
    small.tokenizer.model_max_length = 77
    unet = UNet2DConditionModel(sample_size=64, cross_attention_dim=768).eval()
    assert unet.num_parameters() == SD14_UNET_PARAMETERS
    parts = _vae(), _clip(), small.tokenizer, unet, small.scheduler
    return StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False), {}


def flux(whole: bool = False) -> tuple[Any, dict[str, Any]]:
    """Flux's blocks at their full width: a few of them at 512 px, or all of them at 1024 px."""
    small = testbed.load_flow_pipeline()
    fewer = {"num_layers": DOUBLE_BLOCKS, "num_single_layers": SINGLE_BLOCKS}
    with pick_device() if whole else torch.device("cpu"):
        transformer = FluxTransformer2DModel(**{} if whole else fewer)
    sizes = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
    t5 = T5EncoderModel(
        T5Config(vocab_size=len(small.tokenizer_2), num_layers=T5_LAYERS, **sizes)
    ).eval()
    vae = _vae(latent_channels=16, shift_factor=0.1)
    encoders = _clip(1), small.tokenizer, t5, small.tokenizer_2
    pipe = FluxPipeline(small.scheduler, vae, *encoders, transformer.eval())
    side = 1024 if whole else 512
    return pipe, {"width": side, "height": side, "max_sequence_length": 256}


def built(name: str) -> tuple[Any, dict[str, Any]]:
    torch.manual_seed(0)
    pipe, arguments = {
        "sd14": sd14,
        "flux": flux,
        "flux-whole": lambda: flux(whole=True),
        "testbed": lambda: (testbed.load_pipeline(), {}),
    }[name]()
    pipe.set_progress_bar_config(disable=True)
    return pipe, arguments
