"""A copy snaps back: its prompt restores it from noise far better than the empty prompt does."""

from collections.abc import Iterator, Sequence
from math import inf

from torch import Tensor

from ..core.attempt import Attempt, Reading
from ..core.latents import GRID, nearby
from .restoration import Picture, RestoringDetector, cells, residuals

# A template is copied in part, so only the places that fit best count.
BEST_CELLS = round(0.3 * GRID**2)


def _both(
    pictures: Sequence[Picture], level: float, signs: Sequence[int]
) -> Iterator[tuple[Tensor, Tensor]]:
    """By the prompt and by none. Every LoRA is off, so the base model's calibration holds."""
    both = [*pictures, *(picture._replace(prompt="") for picture in pictures)]
    found = residuals(both, level, pictures[0].attempt.request.adapters, signs)
    return zip(found, found[len(pictures) :], strict=False)


def _gain(ours: Tensor, theirs: Tensor) -> float:
    """The log of how many times smaller our differences are, where they are smallest."""
    ratios = nearby((cells(theirs) / cells(ours)).log()[None])
    return ratios.flatten().topk(BEST_CELLS).values.mean().item()


def _drew(picture: Picture) -> bool:
    """Whether the run followed this prompt.

    If not, the gain in spread is left out: a memorized prompt has a high one on any picture.
    """
    return not (output := picture.attempt.output) or picture.prompt in output.prompts


def glances(pictures: Sequence[Picture], level: float) -> list[list[float]]:
    """From two evaluations: the gain in error, and how much the prompt changes."""
    return [
        [_gain(p, u), cells(p - u).log().flatten().topk(GRID**2 // 2).values.mean().item()]
        for p, u in _both(pictures, level, [1])
    ]


class SnapBackPrefilter(RestoringDetector):
    name = "glance"

    def measure_pictures(self, pictures: Sequence[Picture]) -> Sequence[Sequence[float]]:
        return glances(pictures, self.settings(pictures[0].attempt)["light"])


class SnapBack(RestoringDetector):
    name = "picture"
    needs_prompt = True
    prefilter = SnapBackPrefilter()

    def measure_pictures(self, pictures: Sequence[Picture]) -> Sequence[Sequence[float]]:
        """The gains in error and in spread, at each of two levels."""
        levels = self.settings(pictures[0].attempt)
        light, heavy = (
            [
                [_gain(p, u), _gain(p.diff(dim=0), u.diff(dim=0)) if _drew(picture) else instead]
                for picture, (p, u) in zip(
                    pictures, _both(pictures, levels[name], (1, -1)), strict=True
                )
            ]
            # One at each end leaves the median to the gains in error.
            for name, instead in (("light", -inf), ("heavy", inf))
        )
        return [one + other for one, other in zip(light, heavy, strict=True)]

    def explain(self, attempt: Attempt, reading: Reading) -> str:
        return f"the prompt restored the picture from noise too well, with {reading.excess}"


DEFAULT = SnapBack()
