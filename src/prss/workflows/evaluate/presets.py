"""Named defaults for an evaluation."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ...core.errors import InputError, first_line
from ...runtime.progress import duration
from ..bundles import bundles
from .points import BASELINE, Point

# How many the papers' lists hold, and what a 512 px picture and a result take on disk.
PROMPTS, PICTURE_MB, ROW_MB = 500, 0.4, 0.007
# The keys that no shipped preset has, each with a value of its kind.
OTHER_KEYS = {"copy_threshold": 0.5, "seed": 0} | dict.fromkeys(
    ("descriptor_weights", "llm", "paraphrases", "thresholds"), "a name"
)
FRACTIONAL = ("flags", "guidance", "copy_threshold", "models_gb", "seconds_per_image")


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Can't read the preset {path}: {first_line(error)}") from error


def _is_like(value: Any, example: Any, fractional: bool) -> bool:
    if isinstance(example, dict):
        return isinstance(value, dict) and all(
            _is_like(value.get(k, "" if k == "sha256" else None), v, True)
            for k, v in example.items()
        )
    if isinstance(example, list):
        return isinstance(value, list) and all(_is_like(x, example[0], fractional) for x in value)
    if type(example) in (int, float):
        return type(value) in ((int, float) if fractional else (int,)) and value >= 0
    return type(value) is type(example)


def _check(name: str, own: dict[str, Any], examples: dict[str, Any]) -> None:
    for key, value in own.items():
        if key not in examples:
            known = ", ".join(sorted(examples))
            raise InputError(f"{name} has the unknown key {key!r}. Known: {known}.")
        if not _is_like(value, examples[key], key in FRACTIONAL):
            raise InputError(f"In {name}, {key} is {value!r}. It should be like {examples[key]!r}.")


def preset_for(name: str | None, model: Any) -> dict[str, Any]:
    """`name` may be a TOML file. A bundled model is a preset too, and its own default."""
    presets = _read(Path(__file__).with_suffix(".toml"))
    presets |= {k: {"model": k, "clip": k} | each.evaluate for k, each in bundles().items()}

    def whole(own: dict[str, Any]) -> dict[str, Any]:
        return (named(own.get("extends", "default")) if own is not presets["default"] else {}) | own

    def named(wanted: str) -> dict[str, Any]:
        if not isinstance(wanted, str) or wanted not in presets:
            raise InputError(f"There is no preset {wanted!r}. Choose from: {', '.join(presets)}.")
        return whole(presets[wanted])

    if name and name.lower().endswith(".toml"):
        examples = {key: value for each in presets.values() for key, value in each.items()}
        _check(name, own := _read(Path(name)), examples | OTHER_KEYS)
        return whole(own)
    stated = model if isinstance(model, str) else getattr(model, "name_or_path", None)
    return named(name or (str(stated) if stated in bundles() else "default"))


def outlook(
    preset: dict[str, Any],
    points: Sequence[Point],
    limit: int | None,
    images: tuple[int, int],
    save_images: bool,
    device: torch.device,
) -> str:
    """The time and disk that a run may take, before anything is fetched."""
    memorized, ordinary = min(2 * (limit or PROMPTS), PROMPTS), min(limit or PROMPTS, PROMPTS)
    # The baselines share one generation, and at most each other point needs its own.
    each = 1 + sum(point.method != BASELINE for point in points)
    count = (memorized * images[0] + ordinary * images[1]) * each
    megabytes = memorized * PICTURE_MB + count * (ROW_MB + PICTURE_MB * save_images)
    seconds = preset["seconds_per_image"]
    said = (
        f"This makes up to {count:,} images: {duration(count * seconds)} at {seconds} s each on "
        f"one GPU, after the downloads and paraphrases. It needs about {preset['models_gb']} GB "
        f"for models and {megabytes / 1000:.1f} GB for the run. Stop it at any time, and run it "
        "again to resume."
    )
    return said + " There is no GPU in use, so expect hundreds of times as long." * (
        device.type == "cpu"
    )
