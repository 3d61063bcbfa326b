"""Which code made each point's rows."""

from typing import Any

from ...methods import METHODS, SIGNALS
from ...store.jobs import Content
from ...store.sources import plugin_files, source_digest

# Their rows from before digests of files are still right, as the golden runs show.
_UNCHANGED = "none watch prss ss pr pe random-tokens delayed-guidance padding"


def _parts(kind: str, name: str) -> list[Any]:
    if kind == "signal":
        return [SIGNALS[name].score]
    return [*(x for each in METHODS[name].detectors for x in each.parts()), *METHODS[name].remedies]


def digest_of(kind: str, name: str) -> str:
    """`kind` is "method" or "signal"."""
    return source_digest(_parts(kind, name))


def origin_of(kind: str, name: str) -> str:
    """The name of a plug-in's file."""
    return next((file.name for file in plugin_files(_parts(kind, name))), "prss")


def digests_in(batch: Content) -> dict[str, list[str]]:
    """For each point, of its method and its signal. A batch that has none is migrated."""
    if "digests" in batch:
        return dict(batch["digests"])
    names = {key: (rows[0]["method"], rows[0]["signal"]) for key, rows in batch["rows"].items()}
    return {
        key: [digest_of("method", method), digest_of("signal", signal)]
        for key, (method, signal) in names.items()
        if method in _UNCHANGED.split() and signal in SIGNALS
        if origin_of("signal", signal) == "prss"
    }
