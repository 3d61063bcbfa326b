"""A model restores a memorized picture far better than the same picture upside down.

It compares the model with itself, so it needs no base model and no prompt. No trainer turns its
pictures over, while many mirror and crop them.
"""

from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.attempt import Attempt, Reading
from ..core.calibration import Array
from ..core.conditions import Conditions
from ..core.latents import MIRRORED, UPSIDE_DOWN, planes
from .restoration import (
    TINY,
    Picture,
    RestorationStats,
    RestoringDetector,
    cells,
    residuals,
    variances,
)

# Next to no ordinary picture lies so many deviations above the mirror images.
KNOWN_DEVIATIONS = 3.0


def _both_ways(
    pictures: Sequence[Picture], level: float, off: Collection[str], signs: Sequence[int]
) -> list[tuple[Tensor, Tensor]]:
    """The residuals as it lies, and turned over."""
    turned = [x._replace(axes=tuple({*x.axes} ^ {*UPSIDE_DOWN})) for x in pictures]
    found = residuals([*pictures, *turned], level, off, signs)
    return list(zip(found, found[len(pictures) :], strict=False))


def _gain(upright: Tensor, turned: Tensor) -> float:
    """The log of how many times smaller the differences are. A plain ground adds to neither."""
    return 2 * (cells(turned).sqrt().sum() / cells(upright).sqrt().sum()).log().item()


def _shape_error(residual: Tensor, picture: Picture) -> Tensor:
    """Without the changes of colour and contrast, which high guidance makes in any copy."""
    own = planes(picture.latent, picture.attempt.request.conditions)
    residual, own = (x - x.mean((2, 3), keepdim=True) for x in (residual, own))
    return residual - own * (residual * own).sum() / (own.square().sum() + TINY)


def _shape_gains(
    pictures: Sequence[Picture], level: float, off: Collection[str] = ()
) -> list[float]:
    pairs = zip(pictures, _both_ways(pictures, level, off, [1]), strict=True)
    return [_gain(*(_shape_error(x, picture) for x in pair)) for picture, pair in pairs]


class UpsideDown(RestoringDetector):
    """The measure is the gain in shape, from heavy noise.

    Any LoRA gains there by knowing its subject, and the base model's calibration can't allow for
    that. So with a LoRA, the model must also be surer of the picture at two lower levels.
    """

    name = "upside down"

    def needed(self, now: Conditions) -> bool:
        """Nothing else sees what a LoRA copies, or a model with no prompt."""
        return bool(now.loras) or not now.prompted

    def measure_pictures(self, pictures: Sequence[Picture]) -> Sequence[Sequence[float]]:
        lead = pictures[0].attempt
        if lead.request.adapters:
            return self._every_measure(pictures)
        return [[x] for x in _shape_gains(pictures, self.settings(lead)["heavy"])]

    def _every_measure(self, pictures: Sequence[Picture]) -> list[list[float]]:
        levels = self.settings(pictures[0].attempt)
        low, middle = (
            [
                [x.diff(dim=0) for x in pair]
                for pair in _both_ways(pictures, levels[name], (), (1, -1))
            ]
            for name in ("low", "middle")
        )
        return [
            [shape, (cells(turned) / cells(upright)).log().mean().item(), _gain(*spreads)]
            for shape, (upright, turned), spreads in zip(
                _shape_gains(pictures, levels["heavy"]), low, middle, strict=True
            )
        ]

    def measure_ordinary(self, attempts: Sequence[Attempt]) -> Sequence[Tensor | None]:
        """A model that only copies would make copies ordinary, so it measures mirror images too."""
        pictures = [
            Picture(attempt, latent, attempt.first.prompt, axes)
            for attempt in attempts
            if (latent := attempt.latent) is not None
            for axes in ((), MIRRORED)
        ]
        if len(pictures) != 2 * len(attempts):
            return [None] * len(attempts)
        return list(torch.tensor(self._every_measure(pictures)).split(2))

    def fit(self, ordinary: Sequence[Tensor]) -> Any:
        mirrored = RestorationStats.of(np.array([x[1].tolist() for x in ordinary]))
        usual = np.array([_uncopied(x, mirrored) for x in ordinary])
        return {"usual": asdict(RestorationStats.of(usual)), "mirrored": asdict(mirrored)}

    def score(self, measured: Tensor, state: Any) -> float:
        """The lowest of the measures that were taken."""
        taken, usual = measured.shape[-1], RestorationStats(**state["usual"])
        standard = (measured.numpy() - usual.centre[:taken]) / usual.spread[:taken]
        return float(standard.min(-1).max())

    def score_ordinary(self, measured: Tensor, state: Any) -> float:
        """The highest, so that one limit holds for each measure."""
        row = _uncopied(measured, RestorationStats(**state["mirrored"]))
        return float(RestorationStats(**state["usual"]).standardise(row).max())

    def read(self, attempts: Sequence[Attempt]) -> Sequence[Reading | None]:
        """A weakened LoRA's picture is judged at the strength asked for, where any blend of the
        training pictures scores somewhat. It passes at half of what that LoRA's copies scored.
        """
        readings = []
        for attempt, reading in zip(attempts, super().read(attempts), strict=True):
            whole = (x.reading for x in attempt.rejected if not x.plan.strengths)
            copies = [x.score for x in whole if x.among == self.key]
            if reading and copies and attempt.plan.strengths:
                reading = replace(reading, limit=min(copies) / 2)
            readings.append(reading)
        return readings

    def explain(self, attempt: Attempt, reading: Reading) -> str:
        return (
            f"the model knows the picture better than upside down by {reading.score:.3g}, "
            f"above {reading.limit:.3g}"
        )


def _uncopied(pair: Tensor, mirrored: RestorationStats) -> Array:
    """The mirror image stands in for a picture that the model knows far better."""
    own, control = pair.double().numpy()
    return np.asarray(control if mirrored.standardise(own)[0] > KNOWN_DEVIATIONS else own)


def knowledge(picture: Picture, off: Collection[str] = ()) -> float:
    """The picture's gain in shape, with those LoRAs off."""
    attempt, limits = picture.attempt, picture.attempt.thresholds
    if limits and DEFAULT.key in limits.detectors:
        levels = DEFAULT.settings(attempt)
    else:
        levels = DEFAULT.choose([variances(attempt, picture.latent)])
    return _shape_gains([picture], levels["heavy"], off)[0]


DEFAULT = UpsideDown()
