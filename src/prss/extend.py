"""All that a detector, method, signal or family of your own needs. See docs/reference/research.md.

These are the very types that the built-in ones use.
"""

from .core.attempt import Attempt, History, Reading, Rejection, Remedy
from .core.conditions import Conditions, Reach
from .core.detector import Detector, Method
from .core.frame import Frame, Prompt, Signal
from .core.plan import Conditioning, Plan, Ramp
from .core.reports import Step
from .detectors.first_step import FirstStep
from .detectors.restoration import Picture, RestoringDetector, residuals
from .hosts.diffusers.families import Family, register_family
from .methods import method_named, register_detector, register_method, register_signal

__all__ = [
    "Attempt",
    "Conditioning",
    "Conditions",
    "Detector",
    "Family",
    "FirstStep",
    "Frame",
    "History",
    "Method",
    "Picture",
    "Plan",
    "Prompt",
    "Ramp",
    "Reach",
    "Reading",
    "Rejection",
    "Remedy",
    "RestoringDetector",
    "Signal",
    "Step",
    "method_named",
    "register_detector",
    "register_family",
    "register_method",
    "register_signal",
    "residuals",
]
