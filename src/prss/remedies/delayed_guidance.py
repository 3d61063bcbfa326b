"""Follow `u` alone until m has passed a local minimum (Jain et al., CVPR 2025)."""

from collections.abc import Iterator, Sequence

from ..core.attempt import Attempt, History
from ..core.plan import Plan


def _after_first_minimum(timestep: float, magnitudes: Sequence[float]) -> float | None:
    triples = zip(magnitudes, magnitudes[1:], magnitudes[2:], strict=False)
    return 0.0 if any(before > at < after for before, at, after in triples) else None


def delayed_guidance(attempt: Attempt, history: History) -> Iterator[Plan]:
    yield Plan("delayed-guidance", rule=_after_first_minimum)
