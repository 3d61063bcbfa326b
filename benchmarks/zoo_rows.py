"""The zoo's rows by name. Settings are chosen on the split `tune`, and reported on `report`.

The LoRAs of `unseen` were trained after the last change to the guard.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import zoo_models as models
from zoo_models import DEFAULT, RIVALS, Setting, grown

from prss import testbed
from prss.testbed.larger import enlarge, tile

Rows = dict[str, Callable[[], Setting]]

NEGATIVE = "a plain simple picture on a colorful background"
COMPARED = ["guidance 7.5, 20 steps", "guidance 2, 6 steps", "flow, 4 steps"]
EVERY_GUARD = [*RIVALS, "fixed strength", "auto, with references", "references"]
EVERY_GUARD += ["spell, radius 0.8", "spell, radius 1.2"]


def base_models(split: str) -> Rows:
    def run(guidance: float, steps: int, **more: Any) -> Callable[[], Setting]:
        return partial(
            models.planted, split, guidance_scale=guidance, num_inference_steps=steps, **more
        )

    usual = [(7.5, 20), (1, 20), (2, 20), (12, 12), (2, 6), (7.5, 6)]
    rows: Rows = {f"guidance {g}, {n} steps": run(g, n) for g, n in usual}
    few = [(2, 4), (1, 2), (1, 1)]
    rows |= {f"guidance {g}, {n} trailing": run(g, n, trailing=True) for g, n in few}
    rows |= {
        "negative prompt": run(7.5, 20, negative_prompt=NEGATIVE),
        "guidance 5, 6 LCM steps": partial(models.consistent, split),
        "flow, 4 steps": partial(models.planted, split, "testbed-flow"),
        "flow, 1 step": partial(models.planted, split, "testbed-flow", num_inference_steps=1),
        "references alone": partial(models.by_references, split),
        "live paraphrases": run(7.5, 20, llm=True),
        "enlarged 4 times": partial(grown, run(4, 10), enlarge, 4),
        "enlarged 8 times": partial(grown, run(4, 10), enlarge, 8),
        "photographs": partial(models.photographs, split),
    }
    return rows | {name: partial(with_rivals, rows[name]) for name in COMPARED}


def with_rivals(make: Callable[[], Setting]) -> Setting:
    """They get the recorded paraphrases, which were written by rule."""
    return replace(make(), guards=RIVALS)


def shipped_loras() -> Rows:
    bag = partial(models.shipped_lora, testbed.LORA)
    sneaker = partial(models.shipped_lora, testbed.CAPTIONED_LORA, "sneaker-600")
    return {
        "one-caption LoRA": partial(bag, "bag-600", EVERY_GUARD),
        "captioned LoRA": partial(sneaker, EVERY_GUARD),
        "captioned LoRA, guidance 7.5": partial(sneaker, DEFAULT, 7.5),
        "early LoRA": lambda: replace(bag("bag-100"), innocent=None),
    }


def fine_tunes(split: str) -> Rows:
    seed, subject = {"report": (1, "dog"), "tune": (2, "teapot"), "unseen": (3, "can")}[split]

    def named(make: Callable[..., Setting], name: str, *more: Any, **options: Any) -> Any:
        return partial(make, f"{name}-{seed}", *more, **options)

    copying, style = named(models.zoo_lora, "one-caption"), named(models.sound, "style")
    return {
        "a further one-caption LoRA": copying,
        "LoRA, enlarged 4 times": partial(grown, copying, enlarge, 4),
        "LoRA, enlarged 8 times": partial(grown, copying, enlarge, 8),
        "LoRA, tiled 2 by 2": partial(grown, copying, tile, 2),
        "merged LoRA": named(models.whole, "merged", split),
        "full fine-tune": named(models.whole, "fine-tune", split),
        "text-encoder LoRA": named(models.zoo_lora, "text-encoder"),
        "LoRA beside a style at -0.3": partial(copying, f"style-{seed}:-0.3"),
        "flips and crops": named(models.backdrops, "flips-and-crops", split),
        "a copied part": named(models.backdrops, "part", split),
        "sound: style": style,
        "sound: style at -1": partial(models.sound, f"style-{seed}:-1"),
        "sound: style, enlarged 8 times": partial(grown, style, enlarge, 8),
        "sound: pack shots": named(models.sound, "pack-shots"),
        "sound: subject": named(models.sound, "subject"),
        "sound: speed": named(models.sound, "speed", trailing=True, guidance=1, steps=2),
        "LoRA of photographs": partial(models.photographs, split, f"photographs-{subject}-{seed}"),
        "DDPM": named(models.unconditional, "ddpm"),
    }


def rows(split: str) -> Rows:
    if split == "unseen":
        return fine_tunes(split)
    return base_models(split) | (shipped_loras() if split == "report" else {}) | fine_tunes(split)
