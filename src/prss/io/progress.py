"""Progress for long work, on standard error."""

import time
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

T = TypeVar("T")

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
LOG_EVERY_SECONDS = 30


def track(items: Iterable[T], description: str, total: int, show: bool = True) -> Iterator[T]:
    """A bar on a terminal, and a line now and then in a log."""
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    drawn = show and console.is_terminal
    with Progress(*columns, console=console, transient=True, disable=not drawn) as bar:
        task, logged = bar.add_task(description, total=total), time.monotonic()
        for done, item in enumerate(items, 1):
            yield item
            bar.advance(task)
            if show and not drawn and time.monotonic() - logged > LOG_EVERY_SECONDS:
                console.print(f"{description}: {done} of {total}")
                logged = time.monotonic()


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch
