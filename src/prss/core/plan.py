"""How one image's attempt differs from what the user asked for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from .equations import ramp

# From this step's timestep and the magnitudes so far to the re-anchoring weight w.
# None sets the prompt aside for the step. A rule must keep no state.
Rule = Callable[[float, Sequence[float]], float | None]


class Attenuation(NamedTuple):
    """Multiply by `scale` the attention logits of tokens that peak so many `deviations` high."""

    deviations: float
    scale: float


@dataclass(frozen=True, eq=False)
class Conditioning:
    """One encoded prompt. `tokens` is the text encoder's output; the rest is the host's.

    `texts` has the words that it was made from, by argument, where they are known.
    """

    tokens: Tensor
    pooled: Tensor | None = None
    extras: Mapping[str, Tensor | None] = field(default_factory=dict)
    texts: Mapping[str, str] = field(default_factory=dict)
    attenuation: Attenuation | None = None


@dataclass(frozen=True)
class Ramp:
    """Eq. 16 as a rule."""

    start: float
    end: float

    def __call__(self, timestep: float, magnitudes: Sequence[float]) -> float:
        return ramp(magnitudes[-1], self.start, self.end)


@dataclass(frozen=True, eq=False)
class Plan:
    """What is left out stays as the user gave it. A `prompt` with no `conditioning` is encoded.

    `identity` names the conditioning and latent, so that plans can share a generation in a sweep.
    `resolved` is false where the remedy already knows that the plan is only its best effort.
    `strengths` has a share of the user's strength for some LoRAs. `steer` changes each step's x0.
    """

    applied: str
    conditioning: Conditioning | None = None
    prompt: str | None = None
    rule: Rule | None = None
    latent: Tensor | None = None
    resolved: bool = True
    identity: str | None = None
    seed: int | None = None
    strengths: Mapping[str, float] = field(default_factory=dict)
    steer: Callable[[Tensor], Tensor] | None = None
    # Whether each guided step's m is wanted, even where a negative prompt makes it cost a row.
    traced: bool = True

    @property
    def keeps_the_start(self) -> bool:
        """Whether its first step sees the same noise and weights as the stock run's."""
        return self.latent is None and self.seed is None and not self.strengths


STOCK = Plan("none", traced=False)
