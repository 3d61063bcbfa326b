"""Options that may be one value or several."""

from collections.abc import Callable
from typing import Any, TypeVar

from ..core.errors import InputError

T = TypeVar("T")


def listed(given: Any, kind: Callable[[Any], T]) -> list[T]:
    """From a list, one value, or text with commas between the values."""
    if given is None:
        return []
    entries = [given] if isinstance(given, str | int | float) else given
    values = [x for each in entries for x in (each.split(",") if isinstance(each, str) else [each])]
    try:
        return [kind(x.strip() if isinstance(x, str) else x) for x in values if str(x).strip()]
    except ValueError as error:
        raise InputError(f"{given!r} is not a list of numbers such as 0.01,0.05.") from error
