"""Turns a calibration's runs into thresholds."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from ...core.conditions import Conditions
from ...core.equations import conformal_limit, fewest_scores
from ...core.errors import ThresholdsError
from ...core.frame import Guidance
from ...core.profile import Array, Profile, fit_profile, rehearsal_steps, robust_spread
from ...core.snapping import Snapping, fit_snapping
from ...core.thresholds import RAMP_RATIO
from ...store.thresholds import Thresholds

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
    outliers = _outliers(whole)
    suspects = outliers[:spare]
    if stuck := len(outliers[spare:]):
        logger.warning(
            "There are too few prompts to leave out all that look memorized: %d stayed in. That "
            "raises the limit, so copies may pass. Calibrate with more prompts.",
            stuck,
        )
    profile = replace(
        profile,
        scores=tuple(sorted(np.delete(whole, suspects).tolist())),
        rehearsal_scores=tuple(sorted(np.delete(opening, suspects).tolist())),
    )
    return profile, [runs[index].prompt for index in suspects]


def _outliers(scores: Array) -> list[int]:
    """The highest first."""
    fence = np.median(scores) + OUTLIER_DEVIATIONS * robust_spread(scores)
    return [index for index in np.argsort(-scores) if scores[index] > fence]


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
    outliers = _outliers(scores)
    kept = np.delete(scores, outliers[: len(runs) - needed])
    glance = _glance(np.array([run.glance for run in runs]), outliers)
    return replace(snapping, scores=tuple(sorted(kept.tolist())), glance=glance)


def _glance(glances: Array, suspects: list[int]) -> Snapping:
    """Copies among its scores would raise the gate, and others would then get no closer look."""
    glance = fit_snapping(glances, False)
    scores = glance.score(glances)
    kept = np.delete(scores, suspects + _outliers(scores))
    return replace(glance, scores=tuple(sorted(kept.tolist())))
