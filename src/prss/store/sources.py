"""A digest of what some code does, so that results can be told from an edited version's."""

import dis
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from .files import content_digest, digest

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# Of our own code, only the methods count. Any release changes the rest.
_METHODS = ("prss.detectors", "prss.remedies")


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _imported(code: CodeType, names: dict[str, Any]) -> Iterator[ModuleType]:
    """The modules that it imports as it runs."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, taken, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with suppress(ImportError):
                yield __import__(step.argval, names, None, taken.argval, level.argval)


class _Reader:
    """Follows the names that code uses, as far as the libraries. `package` is no library."""

    def __init__(self, package: str | None) -> None:
        self._package, self._seen = package, dict[int, Any]()

    def _is_library(self, module: str | None) -> bool:
        top = (module := module or "").partition(".")[0]
        if top == "prss":
            return not module.startswith(_METHODS)
        if top == self._package or (loaded := sys.modules.get(module)) is None:
            return False
        path = getattr(loaded, "__file__", None)
        return module != "__main__" and (path is None or path.startswith(_INSTALLED))

    def read(self, value: Any) -> Any:
        if isinstance(value, str | bytes | int | float | complex | Path | None):
            return repr(value)
        if id(value) in self._seen:
            return "again"
        # Kept, so that no other object takes its address.
        self._seen[id(value)] = value
        return self._parts(value)

    def _parts(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return [self.read(item) for pair in value.items() for item in pair]
        if isinstance(value, set | frozenset):
            return sorted(digest(self.read(item)) for item in value)
        if isinstance(value, list | tuple):
            return list(map(self.read, value))
        if isinstance(value, partial):
            return self.read([value.func, value.args, value.keywords])
        if isinstance(value, MethodType):
            return self.read([value.__func__, value.__self__])
        if isinstance(value, ModuleType):
            public = {k: v for k, v in vars(value).items() if not k.startswith("__")}
            return value.__name__ if self._is_library(value.__name__) else self.read(public)
        if isinstance(value, property):
            return self.read(value.fget)
        if isinstance(value, cached_property):
            return self.read(value.func)
        if isinstance(value, FunctionType | type):
            return self._definition(value)
        if hasattr(value, "__array__"):
            return content_digest(value)
        if hasattr(value, "state_dict"):
            return self.read([type(value), value.state_dict()])
        return self.read([type(value), self._state(value), getattr(value, "__wrapped__", None)])

    def _state(self, value: Any) -> Any:
        if not self._is_library(type(value).__module__):
            slots = [
                name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())
            ]
            return getattr(value, "__dict__", {}) | {x: getattr(value, x, None) for x in slots}
        if is_dataclass(value):
            return [getattr(value, each.name, None) for each in fields(value)]
        if isinstance(value, SimpleNamespace):
            return vars(value)
        # A library's object may hold caches and locks, so it is taken as it describes itself.
        return [re.sub(" at 0x[0-9a-fA-F]+", "", repr(value)), getattr(value, "pattern", None)]

    def _definition(self, value: FunctionType | type) -> Any:
        if self._is_library(value.__module__):
            return value.__qualname__
        if isinstance(value, type):
            members = {k: v for k, v in vars(value).items() if callable(v) or k[:2] != "__"}
            return self.read([members, value.__bases__])
        codes = list(_codes(value.__code__))
        names = sorted({name for code in codes for name in code.co_names} & {*value.__globals__})
        instructions = [
            (code.co_code, code.co_names, [x for x in code.co_consts if x not in codes])
            for code in codes
        ]
        cells = []
        for cell in value.__closure__ or ():
            # It is empty until its variable is set.
            with suppress(ValueError):
                cells.append(cell.cell_contents)
        used = [value.__globals__[name] for name in names]
        used += [module for code in codes for module in _imported(code, value.__globals__)]
        return self.read([instructions, cells, used, value.__defaults__, value.__kwdefaults__])


def source_digest(value: Any, package: str | None = None) -> str:
    """Of the code as it is loaded, and the values that it uses. Comments don't count."""
    return digest(_Reader(package).read(value))[:16]
