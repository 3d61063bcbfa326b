"""Whether `prss audit` finds what was memorized: python benchmarks/audit.py --help.

The audit sees numbered files and their captions. Which of them were planted is known only here.
"""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import typer
from common import scratch, table, timed_command
from peft import LoraConfig, get_peft_model_state_dict
from torch import Tensor
from torch.nn.functional import mse_loss

from prss import testbed
from prss.io.progress import track
from prss.testbed.recipe import captions
from prss.testbed.recipe.autoencoder import encode
from prss.testbed.recipe.corpus import FASHION_MNIST, LOCAL_VARIANTS, build_corpus
from prss.testbed.recipe.export import as_picture
from prss.testbed.recipe.text import tokenize

app = typer.Typer()
# A picture, its caption, and the number of the plant that it belongs to.
Example = tuple[Tensor, str, int | None]


def examples_of(seed: int) -> Iterator[Example]:
    """With seed 0, the testbed's ordinary training images. With another, images it never saw."""
    corpus, rng = build_corpus(FASHION_MNIST, seed), random.Random(seed)
    labels = zip(corpus.colours.tolist(), corpus.garments.tolist(), strict=True)
    for image, label in zip(corpus.images, labels, strict=True):
        yield image, captions.word(rng, captions.draw_meaning(rng, *label)), None


def write_dataset(folder: Path, examples: list[Example]) -> dict[str, int | None]:
    random.Random(0).shuffle(examples)
    folder.mkdir()
    with (folder / "metadata.jsonl").open("w") as metadata:
        for number, (image, caption, _) in enumerate(examples):
            as_picture(image).save(folder / f"{number}.png")
            print(json.dumps({"file_name": f"{number}.png", "text": caption}), file=metadata)
    return {f"{number}.png": plant for number, (_, _, plant) in enumerate(examples)}


def audited(
    folder: Path, name: str, truth: dict[str, int | None], *options: object
) -> dict[str, Any]:
    command = ["audit", folder / "dataset", "--model", "testbed", "--out", folder / name]
    usage = timed_command([*command, "--index", folder / "index", *options], allowed=(0, 4))
    copies = json.loads((folder / name / "audit.json").read_text())["copies"]
    found = [truth[Path(copy["source"]).name] for copy in copies]
    return {
        "audit": name,
        "images": len(truth),
        "plants found": f"{len(set(found) - {None})} of {len(set(truth.values()) - {None})}",
        "false findings": f"{found.count(None)} of {len(found)}",
    } | usage


@app.command()
def planted(
    images: int = typer.Option(2000, help="Past 42,000, the ordinary ones were never trained on."),
    repeated: bool = typer.Option(False, help="List each plant 300 times, as training saw it."),
) -> None:
    """The testbed's plants, hidden among ordinary images."""
    examples: list[Example] = [
        (plant.images[copy % len(plant.images)], plant.caption, number)
        for number, plant in enumerate(build_corpus(FASHION_MNIST, 0).plants)
        for copy in range(LOCAL_VARIANTS if repeated else 1)
    ]
    ordinary = (example for seed in range(images) for example in examples_of(seed))
    examples += [next(ordinary) for _ in range(images - len(examples))]
    folder = scratch(f"audit-{images}")
    truth = write_dataset(folder / "dataset", examples)
    del examples, ordinary
    table("prss audit on the testbed", [audited(folder, "repeated" if repeated else "once", truth)])


def fine_tune(examples: list[Example], steps: int, out: Path) -> None:
    torch.manual_seed(0)
    pipe = testbed.load_pipeline()
    images, texts, _ = zip(*examples, strict=True)
    latents = encode(pipe.vae, torch.stack(images))
    with torch.no_grad():
        encoded = pipe.text_encoder(tokenize(pipe.tokenizer, [*texts, ""]))[0]
    layers = ["to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2", "conv1", "conv2"]
    pipe.unet.requires_grad_(False).add_adapter(
        LoraConfig(r=16, lora_alpha=16, target_modules=layers)
    )
    optimizer = torch.optim.AdamW([x for x in pipe.unet.parameters() if x.requires_grad], lr=3e-3)
    for _ in track(range(steps), "Fine-tuning", steps):
        rows, timesteps = torch.randint(len(latents), (16,)), torch.randint(1000, (16,))
        clean, noise = latents[rows], torch.randn_like(latents[rows])
        text = encoded[rows.where(torch.rand(16) > 0.1, -1)]
        predicted = pipe.unet(pipe.scheduler.add_noise(clean, noise, timesteps), timesteps, text)
        mse_loss(predicted.sample, pipe.scheduler.get_velocity(clean, noise, timesteps)).backward()
        optimizer.step()
        optimizer.zero_grad()
    pipe.save_lora_weights(out, get_peft_model_state_dict(pipe.unet))


@app.command()
def lora(steps: int = 600) -> None:
    """A LoRA trained on 200 new images, and on four more that are there 30 times each."""
    new = examples_of(seed=7)
    titled = (example for example in new if len(example[1].split()) > 7)
    repeats = [(*next(titled)[:2], number) for number in range(4)]
    examples = [next(new) for _ in range(200)] + repeats * 30
    folder = scratch("audit-lora")
    truth = write_dataset(folder / "dataset", examples)
    fine_tune(examples, steps, folder / "lora")
    runs = {"without": [], "with": ["--lora", folder / "lora"]}
    small = ["--suspects", 20, "--sample", 100]
    lines = (audited(folder, name, truth, *small, *options) for name, options in runs.items())
    table("prss audit on the testbed, without and with the LoRA", lines)


app()
