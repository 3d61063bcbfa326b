"""Semantic search: a paraphrase that is not memorized stands in for the prompt."""

from collections.abc import Iterator
from dataclasses import replace

from ..core.case import Case
from ..core.errors import ParaphraseError
from ..core.plan import Conditioning, Plan, Rule
from ..core.reports import Candidate
from .engineering import pr


def reworded(applied: str, text: str, conditioning: Conditioning, rule: Rule | None) -> Plan:
    return Plan(applied, conditioning, text, rule, identity=f"text {text}")


def scored(case: Case, applied: str, rule: Rule | None) -> Iterator[tuple[Plan, float]]:
    """Paraphrases in order, scored on the image's own noise and recorded as they are read."""
    for batch in case.reworded():
        case.first.prefetch([conditioning for _, conditioning in batch])
        for text, conditioning in batch:
            case.candidates.append(Candidate(text, score := case.score(conditioning)))
            yield reworded(applied, text, conditioning, rule), score


def _search(case: Case, applied: str, rule: Rule | None) -> Iterator[Plan]:
    """The first that passes, or else the lowest. Only a match with a reference asks for more."""
    best, lowest, passed = Plan(applied, rule=rule), case.score(), False
    try:
        for plan, score in scored(case, applied, rule):
            if score <= case.limits.flag:
                passed = True
                yield plan
            elif score < lowest:
                best, lowest = plan, score
    except ParaphraseError as error:
        case.notes.append(f"fell back to pr: {error}")
        yield from pr(case)
        return
    if not passed:
        case.notes.append(f"no paraphrase got under the flag; the lowest signal was {lowest:.3g}")
        # With no guidance to re-anchor, the user's own prompt would give the same image again.
        if best.conditioning is None and not case.request.guided:
            yield from pr(case)
        else:
            yield replace(best, resolved=False)


def ss(case: Case) -> Iterator[Plan]:
    return _search(case, "ss", None)


def prss(case: Case) -> Iterator[Plan]:
    return _search(case, "prss", case.anchoring(case.limits.ramp))
