"""Which rows of a step's calls hold the prompts, and which the negative branch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...core.errors import UnsupportedError
from ...core.plan import Conditioning
from .calls import Call


class Branch(NamedTuple):
    """A row for each image, from row `start` of a call."""

    call: Call
    start: int

    def conditioning(self, image: int) -> Conditioning:
        return self.call.conditioning(self.start + image)


@dataclass(frozen=True)
class Layout:
    """A step makes one branch or two, and two come in one doubled batch or in two calls.

    `prompt_second_call` is for a pipeline whose negative branch has a call of its own, first.
    """

    images: int
    prompt_first: bool
    prompt_second_call: bool = False

    def branches(self, call: Call) -> list[Branch]:
        return [Branch(call, start) for start in range(0, call.rows, self.images)]

    def roles(self, calls: Sequence[Call]) -> dict[bool, Branch]:
        """The step's branches so far, by whether they hold the prompts."""
        found = [branch for call in calls for branch in self.branches(call)]
        if len(found) > 2 or any(call.rows % self.images for call in calls):
            raise UnsupportedError(
                f"A step gave the denoiser {sum(call.rows for call in calls)} rows for "
                f"{self.images} images. That is more than a prompt and a negative branch, so the "
                "run can't be guarded."
            )
        alone = len(found) == 1 and not self.prompt_second_call
        first = alone or self.prompt_first
        return dict(zip((first, not first), found, strict=False))
