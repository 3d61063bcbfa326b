"""Models that are installed with the package, and bring their own defaults."""

import tomllib
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parent.parent


@dataclass(frozen=True)
class Bundle:
    """From any subpackage's `bundles/NAME.toml`. `dataset` has the images that it memorized."""

    name: str
    pipeline: Path
    thresholds: Path
    paraphrases: Path
    calibration: Path
    ordinary: Path
    dataset: Path
    clip: Path
    steps: int
    paraphraser: str
    descriptor: str
    evaluate: dict[str, Any]
    arguments: dict[str, Any] = field(default_factory=dict)


def _read(file: Path) -> Bundle:
    fields = tomllib.loads(file.read_text("utf-8"))
    root = (file.parent / fields.pop("root")).resolve()
    paths = {name for name, kind in Bundle.__annotations__.items() if kind is Path}
    return Bundle(file.stem, **fields | {name: root / fields[name] for name in paths})


@cache
def bundles() -> dict[str, Bundle]:
    return {file.stem: _read(file) for file in sorted(_PACKAGE.glob("*/bundles/*.toml"))}
