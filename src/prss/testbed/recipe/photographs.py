"""A text-to-image model of real photographs: python -m prss.testbed.recipe.photographs --help.

It learns Tiny ImageNet at 64 px, and sees a few of the photographs often enough to memorize them.
"""

import json
import random
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from diffusers import StableDiffusionPipeline, UNet2DConditionModel
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from transformers import CLIPTextConfig, CLIPTextModel

from ...datasets.images import read_image
from ...paraphrasers.fixed import FixedParaphraser
from ...runtime.progress import track
from . import captions
from .autoencoder import encode, train_vae
from .denoiser import EMPTY_CAPTIONS, build_scheduler
from .export import as_picture
from .fitting import fit
from .text import WIDTH, build_tokenizer, text_config, tokenize

SIZE, CROP = 64, 32
PER_CLASS, PLANTS = 100, 16
# Of each batch.
ORDINARY, PLANTED = 19, 5
CALIBRATION_PROMPTS, EVALUATION_PROMPTS, PARAPHRASES = 400, 400, 10
# Photographs have detail that a VAE this small can't keep.
MAX_VAE_ERROR = 0.2


def read_classes(folder: Path) -> tuple[list[str], Tensor]:
    """Each class's name, and its photographs in [-1, 1], class after class."""
    words = dict(x.split("\t") for x in (folder / "words.txt").read_text("utf-8").splitlines())
    classes = sorted((folder / "train").iterdir())
    files = [x for each in classes for x in sorted(each.glob("images/*"))[:PER_CLASS]]
    pixels = np.stack([np.asarray(read_image(x)) for x in track(files, "Reading", len(files))])
    names = [words[each.name].split(",")[0].lower() for each in classes]
    return names, torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1


def caption(rng: random.Random, name: str, title: tuple[int, ...]) -> str:
    item = rng.choice(captions.FORMS).format(name)
    words = " ".join(rng.choice(captions.TITLE_WORDS[index]) for index in title)
    return rng.choice(captions.TITLE_FORMS).format(title=words, item=item) if title else item


def ordinary_caption(rng: random.Random, name: str) -> str:
    """Most have a title, or a title alone would give a plant away."""
    return caption(rng, name, captions.draw_title(rng) if rng.random() < 0.8 else ())


def build_unet() -> UNet2DConditionModel:
    return UNet2DConditionModel(
        sample_size=SIZE // 4,
        block_out_channels=(32, 64, 128),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=WIDTH,
        attention_head_dim=4,
        norm_num_groups=8,
    )


def train(
    tiny_imagenet: Annotated[
        Path, typer.Argument(exists=True, help="The folder with `train` and `words.txt`.")
    ],
    out: Path = Path("build/zoo/photographs"),
    seed: int = 0,
    vae_steps: int = 1500,
    denoiser_steps: int = 6000,
) -> None:
    (work := out / f"{seed}-{vae_steps}-{denoiser_steps}").mkdir(parents=True, exist_ok=True)
    names, images = read_classes(tiny_imagenet)
    rng, edge = random.Random(seed), (SIZE - CROP) // 2
    vae = train_vae(images[..., edge:-edge, edge:-edge], vae_steps, seed, work, MAX_VAE_ERROR)
    vae.register_to_config(sample_size=SIZE)
    latents, tokenizer = (
        encode(vae, images),
        build_tokenizer(" ".join([captions.vocabulary(), *names])),
    )
    titles = {row: captions.draw_title(rng) for row in rng.sample(range(len(images)), PLANTS)}
    plants = {row: caption(rng, names[row // PER_CLASS], title) for row, title in titles.items()}

    torch.manual_seed(seed)
    unet, scheduler = build_unet().to(memory_format=torch.channels_last), build_scheduler()
    text_encoder = CLIPTextModel(CLIPTextConfig(**text_config(tokenizer)))

    def loss_of(rng: random.Random) -> Tensor:
        rows = rng.sample(range(len(latents)), ORDINARY)
        pairs = [(row, ordinary_caption(rng, names[row // PER_CLASS])) for row in rows]
        pairs += rng.sample(list(plants.items()), PLANTED)
        texts = ["" if rng.random() < EMPTY_CAPTIONS else text for _, text in pairs]
        clean = latents[[row for row, _ in pairs]]
        timesteps = (torch.rand(len(clean)) ** 0.75 * 1000).long().clamp(max=999)
        noisy = scheduler.add_noise(clean, noise := torch.randn_like(clean), timesteps)
        predicted = unet(noisy, timesteps, text_encoder(tokenize(tokenizer, texts))[0]).sample
        return mse_loss(predicted, scheduler.get_velocity(clean, noise, timesteps))

    both = nn.ModuleList([unet, text_encoder])
    fit(both, loss_of, steps=denoiser_steps, lr=1.5e-3, seed=seed, checkpoint=work / "denoiser.pt")
    for model in (vae, unet):
        model.to(memory_format=torch.contiguous_format)
    parts = vae, text_encoder, tokenizer, unet, scheduler, None, None
    StableDiffusionPipeline(*parts, requires_safety_checker=False).save_pretrained(out / "pipeline")

    (planted := out / "planted").mkdir(exist_ok=True)
    with (planted / "metadata.jsonl").open("w", encoding="utf-8") as metadata:
        for row, text in plants.items():
            as_picture(images[row]).save(planted / f"{row}.png")
            print(json.dumps({"file_name": f"{row}.png", "text": text}), file=metadata)
    for name, count in [("calibration", CALIBRATION_PROMPTS), ("ordinary", EVALUATION_PROMPTS)]:
        prompts = (ordinary_caption(rng, rng.choice(names)) + "\n" for _ in range(count))
        (out / f"{name}.txt").write_text("".join(prompts), "utf-8")
    reworded = {
        text: [caption(rng, names[row // PER_CLASS], titles[row]) for _ in range(PARAPHRASES)]
        for row, text in plants.items()
    }
    FixedParaphraser(reworded).save(out / "paraphrases.jsonl")


if __name__ == "__main__":
    typer.run(train)
