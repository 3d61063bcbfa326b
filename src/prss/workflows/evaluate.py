"""Sweeps methods, signals and thresholds over a dataset."""

import inspect
import logging
import tomllib
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import pandas as pd

from ..copies.descriptors import SSCD
from ..core.errors import InputError
from ..guard import PUBLISHED
from ..io.jobs import is_first_process
from .bundles import bundles
from .evaluation.experiment import Experiment, read_items
from .evaluation.metrics import ClipScore
from .evaluation.points import sweep
from .evaluation.report import write_report
from .guarding import split_options
from .model import AnyPath, Model
from .options import listed

USUAL_RATES = [0.01, 0.05, 0.2]
USUAL_FLAGS = [1, 2, 3, 4, 5]

logger = logging.getLogger("prss")


def _preset(name: str | None, model: Any) -> dict[str, Any]:
    """A bundled model is a preset too, and its own default."""
    source = files("prss.workflows.evaluation") / "presets.toml"
    presets = tomllib.loads(source.read_text("utf-8"))
    presets |= {k: {"model": k, "clip": k} | each.evaluate for k, each in bundles().items()}
    own = model if isinstance(model, str) else getattr(model, "name_or_path", None)
    name = name or (str(own) if own in bundles() else "default")
    if name not in presets:
        raise InputError(f"There is no preset {name!r}. Choose from: {', '.join(presets)}.")
    chosen: dict[str, Any] = presets["default"] | presets[name]
    return chosen


def _path(given: AnyPath | None) -> Path | None:
    return None if given is None else Path(given)


def evaluate(
    model: Any = None,
    *,
    out: AnyPath,
    dataset: AnyPath | None = None,
    references: AnyPath | None = None,
    ordinary: AnyPath | None = None,
    column: str | None = None,
    limit: int | None = None,
    preset: str | None = None,
    methods: str | Sequence[str] | None = None,
    signals: str | Sequence[str] | None = None,
    flags: str | float | Sequence[float] | None = None,
    false_alarms: str | float | Sequence[float] | None = None,
    ramps: str | Sequence[str] | None = None,
    images: int | None = None,
    ordinary_images: int | None = None,
    batch_size: int | None = None,
    clip: str | None = None,
    save_images: bool = False,
    **options: Any,
) -> pd.DataFrame | None:
    """What `prss evaluate` does, with its options as arguments. `model` may be a pipeline.

    Returns the summary, a line for each kind of prompt and point, but None in a launcher's later
    processes. The results and the report are in `out`; give it again to resume or extend.
    """
    usual = _preset(preset, model)
    given = {name: value for name, value in options.items() if value is not None}
    shared = inspect.signature(Model).parameters.keys() | {"descriptor"}
    settings = {name: usual[name] for name in usual.keys() & shared - {"model"}} | given
    loaded, words, copies = split_options(model or usual.get("model"), settings)
    if dataset is None and loaded.bundle is None:
        raise InputError("Give --dataset: the memorized prompts and their training images.")
    if dataset is None and loaded.bundle:
        dataset, ordinary = loaded.bundle.dataset, ordinary or loaded.bundle.ordinary
    items = read_items(Path(str(dataset)), _path(references), _path(ordinary), column, limit)

    thresholds = loaded.calibrated or PUBLISHED
    by_flag, by_rate = listed(flags, float), listed(false_alarms, float)
    if not by_flag and not by_rate:
        if thresholds.scores and "flags" not in usual:
            lowest = thresholds.false_alarms or 0
            by_rate = [rate for rate in USUAL_RATES if rate >= lowest] or [lowest]
        else:
            by_flag = usual.get("flags", USUAL_FLAGS)
    points = sweep(
        listed(methods, str) or usual["methods"] + ["watch"] * bool(by_rate and thresholds.profile),
        listed(signals, str) or usual["signals"],
        listed(ramps, str) or usual["ramps"],
        by_flag,
        by_rate,
    )
    if not loaded.calibrated:
        logger.warning("With no thresholds, the ramp is the authors' 3 to 5, set for SD 1.4.")
    if not any(item.kind == "ordinary" for item in items):
        logger.warning("With no ordinary prompts, side effects and detection are not measured.")
    Experiment(
        loaded,
        items,
        points,
        thresholds,
        *words.build(loaded),
        descriptor=copies.build(loaded, SSCD),
        clip=ClipScore(clip or usual["clip"], loaded.place),
        images=images or usual["images"],
        ordinary_images=ordinary_images or usual["ordinary_images"],
        batch_size=batch_size or usual["batch_size"],
        save_images=save_images,
    ).run(Path(out))
    return write_report(Path(out), Path(out)) if is_first_process() else None
