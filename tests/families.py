"""A random-weight pipeline of every family, built from the real classes."""

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image
from tiny import light, picture, sd
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

CHAT = (
    "{% for m in messages %}{{ m.role[0] }}: "
    "{{ m.content if m.content is string else m.content[0].text[:60] }}{% endfor %}"
)
WIDTH = 16
_LLM = {
    "vocab_size": 600,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
}
_JOINT = {"num_layers": 1, "attention_head_dim": 8, "num_attention_heads": 2}


def _unet(**changes):
    torch.manual_seed(1)
    return diffusers.UNet2DConditionModel.from_config(light().unet.config, **changes).eval()


def _encoder(kind):
    config = CLIPTextConfig(**light().text_encoder.config.to_dict() | {"projection_dim": 16})
    return kind(config).eval()


def _controlnet(unet):
    levels = len(light().vae.config.block_out_channels)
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
    vae = diffusers.AutoencoderKL.from_config(base.vae.config, latent_channels=16, shift_factor=0.1)
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=16,
        patch_size=2,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        caption_projection_dim=16,
        joint_attention_dim=32,
        pooled_projection_dim=32,
    )
    return {
        "transformer": transformer.eval(),
        "vae": vae.eval(),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(),
        "tokenizer": base.tokenizer,
        "tokenizer_2": base.tokenizer,
        "tokenizer_3": base.tokenizer,
        "text_encoder": _encoder(CLIPTextModelWithProjection),
        "text_encoder_2": _encoder(CLIPTextModelWithProjection),
        "text_encoder_3": _t5(32),
    }


def _with_controlnet(parts):
    return parts | {"controlnet": _controlnet(parts["unet"])}


def _lcm_parts():
    parts = _sd_parts(time_cond_proj_dim=8)
    return parts | {"scheduler": diffusers.LCMScheduler()}


def _turbo_parts():
    scheduler = diffusers.EulerAncestralDiscreteScheduler(timestep_spacing="trailing")
    return _sdxl_parts() | {"scheduler": scheduler}


def _lightning_parts():
    scheduler = diffusers.EulerDiscreteScheduler(timestep_spacing="trailing")
    return _sdxl_parts() | {"scheduler": scheduler}


def _tokenizer():
    tokenizer = sd().tokenizer
    tokenizer.chat_template = CHAT
    return tokenizer


def _flow(transformer, text_encoder, vae=None, **scheduler):
    if vae is None:
        (vae := sd().vae).register_to_config(shift_factor=0.1)
    return {
        "transformer": transformer.eval(),
        "vae": vae.eval(),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(**scheduler),
        "tokenizer": _tokenizer(),
        "text_encoder": text_encoder.eval(),
    }


def _t5(width=WIDTH):
    config = transformers.T5Config(
        vocab_size=600, d_model=width, d_kv=8, d_ff=WIDTH, num_layers=1, num_heads=2
    )
    return transformers.T5EncoderModel(config).eval()


def _qwen3():
    return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**_LLM, head_dim=8))


def _gemma():
    return transformers.Gemma2Model(transformers.Gemma2Config(**_LLM, head_dim=8))


def _flux_parts(guidance_embeds=True, in_channels=16):
    transformer = diffusers.FluxTransformer2DModel(
        **_JOINT,
        in_channels=in_channels,
        out_channels=16,
        num_single_layers=1,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=16,
        guidance_embeds=guidance_embeds,
        axes_dims_rope=(2, 2, 4),
    )
    parts = _flow(transformer, _encoder(CLIPTextModel), use_dynamic_shifting=True)
    return parts | {"text_encoder_2": _t5(), "tokenizer_2": _tokenizer()}


def _chroma_parts():
    transformer = diffusers.ChromaTransformer2DModel(
        **_JOINT,
        in_channels=16,
        num_single_layers=1,
        joint_attention_dim=WIDTH,
        axes_dims_rope=(2, 2, 4),
        approximator_num_channels=16,
        approximator_hidden_dim=16,
        approximator_layers=1,
    )
    # The inpainting pipeline reads this, though Chroma's config has no such field.
    transformer.register_to_config(guidance_embeds=False)
    return _flow(transformer, _t5())


def _flux2_parts(guidance_embeds=True):
    transformer = diffusers.Flux2Transformer2DModel(
        **_JOINT,
        in_channels=16,
        num_single_layers=1,
        joint_attention_dim=WIDTH,
        timestep_guidance_channels=16,
        axes_dims_rope=(2, 2, 2, 2),
        guidance_embeds=guidance_embeds,
    )
    vae = diffusers.AutoencoderKLFlux2(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(4, 4),
        layers_per_block=1,
        latent_channels=4,
        norm_num_groups=1,
    )
    return _flow(transformer, _qwen3(), vae, use_dynamic_shifting=True)


def _klein_parts(distilled):
    return _flux2_parts(guidance_embeds=False) | {"is_distilled": distilled}


def _qwen_parts():
    transformer = diffusers.QwenImageTransformer2DModel(
        **_JOINT,
        in_channels=16,
        out_channels=4,
        joint_attention_dim=WIDTH,
        axes_dims_rope=(2, 2, 4),
    )
    vae = diffusers.AutoencoderKLQwenImage(
        base_dim=8,
        z_dim=4,
        dim_mult=[1, 2],
        num_res_blocks=1,
        temperal_downsample=[False],
        latents_mean=[0.1] * 4,
        latents_std=[1.5] * 4,
    )
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e6}
    config = transformers.Qwen2_5_VLConfig(
        text_config=_LLM | {"rope_parameters": rope},
        vision_config={"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
        | {"out_hidden_size": WIDTH},
    )
    encoder = transformers.Qwen2_5_VLForConditionalGeneration(config)
    return _flow(transformer, encoder, vae, use_dynamic_shifting=True)


def _z_image_parts():
    transformer = diffusers.ZImageTransformer2DModel(
        in_channels=4,
        dim=32,
        n_layers=1,
        n_refiner_layers=1,
        n_heads=2,
        n_kv_heads=2,
        cap_feat_dim=WIDTH,
        axes_dims=[8, 4, 4],
        axes_lens=[256, 32, 32],
    )
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        torch.nn.init.normal_(token)
    return _flow(transformer, _qwen3(), shift=3.0)


def _lumina_parts():
    transformer = diffusers.Lumina2Transformer2DModel(
        sample_size=8,
        in_channels=4,
        hidden_size=16,
        num_layers=1,
        num_refiner_layers=1,
        num_attention_heads=2,
        num_kv_heads=2,
        multiple_of=16,
        axes_dim_rope=(4, 2, 2),
        cap_feat_dim=WIDTH,
    )
    return _flow(transformer, _gemma(), shift=6.0)


def _pixart_parts():
    transformer = diffusers.PixArtTransformer2DModel(
        **_JOINT, sample_size=8, cross_attention_dim=16, caption_channels=WIDTH
    )
    return _flow(transformer, _t5()) | {"scheduler": diffusers.DPMSolverMultistepScheduler()}


def _sana_parts(sprint=False):
    transformer = diffusers.SanaTransformer2DModel(
        **_JOINT,
        in_channels=4,
        out_channels=4,
        num_cross_attention_heads=2,
        cross_attention_head_dim=8,
        cross_attention_dim=16,
        caption_channels=WIDTH,
        sample_size=8,
        guidance_embeds=sprint,
        timestep_scale=1.0 if sprint else 0.001,
    )
    vae = diffusers.AutoencoderDC(
        latent_channels=4,
        encoder_block_types="ResBlock",
        decoder_block_types="ResBlock",
        encoder_block_out_channels=(12, 12),
        decoder_block_out_channels=(12, 12),
        encoder_layers_per_block=(1, 1),
        decoder_layers_per_block=(1, 1),
        encoder_qkv_multiscales=((), ()),
        decoder_qkv_multiscales=((), ()),
    )
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
    scheduler = (
        diffusers.SCMScheduler() if sprint else diffusers.DPMSolverMultistepScheduler(**flow)
    )
    return _flow(transformer, _gemma(), vae) | {"scheduler": scheduler}


def _ddpm_parts():
    unet = diffusers.UNet2DModel(
        sample_size=32,
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
    )
    return {"unet": unet.eval(), "scheduler": diffusers.DDPMScheduler()}


_SIZE = 16 * 2 ** (len(light().vae.config.block_out_channels) - 1)
_SQUARE = {"height": _SIZE, "width": _SIZE}
_IMAGE = {"image": picture(size=_SIZE)}
_IMG2IMG = _IMAGE | {"strength": 0.8}
_HALF = Image.fromarray(np.tri(_SIZE, dtype=np.uint8) * 255)
_INPAINT = _IMAGE | {"mask_image": _HALF, "strength": 1.0} | _SQUARE
_GUESS = _IMAGE | {"guess_mode": True}
# Not square, so that a mix-up of the sides shows.
_WIDE = {"height": 16, "width": 32, "max_sequence_length": 64}
_LONG = _WIDE | {"max_sequence_length": 256}
_TRUE = {"true_cfg_scale": 4.0, "negative_prompt": ""}
_LAYER = {"text_encoder_out_layers": (1,)}
_UNBINNED = _WIDE | {"use_resolution_binning": False}
_SANA = _UNBINNED | {"height": 32, "width": 32, "complex_human_instruction": ["Draw:"]}
_QWEN = _LONG | {"guidance_scale": None}
_OFF = {"guidance_scale": 0.0}

# Name: the class without "Pipeline", its parts, and what a call needs beside the prompt.
_SD, _XL = "StableDiffusion", "StableDiffusionXL"
UNETS = {
    "sd1": (_SD, _sd_parts, {}),
    "sd2": (_SD, _sd2_parts, {}),
    "sd-img2img": (f"{_SD}Img2Img", _sd_parts, _IMG2IMG),
    "sd-inpaint": (f"{_SD}Inpaint", _sd_parts, _INPAINT),
    "sd-inpaint-9": (f"{_SD}Inpaint", lambda: _sd_parts(in_channels=9), _INPAINT),
    "sd-controlnet": (f"{_SD}ControlNet", lambda: _with_controlnet(_sd_parts()), _IMAGE),
    "sd-controlnet-guess": (f"{_SD}ControlNet", lambda: _with_controlnet(_sd_parts()), _GUESS),
    "sdxl": (_XL, _sdxl_parts, {}),
    "sdxl-img2img": (f"{_XL}Img2Img", _sdxl_parts, _IMG2IMG),
    "sdxl-inpaint": (f"{_XL}Inpaint", _sdxl_parts, _INPAINT),
    "sdxl-controlnet": (f"{_XL}ControlNet", lambda: _with_controlnet(_sdxl_parts()), _IMAGE),
    "sdxl-controlnet-guess": (f"{_XL}ControlNet", lambda: _with_controlnet(_sdxl_parts()), _GUESS),
}
GUIDED = UNETS | {
    "sd3": (f"{_SD}3", _sd3_parts, {"max_sequence_length": 8}),
    "sd3-img2img": (f"{_SD}3Img2Img", _sd3_parts, _IMG2IMG | {"max_sequence_length": 8}),
    "sd3-inpaint": (f"{_SD}3Inpaint", _sd3_parts, _INPAINT | {"max_sequence_length": 8}),
    "flux-true": ("Flux", _flux_parts, _WIDE | _TRUE),
    "klein-base": ("Flux2Klein", lambda: _klein_parts(False), _WIDE | _LAYER),
    "chroma": ("Chroma", _chroma_parts, _WIDE),
    "chroma-img2img": ("ChromaImg2Img", _chroma_parts, _WIDE | _IMG2IMG),
    "chroma-inpaint": ("ChromaInpaint", _chroma_parts, _WIDE | _INPAINT),
    "qwen": ("QwenImage", _qwen_parts, _QWEN | _TRUE),
    "qwen-img2img": ("QwenImageImg2Img", _qwen_parts, _QWEN | _TRUE | _IMG2IMG),
    "qwen-inpaint": ("QwenImageInpaint", _qwen_parts, _QWEN | _TRUE | _INPAINT),
    "z-image": ("ZImage", _z_image_parts, _WIDE),
    "pixart": ("PixArtAlpha", _pixart_parts, _UNBINNED | {"clean_caption": False}),
    "pixart-sigma": ("PixArtSigma", _pixart_parts, _UNBINNED | {"clean_caption": False}),
    "sana": ("Sana", _sana_parts, _SANA),
    "lumina": (
        "Lumina2",
        _lumina_parts,
        _WIDE | {"height": 64, "width": 128, "system_prompt": "Draw.", "cfg_normalization": False},
    ),
}
# These make one row a step.
UNGUIDED = {
    "flux": ("Flux", _flux_parts, _WIDE),
    "flux-schnell": ("Flux", lambda: _flux_parts(guidance_embeds=False), _WIDE | _OFF),
    "flux-img2img": ("FluxImg2Img", _flux_parts, _WIDE | _IMG2IMG),
    "flux-inpaint": ("FluxInpaint", _flux_parts, _WIDE | _INPAINT),
    "flux-fill": ("FluxFill", lambda: _flux_parts(in_channels=36), _WIDE | _INPAINT),
    "flux2": ("Flux2", _flux2_parts, _LONG | _LAYER),
    "flux2-edit": ("Flux2", _flux2_parts, _LONG | _LAYER | {"image": picture(size=64)}),
    "klein": ("Flux2Klein", lambda: _klein_parts(True), _WIDE | _LAYER | _OFF),
    "klein-inpaint": (
        "Flux2KleinInpaint",
        lambda: _klein_parts(True),
        _WIDE | _LAYER | _OFF | _INPAINT | {"image": picture(size=64)},
    ),
    "qwen-unguided": ("QwenImage", _qwen_parts, _QWEN | {"true_cfg_scale": 1.0}),
    "z-image-turbo": ("ZImage", _z_image_parts, _WIDE | _OFF),
    "z-image-img2img": ("ZImageImg2Img", _z_image_parts, _WIDE | _OFF | _IMG2IMG | _SQUARE),
    "z-image-inpaint": ("ZImageInpaint", _z_image_parts, _WIDE | _OFF | _INPAINT),
    "sana-sprint": (
        "SanaSprint",
        lambda: _sana_parts(True),
        _SANA | {"intermediate_timesteps": None},
    ),
    "turbo": (_XL, _turbo_parts, _OFF),
    "turbo-img2img": (f"{_XL}Img2Img", _turbo_parts, _OFF | _IMG2IMG),
    "lightning": (_XL, _lightning_parts, _OFF),
    "lcm": ("LatentConsistencyModel", _lcm_parts, {}),
    "lcm-img2img": ("LatentConsistencyModelImg2Img", _lcm_parts, _IMG2IMG),
}
PROMPTED = GUIDED | UNGUIDED
UNCONDITIONAL = {"ddpm": ("DDPM", _ddpm_parts, {}), "ddim": ("DDIM", _ddpm_parts, {})}
FAMILIES = PROMPTED | UNCONDITIONAL
# One of each denoiser and way of guiding, for the slower tests.
TYPICAL = [
    "sd1",
    "sd-inpaint",
    "sdxl-controlnet",
    "sd3",
    "flux",
    "flux-true",
    "flux2",
    "klein-base",
]


def family(name):
    """A pipeline, and the arguments for a short call of it."""
    stem, parts, arguments = FAMILIES[name]
    torch.manual_seed(1)
    pipe = getattr(diffusers, f"{stem}Pipeline")(**parts())
    pipe.set_progress_bar_config(disable=True)
    usual = {"guidance_scale": 6.0, "output_type": "latent"} if name in PROMPTED else {}
    return pipe, usual | {"num_inference_steps": 4} | arguments
