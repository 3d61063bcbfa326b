"""Every method and signal, by name."""

from typing import TypeVar

from ..core.errors import InputError
from . import engineering, rivals, search, signals
from .case import Method, Signal
from .watch import Watch

T = TypeVar("T")

METHODS: dict[str, Method] = {
    "none": Method(lambda case: iter(())),
    "watch": Watch().method(),
    "prss": Method(search.prss, needs=frozenset({"paraphrases", "ramp"})),
    "ss": Method(search.ss, needs=frozenset({"paraphrases"})),
    "pr": Method(engineering.pr, needs=frozenset({"ramp"})),
    "pe": Method(engineering.pe),
    "random-tokens": Method(rivals.random_tokens, needs=frozenset({"text"})),
    "delayed-guidance": Method(rivals.delayed_guidance, verify=rivals.never_guided),
    "initial-noise": Method(rivals.initial_noise, needs=frozenset({"noise"})),
    "padding": Method(rivals.padding, needs=frozenset({"text", "padding"})),
}
SIGNALS: dict[str, Signal] = {
    "magnitude": Signal(signals.magnitude),
    "masked": Signal(signals.masked, needs=frozenset({"mask", "text"})),
    "anisotropy": Signal(signals.anisotropy),
}


def _look_up(registry: dict[str, T], kind: str, name: str) -> T:
    if name not in registry:
        raise InputError(f"There is no {kind} {name!r}. Choose from: {', '.join(registry)}.")
    return registry[name]


def _add(registry: dict[str, T], kind: str, name: str, entry: T) -> None:
    if name in registry:
        raise InputError(f"There is already a {kind} named {name!r}.")
    registry[name] = entry


def method_named(name: str) -> Method:
    return _look_up(METHODS, "method", name)


def signal_named(name: str) -> Signal:
    return _look_up(SIGNALS, "signal", name)


def register_method(name: str, method: Method) -> None:
    """Make `method` available to `Guard` and to every command."""
    _add(METHODS, "method", name, method)


def register_signal(name: str, signal: Signal) -> None:
    """Make `signal` available to `Guard`, `calibrate` and every command."""
    _add(SIGNALS, "signal", name, signal)
