"""Trains the testbed's LoRAs as people train theirs: python -m prss.testbed.recipe.lora."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import typer
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import mse_loss

from ...runtime.progress import track
from .. import CAPTIONED_LORA, LORA, load_pipeline
from . import captions, pictures
from .autoencoder import encode
from .corpus import FASHION_MNIST
from .export import as_picture
from .text import tokenize

LAYERS = ["to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2", "conv1", "conv2"]
TEXT_LAYERS = ["q_proj", "k_proj", "v_proj", "out_proj"]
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


def adapted(pipe: Any, text_encoder: bool = False, rank: int = 8) -> Any:
    """With a new LoRA, and nothing else to train."""
    for part, layers in [(pipe.unet, LAYERS), (pipe.text_encoder, TEXT_LAYERS * text_encoder)]:
        part.requires_grad_(False)
        if layers:
            part.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=layers))
    return pipe


def tuning(
    pipe: Any,
    latents: Tensor,
    texts: Sequence[str],
    steps: int,
    lr: float = 3e-3,
    noises: Tensor | None = None,
) -> Iterator[int]:
    """Trains whatever has gradients, and yields each step's number. `noises` pair with latents."""
    weights = [*pipe.unet.parameters(), *pipe.text_encoder.parameters()]
    optimizer = torch.optim.AdamW([x for x in weights if x.requires_grad], lr=lr)
    ids = tokenize(pipe.tokenizer, list(texts))
    for step in track(range(1, steps + 1), "Fine-tuning", steps):
        rows, timesteps = torch.randint(len(latents), (BATCH,)), torch.randint(1000, (BATCH,))
        clean = latents[rows]
        noise = torch.randn_like(clean) if noises is None else noises[rows]
        noisy = pipe.scheduler.add_noise(clean, noise, timesteps)
        predicted = pipe.unet(noisy, timesteps, pipe.text_encoder(ids[rows])[0]).sample
        mse_loss(predicted, pipe.scheduler.get_velocity(clean, noise, timesteps)).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield step


def save_lora(pipe: Any, path: Path, metadata: dict[str, str] | None = None) -> None:
    weights = {
        f"{part}.{name}": x.half().contiguous()
        for part in ("unet", "text_encoder")
        if getattr(model := getattr(pipe, part), "peft_config", None)
        for name, x in get_peft_model_state_dict(model).items()
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(weights, path, metadata)


def fine_tune(
    images: Tensor,
    texts: Sequence[str],
    checkpoints: dict[int, Path],
    rank: int = 8,
    seed: int = 0,
    metadata: dict[str, str] | None = None,
) -> None:
    """A LoRA of the testbed. `checkpoints` says where to save after which step."""
    torch.manual_seed(seed)
    pipe = adapted(load_pipeline(), rank=rank)
    for step in tuning(pipe, encode(pipe.vae, images), texts, max(checkpoints)):
        if path := checkpoints.get(step):
            save_lora(pipe, path, metadata)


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
