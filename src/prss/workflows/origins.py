"""Where each method and signal came from, and a digest of its code."""

from pathlib import Path

from ..core.frame import Signal
from ..methods import Preset
from ..store.sources import source_digest


def digest_of(entry: Preset | Signal) -> str:
    if entry.plugged:
        package = str(getattr(entry.plugged[0], "__module__", "")).partition(".")[0]
        return source_digest(entry.plugged, package)
    own = entry.score if isinstance(entry, Signal) else [entry.detectors, entry.remedies]
    return source_digest(own)


def origin_of(entry: Preset | Signal) -> str:
    """The name of a plug-in's file."""
    if not entry.plugged:
        return "prss"
    code = getattr(entry.plugged[0], "__code__", None)
    return Path(code.co_filename).name if code else type(entry.plugged[0]).__name__
