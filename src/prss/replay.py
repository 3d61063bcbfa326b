"""A lazy sequence that several readers can share."""

from collections.abc import Iterator
from itertools import count
from typing import Generic, TypeVar

T = TypeVar("T")


class Replay(Generic[T]):
    """Like `itertools.tee`, except that every reader also meets the error that ended the source."""

    def __init__(self, source: Iterator[T]) -> None:
        self._source = source
        self._items: list[T] = []
        self._error: Exception | None = None

    def __iter__(self) -> Iterator[T]:
        for index in count():
            if index == len(self._items):
                if self._error:
                    raise self._error
                try:
                    self._items.append(next(self._source))
                except StopIteration:
                    return
                except Exception as error:
                    self._error = error
                    raise
            yield self._items[index]
