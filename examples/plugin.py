"""A method and a signal of your own: prss generate --plugin examples/plugin.py --method shorten"""

from collections.abc import Iterator

from torch import Tensor

from prss.extend import (
    Case,
    Conditioning,
    Method,
    Plan,
    Probe,
    Signal,
    register_method,
    register_signal,
)


def peak(probe: Probe, conditioning: Conditioning) -> Tensor:
    """The largest single value of the guidance."""
    return (probe.predict(conditioning) - probe.predict(probe.empty)).float().abs().max()


def shorten(case: Case) -> Iterator[Plan]:
    """Drop the first word, and re-anchor as PRSS does."""
    text = str(case.wording.prompt).partition(" ")[2]
    conditioning = case.wording.encode(text)
    passes = case.score(conditioning) <= case.thresholds.flag
    yield Plan("shorten", conditioning, text, case.thresholds.ramp, resolved=passes)


register_signal("peak", Signal(peak))
register_method("shorten", Method(shorten, needs=frozenset({"text", "ramp"})))
