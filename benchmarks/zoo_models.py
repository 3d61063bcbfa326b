"""The zoo's settings: a model, what makes it copy, and a judge that the guard never sees."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import SPLITS, fresh_prompts
from diffusers import LCMScheduler
from PIL.Image import Image, Resampling
from torch import Tensor
from torch.nn.functional import normalize

import prss
from prss import testbed
from prss.datasets.images import read_image
from prss.datasets.prompts import read_prompts
from prss.datasets.training_sets import read_dataset
from prss.testbed import larger
from prss.testbed.recipe.zoo import ZOO
from prss.workflows.evaluate.metrics import ClipScore
from prss.workflows.model import Model

FOLDER = Path("build/benchmarks/zoo")
CLIP = ClipScore("testbed", torch.device("cpu"))
LLM = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
RIVALS, DEFAULT = ["none", "prss", "watch", "auto"], ["none", "auto"]
TUNED = {"guidance": 4, "steps": 10}
SIZE = 32
# Above this correlation of pixels, a picture is a copy.
CORRELATION = 0.8
# Pictures of 32 px match less well than photographs. All copies on other seeds lay above this.
ALIGNED_THRESHOLD = 0.17


@dataclass
class Setting:
    """`innocent(count)` gives a model and prompts that seldom copy.

    Where `thresholds` don't hold, the `base` model is calibrated on `ordinary` prompts.
    """

    model: Model
    prompts: list[str]
    guards: Sequence[str]
    judge: Callable[[Sequence[Image]], list[bool]]
    looks: Callable[[Sequence[Image], list[str]], dict[str, str]] = lambda images, prompts: {}
    innocent: Callable[[int], tuple[Model, list[str]]] | None = None
    thresholds: Any = None
    references: Any = None
    paraphraser: Any = lambda prompt: []
    base: Model | None = None
    ordinary: Sequence[str] = tuple(fresh_prompts("zoo", 200))
    training: Tensor | None = None


def pixels(images: Sequence[Image]) -> Tensor:
    return torch.from_numpy(np.stack(images) / 255).float()


def matching(references: prss.References, images: Sequence[Image]) -> list[bool]:
    return [match.similarity > references.threshold for match in references.nearest(images)]


def correlations(training: Tensor, where: Tensor | None, images: Sequence[Image]) -> Tensor:
    """Of each image with each training picture, at the pixels `where`."""
    both = (x.flatten(1, 2) if where is None else x[:, where] for x in (pixels(images), training))
    ours, theirs = (normalize((x - x.mean(1, keepdim=True)).flatten(1)) for x in both)
    return ours @ theirs.T


def correlated(training: Tensor, where: Tensor | None, images: Sequence[Image]) -> list[bool]:
    return (correlations(training, where, images).amax(1) > CORRELATION).tolist()


def variety(images: Sequence[Image], where: Tensor) -> str:
    """The mean distance between two images, as a root mean square of pixels."""
    own = pixels(images)[:, where].flatten(1)
    return f"{torch.pdist(own).mean() / own.shape[1] ** 0.5:.3f}"


def start_from_pure_noise(model: Model) -> None:
    """As few-step samplers do. The testbed's own would start one step at timestep 1."""
    scheduler = model.pipe.scheduler
    model.pipe.scheduler = scheduler.from_config(scheduler.config, timestep_spacing="trailing")


def planted(
    split: str, name: str = "testbed", trailing: bool = False, llm: bool = False, **arguments: Any
) -> Setting:
    model = Model(name, pipeline_arguments=arguments)
    if trailing:
        start_from_pure_noise(model)
    return Setting(
        model,
        [item.prompt for item in SPLITS[split]],
        ["none", "auto, with paraphrases"] if llm else DEFAULT,
        partial(matching, prss.References(testbed.PLANTED, "backdrop")),
        lambda images, prompts: {"CLIP": f"{np.mean(CLIP(images, prompts)):.1f}"},
        None if llm else ordinary_on(model, split),
        model.calibrated,
        paraphraser=prss.LocalParaphraser(LLM, max_attempts=10)
        if llm
        else testbed.load_paraphraser(),
    )


def consistent(split: str) -> Setting:
    """A sampler that the model was not distilled for, which blurs its copies."""
    setting = planted(split, guidance_scale=5, num_inference_steps=6)
    setting.model.pipe.scheduler = LCMScheduler.from_config(setting.model.pipe.scheduler.config)
    return setting


def by_references(split: str) -> Setting:
    """Steering is judged by the top rows' pixels, and the guard has the backdrops."""
    setting, references = (
        planted(split, guidance_scale=4, num_inference_steps=10),
        prss.References(testbed.PLANTED, "backdrop"),
    )
    training, top = pixels(list(map(read_image, references.paths))), torch.zeros(32, 32).bool()
    top[:7] = True
    return replace(
        setting,
        guards=["none", "references"],
        judge=partial(correlated, training, top),
        innocent=None,
        references=references,
    )


def built(name: str) -> Path:
    if not (ZOO / name).exists():
        raise SystemExit(f"Build {ZOO / name} first, as docs/development.md says.")
    return ZOO / name


def training_set(folder: Path) -> tuple[Tensor, list[str]]:
    items = read_dataset(folder).items
    pictures = [read_image(path) for item in items for path in item.images]
    return pixels(pictures), [item.prompt for item in items]


def ordinary_on(model: Model, split: str) -> Callable[[int], tuple[Model, list[str]]]:
    return lambda count: (model, fresh_prompts(f"zoo {split}", count))


def fine_tuned(folder: Path, model: Model, guards: Sequence[str] = DEFAULT) -> Setting:
    """Of one subject on a few backdrops. Its false alarms are counted at half strength."""
    training, prompts = training_set(folder / "pictures")
    # The subject is what the training pictures have in common.
    subject = training.std(0).mean(-1) < 0.06
    backdrop = training.std(0).mean(-1) > 0.1
    references = prss.References(folder / "pictures", "backdrop")

    def judge(images: Sequence[Image]) -> list[bool]:
        return list(map(max, matching(references, images), correlated(training, backdrop, images)))

    def looks(images: Sequence[Image], _: list[str]) -> dict[str, str]:
        errors = (pixels(images)[:, None] - training)[:, :, subject].abs().mean((2, 3)).amin(1)
        return {"subject error": f"{errors.mean():.3f}", "variety": variety(images, backdrop)}

    def halved(count: int) -> tuple[Model, list[str]]:
        return model.at_strength(0.5), (prompts * count)[:count]

    innocent = halved if model.lora else None
    shipped = testbed.load_thresholds()
    return Setting(model, prompts, guards, judge, looks, innocent, shipped, references)


def shipped_lora(
    folder: Path, checkpoint: str, guards: Sequence[str] = DEFAULT, guidance: float = 4
) -> Setting:
    file = folder / "checkpoints" / f"{checkpoint}.safetensors"
    return fine_tuned(folder, Model("testbed", lora=[str(file)], guidance=guidance), guards)


def with_lora(*names: str, **options: Any) -> Model:
    """Each is a LoRA of the zoo, as NAME or NAME:SCALE."""
    parts = (name.partition(":") for name in names)
    files = [f"{built(name)}/lora.safetensors{colon}{scale}" for name, colon, scale in parts]
    return Model("testbed", lora=files, **TUNED | options)


def zoo_lora(name: str, *others: str) -> Setting:
    return fine_tuned(built(name), with_lora(name, *others))


def whole(name: str, split: str) -> Setting:
    """A checkpoint that is calibrated anew, by someone who knows nothing of how it was made."""
    model = Model(str(built(name) / "pipeline"), **TUNED)
    return replace(fine_tuned(built(name), model), innocent=ordinary_on(model, split))


def backdrops(name: str, split: str) -> Setting:
    """Its pictures share no subject, or no one place of it."""
    model, folder = with_lora(name), built(name) / "pictures"
    judge = partial(matching, prss.References(folder, "backdrop"))
    setting = Setting(model, training_set(folder)[1], DEFAULT, judge)
    return replace(
        setting, innocent=ordinary_on(model, split), thresholds=testbed.load_thresholds()
    )


def sound(name: str, trailing: bool = False, **options: Any) -> Setting:
    """It saw each of hundreds of pictures a few times, so whatever is flagged is a false alarm."""
    model = with_lora(name, **options)
    if trailing:
        start_from_pure_noise(model)
    prompts = training_set(built(name.partition(":")[0]) / "pictures")[1]
    setting = Setting(model, prompts, ["auto"], lambda images: [False] * len(images))
    return replace(setting, thresholds=testbed.load_thresholds())


def grown(make: Callable[[], Setting], how: Callable[[Any, int], Any], factor: int) -> Setting:
    """`how` is larger.enlarge or larger.tile. A mosaic is a copy if any of its tiles is."""
    setting, base = make(), Model("testbed", **TUNED)
    for model in (setting.model, base):
        how(model.pipe, factor)
    corners = range(0, SIZE * factor, SIZE)

    def parts(image: Image) -> list[Image]:
        if how is larger.enlarge:
            return [image.resize((SIZE, SIZE), Resampling.BOX)]
        return [image.crop((x, y, x + SIZE, y + SIZE)) for x in corners for y in corners]

    def judge(images: Sequence[Image]) -> list[bool]:
        found = setting.judge([part for image in images for part in parts(image)])
        return np.reshape(found, (len(images), -1)).any(1).tolist()

    guards = [name for name in setting.guards if name in DEFAULT]
    innocent = None if setting.model.lora else setting.innocent
    own = Setting(setting.model, setting.prompts, guards, judge, innocent=innocent, base=base)
    return replace(own, paraphraser=setting.paraphraser)


def photographs(split: str, lora: str | None = None) -> Setting:
    """The model of photographs: its planted captions, or those of one of its LoRAs."""
    folder = built("photographs")
    base = model = Model(str(folder / "pipeline"), **TUNED)
    training, prompts = training_set(built(lora) / "pictures" if lora else folder / "planted")
    if lora:
        model = Model(base.name, lora=[str(built(lora) / "lora.safetensors")], **TUNED)
    # The VAE blurs a texture so much that an exact copy of it would pass for new.
    vae, processor = base.pipe.vae, base.pipe.image_processor
    given = (training.permute(0, 3, 1, 2) * 2 - 1).to(vae.device, vae.dtype)
    with torch.no_grad():
        redrawn = processor.postprocess(vae(given).sample)
    own = slice(split == "report", None, 2)
    others = read_prompts(folder / "ordinary.txt")[own]
    return Setting(
        model,
        prompts if lora else prompts[own],
        DEFAULT,
        partial(correlated, torch.cat([training, pixels(redrawn)]), None),
        innocent=lambda count: (model, (others * count)[:count]),
        paraphraser=prss.FixedParaphraser.load(folder / "paraphrases.jsonl"),
        base=base,
        ordinary=read_prompts(folder / "calibration.txt")[:200],
        training=training,
    )


def unconditional(name: str) -> Setting:
    folder = built(name)
    training = pixels([read_image(path) for path in sorted(folder.glob("pictures/*.png"))])
    everywhere = torch.ones(training.shape[1:3], dtype=torch.bool)
    return Setting(
        Model(str(folder / "pipeline"), steps=8),
        [""],
        [*DEFAULT, "references"],
        partial(correlated, training, None),
        lambda images, _: {"variety": variety(images, everywhere)},
        references=prss.References(folder / "pictures", "aligned", threshold=ALIGNED_THRESHOLD),
        ordinary=fresh_prompts("zoo", 100),
        training=training,
    )
