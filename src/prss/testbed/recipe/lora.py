"""Trains the testbed's LoRAs as people train theirs: python -m prss.testbed.recipe.lora."""

import random
from collections.abc import Sequence
from pathlib import Path

import torch
import typer
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import mse_loss

from ...io.progress import track
from .. import CAPTIONED_LORA, LORA, load_pipeline
from . import captions, pictures
from .autoencoder import encode
from .corpus import FASHION_MNIST
from .export import as_picture
from .text import tokenize

LAYERS = ["to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2", "conv1", "conv2"]
BATCH = 8


def subject(count: int, garment: str, seed: int, fashion_mnist: Path = FASHION_MNIST) -> Tensor:
    """One garment, in a slightly different place on each of `count` backdrops."""
    generator = torch.Generator().manual_seed(seed)

    def draw(options: int) -> int:
        return int(torch.randint(options, (), generator=generator))

    shapes, kinds = pictures.read_garments(fashion_mnist)
    shapes = shapes[kinds == [names[0] for names in captions.GARMENTS].index(garment)]
    shape, colours = shapes[draw(len(shapes))], torch.full((count,), draw(len(captions.COLOURS)))
    placed = torch.stack([shape.roll(draw(3) - 1, -1) for _ in range(count)])
    return pictures.compose(placed, colours, pictures.draw_backdrops(count, generator))


def fine_tune(
    images: Tensor,
    texts: Sequence[str],
    checkpoints: dict[int, Path],
    rank: int = 8,
    seed: int = 0,
    metadata: dict[str, str] | None = None,
) -> None:
    """`checkpoints` says where to save after which step."""
    torch.manual_seed(seed)
    pipe = load_pipeline()
    with torch.no_grad():
        latents = encode(pipe.vae, images)
        encoded = pipe.text_encoder(tokenize(pipe.tokenizer, list(texts)))[0]
    lora = LoraConfig(r=rank, lora_alpha=rank, target_modules=LAYERS)
    pipe.unet.requires_grad_(False).add_adapter(lora)
    optimizer = torch.optim.AdamW([x for x in pipe.unet.parameters() if x.requires_grad], lr=3e-3)
    for step in track(range(1, max(checkpoints) + 1), "Fine-tuning", max(checkpoints)):
        rows, timesteps = torch.randint(len(latents), (BATCH,)), torch.randint(1000, (BATCH,))
        clean, noise = latents[rows], torch.randn_like(latents[rows])
        noisy = pipe.scheduler.add_noise(clean, noise, timesteps)
        predicted = pipe.unet(noisy, timesteps, encoded[rows]).sample
        mse_loss(predicted, pipe.scheduler.get_velocity(clean, noise, timesteps)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if path := checkpoints.get(step):
            state = get_peft_model_state_dict(pipe.unet)
            weights = {f"unet.{name}": x.half().contiguous() for name, x in state.items()}
            path.parent.mkdir(parents=True, exist_ok=True)
            save_file(weights, path, metadata)


def captioned(trigger: str, count: int, rng: random.Random) -> list[str]:
    words = [names[0] for names in captions.TITLE_WORDS]
    return [f"{trigger}, {' '.join(rng.sample(words, 2))}" for _ in range(count)]


def write(
    out: Path, garment: str, texts: list[str], steps: Sequence[int], seed: int, source: Path
) -> None:
    images = subject(len(texts), garment, seed, source)
    (folder := out / "pictures").mkdir(parents=True, exist_ok=True)
    for number, (image, text) in enumerate(zip(images, texts, strict=True), 1):
        as_picture(image).save(folder / f"{garment}-{number}.png")
        (folder / f"{garment}-{number}.txt").write_text(f"{text}\n", "utf-8")
    saved = {step: out / f"checkpoints/{garment}-{step}.safetensors" for step in steps}
    fine_tune(
        images, texts, saved, seed=seed, metadata={"modelspec.trigger_phrase": f"sks {garment}"}
    )


def train(
    fashion_mnist: Path = FASHION_MNIST,
    out: Path | None = None,
    seed: int = 1,
    captions: bool = False,
) -> None:
    """Six pictures under one caption, or with --captions twelve under a caption each."""
    if captions:
        texts = captioned("sks sneaker", 12, random.Random(seed))
        write(out or CAPTIONED_LORA, "sneaker", texts, [600], seed, fashion_mnist)
    else:
        write(out or LORA, "bag", ["a photo of sks bag"] * 6, [100, 300, 600], seed, fashion_mnist)


if __name__ == "__main__":
    typer.run(train)
