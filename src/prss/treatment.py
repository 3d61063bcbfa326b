"""Takes any host's request through the loop, to enforce or only to observe."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from .core.case import Case, Known
from .core.frame import Signal
from .core.host import Host, Output, Request
from .core.loop import MAX_ATTEMPTS, treat
from .core.reports import Outcome, Report
from .core.rewording import MAX_CANDIDATES, Paraphraser, paraphrases_of
from .core.thresholds import Limits
from .methods import BY_REFERENCES, method_named

Mode = Literal["enforce", "observe"]
NO_REFERENCES = "there are no references yet, so nothing could be compared"


@dataclass(frozen=True)
class Treatment:
    """`thresholds` are the entry that holds for the request. None leaves the references."""

    method: str
    thresholds: Limits | None
    signal: Signal
    paraphraser: Paraphraser | None
    references: Known | None
    mode: Mode = "enforce"
    max_candidates: int = MAX_CANDIDATES
    max_attempts: int = MAX_ATTEMPTS

    def run(
        self, host: Host, request: Request, caveats: Sequence[str] = ()
    ) -> tuple[list[Output], list[Report]]:
        outputs, reports = self._pass(host, request, caveats, self.mode == "observe")
        if self.mode == "observe" and any(report.flagged for report in reports):
            # The only way to know what would have been done is to do it, and throw it away.
            _, shadows = self._pass(host, replace(request, preserve_rng=True), caveats, False)
            reports = [_with_outcome(*pair) for pair in zip(reports, shadows, strict=True)]
        return outputs, reports

    def _pass(
        self, host: Host, request: Request, caveats: Sequence[str], observing: bool
    ) -> tuple[list[Output], list[Report]]:
        preset = method_named(self.method) if self.thresholds else BY_REFERENCES[self.method]
        empty = self.references is not None and not getattr(self.references, "paths", True)
        references = None if empty else self.references
        detectors = [*preset.detectors, *[preset.by_references] * (references is not None)]
        paraphrases = paraphrases_of(host, request, self.paraphraser, self.max_candidates)
        limits = self.thresholds, self.signal
        cases = [
            Case(host, request, image, *limits, own, self.max_attempts, references, observing)
            for image, own in enumerate(paraphrases)
        ]
        for case in cases:
            case.notes += [*caveats, *[NO_REFERENCES] * empty]
            if case.prompt in request.unread:
                case.notes.append("the prompt is past the tokenizer's limit, so its end was cut")
        outputs = treat(cases, detectors, preset.remedies)
        return outputs, [case.report(self.method) for case in cases]


def _with_outcome(report: Report, shadow: Report) -> Report:
    if not report.flagged:
        return report
    done = shadow.status, shadow.applied, shadow.prompt_used, shadow.seed_used, shadow.lora_shares
    return replace(report, would_have=Outcome(*done))
