"""The terms in which a method is written: it gets a `Case` and yields `Plan`s."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

from ..core.equations import ramp
from ..core.errors import ModelError
from ..core.reports import Candidate, Step
from .probe import Conditioning, Probe

if TYPE_CHECKING:
    from ..io.thresholds import Thresholds

# From this step's timestep and the magnitudes so far to the re-anchoring weight w.
# None turns guidance off for the step. A rule must keep no state.
Rule = Callable[[float, Sequence[float]], float | None]


@dataclass(frozen=True)
class Ramp:
    """Eq. 16 as a rule."""

    start: float
    end: float

    def __call__(self, timestep: float, magnitudes: Sequence[float]) -> float:
        return ramp(magnitudes[-1], self.start, self.end)


@dataclass(frozen=True, eq=False)
class Plan:
    """How to generate one image. What is left out stays as the user gave it.

    `identity` names the conditioning and latent, so that plans can share a generation in a sweep.
    `resolved` is false where the method already knows that the plan is only its best effort.
    """

    applied: str
    conditioning: Conditioning | None = None
    prompt: str | None = None
    rule: Rule | None = None
    latent: Tensor | None = None
    resolved: bool = True
    identity: str | None = None


STOCK = Plan("none")


@dataclass(frozen=True)
class Signal:
    """A first-step score, as a one-element tensor that gradients can flow through."""

    score: Callable[[Probe, Conditioning], Tensor]
    needs: frozenset[str] = frozenset()


class Wording(Protocol):
    """The text side of one image, which the pipeline's adapter provides."""

    @property
    def prompt(self) -> str | None: ...

    def paraphrases(self) -> Iterator[list[tuple[str, Conditioning]]]:
        """Encoded paraphrases, lazily, in the batches in which to score them."""

    def encode(self, text: str) -> Conditioning: ...

    def vocabulary(self) -> list[str]: ...

    def encode_unpadded(self) -> Conditioning:
        """The prompt padded with `!`, with its end-of-text embedding zeroed."""


@dataclass(eq=False)
class Case:
    """One image, as a method sees it."""

    probe: Probe
    wording: Wording
    thresholds: "Thresholds"
    signal: Signal
    signal_name: str
    max_attempts: int
    # Only the opening steps are being run, at the calibrated settings.
    rehearsing: bool = False
    candidates: list[Candidate] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    evidence: float | None = None
    evidence_limit: float | None = None

    def score(self, conditioning: Conditioning) -> float:
        key = (self.signal, conditioning)
        if key not in self.probe.shared:
            self.probe.shared[key] = finite(self.signal.score(self.probe, conditioning).item())
        score: float = self.probe.shared[key]
        return score


# From a run's steps so far, and whether they are all, to a reason for rejecting it or None.
Judge = Callable[[Case, Sequence[Step], bool], str | None]


def first_step(case: Case, trace: Sequence[Step], finished: bool) -> str | None:
    """The paper's trigger. A signal that needs the mask has to wait for the last step."""
    if "mask" in case.signal.needs and case.probe.mask is None:
        return None
    score, flag = case.score(case.probe.prompt), case.thresholds.flag
    return f"first-step signal {score:.3g} is above {flag:.3g}" if score > flag else None


@dataclass(frozen=True)
class Method:
    """`plans` yields remedies for a flagged image, best first, and is read only as needed.

    `detect` judges the unguarded run, at its first and last steps or, where `needs` has "profile",
    at every step. `verify` judges each step of a mitigated run.
    """

    plans: Callable[[Case], Iterator[Plan]]
    detect: Judge = first_step
    verify: Judge | None = None
    needs: frozenset[str] = frozenset()


def finite(value: float) -> float:
    """`NaN > flag` is false, so a broken model would otherwise pass as clean."""
    if not math.isfinite(value):
        raise ModelError(
            f"The denoiser's prediction is {'NaN' if math.isnan(value) else 'infinite'}, so the "
            "image can't be judged. Check the weights and inputs, or use a wider dtype."
        )
    return value
