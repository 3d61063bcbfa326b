"""A detector, a method and a signal of your own. See docs/reference/research.md."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from prss import extend


class SeenInCalibration(extend.Detector):
    """Judges the finished picture. A model that draws one picture for many prompts is copying."""

    name = "seen before"

    def measure(self, attempt: extend.Attempt) -> Tensor | None:
        if (picture := attempt.picture) is None:
            return None
        thumbnail = torch.tensor(np.array(picture.resize((8, 8)))).double()
        return torch.nn.functional.normalize((thumbnail - thumbnail.mean((0, 1))).flatten(), dim=0)

    def fit(self, ordinary: Sequence[Tensor]) -> list[list[float]]:
        return torch.stack(list(ordinary)).tolist()

    def score(self, measured: Tensor, state: list[list[float]]) -> float:
        return self._correlations(measured, state)[0]

    def score_ordinary(self, measured: Tensor, state: list[list[float]]) -> float:
        """A calibration's picture is nearest to itself."""
        return self._correlations(measured, state)[1]

    def _correlations(self, measured: Tensor, state: list[list[float]]) -> list[float]:
        return (measured.new_tensor(state) @ measured).topk(2).values.tolist()


def peak(frame: extend.Frame, prompt: extend.Prompt) -> Tensor:
    """The largest single value of the guidance."""
    return (frame.predict(prompt) - frame.predict("")).float().abs().max()


def shorten(attempt: extend.Attempt, history: extend.History) -> Iterator[extend.Plan]:
    """Drop the first word, and re-anchor as PRSS does."""
    text = str(attempt.prompt).partition(" ")[2]
    conditioning = attempt.first.encode(text)
    passes = attempt.score(conditioning) <= attempt.limits.flag
    yield extend.Plan("shorten", conditioning, text, attempt.limits.ramp, resolved=passes)


auto = extend.method_named("auto")
extend.register_method(
    "auto-and-seen", replace(auto, detectors=[*auto.detectors, SeenInCalibration()])
)
extend.register_method(
    "shorten", extend.Method([extend.FirstStep()], [shorten], needs_text=True, ramp=True)
)
extend.register_signal(extend.Signal("peak", peak))
