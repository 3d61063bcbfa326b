"""Thresholds as a file."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

from ..core.calibration import Calibration
from ..core.conditions import Conditions, Lora
from ..core.errors import InputError, ThresholdsError
from ..core.thresholds import Limits
from .files import digest, read_document, write_document

FORMAT_VERSION = 3
_DEFAULTS = {"fingerprint": "", "embedded_guidance": None, "dtype": "", "prompted": True}


def conditions_form(conditions: Conditions) -> dict[str, Any]:
    """Without the fields that say nothing."""
    return {k: v for k, v in asdict(conditions).items() if (k, v) not in _DEFAULTS.items()}


def _entry_form(entry: Limits) -> dict[str, Any]:
    form = asdict(replace(entry, others=(), conditions=None))
    del form["others"]
    return form | {"conditions": entry.conditions and conditions_form(entry.conditions)}


def thresholds_digest(thresholds: Limits) -> str:
    return digest([_entry_form(entry) for entry in thresholds.entries()])


class Thresholds(Limits):
    """When to flag and how hard to steer. Make them with `calibrate`, or by hand from a `flag`."""

    def save(self, path: str | os.PathLike[str]) -> None:
        entries = [_entry_form(entry) for entry in self.entries()]
        write_document(Path(path), "thresholds", FORMAT_VERSION, {"entries": entries}, indent=1)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            document = read_document(Path(path), "thresholds", FORMAT_VERSION)
        except InputError as error:
            raise ThresholdsError(str(error)) from error
        try:
            first, *rest = (cls(**_fields(_migrated(entry))) for entry in document["entries"])
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ThresholdsError(f"The thresholds in {path} are invalid: {error}") from error
        return replace(first, others=tuple(rest))


def _tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}


def _fields(entry: dict[str, Any]) -> dict[str, Any]:
    if conditions := entry.get("conditions"):
        conditions["loras"] = [Lora(**_tuples(lora)) for lora in conditions["loras"]]
        entry["conditions"] = Conditions(**_tuples(conditions))
    detectors = {name: Calibration(**own) for name, own in entry["detectors"].items()}
    if empty := [name for name, own in detectors.items() if not own.scores]:
        raise ValueError(f"the detector {empty[0]!r} has no scores")
    return _tuples(entry) | {"detectors": detectors}


def _migrated(entry: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has a `profile`, and version 2 `pictures` too, at fixed noise levels.

    The detectors of version 2's default guard share one list of scores, and so keep their limit.
    """
    profile, pictures = entry.pop("profile", None), entry.pop("pictures", None)
    detectors = entry.setdefault("detectors", {})
    if not profile:
        return entry
    names = {"guidance_scale": None, "guidance_rescale": 0.0, "true_cfg_scale": 1.0}
    settings = {"guidance": [profile.pop(name, usual) for name, usual in names.items()]}
    curves = {"settings": settings, "state": profile}
    detectors["whole run"] = curves | {"scores": profile.pop("scores")}
    detectors["rehearsal"] = curves | {"scores": profile.pop("rehearsal_scores")}
    if not pictures:
        return entry

    def restoring(stats: dict[str, Any], scores: list[float]) -> dict[str, Any]:
        state = {name: stats[name] for name in ("centre", "spread", "median_spread")}
        levels = {"light": 0.2, "heavy": 0.7, "blank": 0.9}
        return {"settings": levels, "state": state, "scores": scores}

    detectors["picture"] = restoring(pictures, joint := pictures["scores"])
    detectors["glance"] = restoring(pictures["glance"], pictures["glance"]["scores"])
    if pictures["guided"]:
        detectors["evidence"] = curves | {"scores": joint}
    if pictures.get("sketch"):
        detectors["sketch"] = restoring(pictures["sketch"], joint)
        detectors["first magnitude"] = {"scores": entry["scores"]}
    return entry
