"""Run the plans, ask the detectors, keep what passed, and ask the remedies for the next plans."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from .attempt import Attempt, History, Reading
from .case import Case
from .detector import Detector, Method
from .equations import finite
from .errors import UnsupportedError
from .frame import Frame
from .host import Output

MAX_ATTEMPTS = 5
# The share of ordinary attempts that a prefilter passes on, at the least.
CLOSER_LOOK = 0.1


def treat(method: Method, starts: Sequence[tuple[Attempt, History]]) -> list[Case]:
    """Takes some images of a request, each from its first attempt to the one that is kept."""
    host, request, limits = starts[0][0].host, starts[0][0].request, starts[0][0].thresholds
    known = limits.detectors if limits else {}
    detectors = [x for x in method.detectors if not x.calibrated or x.key in known]
    budget = tuple(x.key for x in detectors if x.calibrated)
    cases = {
        attempt.image: Case(
            replace(attempt, budget=budget, retry_rate=method.retry_rate), history, method.remedies
        )
        for attempt, history in starts
    }

    def passing(seen: dict[Case, Attempt]) -> dict[Case, Attempt]:
        for detector in detectors:
            for case, reading in list(_readings(detector, seen)):
                attempt, reading = seen[case], _limited(reading, seen[case])
                reason = detector.explain(attempt, reading) if reading.objects else None
                if case.record(detector.name, reading, reason) and case.reject(attempt, reading):
                    del seen[case]
        return seen

    def on_frame(frames: Mapping[int, Frame]) -> list[int]:
        # A run with no remedy left is only being finished.
        judged = {cases[image]: x for image, x in frames.items() if not cases[image].gave_up}
        kept = passing({case: replace(case.attempt, frame=x) for case, x in judged.items()})
        dropped = [case.attempt.image for case in judged if case not in kept]
        # Nothing is lost by starting again now, and the new plans can then share the run.
        if dropped and frames[dropped[0]].is_first:
            return []
        return [image for image in frames if image not in dropped]

    needed = [x for x in method.detectors if x.needed(request.conditions)]
    while plans := {at: x.attempt.plan for at, x in cases.items() if x.output is None}:
        made = host.run(request, plans, on_frame)
        finished = {cases[at]: replace(cases[at].attempt, output=x) for at, x in made.items()}
        for case in passing(finished):
            _keep(case, made[case.attempt.image], needed)
    return list(cases.values())


def _readings(detector: Detector, seen: Mapping[Case, Attempt]) -> Iterator[tuple[Case, Reading]]:
    asked = {case: attempt for case, attempt in seen.items() if detector.applies(attempt)}
    if prefilter := detector.prefilter:
        for case, reading in list(_readings(prefilter, asked)):
            case.record(prefilter.name, Reading(reading.score, reading.among))
            if not _is_unusual(reading, asked[case]):
                del asked[case]
    if asked:
        readings = zip(asked, detector.read(list(asked.values())), strict=True)
        yield from ((case, reading) for case, reading in readings if reading)


def _is_unusual(reading: Reading, attempt: Attempt) -> bool:
    """Whoever accepts more false alarms gets more closer looks too."""
    share = max(CLOSER_LOOK, 5 * (attempt.limits.false_alarms or 0))
    ordinary = attempt.limits.detectors[str(reading.among)].scores
    return share >= 1 or bool(reading.score > np.quantile(ordinary, 1 - share, method="lower"))


def _limited(reading: Reading, attempt: Attempt) -> Reading:
    finite(reading.score)
    if name := reading.among:
        rarity = attempt.limits.budget(name, attempt.budget).rarity(name, reading.score)
        limit = max(attempt.limit(name), -np.inf if reading.limit is None else reading.limit)
        return replace(reading, limit=limit, rarity=rarity)
    stricter = attempt.is_retry and reading.retry_limit is not None
    return replace(reading, limit=reading.retry_limit) if stricter else reading


def _has_looked(detector: Detector, attempt: Attempt) -> bool:
    glance = attempt.readings.get(detector.prefilter.name) if detector.prefilter else None
    return detector.name in attempt.readings or bool(glance and not _is_unusual(glance, attempt))


def _keep(case: Case, output: Output, needed: Sequence[Detector]) -> None:
    attempt, notes = case.attempt, case.history.notes
    blind = [x.name for x in needed if not _has_looked(x, attempt)]
    if output.blacked_out:
        notes.append("the image is all black, as a safety checker or an overflow leaves it")
    elif not case.unguarded or (blind and not case.gave_up):
        if not case.unguarded and len(output.trace) < len(attempt.first.timesteps):
            raise UnsupportedError("A callback interrupted the run before it could be judged.")
        who = f"{' and '.join(blind)} could not" if attempt.readings else "no detector could"
        unknown = attempt.thresholds and output.latent is None
        case.fail(
            f"{who} judge it" + ": the scheduler's noise is of an unknown kind" * bool(unknown)
        )
    if attempt.is_retry and attempt.plan.resolved and not case.changed(output.trace):
        case.fail(f"the plan {attempt.plan.applied} changed nothing")
    case.output = output
