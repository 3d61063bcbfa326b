"""An unguarded run that is only measured."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.equations import finite, masked_magnitude
from ..core.frame import Frame
from ..core.host import Host, Output, Request
from ..core.plan import STOCK
from ..methods import signal_named


@dataclass(frozen=True)
class Survey:
    """`signals` has each one by step, as far as it has a meaning after the first.

    `steady` is false if the run's guidance changed on the way.
    """

    output: Output
    signals: dict[str, list[float]]
    steady: bool


def wants_masks(signals: Sequence[str]) -> bool:
    return any(signal_named(name).masked for name in signals)


def survey(
    host: Host,
    request: Request,
    signals: Sequence[str] = (),
    steps: int | None = None,
    on_step: Callable[[int], None] = lambda images: None,
) -> list[Survey]:
    """For each image. Cut short at `steps`, the run makes no picture and no mask."""
    last: dict[int, Frame] = {}
    unsteady: set[int] = set()
    differences: list[list[Tensor]] = [[] for _ in request.first]
    masked = host.reads_attention and steps is None

    def on_frame(frames: Mapping[int, Frame]) -> list[int]:
        for image, frame in frames.items():
            if request.conditions.prompted:
                frame.measure()
            if frame.guidance != request.guidance:
                unsteady.add(image)
            if masked:
                differences[image].append(frame.predict(frame.prompt) - frame.predict("").float())
        last.update(frames)
        on_step(len(frames))
        return [image for image, frame in frames.items() if len(frame.trace) != steps]

    outputs = host.run(request, dict.fromkeys(range(len(request.first)), STOCK), on_frame)
    surveys = []
    for image, first in enumerate(request.first):
        output = outputs.get(image) or Output(last[image].trace)
        known = {"magnitude": [step.magnitude or 0.0 for step in output.trace]}
        if first.mask is not None and differences[image]:
            own = torch.cat(differences[image])
            known["masked"] = masked_magnitude(own, torch.zeros_like(own), first.mask).tolist()
        for name in set(signals) - set(known):
            known[name] = [finite(signal_named(name).score(first, first.prompt).item())]
        surveys.append(Survey(output, known, image not in unsteady))
    return surveys
