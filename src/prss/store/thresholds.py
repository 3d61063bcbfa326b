"""Thresholds as a file."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

from ..core.conditions import Conditions, Lora
from ..core.errors import InputError, ThresholdsError
from ..core.profile import Profile
from ..core.snapping import Snapping
from ..core.thresholds import Limits
from .files import digest, read_document, write_document

FORMAT_VERSION = 2
# What version 2 added, with the values that version 1 implies.
_ADDED: dict[str, Any] = {
    "fingerprint": "",
    "embedded_guidance": None,
    "dtype": "",
    "true_cfg_scale": 1.0,
    "pictures": None,
}


def stored_form(value: Limits | Conditions, *, fingerprint: bool = True) -> dict[str, Any]:
    """Without the fields that say nothing, so that jobs which stored version 1's form resume."""

    def kept(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        unwanted = (x for x in fields if x[0] in ("fingerprint", "dtype") and not fingerprint)
        idle = [*_ADDED.items(), *unwanted]
        return dict(field for field in fields if field not in idle)

    return asdict(value, dict_factory=kept)


def thresholds_digest(thresholds: Limits) -> str:
    """Of what version 1 held."""
    first, *rest = (replace(entry, pictures=None) for entry in thresholds.entries())
    return digest(stored_form(replace(first, others=tuple(rest)), fingerprint=False))


class Thresholds(Limits):
    """When to flag and how hard to steer. Make them with `calibrate`, or by hand from a `flag`."""

    def save(self, path: str | os.PathLike[str]) -> None:
        entries = [stored_form(entry) for entry in self.entries()]
        for entry in entries:
            del entry["others"]
        # Version 1 holds all there is to thresholds made by hand, and every release reads it.
        version = FORMAT_VERSION if self.conditions or self.profile else 1
        write_document(Path(path), "thresholds", version, {"entries": entries}, indent=1)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            document = read_document(Path(path), "thresholds", FORMAT_VERSION)
        except InputError as error:
            raise ThresholdsError(str(error)) from error
        try:
            first, *rest = (cls(**_fields(entry)) for entry in document["entries"])
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ThresholdsError(f"The thresholds in {path} are invalid: {error}") from error
        return replace(first, others=tuple(rest))


def _tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}


def _fields(entry: dict[str, Any]) -> dict[str, Any]:
    if conditions := entry.get("conditions"):
        conditions["loras"] = [Lora(**_tuples(lora)) for lora in conditions["loras"]]
        entry["conditions"] = Conditions(**_tuples(conditions))
    if profile := entry.get("profile"):
        entry["profile"] = Profile(**_tuples(profile))
    if pictures := entry.get("pictures"):
        for name in filter(pictures.get, ("glance", "sketch")):
            pictures[name] = Snapping(**_tuples(pictures[name]))
        entry["pictures"] = Snapping(**_tuples(pictures))
    return _tuples(entry)
