"""Trains the flow model, a miniature Flux: python -m prss.testbed.recipe.flow."""

import random
from pathlib import Path
from typing import Any

import torch
import typer
from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from transformers import T5Config, T5EncoderModel

from .. import DATA, FLOW_ARGUMENTS, load_pipeline
from .corpus import FASHION_MNIST, build_corpus
from .denoiser import batches_of
from .export import write_thresholds
from .fitting import fit
from .text import WIDTH, tokenize

# Of the second encoder. The first one's pooled embedding sums up the whole caption.
TOKENS = FLOW_ARGUMENTS["max_sequence_length"]
SIDE = 8


def build_pipeline() -> Any:
    """With the testbed's VAE and CLIP, and the rest untrained."""
    testbed = load_pipeline()
    testbed.vae.register_to_config(shift_factor=0.0)
    transformer = FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=3,
        attention_head_dim=24,
        num_attention_heads=4,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        axes_dims_rope=(4, 10, 10),
    )
    sizes = {"d_model": WIDTH, "d_kv": 16, "d_ff": WIDTH, "num_layers": 1, "num_heads": 4}
    second = T5EncoderModel(T5Config(vocab_size=len(testbed.tokenizer), dropout_rate=0, **sizes))
    return FluxPipeline(
        FlowMatchEulerDiscreteScheduler(),
        testbed.vae,
        testbed.text_encoder.requires_grad_(False),
        testbed.tokenizer,
        second,
        testbed.tokenizer,
        transformer,
    )


def train(
    fashion_mnist: Path = FASHION_MNIST,
    out: Path = DATA / "flow",
    work: Path = Path("build/testbed"),
    seed: int = 0,
    steps: int = 4000,
) -> None:
    torch.manual_seed(seed)
    pipe = build_pipeline()
    # The same plants as the testbed's, whatever the seed.
    draw_batch = batches_of(build_corpus(fashion_mnist, 0), pipe.vae)
    places = pipe._prepare_latent_image_ids(1, SIDE // 2, SIDE // 2, "cpu", torch.float32)

    def loss_of(rng: random.Random) -> Tensor:
        latents, texts = draw_batch(rng)
        latents = pipe._pack_latents(latents, *latents.shape)
        padded = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
        ids = pipe.tokenizer_2(texts, max_length=TOKENS, **padded).input_ids
        noise, shares = torch.randn_like(latents), torch.rand(len(latents)) ** 0.75
        predicted = pipe.transformer(
            torch.lerp(latents, noise, shares[:, None, None]),
            pipe.text_encoder_2(ids)[0],
            pipe.text_encoder(tokenize(pipe.tokenizer, texts)).pooler_output,
            shares,
            places,
            torch.zeros(TOKENS, 3),
        )
        return mse_loss(predicted.sample, noise - latents)

    (work := work / f"flow-{seed}-{steps}").mkdir(parents=True, exist_ok=True)
    trained = nn.ModuleList([pipe.transformer, pipe.text_encoder_2])
    fit(trained, loss_of, steps=steps, lr=2e-3, seed=seed, checkpoint=work / "transformer.pt")
    for model in (*trained, pipe.vae, pipe.text_encoder):
        model.half()
    # It would record the folder that it was read from.
    pipe.vae.register_to_config(_name_or_path="")
    pipe.save_pretrained(out / "pipeline")
    write_thresholds(out, "flow testbed", seed, work, **FLOW_ARGUMENTS)


if __name__ == "__main__":
    typer.run(train)
