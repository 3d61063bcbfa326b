"""Every method and signal, by name. A method is a preset of detectors and remedies."""

import pkgutil
from dataclasses import replace
from importlib import import_module
from typing import TypeVar

from . import detectors
from .core.conditions import Conditions
from .core.detector import Detector, Method
from .core.errors import InputError
from .core.frame import Signal
from .detectors import signals
from .detectors.evidence import Evidence
from .detectors.first_step import FirstStep
from .detectors.never_guided import NeverGuided
from .detectors.references import EarlyReference
from .detectors.shield import Shield
from .remedies import attenuation, engineering, initial_noise, padding, repel, search
from .remedies.delayed_guidance import delayed_guidance
from .remedies.ladder import gentlest_first
from .remedies.random_tokens import random_tokens
from .remedies.watch import Watch

T = TypeVar("T")

AUTO, REFERENCES_ALONE = "auto", "references"


def _default_detectors() -> list[Detector]:
    """Any file in detectors/ joins the default guard by naming one `DEFAULT`."""
    files = pkgutil.iter_modules(detectors.__path__, f"{detectors.__name__}.")
    return [x.DEFAULT for file in files if hasattr(x := import_module(file.name), "DEFAULT")]


def watch(remedies: Watch, evidence: Detector) -> Method:
    ladder = [remedies.paraphrases, remedies.engineering, remedies.harder]
    return Method([evidence], ladder, paraphrases=True)


_FLAG = [FirstStep()]
METHODS: dict[str, Method] = {
    "none": Method(_FLAG, []),
    AUTO: Method(
        _default_detectors(), [gentlest_first], paraphrases=True, by_references=EarlyReference()
    ),
    "watch": watch(Watch(), Evidence()),
    "prss": Method(_FLAG, [search.prss], paraphrases=True, ramp=True),
    "ss": Method(_FLAG, [search.ss], paraphrases=True),
    "pr": Method(_FLAG, [engineering.pr], ramp=True),
    "pe": Method(_FLAG, [engineering.pe]),
    "random-tokens": Method(_FLAG, [random_tokens], needs_text=True),
    "delayed-guidance": Method([*_FLAG, NeverGuided()], [delayed_guidance]),
    "initial-noise": Method(_FLAG, [initial_noise.initial_noise], lacking=initial_noise.lacking),
    "padding": Method(_FLAG, [padding.padding], lacking=padding.lacking, needs_text=True),
    "attenuation": Method(_FLAG, [attenuation.attenuation], lacking=attenuation.lacking),
}
_DESCRIPTIONS = {
    "none": "The model with no guard.",
    AUTO: "The default guard. It judges the guidance and the picture. It then drops or damps "
    "words, weakens a LoRA or paraphrases, and judges the retry too.",
    "watch": "PRSS, triggered by the guidance of the whole run. It judges its retries too.",
    "prss": "Semantic search for a paraphrase, with re-anchoring away from the prompt (Chen et "
    "al., CVPR 2025).",
    "ss": "PRSS's semantic search for a paraphrase, with no re-anchoring.",
    "pr": "Prompt engineering, with PRSS's re-anchoring away from the prompt.",
    "pe": "Prompt engineering: gradient descent on the encoded prompt (Wen et al., ICLR 2024).",
    "random-tokens": "Four random tokens are put into the prompt (Somepalli et al., NeurIPS 2023).",
    "delayed-guidance": "The prompt is ignored until its guidance has passed a local minimum (Jain "
    "et al., CVPR 2025).",
    "initial-noise": "Gradient descent on the initial noise (Han et al., NeurIPS 2025).",
    "padding": "Other padding tokens, and no end-of-text embedding (Kim and No, 2026).",
    "attenuation": "GUARD's damping of attention to the tokens that stand out (Zhao et al., ICML "
    "2026).",
}
METHODS.update({k: replace(x, description=_DESCRIPTIONS[k]) for k, x in METHODS.items()})
# These take references and no thresholds, so they can't be swept.
BY_REFERENCES = {
    REFERENCES_ALONE: Method([], [gentlest_first], by_references=EarlyReference()),
    "spell": Method([Shield()], [repel.spell]),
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


def _add(registry: dict[str, T], kind: str, name: str, entry: T) -> None:
    if name in registry:
        raise InputError(f"There is already a {kind} named {name!r}.")
    registry[name] = entry


def register_method(name: str, method: Method) -> None:
    """Make it available to `Guard` and to every command, and its detectors to `calibrate`."""
    _add(METHODS, "method", name, method)


def register_signal(signal: Signal) -> None:
    """Make it available to `Guard`, `calibrate` and every command."""
    _add(SIGNALS, "signal", signal.name, signal)


def register_detector(detector: Detector) -> None:
    """Add it to the default guard, and to what `calibrate` fits."""
    known = {y.key: y for method in METHODS.values() for x in method.detectors for y in x.parts()}
    for part in detector.parts():
        _add(known, "detector", part.key, part)
    METHODS[AUTO] = replace(METHODS[AUTO], detectors=[*METHODS[AUTO].detectors, detector])


def calibrated_detectors(now: Conditions) -> list[Detector]:
    """Those of every method that suit the model."""
    every = (x for method in METHODS.values() for x in method.detectors)
    parts = (x for each in every if now.prompted or not each.needs_prompt for x in each.parts())
    return list({x.key: x for x in parts if x.calibrated}.values())


def method_named(name: str) -> Method:
    if name in BY_REFERENCES and name not in METHODS:
        raise InputError(f"The method {name} takes references and no thresholds.")
    return _look_up(METHODS, "method", name)


def signal_named(name: str) -> Signal:
    return _look_up(SIGNALS, "signal", name)
