"""Sets thresholds from ordinary prompts, for a chosen false-alarm rate."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..core.conditions import Conditions
from ..core.equations import conformal_limit, fewest_scores
from ..core.errors import InputError, ThresholdsError
from ..core.profile import Profile, fit_profile, rehearsal_steps, robust_spread
from ..hosts.diffusers.call import Call, check_needs, scheduler_settings, silent
from ..io.files import digest, read_document, write_document
from ..io.progress import batched, track
from ..io.prompts import check_prompt, read_prompts
from ..io.thresholds import Thresholds
from ..method.registry import signal_named
from ..running.randomness import seed_for, seeded
from ..running.runner import Runner
from .survey import survey_signals

if TYPE_CHECKING:
    from ..copies.references import References

ORDINARY_PROMPTS = Path(__file__).with_name("ordinary_prompts.txt")
CHECKPOINT_VERSION = 1
# The ramp starts where ordinary magnitudes give out, in the proportions of the authors' 3 to 5.
RAMP_QUANTILE = 0.95
RAMP_RATIO = 5 / 3
OUTLIER_DEVIATIONS = 5.0

logger = logging.getLogger("prss")


@dataclass(frozen=True)
class Measurement:
    """One unguarded run."""

    prompt: str
    scores: dict[str, float]
    timesteps: list[float]
    magnitudes: list[float]
    is_copy: bool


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
    references: "References | None" = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **pipeline_arguments: Any,
) -> Thresholds:
    """Run each ordinary prompt once, and flag whatever is rarer among them than `false_alarms`.

    Give `pipeline_arguments` (size, steps, guidance) as you will give them to the guard. Runs that
    match `references` are left out. With a `checkpoint` folder, an interrupted call resumes.
    """
    if isinstance(prompts, str | os.PathLike):
        raise InputError("prompts must be a list of prompts, not one string or a path.")
    prompts = read_prompts(ORDINARY_PROMPTS) if prompts is None else list(prompts)
    check_sample(prompts, false_alarms)
    signals = [signal] if isinstance(signal, str) else list(signal)
    for name in signals:
        check_needs(pipe, signal_named(name).needs, f"The signal {name}")
    if batch_size < 1:
        raise InputError(f"batch_size must be at least 1, not {batch_size}.")
    if generator := pipeline_arguments.pop("generator", None):
        seed = generator.initial_seed()
    arguments = pipeline_arguments | {"output_type": "latent" if references is None else "pil"}
    pipe = silent(pipe)

    def call_for(batch: Sequence[tuple[int, str]]) -> Call:
        generators = seeded([seed_for("calibration", seed, index) for index, _ in batch])
        return Call(pipe, [prompt for _, prompt in batch], generator=generators, **arguments)

    first = call_for([(0, prompts[0])])
    if first.has_negative or first.images != 1:
        raise InputError(
            "Calibrate with one image a prompt and no negative prompt. The thresholds then hold "
            "with any number of images and any negative prompt."
        )
    conditions = Runner(first).conditions_only()
    settings = [asdict(conditions), scheduler_settings(pipe), str(arguments), signals, seed]
    settings += [str(pipe.dtype), references and references.identity]

    runs: list[Measurement] = []
    batches = list(batched(enumerate(prompts), batch_size))
    for batch in track(batches, "Calibrating", len(batches), progress):
        saved = Path(checkpoint, f"{digest([settings, batch])}.json") if checkpoint else None
        if saved and saved.exists():
            stored = read_document(saved, "calibration", CHECKPOINT_VERSION)["runs"]
            runs += [Measurement(**run) for run in stored]
            continue
        runs += (measured := measure(call_for(batch), signals, references))
        if saved:
            content = {"runs": [asdict(run) for run in measured]}
            write_document(saved, "calibration", CHECKPOINT_VERSION, content)
    return fit_thresholds(runs, conditions, first.guidance, false_alarms)


def measure(call: Call, signals: list[str], references: "References | None") -> list[Measurement]:
    runner = Runner(call)
    with runner.holding_pipeline(), torch.no_grad():
        made, traces = survey_signals(runner, signals)
    copies = [False] * len(made)
    if references is not None:
        matches = references.nearest([each.image for each in made])
        copies = [match.similarity > references.threshold for match in matches]
    return [
        Measurement(
            call.texts(image)["prompt"],
            {name: traces[image][name][0] for name in signals},
            [step.timestep for step in each.trace],
            traces[image]["magnitude"],
            copies[image],
        )
        for image, each in enumerate(made)
    ]


def fit_thresholds(
    runs: list[Measurement],
    conditions: Conditions,
    guidance: tuple[float, float],
    false_alarms: float,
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
            entry = replace(entry, profile=profile)
        entries.append(replace(entry, outliers=outliers))
    return replace(entries[0], others=tuple(entries[1:]))


def _robust_profile(
    runs: list[Measurement], guidance: tuple[float, float], spare: int
) -> tuple[Profile, list[str]]:
    """The profile and its outliers' prompts. A few copies would otherwise set the limit."""
    timesteps, magnitudes = runs[0].timesteps, np.array([run.magnitudes for run in runs])
    profile = fit_profile(timesteps, magnitudes, *guidance)
    evidence = profile.evidence(timesteps, magnitudes)
    whole, opening = evidence[:, -1], evidence[:, rehearsal_steps(len(timesteps)) - 1]
    fence = np.median(whole) + OUTLIER_DEVIATIONS * robust_spread(whole)
    suspects = [index for index in np.argsort(-whole)[:spare] if whole[index] > fence]
    profile = replace(
        profile,
        scores=tuple(sorted(np.delete(whole, suspects).tolist())),
        rehearsal_scores=tuple(sorted(np.delete(opening, suspects).tolist())),
    )
    return profile, [runs[index].prompt for index in suspects]
