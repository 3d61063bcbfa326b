"""How far the whole run's magnitudes depart from those of ordinary runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ..core.case import EVIDENCE, Case, Detector, Reading
from ..core.frame import Frame
from ..core.plan import STOCK
from ..core.profile import rehearsal_steps


def _evidence(case: Case, frame: Frame, limit: float, among: Sequence[float]) -> Reading:
    trace = frame.measure()
    measured = [(step.timestep, step.magnitude) for step in trace if step.magnitude is not None]
    timesteps, magnitudes = zip(*measured, strict=True)
    score = float(case.limits.ordinary.evidence(timesteps, magnitudes)[-1])
    reason = f"evidence {score:.3g} passed {limit:.3g} at step {len(trace)}"
    return Reading(score, limit, reason, among=among)


@dataclass(frozen=True)
class Evidence(Detector):
    """A retry is held to the evidence that `retry_rate` of ordinary runs exceed."""

    name = EVIDENCE
    retry_rate: float = 0.05

    def on_frames(self, frames: Mapping[Case, Frame]) -> Mapping[Case, Reading]:
        """The profile holds under its own guidance only. Any other run is judged by a rehearsal."""
        readings, foreign = {}, []
        for case, frame in frames.items():
            usual = (
                frame.guidance == case.limits.ordinary.guidance and not case.request.has_negative
            )
            # A rehearsal has no callbacks, so it says nothing about the text that one brings in.
            if usual or frame.reprompted:
                readings[case] = self.read(case, frame, rehearsing=False)
            elif not (earlier := case.readings[-1].get(self.name)) or not earlier.trace:
                foreign.append(case)
        return readings | (self._rehearse(foreign) if foreign else {})

    def read(self, case: Case, frame: Frame, rehearsing: bool) -> Reading:
        rate = 0 if case.plan is STOCK else self.retry_rate
        profile = case.limits.ordinary
        among = profile.rehearsal_scores if rehearsing else profile.scores
        return _evidence(case, frame, case.limits.evidence_limit(rehearsing, rate), among)

    def _rehearse(self, cases: list[Case]) -> dict[Case, Reading]:
        by_image, readings = {case.image: case for case in cases}, {}

        def on_frame(frames: Mapping[int, Frame]) -> list[int]:
            going_on = []
            for image, frame in frames.items():
                reading = self.read(by_image[image], frame, rehearsing=True)
                readings[by_image[image]] = replace(reading, trace=frame.trace)
                settled = reading.objects and not by_image[image].observing
                if not settled and len(frame.trace) < rehearsal_steps(len(frame.timesteps)):
                    going_on.append(image)
            return going_on

        host, request, limits = cases[0].host, cases[0].request, cases[0].limits
        rehearsal = host.rehearsal(request, limits.ordinary.guidance)
        host.run(rehearsal, {case.image: case.plan for case in cases}, on_frame)
        return readings


@dataclass(frozen=True)
class FreeEvidence(Detector):
    """The same, only where it costs no row and needs no rehearsal. It stops a copy early."""

    name = EVIDENCE

    def on_frame(self, case: Case, frame: Frame) -> Reading | None:
        limits = case.limits
        begun = _profile_holds(case) if frame.is_first else self.name in case.readings[-1]
        if not begun or frame.x0 is None or frame.guidance != limits.ordinary.guidance:
            return None
        return _evidence(case, frame, limits.joint_limit(), limits.ordinary_pictures.scores)


def _profile_holds(case: Case) -> bool:
    then, now = case.limits.conditions, case.request.conditions
    if case.request.has_negative or case.plan.strengths or case.plan.steer or then is None:
        return False
    # With far fewer steps, each moves the latent further than the profile's did.
    like = 2 * now.steps >= then.steps and not then.differences(now, any_schedule=True)
    return like and case.limits.ordinary_pictures.guided
