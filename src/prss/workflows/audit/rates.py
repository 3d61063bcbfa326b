"""The copy rate over all captions, from the suspicious ones and a sample of the rest."""

from collections.abc import Sequence
from dataclasses import dataclass

from scipy.stats import binomtest


@dataclass(frozen=True)
class Stratum:
    captions: int
    images: int
    copies: int


def copy_rate(strata: Sequence[Stratum]) -> tuple[float, float, float]:
    """The chance that a random caption's image is a copy, with an interval of at least 95%.

    Each stratum has an exact binomial interval, and they share the 5% (Bonferroni).
    """
    present = [stratum for stratum in strata if stratum.captions]
    total, level = sum(stratum.captions for stratum in present), 1 - 0.05 / len(present)
    rate = low = high = 0.0
    for stratum in present:
        share = stratum.captions / total
        if not stratum.images:
            high += share
            continue
        interval = binomtest(stratum.copies, stratum.images).proportion_ci(level)
        rate += share * stratum.copies / stratum.images
        low, high = low + share * float(interval.low), high + share * float(interval.high)
    return rate, low, high
