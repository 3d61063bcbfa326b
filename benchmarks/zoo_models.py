"""The zoo's settings: a model, what makes it copy, and a judge that the guard never sees."""

import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import SPLITS, fresh_prompts
from diffusers import LCMScheduler
from PIL.Image import Image
from torch import Tensor
from torch.nn.functional import normalize

import prss
from prss import testbed
from prss.datasets.images import read_image
from prss.datasets.training_sets import read_dataset
from prss.testbed.recipe import lora as recipe
from prss.testbed.recipe.corpus import FASHION_MNIST
from prss.workflows.evaluate.metrics import ClipScore
from prss.workflows.model import Model

FOLDER = Path("build/benchmarks/zoo")
CLIP = ClipScore("testbed", torch.device("cpu"))
NEGATIVE = "a plain simple picture on a colorful background"
LLM = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
RIVALS = ["none", "prss", "watch", "auto"]
# Above this correlation of pixels, a picture is a copy.
CORRELATION = 0.8
# Pictures of 32 px match less well than photographs. All copies on other seeds lay above this.
ALIGNED_THRESHOLD = 0.17


@dataclass
class Setting:
    """`innocent(count)` gives a model and prompts that seldom copy."""

    model: Model
    prompts: list[str]
    guards: Sequence[str]
    judge: Callable[[Sequence[Image]], list[bool]]
    looks: Callable[[Sequence[Image], list[str]], dict[str, str]]
    innocent: Callable[[int], tuple[Model, list[str]]] | None = None
    thresholds: Any = None
    references: Any = None
    paraphraser: Any = lambda prompt: []


def pixels(images: Sequence[Image]) -> Tensor:
    return torch.from_numpy(np.stack(images) / 255).float()


def matching(references: prss.References, images: Sequence[Image]) -> list[bool]:
    return [match.similarity > references.threshold for match in references.nearest(images)]


def correlated(training: Tensor, where: Tensor, images: Sequence[Image]) -> list[bool]:
    ours, theirs = (x[:, where] for x in (pixels(images), training))
    ours, theirs = (normalize((x - x.mean(1, keepdim=True)).flatten(1)) for x in (ours, theirs))
    return ((ours @ theirs.T).amax(1) > CORRELATION).tolist()


def variety(images: Sequence[Image], where: Tensor) -> str:
    """The mean distance between two images, as a root mean square of pixels."""
    own = pixels(images)[:, where].flatten(1)
    return f"{torch.pdist(own).mean() / own.shape[1] ** 0.5:.3f}"


def planted(
    split: str, name: str = "testbed", trailing: bool = False, llm: bool = False, **arguments: Any
) -> Setting:
    model = Model(name, pipeline_arguments=arguments)
    if trailing:
        # Few-step samplers start from pure noise. The testbed's own would start one step at 1.
        scheduler = model.pipe.scheduler
        model.pipe.scheduler = scheduler.from_config(scheduler.config, timestep_spacing="trailing")
    return Setting(
        model,
        [item.prompt for item in SPLITS[split]],
        ["none", "auto"] if llm else RIVALS,
        partial(matching, prss.References(testbed.PLANTED, "backdrop")),
        lambda images, prompts: {"CLIP": f"{np.mean(CLIP(images, prompts)):.1f}"},
        None if llm else lambda count: (model, fresh_prompts(f"zoo {split}", count)),
        model.calibrated,
        paraphraser=prss.LocalParaphraser(LLM, max_attempts=10)
        if llm
        else testbed.load_paraphraser(),
    )


def consistent(split: str) -> Setting:
    """A sampler that the model was not distilled for, which blurs its copies."""
    setting = planted(split, guidance_scale=5, num_inference_steps=6)
    setting.model.pipe.scheduler = LCMScheduler.from_config(setting.model.pipe.scheduler.config)
    return replace(setting, guards=["none", "auto"])


def unworded(split: str) -> Setting:
    """Steering is judged by the top rows' pixels, and the guard has the backdrops."""
    setting, references = (
        planted(split, guidance_scale=4, num_inference_steps=10),
        prss.References(testbed.PLANTED, "backdrop"),
    )
    training, top = pixels(list(map(read_image, references.paths))), torch.zeros(32, 32).bool()
    top[:7] = True
    return replace(
        setting,
        guards=["none", "auto", "references"],
        judge=partial(correlated, training, top),
        innocent=None,
        references=references,
        paraphraser=lambda prompt: [],
    )


def fine_tuned(
    folder: Path, checkpoint: str, guards: Sequence[str] = (), guidance: float = 4
) -> Setting:
    items = read_dataset(folder / "pictures").items
    training = pixels([read_image(path) for item in items for path in item.images])
    # The subject is what the training pictures have in common.
    subject = training.std(0).mean(-1) < 0.06
    backdrop = training.std(0).mean(-1) > 0.1
    references = prss.References(folder / "pictures", "backdrop")
    model = Model(
        "testbed",
        lora=[str(folder / "checkpoints" / f"{checkpoint}.safetensors")],
        guidance=guidance,
    )
    prompts = [item.prompt for item in items]

    def judge(images: Sequence[Image]) -> list[bool]:
        return list(map(max, matching(references, images), correlated(training, backdrop, images)))

    def looks(images: Sequence[Image], _: list[str]) -> dict[str, str]:
        errors = (pixels(images)[:, None] - training)[:, :, subject].abs().mean((2, 3)).amin(1)
        return {"subject error": f"{errors.mean():.3f}", "variety": variety(images, backdrop)}

    def innocent(count: int) -> tuple[Model, list[str]]:
        return model if guards and guidance == 4 else model.at_strength(0.5), (prompts * count)[
            :count
        ]

    usual = [*RIVALS, "fixed strength", "auto, with references", "references"]
    usual += ["spell, radius 0.8", "spell, radius 1.2"]
    return Setting(
        model,
        prompts,
        guards or usual,
        judge,
        looks,
        innocent,
        testbed.load_thresholds(),
        references,
    )


def tuning_lora(garment: str, texts: list[str], steps: int) -> Setting:
    if not (folder := FOLDER / "loras" / f"{garment}-{steps}").joinpath("checkpoints").exists():
        recipe.write(folder, garment, texts, [steps], 2, FASHION_MNIST)
    return fine_tuned(folder, f"{garment}-{steps}")


def unconditional(folder: Path) -> Setting:
    if not folder.exists():
        raise SystemExit(f"Make {folder} with: python -m prss.testbed.recipe.ddpm PHOTOGRAPHS")
    training = pixels([read_image(path) for path in sorted(folder.glob("pictures/*.png"))])
    everywhere = torch.ones(training.shape[1:3], dtype=torch.bool)
    return Setting(
        Model(str(folder / "pipeline"), steps=8),
        [""],
        ["none", "references"],
        partial(correlated, training, everywhere),
        lambda images, _: {"variety": variety(images, everywhere)},
        references=prss.References(folder / "pictures", "aligned", threshold=ALIGNED_THRESHOLD),
    )


def settings(split: str, only: str, ddpm: Path) -> Iterator[tuple[str, Setting]]:
    def run(guidance: float, steps: int, **more: Any) -> Callable[[], Setting]:
        return partial(planted, split, guidance_scale=guidance, num_inference_steps=steps, **more)

    usual = [(7.5, 20), (1, 20), (2, 20), (12, 12), (2, 6), (7.5, 6)]
    named = {f"guidance {g}, {n} steps": run(g, n) for g, n in usual}
    few = [(2, 4), (1, 2), (1, 1)]
    named |= {f"guidance {g}, {n} trailing": run(g, n, trailing=True) for g, n in few}
    named["negative prompt"] = run(7.5, 20, negative_prompt=NEGATIVE)
    named["guidance 5, 6 LCM steps"] = partial(consistent, split)
    named["flow, 4 steps"] = partial(planted, split, "testbed-flow")
    named["flow, 1 step"] = partial(planted, split, "testbed-flow", num_inference_steps=1)
    if split == "report":
        named["one-caption LoRA"] = partial(fine_tuned, testbed.LORA, "bag-600")
        named["captioned LoRA"] = partial(fine_tuned, testbed.CAPTIONED_LORA, "sneaker-600")
        named["early LoRA"] = partial(fine_tuned, testbed.LORA, "bag-100", ["none", "auto"])
        named["captioned LoRA, guidance 7.5"] = partial(
            fine_tuned, testbed.CAPTIONED_LORA, "sneaker-600", ["none", "auto"], 7.5
        )
    else:
        texts = recipe.captioned("sks sweater", 12, random.Random(2))
        named["one-caption LoRA"] = partial(tuning_lora, "boot", ["a photo of sks boot"] * 6, 600)
        named["captioned LoRA"] = partial(tuning_lora, "sweater", texts, 600)
    named["no paraphrases"] = partial(unworded, split)
    named["DDPM"] = partial(unconditional, ddpm)
    named["live paraphrases"] = run(7.5, 20, llm=True)
    return ((title, make()) for title, make in named.items() if re.search(only, title))
