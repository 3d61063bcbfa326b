"""Which code made a result, so that it can be told from an edited version's."""

import hashlib
import inspect
import uuid
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from .files import digest

_PACKAGE = Path(__file__).parent.parent


@cache
def package_digest() -> str:
    return _digest_of(sorted(_PACKAGE.rglob("*.py")))


def _digest_of(files: Iterable[Path]) -> str:
    return digest([hashlib.sha256(file.read_bytes()).hexdigest() for file in files])


def _file_of(part: Any) -> Path:
    """Where a function or an object's class is written. That may be no real file."""
    if isinstance(part, partial):
        return _file_of(part.func)
    codes = (
        getattr(x, "__code__", None) for x in (inspect.unwrap(part), *vars(type(part)).values())
    )
    return Path(next((code.co_filename for code in codes if code), __file__))


def plugin_files(parts: Iterable[Any]) -> list[Path]:
    """The files of these functions and detectors that are not the package's."""
    return [x for x in dict.fromkeys(map(_file_of, parts)) if _PACKAGE not in x.parents]


def source_digest(parts: Iterable[Any]) -> str:
    """Of the package's source and the plug-ins' files. Code with no file is never the same."""
    with suppress(OSError):
        return digest([package_digest(), _digest_of(plugin_files(parts))])[:16]
    return uuid.uuid4().hex[:16]
