"""One step of one attempt."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .equations import finite, magnitude
from .plan import Conditioning
from .reports import Step

# Text, or text that is already encoded. "" is the model's empty prompt.
Prompt = str | Conditioning


class Guidance(NamedTuple):
    """`true_scale` is for models whose `scale` is an input, and is 1 while they make one row."""

    scale: float
    rescale: float = 0.0
    true_scale: float = 1.0


@dataclass(eq=False)
class Frame:
    """`prompt` is the user's, and `used` is what this attempt follows.

    `denoise(prompts, latent, timestep)` gives a row for each prompt; None stands for the frame's
    own. `guidance` is None at a step that has lost the negative row with which the run began.
    `reprompted` says that a callback has put other text in the prompt's place.
    `x0` is the finished latent as the guided prediction has it, where the host can tell.
    `mask` is the bright-ending mask, which a first frame gets when its unguarded run ends.
    """

    timesteps: Sequence[float]
    before: Sequence[Step]
    step: Step
    latent: Tensor
    prompt: Conditioning
    used: Conditioning
    denoise: Callable[[Sequence[Prompt], Tensor | None, float | None], Tensor]
    encode: Callable[[str], Conditioning]
    guidance: Guidance | None = None
    reprompted: bool = False
    mask: Tensor | None = None
    x0: Tensor | None = None
    predictions: dict[tuple[Prompt, float | None], Tensor] = field(default_factory=dict)
    # Each point of a descent, its loss and its evaluations. A sweep's methods share them.
    descents: dict[Hashable, list[tuple[Any, float, set[Hashable]]]] = field(default_factory=dict)
    # A key for each denoiser row that was wanted of it, even if another method had paid for that.
    asked: set[Hashable] = field(default_factory=set)

    @property
    def is_first(self) -> bool:
        return not self.before

    @property
    def is_last(self) -> bool:
        return len(self.before) + 1 == len(self.timesteps)

    def predict(self, prompt: Prompt, timestep: float | None = None) -> Tensor:
        """One row of the denoiser, on this frame's latent."""
        if isinstance(prompt, Conditioning) and prompt.tokens.requires_grad:
            return self.denoise([prompt], None, timestep)
        self.prefetch([prompt], timestep)
        return self.predictions[prompt, timestep]

    @torch.no_grad()
    def prefetch(self, prompts: Sequence[Prompt], timestep: float | None = None) -> None:
        """Compute in one batch what `predict` will be asked for."""
        self.asked.update((each, timestep) for each in prompts)
        if missing := [each for each in prompts if (each, timestep) not in self.predictions]:
            rows = self.denoise(missing, None, timestep).split(1)
            self.predictions.update(zip(((x, timestep) for x in missing), rows, strict=True))

    def measure(self) -> list[Step]:
        """The run so far, with this step's m, which may cost an empty row."""
        self.asked.add(("", None))
        if self.step.magnitude is None:
            value = finite(magnitude(self.predict(self.used), self.predict("")).item())
            self.step = replace(self.step, magnitude=value)
        return [*self.before, self.step]

    @property
    def trace(self) -> list[Step]:
        """The same, with this step's m only if it is free."""
        return self.measure() if ("", None) in self.predictions else [*self.before, self.step]


@dataclass(frozen=True)
class Signal:
    """A first-step score, as a one-element tensor that gradients can flow through.

    It is `masked` if it reads the frame's mask. `lacking` names what a host would need to give it.
    """

    name: str
    score: Callable[[Frame, Prompt], Tensor]
    masked: bool = False
    needs_text: bool = False
    lacking: Callable[[Any], str | None] = lambda host: None
