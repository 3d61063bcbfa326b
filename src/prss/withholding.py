"""What may go out. A flagged image that no remedy mended gets other seeds, and is then withheld."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

from .core.attempt import RETRY_RATE
from .core.randomness import seed_for
from .core.reports import Report
from .core.thresholds import Limits

REPLACEMENTS = 2

L = TypeVar("L", bound=Limits)


def must_be_withheld(report: Report) -> bool:
    """An observed image goes out, and so does a black one, which shows nothing."""
    return report.may_be_a_copy and not report.observed


def stricter(thresholds: L | None) -> L | None:
    """A replacement is one more try at a suspect prompt, so it is held to a retry's limits."""
    if thresholds and thresholds.false_alarms and thresholds.scores:
        return thresholds.at(max(thresholds.false_alarms, RETRY_RATE))
    return thresholds


@dataclass(frozen=True)
class Judged:
    """A front end's own kind has the image too."""

    report: Report

    def standing_in(self, first: Report, seed: int) -> Self:
        """It is never `clean`, since what was asked for was flagged."""
        report = self.report
        if report.status == "clean":
            report = replace(report, status="mitigated", flagged=True, applied="replacement")
            report = replace(report, reason=first.reason, flagged_by=first.flagged_by)
        notes = [*report.notes, "it replaces the image that was asked for, which was unresolved"]
        used = seed if report.seed_used is None else report.seed_used
        return replace(self, report=replace(report, notes=notes, seed_used=used))


J = TypeVar("J", bound=Judged)


def with_replacements(
    first: Sequence[J], keys: Sequence[object], draw: Callable[[Mapping[int, int]], Sequence[J]]
) -> list[list[J]]:
    """All that was drawn for each image. The last is the one to deliver, if any is.

    New seeds follow from an image's key. `draw` gets them by its place, and judges `stricter`.
    """
    tries = [[each] for each in first]
    for number in range(REPLACEMENTS):
        seeds = {
            at: seed_for("replacement", keys[at], number)
            for at, own in enumerate(tries)
            if own[0].report.flagged and must_be_withheld(own[-1].report)
        }
        for (at, seed), new in zip(seeds.items(), draw(seeds) if seeds else (), strict=True):
            tries[at].append(new.standing_in(first[at].report, seed))
    return tries
