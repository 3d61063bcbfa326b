"""Is this a copy? The one protocol for asking, and a method as the loop runs it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor

from .attempt import RETRY_RATE, Attempt, Reading, Remedy
from .conditions import Conditions, Reach
from .equations import finite
from .host import Host


class Detector:
    """Give it a `name`, `measure`, `fit` and `score`, and calibration does the rest.

    By default it looks at finished attempts, and shares its method's false-alarm rate. One with a
    limit of its own sets `calibrated` to False, and gives `read` instead.
    """

    name: str
    calibrated = True
    needs_prompt = False
    # How far a call may differ from the calibration.
    reach = Reach.ANY_RUN
    # A cheaper detector. Only attempts that are unusual to it, or that it can't read, come here.
    prefilter: "Detector | None" = None

    @property
    def key(self) -> str:
        """What its calibration is stored under."""
        return self.name

    def parts(self) -> Iterator["Detector"]:
        """Itself, and whatever is calibrated along with it."""
        yield self
        yield from self.prefilter.parts() if self.prefilter else ()

    def needed(self, now: Conditions) -> bool:
        """If so, a call needs its calibration, and nothing is clean unless it has looked."""
        return self.calibrated and (now.prompted or not self.needs_prompt)

    def applies(self, attempt: Attempt) -> bool:
        """It is asked at every step, and when the picture is finished."""
        return attempt.output is not None

    def probe(self, attempts: Sequence[Attempt]) -> Sequence[Tensor | None]:
        """Calibration's first pass, over a few finished runs."""
        return [None] * len(attempts)

    def choose(self, probed: Sequence[Tensor]) -> Mapping[str, Any]:
        """From those, the settings to measure by, such as noise levels, as plain data."""
        return {}

    def settings(self, attempt: Attempt) -> Mapping[str, Any]:
        return attempt.limits.detectors[self.key].settings

    def measure(self, attempt: Attempt) -> Tensor | None:
        """From the frames, the picture or the model. None says that it can't tell."""
        raise NotImplementedError

    def measure_all(self, attempts: Sequence[Attempt]) -> Sequence[Tensor | None]:
        """The attempts are of one request, so their model calls can share a batch."""
        return [self.measure(attempt) for attempt in attempts]

    def measure_ordinary(self, attempts: Sequence[Attempt]) -> Sequence[Tensor | None]:
        """The same for calibration's finished runs, which may take more."""
        return self.measure_all(attempts)

    def fit(self, ordinary: Sequence[Tensor]) -> Any:
        """The state that `score` gets, as plain data."""
        return None

    def score(self, measured: Tensor, state: Any) -> float:
        """Higher is more like a copy. The scale is the detector's own."""
        return float(measured)

    def score_ordinary(self, measured: Tensor, state: Any) -> float:
        """What a calibration's run counts as."""
        return self.score(measured, state)

    def read(self, attempts: Sequence[Attempt]) -> Sequence[Reading | None]:
        state = attempts[0].limits.detectors[self.key].state
        return [
            None if x is None else Reading(finite(self.score(x, state)), self.key)
            for x in self.measure_all(attempts)
        ]

    def explain(self, attempt: Attempt, reading: Reading) -> str:
        """Why it objects, for the report."""
        return f"the detector {self.name} gave {reading.excess}"


@dataclass(frozen=True)
class Method:
    """Detectors, and the remedies for what they flag. `lacking` names what a host would need.

    The flags say which inputs it reads, and so what a sweep must supply and can vary.
    `by_references` joins the detectors if the guard has references, in place of the plain one.
    An evaluation's report explains it by its `description`.
    """

    detectors: Sequence[Detector]
    remedies: Sequence[Remedy]
    _: KW_ONLY
    lacking: Callable[[Host], str | None] = lambda host: None
    needs_text: bool = False
    paraphrases: bool = False
    ramp: bool = False
    retry_rate: float = RETRY_RATE
    by_references: Detector | None = None
    description: str = ""

    @property
    def calibrated(self) -> bool:
        """Whether its limits follow from a false-alarm rate, and not from `flag`."""
        return any(detector.calibrated for detector in self.detectors)

    @property
    def reach(self) -> Reach:
        return min((detector.reach for detector in self.detectors), default=Reach.EXACT)

    def needs(self, now: Conditions) -> list[str]:
        """The calibrations without which a call can't be judged."""
        return [detector.key for detector in self.detectors if detector.needed(now)]
