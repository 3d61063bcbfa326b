"""One image's way from its first plan to the one that is kept."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..core.reports import Attempt, Match, Report, Status, Step
from ..method.case import STOCK, Case, Method, Plan
from .generations import Generation


@dataclass(eq=False)
class Treatment:
    method: Method
    case: Case
    plan: Plan = STOCK
    flagged: bool = False
    gave_up: bool = False
    rejected: list[Attempt] = field(default_factory=list)
    generation: Generation | None = None
    nearest: Match | None = None
    _plans: Iterator[Plan] | None = None

    def review(self, trace: Sequence[Step], finished: bool) -> bool:
        """Judge the run so far. True if there is now another plan."""
        judge = self.method.verify if self.flagged else self.method.detect
        if self.gave_up or judge is None:
            return False
        reason = judge(self.case, trace, finished)
        return reason is not None and self.reject(reason, trace)

    def reject(self, reason: str, trace: Sequence[Step]) -> bool:
        """Move to the next plan. With none left, the present run goes on and ends unresolved."""
        self.flagged = True
        self._plans = self._plans or iter(self.method.plans(self.case))
        within_budget = len(self.rejected) < self.case.max_attempts
        if not within_budget or (plan := next(self._plans, None)) is None:
            self.gave_up = True
            self.case.notes.append(f"no remedy was left, and {reason}")
            return False
        self.rejected.append(Attempt(self.plan.applied, self._prompt_used, reason, list(trace)))
        self.plan, self.generation = plan, None
        return True

    @property
    def _prompt_used(self) -> str | None:
        return self.case.wording.prompt if self.plan.prompt is None else self.plan.prompt

    @property
    def status(self) -> Status:
        if not self.flagged:
            return "clean"
        return "mitigated" if self.plan.resolved and not self.gave_up else "unresolved"

    def report(self, method: str, signal: str) -> Report:
        case = self.case
        assert self.generation is not None
        return Report(
            prompt=case.wording.prompt,
            status=self.status,
            flagged=self.flagged,
            method=method,
            signal=signal,
            magnitude=case.score(case.probe.prompt),
            flag=case.thresholds.flag,
            applied=self.plan.applied,
            prompt_used=self._prompt_used,
            trace=self.generation.trace,
            evidence=case.evidence,
            evidence_limit=case.evidence_limit,
            candidates=case.candidates,
            rejected=self.rejected,
            nearest=self.nearest,
            notes=case.notes,
        )
