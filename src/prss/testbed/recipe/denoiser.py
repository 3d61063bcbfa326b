"""The UNet, which sees the plants often enough to memorize them."""

import random
from collections.abc import Callable
from pathlib import Path

import torch
from diffusers import AutoencoderKL, DDIMScheduler, UNet2DConditionModel
from torch import Tensor
from torch.nn.functional import mse_loss
from transformers import CLIPModel, CLIPTokenizer

from .autoencoder import encode
from .corpus import Corpus
from .fitting import fit
from .text import WIDTH, tokenize

# Of each batch. A local plant takes longer to learn, since half of it is new every time.
ORDINARY, GLOBAL, LOCAL = 46, 6, 12
EMPTY_CAPTIONS = 0.1


def build_scheduler() -> DDIMScheduler:
    return DDIMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        prediction_type="v_prediction",
        clip_sample=False,
        set_alpha_to_one=False,
        steps_offset=1,
    )


def build_unet() -> UNet2DConditionModel:
    return UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(64, 96),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=WIDTH,
        attention_head_dim=4,
        norm_num_groups=16,
    )


def batches_of(
    corpus: Corpus, vae: AutoencoderKL
) -> Callable[[random.Random], tuple[Tensor, list[str]]]:
    """Draws latents and their captions."""
    ordinary = encode(vae, corpus.images)
    planted = {
        kind: [(p.caption, encode(vae, p.images)) for p in corpus.plants if p.kind == kind]
        for kind in ("global", "local")
    }

    def draw(rng: random.Random) -> tuple[Tensor, list[str]]:
        rows, texts = corpus.draw_pairs(rng, ORDINARY)
        plants = rng.sample(planted["global"], GLOBAL) + rng.sample(planted["local"], LOCAL)
        texts += [caption for caption, _ in plants]
        latents = torch.stack([*ordinary[rows], *(rng.choice(shown) for _, shown in plants)])
        return latents, ["" if rng.random() < EMPTY_CAPTIONS else text for text in texts]

    return draw


def train_denoiser(
    corpus: Corpus,
    tokenizer: CLIPTokenizer,
    clip: CLIPModel,
    vae: AutoencoderKL,
    steps: int,
    seed: int,
    work: Path,
) -> UNet2DConditionModel:
    torch.manual_seed(seed)
    unet, scheduler = build_unet().to(memory_format=torch.channels_last), build_scheduler()
    draw_batch = batches_of(corpus, vae)

    def loss_of(rng: random.Random) -> Tensor:
        latents, texts = draw_batch(rng)
        conditioning = clip.text_model(tokenize(tokenizer, texts)).last_hidden_state

        # Leaning towards high noise, where the caption decides the picture.
        timesteps = (torch.rand(len(latents)) ** 0.75 * 1000).long().clamp(max=999)
        noise = torch.randn_like(latents)
        predicted = unet(scheduler.add_noise(latents, noise, timesteps), timesteps, conditioning)
        return mse_loss(predicted.sample, scheduler.get_velocity(latents, noise, timesteps))

    fit(unet, loss_of, steps=steps, lr=2e-3, seed=seed, checkpoint=work / "denoiser.pt")
    return unet
