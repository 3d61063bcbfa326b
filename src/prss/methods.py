"""Every method and signal, by name. A method is a preset of detectors and remedies."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from .core.case import Case, Detector, Remedy
from .core.errors import InputError
from .core.frame import Signal
from .core.host import Host
from .core.plan import Plan
from .detectors import signals
from .detectors.evidence import Evidence
from .detectors.first_step import FirstStep
from .detectors.never_guided import NeverGuided
from .remedies import engineering, initial_noise, padding, redraw, search
from .remedies.delayed_guidance import delayed_guidance
from .remedies.random_tokens import random_tokens
from .remedies.watch import Watch

T = TypeVar("T")

REFERENCES_ALONE = "references"


@dataclass(frozen=True)
class Preset:
    """`lacking` names what a host would need to run it, if anything.

    The flags say which inputs it reads, and so what a sweep must supply and can vary.
    """

    detectors: Sequence[Detector]
    remedies: Sequence[Remedy]
    lacking: Callable[[Host], str | None] = lambda host: None
    needs_text: bool = False
    paraphrases: bool = False
    ramp: bool = False
    profile: bool = False


def watch(remedies: Watch, evidence: Detector) -> Preset:
    ladder = [remedies.paraphrases, remedies.engineering, remedies.harder]
    return Preset([evidence], ladder, paraphrases=True, profile=True)


def _two_seeds(case: Case) -> Iterator[Plan]:
    return islice(redraw.new_seeds(case), 2)


_FLAG = [FirstStep()]
METHODS: dict[str, Preset] = {
    "none": Preset(_FLAG, []),
    "watch": watch(Watch(), Evidence()),
    "prss": Preset(_FLAG, [search.prss], paraphrases=True, ramp=True),
    "ss": Preset(_FLAG, [search.ss], paraphrases=True),
    "pr": Preset(_FLAG, [engineering.pr], ramp=True),
    "pe": Preset(_FLAG, [engineering.pe]),
    "random-tokens": Preset(_FLAG, [random_tokens], needs_text=True),
    "delayed-guidance": Preset([*_FLAG, NeverGuided()], [delayed_guidance]),
    "initial-noise": Preset(_FLAG, [initial_noise.initial_noise], initial_noise.lacking),
    "padding": Preset(_FLAG, [padding.padding], padding.lacking, needs_text=True),
}
# The guard adds the references' detector to every method. This one has no other, so it can't be
# swept over thresholds or chosen without references.
BY_REFERENCES = Preset([], [_two_seeds, redraw.paraphrases, redraw.new_seeds])
SIGNALS: dict[str, Signal] = {
    "magnitude": Signal("magnitude", signals.magnitude),
    "masked": Signal("masked", signals.masked, True, True, signals.lacking_mask),
    "anisotropy": Signal("anisotropy", signals.anisotropy),
}


def _look_up(registry: dict[str, T], kind: str, name: str) -> T:
    if name not in registry:
        raise InputError(f"There is no {kind} {name!r}. Choose from: {', '.join(registry)}.")
    return registry[name]


def add(registry: dict[str, T], kind: str, name: str, entry: T) -> None:
    if name in registry:
        raise InputError(f"There is already a {kind} named {name!r}.")
    registry[name] = entry


def method_named(name: str) -> Preset:
    return _look_up(METHODS, "method", name)


def signal_named(name: str) -> Signal:
    return _look_up(SIGNALS, "signal", name)
