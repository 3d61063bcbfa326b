"""How far the whole run's magnitudes depart from those of ordinary runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.attempt import Attempt, Reading
from ..core.case import EVIDENCE
from ..core.conditions import Conditions, Reach
from ..core.detector import Detector
from ..core.frame import Frame, Guidance
from ..core.thresholds import Limits
from .profile import Profile, fit_profile, rehearsal_steps

WHOLE_RUN, REHEARSAL = "whole run", "rehearsal"


def profile_of(limits: Limits, first_timestep: float = np.inf) -> Profile | None:
    """For a run that starts there."""
    own = limits.detectors.get(WHOLE_RUN)
    return Profile(**own.state).starting_at(first_timestep) if own else None


class _Evidence(Detector):
    name = EVIDENCE
    needs_prompt = True

    def applies(self, attempt: Attempt) -> bool:
        return attempt.frame is not None

    def guidance(self, attempt: Attempt) -> Guidance:
        """That of the calibration, under which alone its profile holds."""
        return Guidance(*self.settings(attempt)["guidance"])

    def probe(self, attempts: Sequence[Attempt]) -> Sequence[Tensor | None]:
        return [torch.tensor(x.request.guidance, dtype=torch.float64) for x in attempts]

    def choose(self, probed: Sequence[Tensor]) -> Mapping[str, Any]:
        return {"guidance": probed[0].tolist()}

    def measure(self, attempt: Attempt) -> Tensor | None:
        """The timesteps so far, and their magnitudes."""
        trace = attempt.frame.measure() if attempt.frame else attempt.trace
        steps = [(x.timestep, x.magnitude) for x in trace if x.magnitude is not None]
        return torch.tensor(steps, dtype=torch.float64).T

    def fit(self, ordinary: Sequence[Tensor]) -> Any:
        magnitudes = np.array([run[1].tolist() for run in ordinary])
        return asdict(fit_profile(ordinary[0][0].tolist(), magnitudes))

    def score(self, measured: Tensor, state: Any) -> float:
        timesteps, magnitudes = measured.numpy()
        return float(Profile(**state).starting_at(timesteps[0]).evidence(timesteps, magnitudes)[-1])

    def explain(self, attempt: Attempt, reading: Reading) -> str:
        steps = len(reading.trace or attempt.trace)
        return f"the prompt's guidance was unusually strong by step {steps}, with {reading.excess}"


class _Rehearsal(_Evidence):
    """The opening of the same run under the calibrated guidance."""

    key = REHEARSAL

    def score_ordinary(self, measured: Tensor, state: Any) -> float:
        return self.score(measured[:, : rehearsal_steps(measured.shape[1])], state)

    def rehearse(self, attempts: Sequence[Attempt]) -> dict[int, Reading]:
        by_image, readings = {attempt.image: attempt for attempt in attempts}, {}

        def on_frame(frames: Mapping[int, Frame]) -> list[int]:
            going_on = []
            for image, frame in frames.items():
                (reading,) = self.read([attempt := replace(by_image[image], frame=frame)])
                assert reading is not None
                readings[image] = replace(reading, trace=frame.trace)
                settled = reading.score > attempt.limit(self.key) and not attempt.observing
                if not settled and len(frame.trace) < rehearsal_steps(len(frame.timesteps)):
                    going_on.append(image)
            return going_on

        lead = attempts[0]
        rehearsal = lead.host.rehearsal(lead.request, self.guidance(lead))
        lead.host.run(rehearsal, {x.image: x.plan for x in attempts}, on_frame)
        return readings


class Evidence(_Evidence):
    """`watch`'s. A run under any other guidance than the calibrated is judged by a rehearsal."""

    key = WHOLE_RUN
    reach = Reach.ANY_SCHEDULE
    rehearsal = _Rehearsal()

    def parts(self) -> Iterator[Detector]:
        yield from (self, self.rehearsal)

    def read(self, attempts: Sequence[Attempt]) -> Sequence[Reading | None]:
        readings: dict[int, Reading | None] = {}
        foreign = []
        for attempt in attempts:
            frame = attempt.frame or attempt.first
            usual = frame.guidance == self.guidance(attempt) and not attempt.request.has_negative
            # A rehearsal has no callbacks, so it says nothing about the text that one brings in.
            if usual or frame.reprompted:
                (readings[attempt.image],) = super().read([attempt])
            elif not (earlier := attempt.readings.get(self.name)) or not earlier.trace:
                foreign.append(attempt)
        readings |= self.rehearsal.rehearse(foreign) if foreign else {}
        return [readings.get(attempt.image) for attempt in attempts]


class FreeEvidence(_Evidence):
    """The same, only where it costs no evaluation and needs no rehearsal. It stops a copy early."""

    def needed(self, now: Conditions) -> bool:
        return False

    def applies(self, attempt: Attempt) -> bool:
        if not (frame := attempt.frame) or frame.x0 is None:
            return False
        begun = _profile_holds(attempt) if frame.is_first else self.name in attempt.readings
        return begun and frame.guidance == self.guidance(attempt)

    def measure(self, attempt: Attempt) -> Tensor | None:
        return super().measure(attempt) if attempt.request.guided else None


def _profile_holds(attempt: Attempt) -> bool:
    then, now, plan = attempt.limits.conditions, attempt.request.conditions, attempt.plan
    if attempt.request.has_negative or plan.strengths or plan.steer or then is None:
        return False
    # With far fewer steps, each moves the latent further than the profile's did.
    return 2 * now.steps >= then.steps and not then.differences(now, Reach.ANY_SCHEDULE)


DEFAULT = FreeEvidence()
