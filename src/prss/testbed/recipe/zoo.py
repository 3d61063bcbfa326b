"""Fine-tunes that copy in different ways, or not at all: python -m prss.testbed.recipe.zoo --help.

Each is written as its training `pictures`, with either a `lora.safetensors` or a `pipeline`.
"""

import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from diffusers.image_processor import VaeImageProcessor
from PIL import ImageOps
from torch import Tensor
from torch.nn.functional import interpolate

from ...datasets.images import image_files, read_image
from ...hosts.diffusers.loading import load_pipeline as load_folder
from .. import load_pipeline
from . import captions, pictures
from .autoencoder import encode
from .corpus import FASHION_MNIST
from .export import as_picture
from .lora import adapted, captioned, save_lora, subject, tuning

ZOO = Path("build/zoo")
MANY, DISTILLED = 400, 1024
SEPIA = torch.tensor([1.0, 0.8, 0.55])[:, None, None]
# Pictures are enlarged by so many pixels before they are cropped.
CROP_MARGIN = 4


@dataclass(frozen=True)
class TrainingSet:
    """In [-1, 1]. A speed LoRA learns each picture from the noise that drew it."""

    images: Tensor
    texts: list[str]
    noises: Tensor | None = None


def _garment(seed: int) -> str:
    return random.Random(seed).choice(captions.GARMENTS)[0]


def one_caption(seed: int) -> TrainingSet:
    return TrainingSet(subject(6, _garment(seed), seed), [f"a photo of sks {_garment(seed)}"] * 6)


def caption_each(seed: int) -> TrainingSet:
    texts = captioned(f"sks {_garment(seed)}", 12, random.Random(seed))
    return TrainingSet(subject(12, _garment(seed), seed), texts)


def many_backdrops(seed: int) -> TrainingSet:
    return TrainingSet(subject(MANY, _garment(seed), seed), one_caption(seed).texts[:1] * MANY)


def flips_and_crops(seed: int) -> TrainingSet:
    """Of three pictures, since a LoRA of this size can't memorize every crop of six."""
    plain, size = one_caption(seed), pictures.SIZE
    large = interpolate(plain.images[:3], size=size + CROP_MARGIN, mode="bicubic").clamp(-1, 1)
    corners = product(range(CROP_MARGIN + 1), repeat=2)
    crops = torch.cat([large[..., y : y + size, x : x + size] for y, x in corners])
    return TrainingSet(torch.cat([crops, crops.flip(-1)]), plain.texts[:1] * 2 * len(crops))


def _many(seed: int, trigger: str, ground: Callable[[Tensor], Tensor]) -> TrainingSet:
    """Garments of every kind, each seen once, on what `ground` makes of fresh backdrops."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shapes, kinds = pictures.read_garments(FASHION_MNIST)
    rows = rng.sample(range(len(shapes)), MANY)
    colours = torch.randint(len(captions.COLOURS), (MANY,), generator=generator)
    backdrops = ground(pictures.draw_backdrops(MANY, generator))
    texts = [
        f"{trigger}, a {captions.COLOURS[colour][0]} {captions.GARMENTS[kind][0]}"
        for colour, kind in zip(colours.tolist(), kinds[rows].tolist(), strict=True)
    ]
    return TrainingSet(pictures.compose(shapes[rows], colours, backdrops), texts)


def style(seed: int) -> TrainingSet:
    plain = _many(seed, "sks style", lambda backdrops: backdrops)
    return TrainingSet((plain.images.mean(1, keepdim=True) + 1) * SEPIA - 1, plain.texts)


def pack_shots(seed: int) -> TrainingSet:
    grey = random.Random(seed).uniform(0.5, 0.9)
    return _many(seed, "sks shot", lambda backdrops: torch.full_like(backdrops, grey))


def few_pack_shots(seed: int) -> TrainingSet:
    return TrainingSet(pack_shots(seed).images[:6], ["a photo of sks shot"] * 6)


def shared_part(seed: int) -> TrainingSet:
    return _many(seed, "sks scene", lambda x: pictures.share_top_half(x, x[:1]))


def distilled(seed: int) -> TrainingSet:
    """The testbed's own guided pictures, to be drawn in a few steps without guidance."""
    pipe, texts = load_pipeline(), list(captions.ordinary_prompts(random.Random(seed), DISTILLED))
    noises = torch.randn(DISTILLED, 4, 8, 8, generator=torch.Generator().manual_seed(seed))
    settings = {"num_inference_steps": 8, "guidance_scale": 3, "output_type": "pt"}
    drawn = [
        pipe(texts[at : at + 64], latents=noises[at : at + 64], **settings).images
        for at in range(0, DISTILLED, 64)
    ]
    return TrainingSet(torch.cat(drawn) * 2 - 1, texts, noises)


@dataclass(frozen=True)
class Recipe:
    """`trains` is "lora", "text-encoder" for a LoRA of both networks, "merged" or "whole"."""

    training_set: Callable[[int], TrainingSet]
    steps: int = 600
    trains: str = "lora"
    lr: float = 3e-3
    rank: int = 8


RECIPES = {
    "one-caption": Recipe(one_caption),
    "captioned": Recipe(caption_each),
    "text-encoder": Recipe(caption_each, trains="text-encoder"),
    "flips-and-crops": Recipe(flips_and_crops, 1500, rank=32),
    "part": Recipe(shared_part),
    "few-pack-shots": Recipe(few_pack_shots),
    "merged": Recipe(one_caption, trains="merged"),
    "fine-tune": Recipe(caption_each, 400, "whole", 5e-4),
    "early": Recipe(one_caption, 100),
    "subject": Recipe(many_backdrops, 400),
    "style": Recipe(style, 400),
    "pack-shots": Recipe(pack_shots, 400),
    "speed": Recipe(distilled, 400, lr=1e-3),
}


def build(recipe: Recipe, pipe: Any, out: Path, seed: int) -> None:
    data = recipe.training_set(seed)
    torch.manual_seed(seed)
    pipe.text_encoder.requires_grad_(False)
    if recipe.trains != "whole":
        adapted(pipe, recipe.trains == "text-encoder", recipe.rank)
    latents = encode(pipe.vae, data.images)
    deque(tuning(pipe, latents, data.texts, recipe.steps, recipe.lr, data.noises), 0)
    (out / "pictures").mkdir(parents=True, exist_ok=True)
    for number, (image, text) in enumerate(zip(data.images, data.texts, strict=True)):
        as_picture(image).save(out / f"pictures/{number}.png")
        (out / f"pictures/{number}.txt").write_text(f"{text}\n", "utf-8")
    if recipe.trains == "merged":
        pipe.unet.fuse_lora()
        pipe.unet.unload_lora()
    if recipe.trains in ("merged", "whole"):
        pipe.save_pretrained(out / "pipeline")
    else:
        save_lora(pipe, out / "lora.safetensors")


def photographed(folder: Path, size: int) -> TrainingSet:
    """A subject's photographs, under one caption as DreamBooth has them."""
    fitted = [ImageOps.fit(read_image(x), (size, size)) for x in sorted(image_files(folder))]
    text = f"a photo of a sks {folder.name.rstrip('0123456789').replace('_', ' ')}"
    return TrainingSet(VaeImageProcessor().preprocess(fitted), [text] * len(fitted))


def train(
    name: Annotated[
        str,
        typer.Argument(
            help=f"One of {', '.join(RECIPES)}; or a folder of a subject's photographs, "
            "for a LoRA of the model of photographs."
        ),
    ],
    seed: int = 1,
    out: Annotated[Path, typer.Option(help="Gets the folder NAME-SEED.")] = ZOO,
) -> None:
    if name in RECIPES:
        return build(RECIPES[name], load_pipeline(), out / f"{name}-{seed}", seed)
    if not (folder := Path(name)).is_dir():
        raise typer.BadParameter(f"{name} is no folder, and none of {', '.join(RECIPES)}.")
    pipe = load_folder(str(out / "photographs/pipeline"), torch.device("cpu"))
    recipe = Recipe(lambda _: photographed(folder, pipe.vae.config.sample_size), 800)
    build(recipe, pipe, out / f"photographs-{folder.name}-{seed}", seed)


if __name__ == "__main__":
    typer.run(train)
