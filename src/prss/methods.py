"""Every method and signal, by name. A method is a preset of detectors and remedies."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeVar

from .core.case import Detector, Remedy
from .core.errors import InputError
from .core.frame import Signal
from .core.host import Host
from .detectors import signals
from .detectors.evidence import Evidence, FreeEvidence
from .detectors.first_step import FirstStep
from .detectors.lora_fit import LoraFit
from .detectors.never_guided import NeverGuided
from .detectors.references import EarlyReference, NearestReference
from .detectors.shield import Shield
from .detectors.sketch import Sketch
from .detectors.snap_back import Glance, SnapBack
from .remedies import engineering, initial_noise, padding, repel, search
from .remedies.delayed_guidance import delayed_guidance
from .remedies.ladder import gentlest_first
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
    pictures: bool = False
    _: KW_ONLY
    # It joins the detectors if the guard has references.
    by_references: Detector = field(default_factory=NearestReference)
    # A plug-in's own functions, which the detectors and remedies adapt.
    plugged: tuple[Any, ...] = ()


def watch(remedies: Watch, evidence: Detector) -> Preset:
    ladder = [remedies.paraphrases, remedies.engineering, remedies.harder]
    return Preset([evidence], ladder, paraphrases=True, profile=True)


_FLAG = [FirstStep()]
METHODS: dict[str, Preset] = {
    "none": Preset(_FLAG, []),
    "auto": Preset(
        [FreeEvidence(), Sketch(), LoraFit(), Glance(), SnapBack()],
        [gentlest_first],
        paraphrases=True,
        profile=True,
        pictures=True,
        by_references=EarlyReference(),
    ),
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
# These take references and no thresholds, so they can't be swept.
BY_REFERENCES = {
    REFERENCES_ALONE: Preset([LoraFit()], [gentlest_first], by_references=EarlyReference()),
    "spell": Preset([Shield()], [repel.spell]),
}
SIGNALS: dict[str, Signal] = {
    "magnitude": Signal("magnitude", signals.magnitude),
    "masked": Signal("masked", signals.masked, True, True, signals.lacking_mask),
    "anisotropy": Signal("anisotropy", signals.anisotropy),
    "anisotropy-sd2": Signal("anisotropy-sd2", signals.anisotropy_sd2),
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
    if name in BY_REFERENCES and name not in METHODS:
        raise InputError(f"The method {name} takes references and no thresholds.")
    return _look_up(METHODS, "method", name)


def signal_named(name: str) -> Signal:
    return _look_up(SIGNALS, "signal", name)
