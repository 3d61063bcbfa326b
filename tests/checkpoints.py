"""Saves the parity pipeline under the key names of an original Stable Diffusion checkpoint."""

import re

from safetensors.torch import save_file

RESNET = {
    "norm1": "in_layers.0", "conv1": "in_layers.2", "norm2": "out_layers.0",
    "conv2": "out_layers.3", "time_emb_proj": "emb_layers.1", "conv_shortcut": "skip_connection",
}  # fmt: skip
UNET = [
    (r"(?<=resnets\.\d\.)\w+", lambda m: RESNET[m[0]]),
    (r"time_embedding.linear_(\d)", lambda m: f"time_embed.{2 * int(m[1]) - 2}"),
    ("^conv_in", "input_blocks.0.0"),
    ("^conv_norm_out", "out.0"),
    ("^conv_out", "out.2"),
    (r"down_blocks.(\d).downsamplers.0.conv", lambda m: f"input_blocks.{3 * int(m[1]) + 3}.0.op"),
    (
        r"down_blocks.(\d).(\w)\w+.(\d)",
        lambda m: f"input_blocks.{3 * int(m[1]) + int(m[3]) + 1}.{'ra'.index(m[2])}",
    ),
    (r"up_blocks.0.upsamplers.0", "output_blocks.2.1"),
    (
        r"up_blocks.(\d).(\w)\w+.(\d)",
        lambda m: f"output_blocks.{3 * int(m[1]) + int(m[3])}.{'ra'.index(m[2])}",
    ),
    (r"mid_block.resnets.(\d)", lambda m: f"middle_block.{2 * int(m[1])}"),
    ("mid_block.attentions.0", "middle_block.1"),
]
ATTENTION = {"group_norm": "norm", "to_q": "q", "to_k": "k", "to_v": "v", "to_out.0": "proj_out"}


def _vae_rules(levels):
    return [
        (r"mid_block.attentions.0.(to_out.0|\w+)", lambda m: f"mid.attn_1.{ATTENTION[m[1]]}"),
        (r"mid_block.resnets.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
        (r"up_blocks.(\d)", lambda m: f"up.{levels - 1 - int(m[1])}"),
        (r"(up|down)samplers.0", r"\1sample"),
        ("down_blocks", "down"),
        ("resnets", "block"),
        ("conv_shortcut", "nin_shortcut"),
        ("conv_norm_out", "norm_out"),
    ]


def save_single_file(pipe, path, extra=(), metadata=None):
    parts = [
        ("model.diffusion_model.", pipe.unet, UNET),
        ("first_stage_model.", pipe.vae, _vae_rules(len(pipe.vae.config.block_out_channels))),
        ("cond_stage_model.transformer.text_model.", pipe.text_encoder, [("^text_model.", "")]),
    ]
    tensors = {}
    for prefix, model, rules in parts:
        for name, tensor in model.state_dict().items():
            for pattern, replacement in rules:
                name = re.sub(pattern, replacement, name)
            is_convolution = "attn_1" in name and tensor.ndim == 2
            tensors[prefix + name] = tensor[..., None, None] if is_convolution else tensor
    save_file(tensors | dict(extra), path, metadata)
