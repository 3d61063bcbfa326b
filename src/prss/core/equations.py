"""`u`, `p` and `x` are predictions for the empty prompt, the user's prompt and its substitute."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .errors import InputError, ModelError


def finite(value: float) -> float:
    """`NaN > flag` is false, so a broken model would otherwise pass as clean."""
    if not math.isfinite(value):
        raise ModelError(
            f"The denoiser's prediction is {'NaN' if math.isnan(value) else 'infinite'}, so the "
            "image can't be judged. Check the weights and inputs, or use a wider dtype."
        )
    return value


def magnitude(p: Tensor, u: Tensor) -> Tensor:
    """m for each image. In fp32, because a sum of squares overflows in fp16."""
    norms: Tensor = torch.linalg.vector_norm((p.float() - u.float()).flatten(1), dim=1)
    return norms


def masked_magnitude(p: Tensor, u: Tensor, mask: Tensor) -> Tensor:
    """m' for each image, under a bright-ending mask of shape (images, 1, height, width)."""
    return magnitude(p.float() * mask, u.float() * mask) / mask.flatten(1).mean(1)


def ramp(m: float, start: float, end: float) -> float:
    """w of Eq. 16, where s' = 1 + (s - 1) * w."""
    return min(max((m - start) / (end - start), 0.0), 1.0)


def anchor(u: Tensor, p: Tensor, weight: float) -> Tensor:
    """What to put in place of `u` so that plain guidance on `x` gives Eq. 15."""
    return u + weight * (p - u)


def fewest_scores(false_alarms: float) -> int:
    """The smallest sample whose maximum a fresh score exceeds no more often than asked."""
    if not 0 < false_alarms < 1:
        raise InputError(
            f"The false-alarm rate must lie between 0 and 1 (0.01 is 1%), not {false_alarms}."
        )
    return math.ceil(round(1 / false_alarms, 9)) - 1


def conformal_limit(scores: Sequence[float], false_alarms: float) -> float:
    """A limit that one more exchangeable score exceeds with probability at most `false_alarms`."""
    if len(scores) < (needed := fewest_scores(false_alarms)):
        raise InputError(
            f"A false-alarm rate of {false_alarms:g} needs at least {needed} ordinary prompts, "
            f"and there are {len(scores)}. Give more prompts or a higher rate."
        )
    rank = math.ceil(round((len(scores) + 1) * (1 - false_alarms), 9))
    return sorted(scores)[rank - 1]


def rarity(score: float, scores: Sequence[float]) -> float:
    """The lowest false-alarm rate whose `conformal_limit` the score exceeds: its p-value."""
    return (1 + sum(each >= score for each in scores)) / (len(scores) + 1)
