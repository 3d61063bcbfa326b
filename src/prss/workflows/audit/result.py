"""What an audit found, and what follows from it."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...datasets.inventory import Skipped
from .rates import Stratum


@dataclass(frozen=True)
class Outcome:
    """One checkpoint at one strength. `copy_rate` is an estimate with its 95% interval.

    `copies` counts images, and `copied` names the training files that they copy.
    """

    name: str
    checkpoint: str | None
    scale: float
    order: int
    images: int
    copies: int
    copied: list[str]
    copy_rate: tuple[float, float, float]
    likeness: float | None
    variety: float | None
    suspicious: Stratum
    rest: Stratum
    flagged_but_not_generated: int
    lacks_the_subject: bool = False


@dataclass(frozen=True)
class Files:
    """Every file is used or skipped. A skipped one that is `unread` leaves the audit incomplete."""

    used: int
    skipped: list[Skipped]

    @property
    def seen(self) -> int:
        return self.used + len(self.skipped)

    @property
    def reasons(self) -> list[tuple[str, int]]:
        return Counter(each.reason for each in self.skipped).most_common()


@dataclass(frozen=True)
class AuditResult:
    """`copied` has the training files that came back, with their duplicates. `copies` says more.

    `problems` says what could not be checked. While there are any, finding no copy shows nothing.
    With no training set, `copied` has a generated image of each suspected picture.
    """

    copied: list[Path]
    copies: list[dict[str, Any]]
    nearest: list[dict[str, Any]]
    settings: list[Outcome]
    recommended: Outcome | None
    duplicates: list[list[str]]
    files: Files
    problems: list[str]
    verdict: str
    next_steps: list[str]
    report: Path | None
    has_training_set: bool = True

    @property
    def complete(self) -> bool:
        return not self.problems

    @property
    def worst(self) -> Outcome:
        return max(self.settings, key=lambda outcome: outcome.copy_rate[0])

    @property
    def copy_rate(self) -> tuple[float, float, float]:
        return self.worst.copy_rate
