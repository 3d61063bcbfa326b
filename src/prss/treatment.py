"""What every front end does with a request: which thresholds judge it, and how often."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from .core.attempt import Attempt, History, ReferenceSet
from .core.case import Case
from .core.conditions import Conditions
from .core.errors import UncalibratedWarning
from .core.host import Host, Output, Request
from .core.loop import MAX_ATTEMPTS, treat
from .core.randomness import noise_key
from .core.reports import Outcome, Report
from .core.rewording import MAX_CANDIDATES, NOT_ASKED, Paraphraser, at_hand, paraphrases_of
from .core.thresholds import Limits
from .detectors.references import NearestReference
from .methods import BY_REFERENCES, method_named, signal_named
from .withholding import Judged, stricter, with_replacements

Mode = Literal["enforce", "observe"]
NO_REFERENCES = "there are no references yet, so nothing could be compared"
BORROWED = "the thresholds were made for text-to-image, so an edit's false alarms may differ"


@dataclass(frozen=True)
class Treated(Judged):
    output: Output


def warn_of_dtype(thresholds: Limits | None, now: Conditions) -> list[str]:
    """Returns the warning, if there was cause for one."""
    if not thresholds or not (then := thresholds.conditions) or then.same_dtype(now):
        return []
    caveat = (
        f"The thresholds were made in {then.dtype}, and this run is in {now.dtype}. Rounding moves "
        "the scores, so there may be more misses or false alarms. Calibrate in this dtype."
    )
    warnings.warn(caveat, UncalibratedWarning, stacklevel=5)
    return [caveat]


@dataclass(frozen=True)
class Treatment:
    """Takes any host's request through the loop, to enforce or only to observe."""

    method: str
    thresholds: Limits | None
    paraphraser: Paraphraser | None
    references: ReferenceSet | None
    mode: Mode = "enforce"
    signal: str = "magnitude"
    max_candidates: int = MAX_CANDIDATES
    max_attempts: int = MAX_ATTEMPTS
    keep: Sequence[str] = ()

    def thresholds_under(self, now: Conditions) -> Limits | None:
        """The entry that a call under these conditions is judged by. None leaves the references."""
        if self.thresholds is None or self.method in BY_REFERENCES:
            return None
        method = method_named(self.method)
        return self.thresholds.select(self.signal, now, method.reach, method.needs(now))

    def with_replacements(
        self, host: Host, request: Request, notes: Sequence[str] = ()
    ) -> list[list[Treated]]:
        """All that was drawn for each image. The last is the one to deliver, if any is."""
        strict = replace(self, thresholds=stricter(self.thresholds))

        def draw(seeds: Mapping[int, int]) -> list[Treated]:
            return strict.run(host, host.reseeded(request, seeds), notes, seeds)

        keys = [noise_key(frame.latent) for frame in request.first]
        return with_replacements(self.run(host, request, notes), keys, draw)

    def run(
        self, host: Host, request: Request, notes: Sequence[str] = (), only: Collection[int] = ()
    ) -> list[Treated]:
        """Each image of the request, or `only` those at these places."""
        limits = self.thresholds_under(now := request.conditions)
        borrowed = bool(limits and limits.conditions and limits.conditions.task != now.task)
        notes = [*notes, *warn_of_dtype(limits, now), *[BORROWED] * borrowed]
        images = only or range(len(request.first))
        cases = self._pass(host, request, images, limits, notes, self.mode == "observe")
        reports = [case.report(self.method) for case in cases]
        if self.mode == "observe" and any(report.flagged for report in reports):
            # The only way to know what would have been done is to do it, and throw it away.
            again = replace(request, preserve_rng=True)
            shadows = self._pass(host, again, images, limits, notes, False)
            reports = [_with_outcome(*pair) for pair in zip(reports, shadows, strict=True)]
        return [
            Treated(x, case.output) for x, case in zip(reports, cases, strict=True) if case.output
        ]

    def _pass(
        self,
        host: Host,
        request: Request,
        images: Collection[int],
        limits: Limits | None,
        notes: Sequence[str],
        observing: bool,
    ) -> list[Case]:
        method = method_named(self.method) if limits else BY_REFERENCES[self.method]
        empty = self.references is not None and not getattr(self.references, "paths", True)
        if (references := None if empty else self.references) is not None:
            judge = method.by_references or NearestReference()
            method = replace(method, detectors=[*method.detectors, judge])
        signal, starts = signal_named(self.signal), []
        paraphraser = at_hand(self.paraphraser) if self.mode == "observe" else self.paraphraser
        sources = paraphrases_of(host, request, paraphraser, self.max_candidates, self.keep)
        keep = [*self.keep, *getattr(self.paraphraser, "keep", ())]
        for image, source in ((at, sources[at]) for at in images):
            attempt = Attempt(host, request, image, limits, signal, references, observing=observing)
            history = History(
                self.max_attempts, source, keep=keep, notes=[*notes, *[NO_REFERENCES] * empty]
            )
            if attempt.prompt in request.unread:
                history.notes.append("the prompt is past the tokenizer's limit, so its end was cut")
            starts.append((attempt, history))
        return treat(method, starts)


def _with_outcome(report: Report, case: Case) -> Report:
    if not report.flagged:
        return report
    shadow = case.report(report.method)
    done = shadow.status, shadow.applied, shadow.prompt_used, shadow.seed_used, shadow.lora_shares
    outcome = Outcome(*done, llm_skipped=shadow.paraphraser_error == NOT_ASKED)
    return replace(report, would_have=outcome, paraphraser_error=shadow.paraphraser_error)
