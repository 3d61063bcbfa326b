"""What the guard tells its caller."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from .conditions import Conditions

Status = Literal["clean", "mitigated", "unresolved"]
Verdict = Literal["copy", "close", "new"]


@dataclass(frozen=True)
class Step:
    """`magnitude` is m, of the prompt in use, if it was measured; `scale` is the paper's s'."""

    timestep: float
    magnitude: float | None
    weight: float = 0.0
    scale: float = 1.0
    guided: bool = True


@dataclass(frozen=True)
class Candidate:
    """A paraphrase and its first-step signal."""

    prompt: str
    score: float


@dataclass(frozen=True)
class Discarded:
    """A run that was thrown away, and why."""

    applied: str
    prompt: str | None
    reason: str
    trace: list[Step]


@dataclass(frozen=True)
class Match:
    """The reference image nearest to an output. A `close` one has the same composition."""

    path: str
    similarity: float
    verdict: Verdict


@dataclass(frozen=True)
class Score:
    """What one detector made of the unguarded run. Above `limit`, it flags.

    `rarity` is the lowest false-alarm rate at which it would, if the limit follows from one.
    """

    detector: str
    score: float
    limit: float | None
    rarity: float | None = None


@dataclass(frozen=True)
class Outcome:
    """What the guard would have done with an image that it only observed.

    With `llm_skipped`, enforcing would have asked a language model, and might have ended otherwise.
    """

    status: Status
    applied: str
    prompt_used: str | None
    seed_used: int | None
    lora_shares: dict[str, float]
    llm_skipped: bool = False


@dataclass(frozen=True)
class Report:
    """What was measured and done for one image. docs/reference/guard.md describes each field."""

    prompt: str | None
    status: Status
    flagged: bool
    method: str
    signal: str
    magnitude: float | None
    flag: float | None
    applied: str
    prompt_used: str | None
    trace: list[Step]
    evidence: float | None = None
    evidence_limit: float | None = None
    candidates: list[Candidate] = field(default_factory=list)
    rejected: list[Discarded] = field(default_factory=list)
    nearest: Match | None = None
    notes: list[str] = field(default_factory=list)
    seed_used: int | None = None
    reason: str | None = None
    blacked_out: bool = False
    scores: list[Score] = field(default_factory=list)
    lora_shares: dict[str, float] = field(default_factory=dict)
    paraphraser_error: str | None = None
    flagged_by: str | None = None
    matched: Match | None = None
    prompt_unread: str | None = None
    observed: bool = False
    would_have: Outcome | None = None
    changes: list[str] = field(default_factory=list)
    failure: str | None = None

    @property
    def may_be_a_copy(self) -> bool:
        """A black image is unresolved too, but it shows nothing."""
        return self.status == "unresolved" and not self.blacked_out

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Result:
    """The stock pipeline's output, and a report for each image."""

    images: Any
    reports: list[Report]
    nsfw_content_detected: list[bool] | None = None
    _has_safety_flags: bool = field(default=True, repr=False)
    _conditions: Conditions | None = field(default=None, repr=False)

    def __iter__(self) -> Iterator[Any]:
        """Unpack like the tuple that the stock pipeline gives for `return_dict=False`."""
        yield self.images
        if self._has_safety_flags:
            yield self.nsfw_content_detected

    def __getitem__(self, key: int | str) -> Any:
        return getattr(self, key) if isinstance(key, str) else tuple(self)[key]
