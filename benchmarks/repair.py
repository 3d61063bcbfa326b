"""`prss repair` on the zoo's LoRAs: python benchmarks/repair.py --help.

Copies are counted by the zoo's own judges, on seeds that the repair's audit never drew.
"""

import json
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, groupby, islice
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import numpy as np
import torch
import typer
import zoo_models as zoo
from common import scratch, table
from judge import Dataset, halves
from PIL import Image

import prss
from prss import testbed
from prss.copies.descriptors import Descriptor
from prss.copies.subjects import SubjectFinder
from prss.datasets.images import image_files, read_image
from prss.datasets.training_sets import read_dataset
from prss.hosts.diffusers.lora.training import TrainableLora
from prss.runtime.quiet import quiet_libraries
from prss.testbed.recipe.autoencoder import encode
from prss.testbed.recipe.export import as_picture
from prss.testbed.recipe.lora import adapted, captioned, fine_tune, subject, tuning
from prss.workflows.audit.likeness import LikenessMetrics, surround_of, variety_of
from prss.workflows.model import Model
from prss.workflows.repair.examples import Example, encoded, pasted
from prss.workflows.repair.training import Recipe, train

app = typer.Typer()
STRENGTHS = 0.75, 0.5, 0.35, 0.2
Names = Annotated[list[str], typer.Argument(help="Folders of build/zoo, such as one-caption-1.")]


class Gauge:
    """Measures any LoRA against one folder of the zoo."""

    def __init__(self, name: str) -> None:
        self.folder = zoo.built(name)
        if name.startswith("photographs"):
            self.setting = zoo.photographs("report", name)
        else:
            self.setting = (
                zoo.backdrops(name, "") if name.startswith("flips") else zoo.zoo_lora(name)
            )
        self.lora, self.model = self.folder / "lora.safetensors", self.setting.model
        self.pictures = sorted(image_files(self.folder / "pictures"))
        self.looks = LikenessMetrics(Descriptor("dinov2", threshold=0).embed, self.pictures)

    def line(self, lora: Path, strength: float, images: int, until_a_copy: bool = False) -> Any:
        model, drawn = self.model.with_loras([f"{lora}:{strength}"]), []
        prompts = list(islice(cycle(self.setting.prompts[:4]), images))
        for start in range(0, images, 32):
            some = prompts[start : start + 32]
            drawn += model.pictures(some, range(start, start + len(some)))
            if until_a_copy and any(self.setting.judge(drawn[start:])):
                return None
        looks = [{"look": look} for look in self.looks.of(drawn[:32])]
        each = zip(prompts, drawn, strict=True)
        variety = variety_of([{"prompt": x, "surround": surround_of(y)} for x, y in each])
        return {
            "copies": f"{sum(self.setting.judge(drawn))} of {images}",
            "likeness": f"{self.looks.likeness(looks):.3f}",
            "subject error": self.setting.looks(drawn, prompts).get("subject error", ""),
            "variety": f"{variety:.3f}",
        }

    def own_training(self, steps: int) -> float:
        """Its seconds, from a twentieth of the steps."""
        pipe = adapted(Model(self.model.name).pipe)
        images = zoo.pixels([read_image(x) for x in self.pictures[:8]]).permute(0, 3, 1, 2) * 2 - 1
        latents, started = encode(pipe.vae, images), time.process_time()
        list(tuning(pipe, latents, self.setting.prompts[:1] * len(images), steps // 20))
        return 20 * (time.process_time() - started)


@app.command()
def targets(names: Names, images: int = 256) -> None:
    """Each repaired file, beside the base model and the highest strength that draws no copy."""
    for name in names:
        gauge, out = Gauge(name), scratch(f"repair-{name}") / "fixed.safetensors"
        # The model of photographs knows no colours or places.
        tests, started = None if gauge.model.bundle else [], time.process_time()
        try:
            given = gauge.model.name, gauge.folder / "pictures"
            result = prss.repair(*given, lora=gauge.lora, out=out, test_prompt=tests, **zoo.TUNED)
        except prss.RepairError as error:
            result = error.result
        seconds = time.process_time() - started
        lines = [{"file": "none"} | gauge.line(gauge.lora, 0, 32)]
        lines.append({"file": "old, at 1"} | gauge.line(gauge.lora, 1, 32))
        weaker = ((x, gauge.line(gauge.lora, x, images, True)) for x in STRENGTHS)
        lines += islice(({"file": f"old, at {x}"} | line for x, line in weaker if line), 1)
        lines.append({"file": "repaired"} | gauge.line(result.path, 1, images))
        table(name, lines)
        steps = {"photographs": 800, "flips": 1500}.get(name.partition("-")[0], 600)
        print(f"Time over its own training's: {seconds / gauge.own_training(steps):.1f}.")
        for outcome in (result.before, result.after):
            print([f"{x.returned}/{x.tries}, control {x.control}" for x in outcome.probes])
        print(f"Faults: {result.faults}", flush=True)


@app.command()
def ways(names: Names, steps: int = 300, images: int = 64) -> None:
    """The shipped way for a subject, beside others with the same masks and steps."""
    for name in names:
        gauge, folder, chance = Gauge(name), scratch("repair-ways"), random.Random(0)
        items = read_dataset(gauge.folder / "pictures").items
        captions = {path: item.prompt for item in items for path in item.images}
        masks = SubjectFinder(gauge.pictures, torch.device("cpu")).masks(gauge.pictures)
        own = [
            Example(
                x := read_image(path),
                Image.fromarray(mask).convert("L").resize(x.size),
                captions[path],
            )
            for path, mask, _ in masks
        ]
        with gauge.model.without_loras():
            grounds = gauge.model.pictures(
                [chance.choice(own).caption for _ in range(32)], range(32)
            )
        moved = [pasted(x, chance.choice(grounds), chance) for x in islice(cycle(own), 192)]
        whole = [replace(x, mask=Image.new("L", x.mask.size, 255)) for x in moved]
        rivals: dict[str, tuple[Sequence[Example], float, bool]] = {
            "anew, pasted, the base model's outside the mask": (moved, Recipe.prior, True),
            "the same, trained on from the old weights": (moved, Recipe.prior, False),
            "anew, the loss on the mask of the set's own pictures": (own, 0, True),
            "anew, pasted, the loss on the whole picture": (whole, 0, True),
        }
        lines = []
        for number, (way, (examples, prior, anew)) in enumerate(rivals.items()):
            model = gauge.model.with_loras([str(gauge.lora)])
            denoiser = model.denoiser()
            lora = TrainableLora(model.pipe, gauge.lora)
            if anew:
                lora.forget(torch.Generator().manual_seed(0))
            data, recipe = encoded(denoiser, examples, len(examples)), Recipe(steps, 8, 3e-3, prior)
            train(model, denoiser, lora, data, recipe, folder / f"{number}.pt")
            lora.save(file := folder / f"{number}.safetensors")
            lines.append({"way": way} | gauge.line(file, 1, images))
        table(name, lines)


@app.command()
def masks(dataset: Dataset = None) -> None:
    """Draws google/dreambooth beside its masks, and tells subjects from mixed sets."""
    files = sorted(file for half in halves(dataset).values() for file in half)
    sets = {name: list(own) for name, own in groupby(files, lambda file: file.parent.name)}
    sheet, leads, side = Image.new("RGB", (2 * 12 * 80, 15 * 80), "white"), [], 80
    for number, own in enumerate(sets.values()):
        found = list(SubjectFinder(own, torch.device("cpu")).masks(own))
        leads.append(median(lead for *_, lead in found))
        for at, (path, mask, _) in enumerate(found):
            picture = read_image(path, side).resize((side, side))
            left, top = (number % 2 * 12 + 2 * at) * side, number // 2 * side
            sheet.paste(picture, (left, top))
            sheet.paste(picture, (left + side, top), Image.fromarray(mask).resize(picture.size))
    sheet.save(path := scratch("repair-masks") / "masks.png")
    chance = random.Random(0)
    mixed = [[chance.choice(x) for x in chance.sample([*sets.values()], 5)] for _ in range(4)]
    others = [
        median(x[2] for x in SubjectFinder(own, torch.device("cpu")).masks(own)) for own in mixed
    ]
    rows = {"30 subjects": leads, "4 sets of unlike things": others}
    table(
        f"The lead of a set's best patches. See {path}",
        [{"sets": k, "leads": np.sort(v).round(2)} for k, v in rows.items()],
    )


@app.command()
def search(images: int = 120) -> None:
    """Ten checkpoints at three strengths: the search's images and choice, beside a sweep's."""
    folder, lines = scratch("repair-search"), []
    pixels = zoo.training_set(testbed.LORA / "pictures")[0].permute(0, 3, 1, 2) * 2 - 1
    saved = {step: folder / f"run/bag-{step}.safetensors" for step in range(60, 601, 60)}
    fine_tune(pixels, ["a photo of sks bag"] * len(pixels), saved, seed=5)
    for sweep in (False, True):
        options = {
            "lora_scale": "0.5,0.75,1",
            "images": images,
            "sweep": sweep,
            "out": folder / "out",
        }
        found = prss.audit(
            "testbed", testbed.LORA / "pictures", lora=folder / "run", **options | zoo.TUNED
        )
        batches = (folder / "out").rglob("[0-9]*.json")
        drawn = (x for x in batches if x.parent.name not in ("scanning", "comparing"))
        count = sum(len(json.loads(x.read_bytes())["lines"]) for x in drawn)
        chosen = found.recommended and found.recommended.name
        lines.append({"sweep": sweep, "images": count, "recommended": chosen})
    table("prss audit on the testbed", lines)


@app.command()
def advice(images: int = 64) -> None:
    """What a trainer might be told, followed by training again. Copies are of the new set."""
    model, lines = Model("testbed", **zoo.TUNED), []
    six, many, one = subject(6, "dress", 4), subject(100, "dress", 4), ["a photo of sks dress"]
    changes = {
        "none: 6 pictures, one caption, 600 steps": (six, one * 6, 600),
        "100 steps": (six, one * 6, 100),
        "a caption each": (six, captioned("sks dress", 6, random.Random(0)), 600),
        "three pictures removed": (six[:3], one * 3, 600),
        "100 pictures": (many, one * 100, 600),
        "those, and three of them 100 times more": (
            torch.cat([many, *[many[:3]] * 100]),
            one * 400,
            600,
        ),
    }
    for change, (pixels, texts, steps) in changes.items():
        folder = scratch("repair-advice")
        fine_tune(pixels, texts, {steps: folder / "lora.safetensors"})
        for number, each in enumerate(pixels[:100]):
            as_picture(each).save(folder / f"{number}.png")
        tuned = model.with_loras([str(folder / "lora.safetensors")])
        drawn = tuned.pictures(list(islice(cycle(texts), images)), range(images))
        copies = zoo.matching(prss.References(folder, "backdrop"), drawn)
        lines.append({"change": change, "copies": f"{sum(copies)} of {images}"})
    table("LoRAs of the testbed, at strength 1", lines)


quiet_libraries()
if __name__ == "__main__":
    app()
