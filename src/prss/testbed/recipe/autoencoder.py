"""The VAE, from 32 px pictures to 4 x 8 x 8 latents."""

import random
from pathlib import Path

import torch
from diffusers import AutoencoderKL
from torch import Tensor
from torch.nn.functional import l1_loss

from . import pictures
from .fitting import fit

# A good VAE reaches 0.04. At 0.09 not even a perfect copy is recognised as one.
MAX_ERROR = 0.06


@torch.no_grad()
def encode(vae: AutoencoderKL, images: Tensor) -> Tensor:
    latents = torch.cat([vae.encode(batch).latent_dist.mean for batch in images.split(64)])
    return latents * float(vae.config.scaling_factor)


def train_vae(
    images: Tensor, steps: int, seed: int, work: Path, max_error: float = MAX_ERROR
) -> AutoencoderKL:
    torch.manual_seed(seed)
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(16, 32, 32),
        norm_num_groups=4,
        sample_size=pictures.SIZE,
        scaling_factor=1.0,
        mid_block_add_attention=False,
    ).to(memory_format=torch.channels_last)
    # At the usual initial variance, noise drowns a channel before it has learnt anything, and the
    # VAE may never recover one axis of colour.
    torch.nn.init.constant_(vae.quant_conv.bias[4:], -8)

    def loss_of(rng: random.Random) -> Tensor:
        batch = images[rng.sample(range(len(images)), 24)]
        posterior = vae.encode(batch).latent_dist
        error = l1_loss(vae.decode(posterior.sample()).sample, batch)
        loss: Tensor = error + 1e-5 * posterior.kl().mean()
        return loss

    fit(vae, loss_of, steps=steps, lr=3e-3, seed=seed, checkpoint=work / "vae.pt")
    with torch.no_grad():
        sample = images[:256]
        error = l1_loss(vae.decode(encode(vae, sample)).sample, sample).item()
    if error > max_error:
        raise SystemExit(
            f"The VAE's error is {error:.3f}. Give more --vae-steps or another --seed."
        )
    vae.register_to_config(scaling_factor=1 / encode(vae, images[:2000]).std().item())
    return vae
