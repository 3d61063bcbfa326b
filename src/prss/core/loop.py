"""Run the plans, ask the detectors, keep what passed, and ask the remedies for the next plans."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

from .case import Case, Detector, Reading, Remedy
from .errors import UnsupportedError
from .frame import Frame
from .host import Output
from .plan import STOCK, Plan
from .reports import Step

MAX_ATTEMPTS = 5

Seen = TypeVar("Seen", Frame, Output)
Question = Callable[[Detector, Mapping[Case, Seen]], Mapping[Case, Reading | None]]


def treat(
    cases: Sequence[Case], detectors: Sequence[Detector], remedies: Sequence[Remedy]
) -> list[Output]:
    """The output that is kept for each image of a request. `cases` has them in order."""
    host, request = cases[0].host, cases[0].request

    def plans_for(case: Case) -> Iterator[Plan]:
        return (plan for remedy in remedies for plan in remedy(case))

    next_plans = {case: plans_for(case) for case in cases}

    def passing(seen: Mapping[int, Seen], ask: Question[Seen]) -> dict[Case, Seen]:
        kept = {cases[image]: each for image, each in seen.items()}
        for detector in detectors:
            for case, reading in ask(detector, kept).items():
                if reading is None or _would_hide(reading, case, detector):
                    continue
                case.readings[-1][detector.name] = reading
                if not reading.objects or case.gave_up or case.observing:
                    continue
                shown = kept[case]
                if (latent := shown.x0 if isinstance(shown, Frame) else shown.latent) is not None:
                    case.drawn.append(latent)
                if case.reject(reading.reason, _trace(reading, shown), next_plans[case]):
                    del kept[case]
        return kept

    def on_frame(frames: Mapping[int, Frame]) -> list[int]:
        # A run with no remedy left is only being finished.
        judged = {image: frame for image, frame in frames.items() if not cases[image].gave_up}
        kept = passing(judged, lambda detector, seen: detector.on_frames(seen))
        dropped = [image for image in judged if cases[image] not in kept]
        # Nothing is lost by starting again now, and the new plans can then share the run.
        if dropped and frames[dropped[0]].is_first:
            return []
        return [image for image in frames if image not in dropped]

    while plans := {case.image: case.plan for case in cases if case.output is None}:
        made = host.run(request, plans, on_frame)
        for case, output in passing(made, lambda detector, seen: detector.on_outputs(seen)).items():
            _keep(case, output)
    return [case.output for case in cases if case.output]


def _would_hide(reading: Reading, case: Case, detector: Detector) -> bool:
    """An observed run goes on past an objection, which a later reading must not take back."""
    earlier = case.readings[-1].get(detector.name)
    return bool(case.observing and earlier and earlier.objects and not reading.objects)


def _trace(reading: Reading, seen: Frame | Output) -> list[Step]:
    """A run that is stopped at a step never takes it, so that step shows no steering."""
    *taken, last = trace = reading.trace or seen.trace
    return trace if isinstance(seen, Output) else [*taken, Step(last.timestep, last.magnitude)]


def _keep(case: Case, output: Output) -> None:
    if output.blacked_out:
        case.notes.append("the image is all black, as a safety checker or an overflow leaves it")
    elif not case.readings[0]:
        if len(output.trace) < len(case.first.timesteps):
            raise UnsupportedError("A callback interrupted the run before it could be judged.")
        case.gave_up = True
        cause = ": the scheduler's noise is of an unknown kind" if case.thresholds else ""
        case.notes.append(f"no detector could judge it{cause}")
    if case.plan is not STOCK and case.plan.resolved and not case.changed(output.trace):
        case.gave_up = True
        case.notes.append(f"the plan {case.plan.applied} changed nothing")
    case.output = output
