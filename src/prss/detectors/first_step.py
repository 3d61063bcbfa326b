"""The paper's trigger: the first-step signal of the user's prompt is above the flag."""

from collections.abc import Sequence

from ..core.attempt import Attempt, Reading
from ..core.conditions import Reach
from ..core.detector import Detector
from ..core.equations import rarity


class FirstStep(Detector):
    name = "first step"
    calibrated = False
    reach = Reach.EXACT

    def applies(self, attempt: Attempt) -> bool:
        # The mask is known only once an unguarded run has ended.
        ready = not attempt.signal.masked or attempt.first.mask is not None
        return ready and attempt.frame is not None and not attempt.is_retry

    def read(self, attempts: Sequence[Attempt]) -> Sequence[Reading]:
        flag, among = attempts[0].limits.flag, attempts[0].limits.scores
        scores = (attempt.score() for attempt in attempts)
        return [Reading(x, limit=flag, rarity=rarity(x, among) if among else None) for x in scores]

    def explain(self, attempt: Attempt, reading: Reading) -> str:
        return f"the first-step signal was too high, with {reading.excess}"
