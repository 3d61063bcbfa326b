"""One image's way from its first plan to the one that is kept, and who has a say in it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from PIL.Image import Image
from torch import Tensor

from .equations import finite, rarity
from .errors import ParaphraseError
from .frame import Frame, Signal
from .host import Host, Output, Request
from .plan import STOCK, Conditioning, Plan, Rule
from .reports import Attempt, Candidate, Match, Report, Score, Status, Step
from .thresholds import Limits

# The name of the reading that a report gives as its `evidence`.
EVIDENCE = "evidence"


@dataclass(frozen=True)
class Reading:
    """A detector's word on an attempt. It objects, with its `reason`, to a score above the limit.

    A reading with a `trace` comes from a run of the detector's own, and is final.
    `adapter` names the LoRA that it holds to be at fault, and `among` has the ordinary scores
    that the limit was taken from.
    """

    score: float
    limit: float | None
    reason: str
    trace: list[Step] | None = None
    match: Match | None = None
    adapter: str | None = None
    among: Sequence[float] = field(default=(), repr=False)

    @property
    def objects(self) -> bool:
        return bool(self.reason) and self.limit is not None and self.score > self.limit


class Known(Protocol):
    """Pictures that must not be reproduced."""

    threshold: float
    paths: list[Any]

    def nearest(self, images: Sequence[Image]) -> list[Match]: ...


@dataclass(eq=False)
class Case:
    """`readings` has each detector's latest, for every attempt.

    `tried` has the rejected plans, and `drawn` the latents that they had come to.
    While `observing`, every detector reads the stock run to its end, and nothing is rejected.
    """

    host: Host
    request: Request
    image: int
    thresholds: Limits | None
    signal: Signal
    paraphrases: Iterable[list[tuple[str, Conditioning]]]
    max_attempts: int
    references: Known | None = None
    observing: bool = False
    plan: Plan = STOCK
    output: Output | None = None
    gave_up: bool = False
    readings: list[dict[str, Reading]] = field(default_factory=lambda: [{}])
    tried: list[Plan] = field(default_factory=list)
    drawn: list[Tensor] = field(default_factory=list)
    rejected: list[Attempt] = field(default_factory=list)
    candidates: list[Candidate] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    paraphraser_error: str | None = None
    _scores: dict[Conditioning, float] = field(default_factory=dict)

    @property
    def first(self) -> Frame:
        return self.request.first[self.image]

    @property
    def limits(self) -> Limits:
        assert self.thresholds is not None
        return self.thresholds

    @property
    def known(self) -> Known:
        assert self.references is not None
        return self.references

    @property
    def as_calibrated(self) -> Request:
        """The request, under the calibrated guidance scale if the denoiser reads one."""
        if not self.thresholds or self.request.conditions.embedded_guidance is None:
            return self.request
        if Request not in (memo := self.request.first[0].memo):
            memo[Request] = self.host.rehearsal(self.request, self.limits.ordinary.guidance)
        request: Request = memo[Request]
        return request

    @property
    def can_retry(self) -> bool:
        return len(self.tried) < self.max_attempts

    @property
    def objection(self) -> Reading:
        """What the present attempt is being rejected for."""
        return next(each for each in self.readings[-1].values() if each.objects)

    @property
    def prompt(self) -> str | None:
        return self.request.texts[self.image].get("prompt")

    @property
    def prompt_used(self) -> str | None:
        return self.prompt if self.plan.prompt is None else self.plan.prompt

    def score(self, conditioning: Conditioning | None = None) -> float:
        """The first-step signal of a substitute, or of the user's prompt."""
        if (text := conditioning or self.first.prompt) not in self._scores:
            self._scores[text] = finite(self.signal.score(self.first, text).item())
        return self._scores[text]

    def reworded(self) -> Iterator[list[tuple[str, Conditioning]]]:
        """The paraphrases. If they end in an error, the report has it, whoever catches it."""
        try:
            yield from self.paraphrases
        except ParaphraseError as error:
            self.paraphraser_error = str(error)
            raise

    def anchoring(self, rule: Rule) -> Rule | None:
        """With no negative row, s is 1, and Eq. 15 has nothing to push with."""
        return rule if self.request.guided else None

    def reject(self, reason: str, trace: list[Step], plans: Iterator[Plan]) -> bool:
        """Move to the next plan. With none left, the present run goes on and ends unresolved."""
        if not self.can_retry or (plan := next(plans, None)) is None:
            self.gave_up = True
            self.notes.append(f"no remedy was left, and {reason}")
            return False
        if plan.prompt is not None and plan.conditioning is None:
            plan = replace(plan, conditioning=self.first.encode(plan.prompt))
        self.rejected.append(Attempt(self.plan.applied, self.prompt_used, reason, trace))
        self.tried.append(self.plan)
        self.readings.append({})
        self.plan = plan
        return True

    def changed(self, trace: Sequence[Step]) -> bool:
        """Whether the plan made the run differ from the stock one, whatever it claims."""
        ours, theirs = (self.plan.conditioning or self.first.prompt), self.first.prompt
        pairs = [(ours.tokens, theirs.tokens), (ours.pooled, theirs.pooled)]
        moved = any(
            a.shape != b.shape or not torch.allclose(a.to(b), b, atol=1e-4)
            for a, b in [*pairs, (self.plan.latent, self.first.latent)]
            if a is not None and b is not None
        )
        steered = any(step.weight or not step.guided for step in trace)
        return (
            moved
            or steered
            or self.plan.seed is not None
            or bool(self.plan.strengths or self.plan.steer)
        )

    def _status(self, flagged: bool) -> Status:
        if self.gave_up or not self.plan.resolved or (self.output and self.output.blacked_out):
            return "unresolved"
        if not flagged:
            return "clean"
        return "unresolved" if self.observing else "mitigated"

    def report(self, method: str) -> Report:
        assert self.output is not None
        unguarded = self.readings[0]
        flagged_by = next((name for name, each in unguarded.items() if each.objects), None)
        reason = None if flagged_by is None else unguarded[flagged_by].reason
        evidence, status = unguarded.get(EVIDENCE), self._status(reason is not None)
        objections = (x for attempt in self.readings for x in attempt.values() if x.objects)
        return Report(
            prompt=self.prompt,
            status=status,
            flagged=reason is not None,
            method=method,
            signal=self.signal.name,
            magnitude=self.score() if self.thresholds else None,
            flag=self.thresholds.flag if self.thresholds else None,
            applied=self.plan.applied,
            prompt_used=self.prompt_used,
            trace=self.output.trace,
            evidence=evidence.score if evidence else None,
            evidence_limit=evidence.limit if evidence else None,
            candidates=self.candidates,
            rejected=self.rejected,
            nearest=next((each.match for each in self.readings[-1].values() if each.match), None),
            notes=self.notes,
            seed_used=self.plan.seed,
            reason=reason,
            blacked_out=self.output.blacked_out,
            scores=[
                Score(name, x.score, x.limit, rarity(x.score, x.among) if x.among else None)
                for name, x in unguarded.items()
            ],
            lora_shares=dict(self.plan.strengths),
            paraphraser_error=self.paraphraser_error,
            flagged_by=flagged_by,
            matched=next((x.match for x in objections if x.match), None),
            prompt_unread=self.request.unread.get(self.prompt or ""),
            observed=self.observing,
        )


class Detector:
    """Is this a copy? It answers from the frames or from the finished pictures, where it can."""

    name: str

    def on_frame(self, case: Case, frame: Frame) -> Reading | None:
        return None

    def on_frames(self, frames: Mapping[Case, Frame]) -> Mapping[Case, Reading | None]:
        return {case: self.on_frame(case, frame) for case, frame in frames.items()}

    def on_outputs(self, outputs: Mapping[Case, Output]) -> Mapping[Case, Reading | None]:
        return {}


# What else can we try? Plans for a flagged image, best first, read only as far as needed.
Remedy = Callable[[Case], Iterable[Plan]]
