"""How a model restores a picture from noise, place by place, and how much noise that takes.

This asks nothing about how the picture was made, so it holds for any sampler and guidance.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from ..core.attempt import Attempt
from ..core.calibration import Array, robust_spread
from ..core.detector import Detector
from ..core.errors import ThresholdsError
from ..core.frame import Prompt
from ..core.host import Output, Request, Restoring
from ..core.latents import GRID, UPSIDE_DOWN, flipped, planes
from ..core.plan import Conditioning
from ..core.randomness import seed_for, seeded

# A noise level is named by the share of a picture's variance that the model can't restore from it.
# So it hides as much at any size: from a picture's texture to all but its layout.
LOST = {"light": 0.05, "middle": 0.3, "heavy": 0.65}
# So many times the heavy noise leaves next to nothing of a picture.
BLANK = 4
# The amounts of noise, over a picture's weight of 1, at which that share is probed.
SIGMAS = 2.0 ** np.arange(-4, 7)
TINY = 1e-12


class Picture(NamedTuple):
    """A latent that an attempt came to, the prompt to restore it by, and the axes to flip it on."""

    attempt: Attempt
    latent: Tensor
    prompt: Prompt
    axes: tuple[int, ...] = ()


def as_calibrated(attempt: Attempt) -> Request:
    """The request, under the calibrated guidance scale if the denoiser reads one."""
    request, then = attempt.request, attempt.thresholds and attempt.thresholds.conditions
    if not then or then.embedded_guidance in (None, request.conditions.embedded_guidance):
        return request
    guidance = request.guidance._replace(scale=float(then.embedded_guidance or 0))
    if guidance not in request.rehearsals:
        request.rehearsals[guidance] = attempt.host.rehearsal(request, guidance)
    return request.rehearsals[guidance]


def residuals(
    pictures: Sequence[Picture],
    level: float,
    off: Collection[str] = (),
    signs: Sequence[int] = (1, -1),
) -> list[Tensor]:
    """For each picture and each sign of one noise, its restoration less itself, as upright planes.

    `level` is the noise's share of the mix. The LoRAs are as the user set them, but for those that
    are `off`. Each sign is a model evaluation, which the attempt remembers.
    """

    def key(picture: Picture, sign: int) -> Any:
        return *picture[1:], sign, level, frozenset(off)

    wanted = [(picture, sign) for picture in pictures for sign in signs]
    if missing := [x for x in wanted if key(*x) not in x[0].attempt.restorations]:
        attempt, like, *_ = pictures[0]
        size, (generator,) = attempt.request.conditions, seeded([seed_for("restoration", level)])
        noise = torch.randn(like.shape, generator=generator).to(like)
        rows = [
            Restoring(
                x.attempt.image, flipped(x.latent, x.axes, size), x.prompt, sign * noise, x.axes
            )
            for x, sign in missing
        ]
        restored = attempt.host.restore(as_calibrated(attempt), rows, level, off).split(1)
        for (picture, sign), row in zip(missing, restored, strict=True):
            residual = flipped(row, picture.axes, size) - picture.latent
            picture.attempt.restorations[key(picture, sign)] = planes(residual, size)
            picture.attempt.first.asked.add(object())
    return [torch.cat([x.attempt.restorations[key(x, sign)] for sign in signs]) for x in pictures]


def cells(differences: Tensor) -> Tensor:
    """Their mean square in each cell of the grid."""
    return adaptive_avg_pool2d(differences.square().mean((0, 1))[None].cpu(), GRID)[0] + TINY


def _keys(attempt: Attempt, output: Output) -> Iterable[Conditioning]:
    """What the run followed, which a callback can change, and for an edit the user's prompt too.

    A copy that came in with an edit's picture outlives the words that showed it to be one.
    """
    asked = [] if attempt.host.starts_from_noise or not attempt.is_retry else [attempt.first.prompt]
    return dict.fromkeys([*output.prompts, *asked])


class RestoringDetector(Detector):
    """Its settings are the noise levels of `LOST`, and the `variance` of an ordinary picture."""

    def probe(self, attempts: Sequence[Attempt]) -> Sequence[Tensor | None]:
        """Upside down and with no prompt, a picture is new even to a model that only copies."""
        drawn = [Picture(x, x.latent, "") for x in attempts if x.latent is not None]
        return variances(drawn) if len(drawn) == len(attempts) else [None] * len(attempts)

    def choose(self, probed: Sequence[Tensor]) -> Mapping[str, Any]:
        variance, *errors = torch.stack(list(probed)).mean(0).tolist()
        lost = np.maximum.accumulate(np.log(np.array(errors) / variance))
        sigmas = np.exp(np.interp(np.log(list(LOST.values())), lost, np.log(SIGMAS)))
        named = dict(zip(LOST, sigmas.tolist(), strict=True))
        named["blank"] = BLANK * named["heavy"]
        levels = {name: round(sigma / (1 + sigma), 3) for name, sigma in named.items()}
        return levels | {"variance": variance}

    def measure_pictures(self, pictures: Sequence[Picture]) -> Sequence[Sequence[float]]:
        """A few numbers for each."""
        raise NotImplementedError

    def measure_all(self, attempts: Sequence[Attempt]) -> Sequence[Tensor | None]:
        """A row for each prompt that may be the picture's key."""
        pictures = [
            Picture(attempt, output.latent, prompt)
            for attempt in attempts
            if (output := attempt.output) and output.latent is not None
            for prompt in _keys(attempt, output)
        ]
        rows: dict[Attempt, list[Sequence[float]]] = {}
        found = self.measure_pictures(pictures) if pictures else []
        for picture, row in zip(pictures, found, strict=True):
            rows.setdefault(picture.attempt, []).append(row)
        return [torch.tensor(rows[x], dtype=torch.float64) if x in rows else None for x in attempts]

    def fit(self, ordinary: Sequence[Tensor]) -> Any:
        return asdict(RestorationStats.of(np.array([each[0].tolist() for each in ordinary])))

    def score(self, measured: Tensor, state: Any) -> float:
        return float(RestorationStats(**state).score(measured.numpy()).max())


def variances(pictures: Sequence[Picture]) -> list[Tensor]:
    """Of each about its mean colour, and of its restoration's error at each of `SIGMAS`."""
    request = pictures[0].attempt.request
    turned = [x._replace(prompt="", axes=UPSIDE_DOWN) for x in pictures]
    upright = (planes(x.latent, request.conditions) for x in pictures)
    spreads = [x - x.mean((2, 3), keepdim=True) for x in upright]
    errors = [residuals(turned, x / (1 + x), request.adapters, [1]) for x in SIGMAS.tolist()]
    return [
        torch.stack([x.square().mean().cpu() for x in own]) + TINY
        for own in zip(spreads, *errors, strict=True)
    ]


@dataclass(frozen=True)
class RestorationStats:
    """Each measure's ordinary centre and spread, and the spread of their standardised median."""

    centre: Sequence[float]
    spread: Sequence[float]
    median_spread: float = 1.0

    def __post_init__(self) -> None:
        if len(self.centre) != len(self.spread) or min(*self.spread, self.median_spread) <= 0:
            raise ThresholdsError("Each of the pictures' measures needs a positive spread.")

    @classmethod
    def of(cls, measures: Array) -> "RestorationStats":
        """From ordinary pictures, one a row."""
        plain = cls(np.median(measures, axis=0).tolist(), robust_spread(measures).tolist())
        return cls(plain.centre, plain.spread, float(robust_spread(plain.score(measures))))

    def standardise(self, measures: ArrayLike) -> Array:
        return np.asarray((np.asarray(measures) - self.centre) / self.spread)

    def score(self, measures: ArrayLike) -> Array:
        """In standard deviations, for each row of measures.

        Each can be high with no copy, as for a blurred picture, so one alone counts for nothing.
        """
        return np.asarray(np.median(self.standardise(measures), axis=-1) / self.median_spread)
