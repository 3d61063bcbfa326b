"""Requests of one shape that wait for the model together are drawn together."""

import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Generic, TypeVar

# Clients that were just answered soon ask again, so the next batch waits for them: for up to this
# share of the time that theirs took.
PATIENCE = 0.25

Job = TypeVar("Job")
Done = TypeVar("Done")


@dataclass(eq=False)
class _Batch(Generic[Job, Done]):
    jobs: list[Job] = field(default_factory=list)
    images: int = 0
    done: "Future[Sequence[Done] | None]" = field(default_factory=Future)


class Batcher(Generic[Job, Done]):
    """The first of a shape waits for the model. Those that come meanwhile join it, up to `size`."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.Condition()
        self._expected, self._until = 0, 0.0
        self._open: dict[Hashable, _Batch[Job, Done]] = {}

    def run(
        self,
        shape: Hashable | None,
        job: Job,
        images: int,
        turn: Callable[[Sequence[Job]], AbstractContextManager[Callable[[], Sequence[Done]]]],
    ) -> Done:
        """`turn(jobs)` holds the model, and gives what does all that are in `jobs` by then."""
        if shape is not None and images < self._size:
            batch, place = self._join(shape, job, images)
            if not place:
                self._lead(shape, batch, turn)
            if (results := batch.done.result()) is not None:
                return results[place]
        with turn([job]) as work:
            return work()[0]

    def _join(self, shape: Hashable, job: Job, images: int) -> tuple[_Batch[Job, Done], int]:
        with self._lock:
            batch = self._open.get(shape)
            if batch is None or batch.images + images > self._size:
                batch = self._open[shape] = _Batch()
            batch.jobs.append(job)
            batch.images += images
            self._expected -= images
            self._lock.notify_all()
            return batch, len(batch.jobs) - 1

    def _close(self, shape: Hashable, batch: _Batch[Job, Done]) -> None:
        with self._lock:
            if self._open.get(shape) is batch:
                del self._open[shape]

    def _lead(
        self,
        shape: Hashable,
        batch: _Batch[Job, Done],
        turn: Callable[[Sequence[Job]], AbstractContextManager[Callable[[], Sequence[Done]]]],
    ) -> None:
        results = None
        try:
            with turn(batch.jobs) as work:
                with self._lock:
                    self._lock.wait_for(
                        lambda: self._expected <= 0 or batch.images >= self._size,
                        self._until - time.monotonic(),
                    )
                self._close(shape, batch)
                started = time.monotonic()
                results = work()
                with self._lock:
                    now = time.monotonic()
                    self._expected, self._until = batch.images, now + PATIENCE * (now - started)
        except Exception:
            self._close(shape, batch)
            # Otherwise each goes again alone, so that one's fault, or their number, fails no other.
            if len(batch.jobs) == 1:
                raise
        finally:
            batch.done.set_result(results)
