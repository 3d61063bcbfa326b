"""Semantic search: a paraphrase that is not memorized stands in for the prompt."""

from collections.abc import Iterator
from dataclasses import replace

from ..core.attempt import Attempt, History
from ..core.errors import ParaphraseError
from ..core.plan import Conditioning, Plan, Rule
from ..core.reports import Candidate
from .engineering import pr


def reworded(applied: str, text: str, conditioning: Conditioning, rule: Rule | None) -> Plan:
    return Plan(applied, conditioning, text, rule, identity=f"text {text}")


def scored(
    attempt: Attempt, history: History, applied: str, rule: Rule | None
) -> Iterator[tuple[Plan, float]]:
    """Paraphrases in order, scored on the image's own noise and recorded as they are read."""
    for batch in history.paraphrases():
        attempt.first.prefetch([conditioning for _, conditioning in batch])
        for text, conditioning in batch:
            history.candidates.append(Candidate(text, score := attempt.score(conditioning)))
            yield reworded(applied, text, conditioning, rule), score


def _search(attempt: Attempt, history: History, applied: str, rule: Rule | None) -> Iterator[Plan]:
    """The first that passes, or else the lowest. Only a match with a reference asks for more."""
    best, lowest, passed = Plan(applied, rule=rule), attempt.score(), False
    try:
        for plan, score in scored(attempt, history, applied, rule):
            if score <= attempt.limits.flag:
                passed = True
                yield plan
            elif score < lowest:
                best, lowest = plan, score
    except ParaphraseError as error:
        history.notes.append(f"fell back to pr: {error}")
        yield from pr(attempt, history)
        return
    if not passed:
        history.notes.append(
            f"no paraphrase got under the flag; the lowest signal was {lowest:.3g}"
        )
        # With no guidance to re-anchor, the user's own prompt would give the same image again.
        if best.conditioning is None and not attempt.request.guided:
            yield from pr(attempt, history)
        else:
            yield replace(best, resolved=False)


def ss(attempt: Attempt, history: History) -> Iterator[Plan]:
    return _search(attempt, history, "ss", None)


def prss(attempt: Attempt, history: History) -> Iterator[Plan]:
    return _search(attempt, history, "prss", attempt.anchoring(attempt.limits.ramp))
