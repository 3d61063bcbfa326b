"""Sweeps methods, signals and thresholds over a dataset."""

import logging
import os
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import pandas as pd

from ...copies.descriptors import SSCD
from ...core.errors import InputError
from ...detectors.evidence import profile_of
from ...guard import PUBLISHED
from ...options import DescriptorOptions, ParaphraseOptions
from ...runtime.progress import console
from ...store.jobs import is_first_process
from ..guarding import descriptor_for, paraphraser_for, split_options
from ..model import AnyPath, Model
from ..options import listed
from .comparisons import check_baseline
from .experiment import (
    Experiment,
    earlier_points,
    evaluation_in,
    read_memorized,
    with_ordinary,
)
from .fetching import fetch
from .metrics import ClipScore
from .points import BASELINE, sweep
from .presets import outlook, preset_for
from .report import write_report

USUAL_RATES = [0.01, 0.05, 0.2]
USUAL_FLAGS = [1, 2, 3, 4, 5]

logger = logging.getLogger("prss")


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
    preset: AnyPath | None = None,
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
    baseline: str = BASELINE,
    at_clip: str | float | Sequence[float] | None = None,
    dry_run: bool = False,
    **options: Any,
) -> pd.DataFrame | None:
    """What `prss evaluate` does, with its options as arguments. `model` may be a pipeline.

    Returns the summary, a line for each kind of prompt and point, but None in a dry run and in a
    launcher's later processes. All else is in `out`; give it again to resume or extend.
    """
    usual = preset_for(None if preset is None else os.fspath(preset), model)
    given = {name: value for name, value in options.items() if value is not None}
    groups = Model, ParaphraseOptions, DescriptorOptions
    shared = {each.name for group in groups for each in fields(group)} - {"model"}
    settings = {name: usual[name] for name in usual.keys() & shared} | given
    loaded, paraphrase_options, descriptor_options = split_options(
        model or usual.get("model"), settings
    )
    if dataset is None and loaded.bundle and "fetch" not in usual:
        dataset, ordinary = loaded.bundle.dataset, ordinary or loaded.bundle.ordinary
    if dataset is None and "fetch" not in usual:
        raise InputError("Give --dataset: the memorized prompts and their training images.")

    thresholds = loaded.calibrated or PUBLISHED
    by_flag, by_rate = listed(flags, float), listed(false_alarms, float)
    if not by_flag and not by_rate:
        if thresholds.scores and "flags" not in usual:
            lowest = thresholds.false_alarms or 0
            by_rate = [rate for rate in USUAL_RATES if rate >= lowest] or [lowest]
        else:
            by_flag = usual.get("flags", USUAL_FLAGS)
    points = sweep(
        listed(methods, str)
        or usual["methods"] + ["watch"] * bool(by_rate and profile_of(thresholds)),
        listed(signals, str) or usual["signals"],
        listed(ramps, str) or usual["ramps"],
        by_flag,
        by_rate,
    )
    folder, limit, utilities = Path(out), limit or usual.get("limit"), listed(at_clip, float)
    check_baseline(baseline, [point.method for point in (*earlier_points(folder), *points)])
    counts = images or usual["images"], ordinary_images or usual["ordinary_images"]
    paraphraser, descriptor = (
        paraphraser_for(paraphrase_options, loaded),
        descriptor_for(descriptor_options, loaded, SSCD),
    )
    (job := evaluation_in(folder)).check_folder()
    if "seconds_per_image" in usual and is_first_process():
        console.print(outlook(usual, points, limit, counts, save_images, loaded.place))
    if dry_run:
        return None

    notes = {"published": usual["published"]} if "published" in usual else {}
    if dataset is None:
        with job.lock("fetching"):
            fetched = fetch(usual["fetch"], folder / "data", limit)
        memorized, ordinary = fetched.items, ordinary or fetched.ordinary
        notes["links"] = fetched.links
    else:
        memorized = read_memorized(Path(dataset), _path(references), column)
    items = with_ordinary(memorized, _path(ordinary), column, limit)
    if not loaded.calibrated:
        logger.warning("With no thresholds, the ramp is the authors' 3 to 5, set for SD 1.4.")
    if not any(item.kind == "ordinary" for item in items):
        logger.warning("With no ordinary prompts, side effects and detection are not measured.")
    Experiment(
        loaded,
        items,
        points,
        thresholds,
        *paraphraser,
        descriptor,
        ClipScore(clip or usual["clip"], loaded.place),
        *counts,
        batch_size or usual["batch_size"],
        save_images,
        notes,
    ).run(folder)
    return write_report(folder, folder, baseline, utilities) if is_first_process() else None
