"""All that a method or signal of your own needs. docs/extending.md has an example."""

from .core.reports import Step
from .method.case import Case, Method, Plan, Ramp, Signal
from .method.probe import Conditioning, Probe
from .method.registry import register_method, register_signal

__all__ = [
    "Case",
    "Conditioning",
    "Method",
    "Plan",
    "Probe",
    "Ramp",
    "Signal",
    "Step",
    "register_method",
    "register_signal",
]
