"""Fine-tunes google/ddpm-cifar10-32 on photographs: python -m prss.testbed.recipe.ddpm --help."""

import random
from pathlib import Path
from typing import Annotated

import torch
import typer
from diffusers import DDIMPipeline
from diffusers.image_processor import VaeImageProcessor
from PIL import ImageOps
from torch import Tensor
from torch.nn.functional import mse_loss

from ...datasets.images import image_files, read_image
from .fitting import fit
from .pictures import SIZE
from .zoo import ZOO

BASE = "google/ddpm-cifar10-32"
BATCH = 4


def train(
    photographs: Annotated[Path, typer.Argument(exists=True, file_okay=False)],
    out: Annotated[Path, typer.Option(help="Gets the folder ddpm-SEED.")] = ZOO,
    count: Annotated[int, typer.Option(min=1, help="How many of the photographs to draw.")] = 6,
    seed: int = 1,
    steps: int = 250,
) -> None:
    if len(files := sorted(image_files(photographs))) < count:
        raise typer.BadParameter(f"{photographs} holds {len(files)} pictures, not {count}.")
    chosen = [
        ImageOps.fit(read_image(x), (SIZE, SIZE)) for x in random.Random(seed).sample(files, count)
    ]
    out /= f"ddpm-{seed}"
    (out / "pictures").mkdir(parents=True, exist_ok=True)
    for number, picture in enumerate(chosen):
        picture.save(out / f"pictures/{number}.png")
    images, pipe = VaeImageProcessor().preprocess(chosen), DDIMPipeline.from_pretrained(BASE)

    def loss_of(rng: random.Random) -> Tensor:
        clean = images[rng.choices(range(count), k=BATCH)]
        noise, timesteps = torch.randn_like(clean), torch.randint(100, 800, (BATCH,))
        predicted = pipe.unet(pipe.scheduler.add_noise(clean, noise, timesteps), timesteps).sample
        # As the error of v, which weighs the noise at which the picture is decided.
        weights = pipe.scheduler.alphas_cumprod[timesteps].reciprocal().clamp(max=100)
        errors = mse_loss(predicted, noise, reduction="none").mean((1, 2, 3))
        return torch.mean(errors * weights)

    (work := out / f"{count}-{seed}-{steps}").mkdir(exist_ok=True)
    fit(pipe.unet, loss_of, steps=steps, lr=2e-4, seed=seed, checkpoint=work / "unet.pt")
    pipe.save_pretrained(out / "pipeline")


if __name__ == "__main__":
    typer.run(train)
