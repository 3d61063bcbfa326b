"""A signal at every step of an unguarded run, where the signal has a meaning after the first."""

import torch
from torch import Tensor

from ..core.equations import masked_magnitude
from ..method.case import finite
from ..method.registry import signal_named
from ..running.generations import Generation
from ..running.runner import Runner


def survey_signals(
    runner: Runner, signals: list[str], masks: bool = False, steps: int | None = None
) -> tuple[list[Generation], list[dict[str, list[float]]]]:
    """Runs the call unguarded. For each image: its generation, and each signal by step.

    The run stops after `steps`, unless it is needed whole for the mask.
    """
    guidance: list[Tensor] = []
    masks = masks or any("mask" in signal_named(name).needs for name in signals)
    made = (
        runner.survey(masks=True, observe=guidance.append) if masks else runner.survey(steps=steps)
    )
    traces = []
    for image, (generation, probe) in enumerate(zip(made, runner.probes, strict=True)):
        known = {"magnitude": [step.magnitude or 0.0 for step in generation.trace]}
        if probe.mask is not None:
            own = torch.stack([difference[image] for difference in guidance])
            known["masked"] = masked_magnitude(own, torch.zeros_like(own), probe.mask).tolist()
        for name in set(signals) - set(known):
            known[name] = [finite(signal_named(name).score(probe, probe.prompt).item())]
        traces.append(known)
    return made, traces
