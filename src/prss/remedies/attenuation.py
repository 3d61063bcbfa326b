"""GUARD's cross-attention attenuation (Zhao, Triantafillou and Triantafillou, ICML 2026)."""

from collections.abc import Iterator
from dataclasses import replace

from ..core.attempt import Attempt, History
from ..core.host import Host
from ..core.plan import Attenuation, Plan

# As in the authors' README, for attenuation alone.
SETTINGS = Attenuation(deviations=0.01, scale=0.3)


def lacking(host: Host) -> str | None:
    return None if host.attenuates else "a UNet whose cross-attention is neither compiled nor fused"


def attenuation(attempt: Attempt, history: History) -> Iterator[Plan]:
    conditioning = replace(attempt.first.prompt, attenuation=SETTINGS)
    passes = attempt.score(conditioning) <= attempt.limits.flag
    yield Plan("attenuation", conditioning, resolved=passes, identity="attenuated")
