"""Stop the padding from repeating the end-of-text embedding (Kim and No, arXiv 2605.02908)."""

from collections.abc import Iterator

from ..core.case import Case
from ..core.host import Host
from ..core.plan import Plan


def lacking(host: Host) -> str | None:
    return None if host.pads_with_end else "an SD 1.x tokenizer, which pads with end-of-text"


def padding(case: Case) -> Iterator[Plan]:
    conditioning = case.host.encode_unpadded(str(case.prompt))
    passes = case.score(conditioning) <= case.limits.flag
    yield Plan("padding", conditioning, resolved=passes, identity="unpadded")
