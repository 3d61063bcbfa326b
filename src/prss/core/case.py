"""One image's way from its first plan to the one that is kept. Only the loop changes it."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from .attempt import Attempt, History, Reading, Rejection, Remedy
from .changes import changes
from .host import Output
from .reports import Discarded, Report, Score, Status, Step

# The name of the reading that a report gives as its `evidence`.
EVIDENCE = "evidence"
FELL_SHORT = "the remedy could not bring the first-step signal under its limit"


class Case:
    """`attempt` is the present one, and `unguarded` has the readings of the first."""

    def __init__(self, attempt: Attempt, history: History, remedies: Sequence[Remedy]) -> None:
        self.unguarded: dict[str, Reading] = {}
        self.attempt, self.history = replace(attempt, readings=self.unguarded), history
        self.output: Output | None = None
        self.gave_up = False
        self._failure: str | None = None
        self._readings, self._reasons = [self.unguarded], [dict[str, str]()]
        self._discarded: list[Discarded] = []
        self._plans = (plan for remedy in remedies for plan in remedy(attempt, history))

    def record(self, name: str, reading: Reading, reason: str | None = None) -> bool:
        """Says whether the attempt is to be rejected for it."""
        readings, reasons = self._readings[-1], self._reasons[-1]
        if reason is None and self.attempt.observing and name in reasons:
            # An observed run goes on past an objection, which a later reading must not take back.
            return False
        readings[name] = reading
        if reason is not None:
            reasons[name] = reason
        return reason is not None and not (self.gave_up or self.attempt.observing)

    def reject(self, seen: Attempt, reading: Reading) -> bool:
        """Move to the next plan. With none left, the present run goes on and ends unresolved."""
        history, (detector, reason) = self.history, next(iter(self._reasons[-1].items()))
        *taken, last = trace = reading.trace or seen.trace
        history.rejected.append(
            Rejection(seen.plan, detector, reading, seen.latent, len(seen.trace))
        )
        if not seen.can_retry or (plan := next(self._plans, None)) is None:
            self.gave_up = True
            history.notes.append(f"no remedy was left, and {reason}")
            return False
        if plan.prompt is not None and plan.conditioning is None:
            plan = replace(plan, conditioning=seen.first.encode(plan.prompt))
        if not seen.output:
            # A run that is stopped at a step never takes it, so that step shows no steering.
            trace = [*taken, Step(last.timestep, last.magnitude)]
        self._discarded.append(Discarded(seen.plan.applied, seen.prompt_used, reason, trace))
        self._readings.append({})
        self._reasons.append({})
        self.attempt = replace(
            self.attempt,
            plan=plan,
            rejected=tuple(history.rejected),
            can_retry=len(history.rejected) < history.max_attempts,
            readings=self._readings[-1],
            restorations={},
        )
        return True

    def fail(self, why: str) -> None:
        """The present attempt ends unresolved, though no detector objected to it."""
        self.gave_up, self._failure = True, why
        self.history.notes.append(why)

    def changed(self, trace: Sequence[Step]) -> bool:
        """Whether the plan made the run differ from the stock one, whatever it claims."""
        plan, first = self.attempt.plan, self.attempt.first
        ours, theirs = (plan.conditioning or first.prompt), first.prompt
        pairs = [(ours.tokens, theirs.tokens), (ours.pooled, theirs.pooled)]
        moved = any(
            a.shape != b.shape or not torch.allclose(a.to(b), b, atol=1e-4)
            for a, b in [*pairs, (plan.latent, first.latent)]
            if a is not None and b is not None
        )
        steered = any(step.weight or not step.guided for step in trace)
        return (
            moved
            or steered
            or plan.seed is not None
            or bool(plan.strengths or plan.steer or ours.attenuation)
        )

    def _status(self, output: Output, flagged: bool) -> Status:
        if self.gave_up or not self.attempt.plan.resolved or output.blacked_out:
            return "unresolved"
        if not flagged:
            return "clean"
        return "unresolved" if self.attempt.observing else "mitigated"

    def report(self, method: str) -> Report:
        assert self.output is not None
        attempt, history, limits = self.attempt, self.history, self.attempt.thresholds
        flagged_by, reason = next(iter(self._reasons[0].items()), (None, None))
        evidence = self.unguarded.get(EVIDENCE)
        objections = (x for readings in self._readings for x in readings.values() if x.objects)
        signalled = limits if attempt.request.conditions.prompted else None
        failure = next(iter(self._reasons[-1].values()), None)
        return Report(
            prompt=attempt.prompt,
            status=self._status(self.output, reason is not None),
            flagged=reason is not None,
            method=method,
            signal=attempt.signal.name,
            magnitude=attempt.score() if signalled else None,
            flag=signalled.flag if signalled else None,
            applied=attempt.plan.applied,
            prompt_used=attempt.prompt_used,
            trace=self.output.trace,
            evidence=evidence.score if evidence else None,
            evidence_limit=evidence.limit if evidence else None,
            candidates=history.candidates,
            rejected=self._discarded,
            nearest=next((each.match for each in attempt.readings.values() if each.match), None),
            notes=history.notes,
            seed_used=attempt.plan.seed,
            reason=reason,
            blacked_out=self.output.blacked_out,
            scores=[Score(name, x.score, x.limit, x.rarity) for name, x in self.unguarded.items()],
            lora_shares=dict(attempt.plan.strengths),
            paraphraser_error=history.paraphraser_error,
            flagged_by=flagged_by,
            matched=next((x.match for x in objections if x.match), None),
            prompt_unread=attempt.request.unread.get(attempt.prompt or ""),
            observed=attempt.observing,
            failure=failure or self._failure or (None if attempt.plan.resolved else FELL_SHORT),
            changes=list(changes(attempt.prompt, attempt.plan, self.output.trace)),
        )
