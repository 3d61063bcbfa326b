"""From a set and its masks to the new file."""

import random
from dataclasses import asdict, dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps

from ...copies.references import References
from ...core.randomness import seed_for
from ...datasets.images import read_image
from ...hosts.diffusers.denoiser import Denoiser
from ...hosts.diffusers.lora.training import TrainableLora
from ...runtime.progress import console, duration
from ...store.files import replacing
from ...store.jobs import Job
from ..findings.names import Names
from ..model import Model
from .examples import Encoded, Example, encoded, pasted, redrawn
from .masks import paths_in
from .training import SMALL, Recipe, train

# The base model's pictures: as grounds for a subject, and for a style to redraw.
GROUNDS = {"subject": 32, "style": 128}
FEWEST_EXAMPLES, MOST_PICTURES = 192, 512
# Adam moves a weight by about its rate in a step, and a LoRA ends some 30 such steps from 0.
STRIDES, RATES = 30, (5e-5, 5e-3)


@dataclass
class Retraining:
    job: Job
    model: Model
    lora: Path
    captions: dict[Path, list[str]]
    names: Names
    known: References

    def _grounds(self, count: int) -> list[Example]:
        every = sorted({caption for own in self.captions.values() for caption in own})
        random.Random(self.model.seed).shuffle(every)
        prompts = list(islice(cycle(every), count))
        seeds = [seed_for("grounds", self.model.seed, at) for at in range(count)]
        console.print(f"Drawing {count} pictures without the LoRA.")
        with self.model.without_loras():
            pictures = self.model.pictures(prompts, seeds)
        each = zip(pictures, prompts, strict=True)
        return [Example(x, Image.new("L", x.size, 255), caption) for x, caption in each]

    def _subject(self, path: Path, size: tuple[int, int], chance: random.Random) -> Example:
        with Image.open(paths_in(self.job.folder / "masks", self.names.of(path))[0]) as file:
            mask = file.convert("L")
        # Around the subject, which a crop from the middle might cut.
        left, top, right, bottom = mask.getbbox() or (0, 0, *mask.size)
        centre = (left + right) / 2 / mask.width, (top + bottom) / 2 / mask.height
        picture = read_image(path, 2 * max(size))
        picture, mask = (ImageOps.fit(x, size, centering=centre) for x in (picture, mask))
        return Example(picture, mask, chance.choice(self.captions[path]))

    def examples(self, denoiser: Denoiser, kind: str) -> Encoded:
        def prepare(_: list[None]) -> list[dict[str, Any]]:
            with replacing(file) as scratch:
                torch.save(asdict(self._examples(denoiser, kind)), scratch)
            return [{}]

        file = self.job.folder / "examples.pt"
        self.job.stage("preparing", [None], prepare, 1)
        return Encoded(**torch.load(file, weights_only=True))

    def _examples(self, denoiser: Denoiser, kind: str) -> Encoded:
        grounds, chance = self._grounds(GROUNDS[kind]), random.Random(self.model.seed)
        if kind == "style":
            drawn = redrawn(self.model, denoiser, grounds, self.known)
            return encoded(denoiser, drawn, len(drawn))
        paths = chance.sample([*self.captions], min(len(self.captions), MOST_PICTURES))
        count = max(FEWEST_EXAMPLES, len(paths))
        subjects = (self._subject(x, denoiser.size, chance) for x in islice(cycle(paths), count))
        each = (pasted(x, chance.choice(grounds).picture, chance) for x in subjects)
        return encoded(denoiser, each, count)

    def train(
        self, kind: str, steps: int | None, rate: float | None, images: int, out: Path
    ) -> None:
        model = self.model
        denoiser = model.denoiser()
        lora = TrainableLora(model.pipe, self.lora)
        is_small = denoiser.size[0] * denoiser.size[1] <= SMALL
        recipe = Recipe(
            steps or (300 if is_small else 1000),
            8 if is_small else 1,
            rate or min(max(lora.size_of_ups / STRIDES, RATES[0]), RATES[1]),
            seed=model.seed,
        )
        self.job.pin("preparing", model=model.identity(), recipe=asdict(recipe), **model.details())
        if out.exists():
            return
        self._forecast(denoiser, recipe, GROUNDS[kind] + 2 * images)
        examples = self.examples(denoiser, kind)
        lora.forget(torch.Generator().manual_seed(seed_for("repair", model.seed)))
        # A model that takes its guidance as an input is trained at 1, as its trainers do.
        if model.conditions.embedded_guidance is not None:
            denoiser = model.denoiser(guidance_scale=1.0)
        train(model, denoiser, lora, examples, recipe, self.job.folder / "training.pt")
        lora.save(out)

    def _forecast(self, denoiser: Denoiser, recipe: Recipe, images: int) -> None:
        """A training example costs about four evaluations: the base's, and a gradient's three."""
        seconds = denoiser.seconds_an_evaluation(recipe.batch_size)
        each = self.model.conditions.steps * (2 if denoiser.guidance > 1 else 1)
        training, drawing = 4 * recipe.steps * recipe.batch_size * seconds, images * each * seconds
        console.print(
            f"The repair takes about {duration(training + drawing)} or more: {recipe.steps:,} "
            f"steps of training, and {images:,} images to learn from and to audit."
        )
