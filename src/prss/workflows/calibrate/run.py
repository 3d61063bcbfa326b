"""Sets thresholds from ordinary prompts, for a chosen false-alarm rate."""

import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...copies.references import References
from ...core.conditions import Conditions
from ...core.equations import conformal_limit
from ...core.errors import InputError
from ...core.host import Host, Request
from ...core.randomness import first_seed, seed_for
from ...datasets.prompts import check_prompt, read_prompts
from ...detectors import sketch, snap_back
from ...detectors.restoration import Picture
from ...guard import check_fit
from ...hosts.diffusers.identity import part_samples
from ...methods import signal_named
from ...options import DescriptorOptions
from ...runtime.pretrained import cache_folder
from ...runtime.progress import Forecast, batched, track
from ...store.files import content_digest, digest, read_document, write_document
from ...store.sources import source_digest
from ...store.thresholds import Thresholds, stored_form
from ..guarding import references_for
from ..model import Model
from ..origins import digest_of
from ..survey import Survey, survey, wants_masks
from .fitting import Measurement, fit_thresholds

ORDINARY_PROMPTS = Path(__file__).with_name("ordinary_prompts.txt")
CHECKPOINT_VERSION = 1


def check_sample(prompts: Sequence[str], false_alarms: float) -> None:
    for prompt in prompts:
        check_prompt(prompt)
    conformal_limit([0.0] * len(prompts), false_alarms)


def calibrate(
    pipe: Any,
    prompts: Iterable[str] | None = None,
    false_alarms: float = 0.01,
    *,
    signal: str | Sequence[str] = "magnitude",
    seed: int = 0,
    batch_size: int = 8,
    references: References | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
    cache: bool = True,
    **pipeline_arguments: Any,
) -> Thresholds:
    """Run each ordinary prompt once, and flag whatever is rarer among them than `false_alarms`.

    Give `pipeline_arguments` (size, steps, guidance) as you will give them to the guard. Runs that
    match `references` are left out. The runs are kept in `checkpoint`, or else in the user's cache,
    so a second call for the same model resumes, or returns at once.
    """
    if isinstance(prompts, str | os.PathLike):
        raise InputError("prompts must be a list of prompts, not one string or a path.")
    prompts = read_prompts(ORDINARY_PROMPTS) if prompts is None else list(prompts)
    check_sample(prompts, false_alarms)
    if batch_size < 1:
        raise InputError(f"batch_size must be at least 1, not {batch_size}.")
    if generator := pipeline_arguments.pop("generator", None):
        seed = first_seed(generator)
    model, signals = Model(pipe), [signal] if isinstance(signal, str) else list(signal)
    for name in signals:
        check_fit(model.host, "none", name)
    # The pipeline's own defaults hold here, as they do for the guard.
    model.arguments = _plain(model, pipeline_arguments, decoded=references is not None)
    with model.host.holding():
        first = model.host.request(model.call(prompts[:1], [0]))
    if len(first.first) != 1:
        raise InputError("Calibrate with one image a prompt. The thresholds hold with any number.")

    keys = _keys(model, first.conditions, [signals, seed], references)
    if not checkpoint and cache and not any(map(callable, model.arguments.values())):
        # A callback or a signal may do something else by the next call.
        sources = [
            source_digest([snap_back, sketch]),
            *(digest_of(signal_named(x)) for x in signals),
        ]
        keys = [[*keys[0], part_samples(model.pipe), model.place.type, sources]]
        folder: Path | None = cache_folder("calibrations")
    else:
        folder = Path(checkpoint) if checkpoint else None
    batches = [SavedBatch(batch, folder, keys) for batch in batched(enumerate(prompts), batch_size)]
    todo = sum(len(batch.prompts) for batch in batches if not batch.saved)
    where = f"on {model.place} in {first.conditions.dtype}"
    forecast = Forecast(
        f"Calibrating {todo} prompts {where}", todo * len(first.first[0].timesteps), progress
    )

    def measuring(part: Sequence[tuple[int, str]]) -> list[Measurement]:
        seeds = [seed_for("calibration", seed, index) for index, _ in part]
        return measure(model, [x for _, x in part], seeds, signals, references, forecast.advance)

    runs: list[Measurement] = []
    for batch in track(batches, "Calibrating", len(batches), progress):
        if not (own := batch.load()):
            batch.save(own := model.in_slices(batch.prompts, measuring), must=bool(checkpoint))
        runs += own
    return fit_thresholds(runs, first.conditions, first.guidance, false_alarms, first.guided)


class SavedBatch:
    """Numbered prompts, and where their runs are kept."""

    def __init__(
        self, prompts: list[tuple[int, str]], folder: Path | None, keys: list[list[Any]]
    ) -> None:
        self.prompts = prompts
        self._paths = [folder / f"{digest([key, prompts])}.json" for key in keys] if folder else []
        self.saved = next(filter(Path.exists, self._paths), None)

    def load(self) -> list[Measurement]:
        if not self.saved:
            return []
        stored = read_document(self.saved, "calibration", CHECKPOINT_VERSION)["runs"]
        return [Measurement(**run) for run in stored]

    def save(self, runs: list[Measurement], must: bool) -> None:
        """A cache that can't be written stops nothing."""
        with nullcontext() if must else suppress(OSError):
            for path in self._paths[:1]:
                content = {"runs": [asdict(run) for run in runs]}
                write_document(path, "calibration", CHECKPOINT_VERSION, content)


def _plain(model: Model, given: dict[str, Any], decoded: bool) -> dict[str, Any]:
    """With no negative prompt, since thresholds made so hold with any."""
    given = model.host.pipeline.bind((), given)
    plain = {k: v for k, v in given.items() if not (k.startswith("negative_") and "prompt" in k)}
    negative = any(given[name] is not None for name in given.keys() - plain.keys())
    if negative and "true_cfg_scale" in model.host.pipeline.parameters:
        # There it is what turns guidance on.
        plain["negative_prompt"] = ""
    return plain | {"output_type": "pil" if decoded else "latent"}


def _keys(
    model: Model, conditions: Conditions, own: list[Any], references: References | None
) -> list[list[Any]]:
    """What a checkpoint is stored under, and then what version 1 stored it under.

    Version 1 went by the arguments' `str`, which tells apart nothing but plain values.
    """
    scheduler, arguments = model.host.pipeline.scheduler_settings(), model.arguments
    rest = [*own, str(model.pipe.dtype), None if references is None else references.identity]
    keys = [[stored_form(conditions), scheduler, content_digest(arguments), *rest]]
    if all(isinstance(value, str | int | float | None) for value in arguments.values()):
        keys.append([stored_form(conditions, fingerprint=False), scheduler, str(arguments), *rest])
    return keys


def measure(
    model: Model,
    prompts: Sequence[str],
    seeds: Sequence[int],
    signals: Sequence[str],
    references: References | None,
    on_step: Callable[[int], None] = lambda images: None,
) -> list[Measurement]:
    host, arguments = model.host, model.call(prompts, seeds)
    with host.holding():
        request = host.request(arguments, wants_masks(signals))
        runs = survey(host, request, signals, on_step=on_step)
        if not runs[0].steady and arguments.get("callback_on_step_end"):
            # The guard rehearses such a call without its callback, so that is the run to know.
            arguments = model.call(prompts, seeds, callback_on_step_end=None)
            runs = survey(host, request := host.request(arguments, wants_masks(signals)), signals)
        return measured(host, request, prompts, runs, signals, references)


def measured(
    host: Host,
    request: Request,
    prompts: Sequence[str],
    runs: Sequence[Survey],
    signals: Sequence[str] = ("magnitude",),
    references: References | None = None,
) -> list[Measurement]:
    """What a calibration keeps of a request's unguarded runs."""
    pictures = [
        Picture(image, run.output.latent, request.first[image].prompt)
        for image, run in enumerate(runs)
        if run.output.latent is not None
    ]
    found = [each(host, request, pictures) for each in (snap_back.measures, snap_back.glances)]
    starts = [(at, first.latent.float(), first.prompt) for at, first in enumerate(request.first)]
    if pictures and host.starts_from_noise and pictures[0].latent.shape == starts[0][1].shape:
        found.append(sketch.sketches(host, request, starts))
    snaps: Sequence[tuple[Any, ...]] = list(zip(*found, strict=True)) or [()] * len(runs)
    descriptor_options = [False] * len(runs)
    if references is not None:
        matches = references.nearest(host.pictures([run.output for run in runs]))
        descriptor_options = [match.similarity > references.threshold for match in matches]
    return [
        Measurement(
            prompt,
            {name: run.signals[name][0] for name in signals},
            [step.timestep for step in run.output.trace],
            run.signals["magnitude"],
            is_copy,
            *snap,
        )
        for prompt, run, is_copy, snap in zip(prompts, runs, descriptor_options, snaps, strict=True)
    ]


def ordinary_prompts(model: Model) -> Path:
    return model.bundle.calibration if model.bundle else ORDINARY_PROMPTS


def calibrate_to_file(
    model: Model,
    descriptor_options: DescriptorOptions,
    out: Path,
    *,
    prompts: Path | None,
    column: str | None,
    false_alarms: float,
    signals: Sequence[str],
    references: Path | None,
    batch_size: int,
    add: bool,
    cache: bool,
) -> tuple[Thresholds, int]:
    """The new entries, which `out` then holds, and the number of prompts behind them."""
    texts = read_prompts(prompts or ordinary_prompts(model), column)
    check_sample(texts, false_alarms)
    for name in signals:
        signal_named(name)
    if out.exists() and not add:
        raise InputError(f"{out} exists. Give another --out, or --add to extend or update it.")
    earlier = Thresholds.load(out) if out.exists() else None
    known = references_for(descriptor_options, references, model) if references else None
    check_fit(model.host, "none", signals[0])
    out.parent.mkdir(parents=True, exist_ok=True)
    # Where version 1 kept an interrupted command's runs.
    checkpoint = out.with_name(f"{out.name}.partial")
    settings: dict[str, Any] = {"seed": model.seed, "batch_size": batch_size, "references": known}
    thresholds = calibrate(
        model.pipe,
        texts,
        false_alarms,
        signal=signals,
        checkpoint=checkpoint if checkpoint.exists() else None,
        cache=cache,
        **settings | model.arguments,
    )
    (earlier.merge(thresholds) if earlier else thresholds).save(out)
    shutil.rmtree(checkpoint, ignore_errors=True)
    return thresholds, len(texts)
