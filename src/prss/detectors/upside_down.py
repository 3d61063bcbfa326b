"""A model restores a memorized picture far better than the same picture upside down.

It compares the model with itself, so it needs no base model and no prompt. Few trainers turn
their pictures over, while many mirror and crop them.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.attempt import Attempt, Reading
from ..core.calibration import Array
from ..core.conditions import Conditions
from ..core.latents import MIRRORED, UPSIDE_DOWN, packed_like, planes
from .restoration import (
    LOST,
    TINY,
    Picture,
    RestorationStats,
    RestoringDetector,
    cells,
    residuals,
)

# A picture is known if it gains so many deviations more than mirror images do, and so many times
# as much, since deviations shrink as pictures grow.
KNOWN_DEVIATIONS, TIMES_BETTER = 3.0, 1.5
# Where this share of a calibration's pictures is known, none of them can be taken for ordinary.
MOSTLY_KNOWN = 0.25
# A sound LoRA is surer of its pictures too, by knowing their subject: by up to so many deviations.
LORA_ALLOWANCE = 2.5
# Of an ordinary restoration's error. A spread far below that, as on a plain ground, says little.
FLOOR = 0.3
UNMEASURED = -np.inf


def _both_ways(
    pictures: Sequence[Picture], level: float, off: Collection[str], signs: Sequence[int]
) -> list[tuple[Tensor, Tensor]]:
    """The residuals as it lies, and turned over."""
    turned = [x._replace(axes=tuple({*x.axes} ^ {*UPSIDE_DOWN})) for x in pictures]
    found = residuals([*pictures, *turned], level, off, signs)
    return list(zip(found, found[len(pictures) :], strict=False))


def _toning(residual: Tensor, picture: Picture) -> Tensor:
    """Its part that only changes colour and contrast, which high guidance exaggerates in a copy."""
    own = planes(picture.latent, picture.attempt.request.conditions)
    own = own - own.mean((2, 3), keepdim=True)
    contrast = (residual * own).sum() / (own.square().sum() + TINY)
    return residual.mean((2, 3), keepdim=True) + contrast * own


def _toned_down(pictures: Sequence[Picture], level: float) -> list[Picture]:
    """With the colour and contrast that the model gives each, when it is shown with no noise."""
    return [
        x._replace(latent=x.latent + packed_like(_toning(residual, x), x.latent))
        for x, residual in zip(pictures, residuals(pictures, level, (), [0]), strict=True)
    ]


def _shape_gains(pictures: Sequence[Picture], levels: Mapping[str, Any]) -> list[list[float]]:
    """The log of how many times smaller the error is upright, from heavy noise, with no LoRA."""
    gains, off = [], pictures[0].attempt.request.adapters
    for picture, pair in zip(
        pictures, _both_ways(pictures, levels["heavy"], off, [1]), strict=True
    ):
        upright, turned = (cells(x - _toning(x, picture)).sqrt().sum() for x in pair)
        gains.append([2 * (turned / upright).log().item()])
    return gains


def spread_gains(
    pictures: Sequence[Picture], levels: Mapping[str, Any], off: Collection[str] = ()
) -> list[list[float]]:
    """The same for the spread between two restorations from light noise: in all, and by cell."""
    floor, gains = FLOOR * LOST["light"] * levels["variance"], []
    for pair in _both_ways(_toned_down(pictures, levels["middle"]), levels["light"], off, (1, -1)):
        upright, turned = (cells(x.diff(dim=0)) for x in pair)
        by_cell = ((turned + floor) / (upright + floor)).log().mean()
        gains.append([(turned.sum() / upright.sum()).log().item(), by_cell.item()])
    return gains


class UpsideDown(RestoringDetector):
    """Judges the calibrated model, by the gain in shape, or in spread if the picture is blurred.

    A measure is the gain in shape and the two in spread, with `UNMEASURED` for what was left out.
    """

    name = "upside down"

    def needed(self, now: Conditions) -> bool:
        """Nothing else sees what a model with no prompt copies."""
        return not now.prompted

    def applies(self, attempt: Attempt) -> bool:
        """A sound LoRA's pictures may gain in shape, so only a model that copies is asked then."""
        copies = "copies" in attempt.limits.detectors[self.key].state
        return attempt.output is not None and (copies or not attempt.request.adapters)

    def measure_pictures(self, pictures: Sequence[Picture]) -> Sequence[Sequence[float]]:
        levels = self.settings(lead := pictures[0].attempt)
        if self._is_blurred(lead):
            return [[UNMEASURED, *gains] for gains in spread_gains(pictures, levels)]
        return [[*gain, UNMEASURED, UNMEASURED] for gain in _shape_gains(pictures, levels)]

    def _is_blurred(self, attempt: Attempt) -> bool:
        """Far fewer steps draw the model's mean picture, which it restores well only upright."""
        then, state = attempt.limits.conditions, attempt.limits.detectors[self.key].state
        hurried = then is not None and 4 * attempt.request.conditions.steps <= then.steps
        return hurried and "copies" not in state

    def measure_ordinary(self, attempts: Sequence[Attempt]) -> Sequence[Tensor | None]:
        """A model that copies would make copies ordinary, so each picture has two controls.

        The rows are the picture, its mirror image, and that with the shape of the split picture.
        """
        own = [Picture(x, x.latent, x.first.prompt) for x in attempts if x.latent is not None]
        if len(own) < len(attempts):
            return [None] * len(attempts)
        levels = self.settings(attempts[0])
        pictures = [x._replace(axes=axes) for x in own for axes in ((), MIRRORED)]
        both = [torch.tensor(gains(pictures, levels)) for gains in (_shape_gains, spread_gains)]
        rows = torch.cat(both, 1).unflatten(0, (-1, 2))[:, [0, 1, 1]]
        rows[:, 2, :1] = torch.tensor(_shape_gains(list(map(_split, own)), levels))
        return list(rows)

    def fit(self, ordinary: Sequence[Tensor]) -> Any:
        runs = torch.stack(list(ordinary)).numpy()
        mirrored = RestorationStats.of(runs[:, 1])
        state: dict[str, Any] = {"mirrored": asdict(mirrored)}
        if np.mean([_is_known(run, state) for run in runs]) > MOSTLY_KNOWN:
            state["copies"] = True
        usual = np.array([_uncopied(run, state) for run in runs])
        return state | {"usual": asdict(RestorationStats.of(usual))}

    def score(self, measured: Tensor, state: Any) -> float:
        own = RestorationStats(**state["usual"]).standardise(measured.numpy())
        return float(max(own[:, 0].max(), own[:, 1:].min(1).max() - LORA_ALLOWANCE))

    def score_ordinary(self, measured: Tensor, state: Any) -> float:
        """The higher of the two ways, so that one limit holds for both."""
        row = _uncopied(measured.numpy(), state)
        shape, *spreads = RestorationStats(**state["usual"]).standardise(row)
        return float(shape if "copies" in state else max(shape, min(spreads)))

    def explain(self, attempt: Attempt, reading: Reading) -> str:
        return f"the model knew the picture better than it does upside down, with {reading.excess}"


def _split(picture: Picture) -> Picture:
    """With its left and right halves swapped. A mirror leaves a symmetric copy as it was."""
    own = planes(picture.latent, picture.attempt.request.conditions)
    return picture._replace(latent=packed_like(own.roll(own.shape[-1] // 2, -1), picture.latent))


def _is_known(run: Array, state: Any) -> bool:
    centre, spread = (state["mirrored"][name][0] for name in ("centre", "spread"))
    return bool(run[0, 0] - centre > max(KNOWN_DEVIATIONS * spread, np.log(TIMES_BETTER)))


def _uncopied(run: Array, state: Any) -> Array:
    """The picture's own measures, or those of the control that stands in for it."""
    return np.asarray(run[2 if "copies" in state else int(_is_known(run, state))])


DEFAULT = UpsideDown()
