"""Stop the padding from repeating the end-of-text embedding (Kim and No, arXiv 2605.02908)."""

from collections.abc import Iterator

from ..core.attempt import Attempt, History
from ..core.host import Host
from ..core.plan import Plan


def lacking(host: Host) -> str | None:
    return None if host.pads_with_end else "an SD 1.x tokenizer, which pads with end-of-text"


def padding(attempt: Attempt, history: History) -> Iterator[Plan]:
    conditioning = attempt.host.encode_unpadded(str(attempt.prompt))
    passes = attempt.score(conditioning) <= attempt.limits.flag
    yield Plan("padding", conditioning, resolved=passes, identity="unpadded")
