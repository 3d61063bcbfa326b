"""Progress for long work, on standard error."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

T = TypeVar("T")

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
LOG_EVERY_SECONDS = 30
PATIENCE_SECONDS = 10


def duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 2):.0f} seconds"


@dataclass
class Forecast:
    """Says once how long `total` units of work will take, as soon as a few are done."""

    description: str
    total: int
    show: bool = True
    _since: float = field(default_factory=lambda: time.monotonic())
    _warm: bool = False

    def advance(self, units: int) -> None:
        seconds, self._since = time.monotonic() - self._since, time.monotonic()
        # The first units include the warm-up, which matters only if they are quick.
        if self.show and (self._warm or seconds > PATIENCE_SECONDS):
            console.print(f"{self.description}: about {duration(seconds / units * self.total)}.")
            self.show = False
        self._warm = True


def track(items: Iterable[T], description: str, total: int, show: bool = True) -> Iterator[T]:
    """A bar on a terminal, and a line now and then in a log."""
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    drawn = show and console.is_terminal
    with Progress(*columns, console=console, transient=True, disable=not drawn) as bar:
        task = bar.add_task(description, total=total)
        logged = started = time.monotonic()
        for done, item in enumerate(items, 1):
            yield item
            bar.advance(task)
            if show and not drawn and time.monotonic() - logged > LOG_EVERY_SECONDS:
                logged = time.monotonic()
                left = duration((logged - started) / done * (total - done))
                console.print(f"{description}: {done} of {total}, about {left} to go")


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch
