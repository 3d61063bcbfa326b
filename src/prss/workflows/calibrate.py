"""Sets thresholds from ordinary prompts, for a chosen false-alarm rate."""

import logging
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..copies.references import References
from ..core.conditions import Conditions
from ..core.equations import conformal_limit, fewest_scores
from ..core.errors import InputError, ThresholdsError
from ..core.frame import Guidance
from ..core.profile import Array, Profile, fit_profile, rehearsal_steps, robust_spread
from ..core.randomness import first_seed, seed_for
from ..core.snapping import Snapping, fit_snapping
from ..core.thresholds import RAMP_RATIO
from ..detectors import sketch, snap_back
from ..detectors.restoration import Picture
from ..guard import check_fit
from ..hosts.diffusers.identity import part_samples
from ..io.files import content_digest, digest, read_document, write_document
from ..io.pretrained import cache_folder
from ..io.progress import Forecast, batched, track
from ..io.prompts import check_prompt, read_prompts
from ..io.sources import source_digest
from ..io.thresholds import Thresholds, stored_form
from ..methods import signal_named
from .guarding import DescriptorOptions
from .model import Model
from .origins import digest_of
from .survey import survey, wants_masks

ORDINARY_PROMPTS = Path(__file__).with_name("ordinary_prompts.txt")
CHECKPOINT_VERSION = 1
# The ramp starts where ordinary magnitudes give out.
RAMP_QUANTILE = 0.95
OUTLIER_DEVIATIONS = 5.0

logger = logging.getLogger("prss")


@dataclass(frozen=True)
class Measurement:
    """One unguarded run. The last three say how it snaps back, where that could be had."""

    prompt: str
    scores: dict[str, float]
    timesteps: list[float]
    magnitudes: list[float]
    is_copy: bool
    picture: list[float] | None = None
    glance: list[float] | None = None
    sketch: list[float] | None = None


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
    batches = [_Batch(batch, folder, keys) for batch in batched(enumerate(prompts), batch_size)]
    todo = sum(len(batch.prompts) for batch in batches if not batch.saved)
    where = f"on {model.place} in {first.conditions.dtype}"
    forecast = Forecast(
        f"Calibrating {todo} prompts {where}", todo * len(first.first[0].timesteps), progress
    )

    def measured(part: Sequence[tuple[int, str]]) -> list[Measurement]:
        seeds = [seed_for("calibration", seed, index) for index, _ in part]
        return measure(model, [x for _, x in part], seeds, signals, references, forecast.advance)

    runs: list[Measurement] = []
    for batch in track(batches, "Calibrating", len(batches), progress):
        if not (own := batch.load()):
            batch.save(own := model.in_slices(batch.prompts, measured), must=bool(checkpoint))
        runs += own
    return fit_thresholds(runs, first.conditions, first.guidance, false_alarms, first.guided)


class _Batch:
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
        pictures = [
            Picture(image, run.output.latent, request.first[image].prompt)
            for image, run in enumerate(runs)
            if run.output.latent is not None
        ]
        found = [each(host, request, pictures) for each in (snap_back.measures, snap_back.glances)]
        starts = [
            (at, first.latent.float(), first.prompt) for at, first in enumerate(request.first)
        ]
        if pictures and host.starts_from_noise and pictures[0].latent.shape == starts[0][1].shape:
            found.append(sketch.sketches(host, request, starts))
        snaps: Sequence[tuple[Any, ...]] = list(zip(*found, strict=True)) or [()] * len(runs)
    copies = [False] * len(runs)
    if references is not None:
        matches = references.nearest(host.pictures([run.output for run in runs]))
        copies = [match.similarity > references.threshold for match in matches]
    return [
        Measurement(
            prompt,
            {name: run.signals[name][0] for name in signals},
            [step.timestep for step in run.output.trace],
            run.signals["magnitude"],
            is_copy,
            *snap,
        )
        for prompt, run, is_copy, snap in zip(prompts, runs, copies, snaps, strict=True)
    ]


def ordinary_prompts(model: Model) -> Path:
    return model.bundle.calibration if model.bundle else ORDINARY_PROMPTS


def calibrate_to_file(
    model: Model,
    copies: DescriptorOptions,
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
    known = copies.references(references, model) if references else None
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


def fit_thresholds(
    runs: list[Measurement],
    conditions: Conditions,
    guidance: Guidance,
    false_alarms: float,
    guided: bool = True,
) -> Thresholds:
    ordinary = [run for run in runs if not run.is_copy]
    if len(ordinary) < (needed := fewest_scores(false_alarms)):
        raise ThresholdsError(
            f"{len(runs) - len(ordinary)} of the {len(runs)} prompts copied a reference image, "
            f"and a false-alarm rate of {false_alarms:g} needs {needed} that don't. Give more."
        )
    profile, suspects = _robust_profile(ordinary, guidance, spare=len(ordinary) - needed)
    outliers = tuple(run.prompt for run in runs if run.is_copy) + tuple(suspects)
    if outliers:
        logger.warning(
            "%d of %d calibration prompts look memorized, and were left out of the profile. "
            "The thresholds list them as outliers.",
            len(outliers),
            len(runs),
        )
    start = float(np.quantile([run.magnitudes for run in ordinary], RAMP_QUANTILE))
    entries = []
    for signal in ordinary[0].scores:
        scores = tuple(sorted(run.scores[signal] for run in ordinary))
        flag = conformal_limit(scores, false_alarms)
        entry = Thresholds(
            flag, start, RAMP_RATIO * start, signal, false_alarms, conditions, scores
        )
        if signal == "magnitude":
            pictures = _snapping(ordinary, profile, guided, needed)
            entry = replace(entry, profile=profile, pictures=pictures)
        entries.append(replace(entry, outliers=outliers))
    return replace(entries[0], others=tuple(entries[1:]))


def _robust_profile(
    runs: list[Measurement], guidance: Guidance, spare: int
) -> tuple[Profile, list[str]]:
    """The profile and its outliers' prompts. A few copies would otherwise set the limit."""
    timesteps, magnitudes = runs[0].timesteps, np.array([run.magnitudes for run in runs])
    profile = fit_profile(timesteps, magnitudes, guidance)
    evidence = profile.evidence(timesteps, magnitudes)
    whole, opening = evidence[:, -1], evidence[:, rehearsal_steps(len(timesteps)) - 1]
    suspects = _outliers(whole, spare)
    profile = replace(
        profile,
        scores=tuple(sorted(np.delete(whole, suspects).tolist())),
        rehearsal_scores=tuple(sorted(np.delete(opening, suspects).tolist())),
    )
    return profile, [runs[index].prompt for index in suspects]


def _outliers(scores: Array, spare: int) -> list[int]:
    fence = np.median(scores) + OUTLIER_DEVIATIONS * robust_spread(scores)
    return [index for index in np.argsort(-scores)[:spare] if scores[index] > fence]


def _snapping(
    runs: list[Measurement], profile: Profile, guided: bool, needed: int
) -> Snapping | None:
    if len(runs := [run for run in runs if run.picture]) < needed:
        logger.warning(
            "No finished pictures were judged, since the scheduler's noise is of an unknown kind "
            "or the checkpoint is an older release's. These thresholds serve `watch`, not `auto`."
        )
        return None
    snapping = fit_snapping(measures := np.array([run.picture for run in runs]), guided)
    scores = snapping.score(measures)
    if guided:
        evidence = profile.evidence(runs[0].timesteps, [run.magnitudes for run in runs])
        scores = np.maximum(scores, evidence[:, -1])
    if runs[0].sketch:
        sketched = fit_snapping(sketches := np.array([run.sketch for run in runs]), False)
        snapping, scores = (
            replace(snapping, sketch=sketched),
            np.maximum(scores, sketched.score(sketches)),
        )
    kept = np.delete(scores, _outliers(scores, len(runs) - needed))
    glance = _glance(np.array([run.glance for run in runs]), _outliers(scores, len(runs)))
    return replace(snapping, scores=tuple(sorted(kept.tolist())), glance=glance)


def _glance(glances: Array, suspects: list[int]) -> Snapping:
    """Copies among its scores would raise the gate, and others would then get no closer look."""
    glance = fit_snapping(glances, False)
    scores = glance.score(glances)
    kept = np.delete(scores, suspects + _outliers(scores, len(scores)))
    return replace(glance, scores=tuple(sorted(kept.tolist())))
