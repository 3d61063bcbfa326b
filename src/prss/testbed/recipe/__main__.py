"""Trains the testbed from a seed. Run it again after an interruption, and it resumes."""

from pathlib import Path
from typing import Annotated

import typer

from ...methods import SIGNALS
from .. import DATA, NAME, STEPS
from . import captions, export
from .autoencoder import train_vae
from .corpus import FASHION_MNIST, build_corpus
from .denoiser import train_denoiser
from .text import build_tokenizer, train_clip


def train(
    fashion_mnist: Annotated[
        Path,
        typer.Option(exists=True, help="Its train-*.gz files: Debian's dataset-fashion-mnist."),
    ] = FASHION_MNIST,
    out: Annotated[Path, typer.Option(help="Where to write the finished testbed.")] = DATA,
    work: Annotated[Path, typer.Option(help="Where to keep checkpoints.")] = Path("build/testbed"),
    seed: int = 0,
    clip_steps: int = 1200,
    vae_steps: int = 2500,
    denoiser_steps: int = 5000,
) -> None:
    work /= f"{seed}-{clip_steps}-{vae_steps}-{denoiser_steps}"
    work.mkdir(parents=True, exist_ok=True)
    corpus, tokenizer = build_corpus(fashion_mnist, seed), build_tokenizer(captions.vocabulary())
    clip = train_clip(corpus, tokenizer, clip_steps, seed, work)
    vae = train_vae(corpus.images, vae_steps, seed, work)
    unet = train_denoiser(corpus, tokenizer, clip, vae, denoiser_steps, seed, work)
    export.write_models(out, tokenizer, clip, vae, unet)
    export.write_prompts(out, corpus, seed)
    export.write_thresholds(
        out, NAME, seed, work, out, signal=list(SIGNALS), num_inference_steps=STEPS
    )


typer.run(train)
