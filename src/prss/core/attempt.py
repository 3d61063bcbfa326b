"""What detectors and remedies get to see: one try at one image, and the tries before it."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from PIL.Image import Image
from torch import Tensor

from .equations import finite
from .errors import ParaphraseError
from .frame import Frame, Signal
from .host import Host, Output, Request
from .plan import STOCK, Conditioning, Plan, Rule
from .reports import Candidate, Match, Step
from .thresholds import Limits

# A retry that only had to meet the first limit would pass by luck, so it is held to this rate.
RETRY_RATE = 0.05


@dataclass(frozen=True)
class Reading:
    """A detector's score for an attempt. Above the limit, the attempt is rejected.

    The loop takes the limit from the calibration named `among`, unless `limit` is higher. One that
    is not calibrated gives its own `limit`, and any stricter `retry_limit`. A `trace` is of a run
    that the detector made for itself. `rarity` is the lowest false-alarm rate that would object.
    """

    score: float
    among: str | None = None
    limit: float | None = None
    retry_limit: float | None = None
    rarity: float | None = None
    trace: list[Step] | None = None
    match: Match | None = None

    @property
    def objects(self) -> bool:
        return self.limit is not None and self.score > self.limit

    @property
    def excess(self) -> str:
        return f"a score of {self.score:.3g}, above the limit of {self.limit:.3g}"


class ReferenceSet(Protocol):
    """Pictures that must not be reproduced."""

    threshold: float
    close_threshold: float
    paths: list[Any]

    def nearest(self, images: Sequence[Image]) -> list[Match]: ...


@dataclass(frozen=True, eq=False)
class Attempt:
    """One plan for image number `image` of a request, at a step (`frame`) or finished (`output`).

    `budget` names the calibrations that share the false-alarm rate. `readings` has each detector's
    latest for this plan. While `observing`, nothing is rejected. Model calls are paid for once.
    """

    host: Host
    request: Request
    image: int
    thresholds: Limits | None
    signal: Signal
    references: ReferenceSet | None = None
    budget: tuple[str, ...] = ()
    retry_rate: float = RETRY_RATE
    observing: bool = False
    plan: Plan = STOCK
    rejected: tuple["Rejection", ...] = ()
    can_retry: bool = True
    frame: Frame | None = None
    output: Output | None = None
    readings: Mapping[str, Reading] = field(default_factory=dict)
    restorations: dict[Hashable, Tensor] = field(default_factory=dict, repr=False)
    _scores: dict[Conditioning, float] = field(default_factory=dict, repr=False)

    @property
    def first(self) -> Frame:
        """The first step of the run as the user asked for it."""
        return self.request.first[self.image]

    @property
    def prompt(self) -> str | None:
        return self.request.texts[self.image].get("prompt")

    @property
    def prompt_used(self) -> str | None:
        return self.prompt if self.plan.prompt is None else self.plan.prompt

    @property
    def is_retry(self) -> bool:
        return self.plan is not STOCK

    @property
    def latent(self) -> Tensor | None:
        """The finished latent, or what the step predicts of it, where the host can tell."""
        return self.output.latent if self.output else (self.frame or self.first).x0

    @property
    def trace(self) -> list[Step]:
        return self.output.trace if self.output else (self.frame or self.first).trace

    @property
    def picture(self) -> Image | None:
        """The finished picture. None before that, and where it can't be decoded."""
        return self.host.pictures(self.request, [self.output])[0] if self.output else None

    @property
    def limits(self) -> Limits:
        assert self.thresholds is not None
        return self.thresholds

    def limit(self, name: str) -> float:
        """Of the calibration of that name, for this attempt."""
        return self.limits.limit(name, self.budget, self.retry_rate * self.is_retry)

    def score(self, conditioning: Conditioning | None = None) -> float:
        """The first-step signal of a substitute, or of the user's prompt."""
        if (text := conditioning or self.first.prompt) not in self._scores:
            self._scores[text] = finite(self.signal.score(self.first, text).item())
        return self._scores[text]

    def anchoring(self, rule: Rule) -> Rule | None:
        """With no negative row, s is 1, and Eq. 15 has nothing to push with."""
        return rule if self.request.guided else None


@dataclass(frozen=True)
class Rejection:
    """`latent` is what the attempt had come to after so many `steps`."""

    plan: Plan
    detector: str
    reading: Reading
    latent: Tensor | None
    steps: int


@dataclass(eq=False)
class History:
    """One image's rejections, which grow while a remedy is being read. The last is the present one.

    No remedy may lose the words in `keep`. What a remedy adds to `notes` and `candidates` goes
    into the report.
    """

    max_attempts: int
    source: Iterable[list[tuple[str, Conditioning]]]
    keep: Sequence[str] = field(default=(), kw_only=True)
    rejected: list[Rejection] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    candidates: list[Candidate] = field(default_factory=list)
    paraphraser_error: str | None = None

    @property
    def retries(self) -> int:
        """How many remedies have been tried."""
        return len(self.rejected) - 1

    def paraphrases(self) -> Iterator[list[tuple[str, Conditioning]]]:
        """In batches, each with its encoding. The report has any error that ends them."""
        try:
            yield from self.source
        except ParaphraseError as error:
            self.paraphraser_error = str(error)
            raise


# What else can we try? Plans for a flagged image, best first, read only as far as needed.
Remedy = Callable[[Attempt, History], Iterable[Plan]]
