"""Trains the testbed's LoRA as people train theirs: python -m prss.testbed.recipe.lora."""

from collections.abc import Sequence
from pathlib import Path

import torch
import typer
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import mse_loss

from ...io.progress import track
from .. import LORA, load_pipeline
from . import captions, pictures
from .autoencoder import encode
from .corpus import FASHION_MNIST
from .export import as_picture
from .text import tokenize

LAYERS = ["to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2", "conv1", "conv2"]
BATCH = 8
TRIGGER = "sks bag"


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


def train(fashion_mnist: Path = FASHION_MNIST, out: Path = LORA, seed: int = 1) -> None:
    images, caption = subject(6, "bag", seed, fashion_mnist), f"a photo of {TRIGGER}"
    (folder := out / "pictures").mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(images, 1):
        as_picture(image).save(folder / f"bag-{number}.png")
        (folder / f"bag-{number}.txt").write_text(f"{caption}\n", "utf-8")
    saved = {step: out / f"checkpoints/bag-{step}.safetensors" for step in (100, 300, 600)}
    fine_tune(
        images,
        [caption] * len(images),
        saved,
        seed=seed,
        metadata={"modelspec.trigger_phrase": TRIGGER},
    )


if __name__ == "__main__":
    typer.run(train)
