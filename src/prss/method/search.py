"""Semantic search: a paraphrase that is not memorized stands in for the prompt."""

from collections.abc import Iterator

from ..core.errors import ParaphraseError
from ..core.reports import Candidate
from .case import Case, Plan, Rule
from .engineering import pr
from .probe import Conditioning


def scored_paraphrases(case: Case) -> Iterator[tuple[Candidate, Conditioning]]:
    """Paraphrases in order, scored on the image's own noise and recorded as they are read."""
    for batch in case.wording.paraphrases():
        case.probe.prefetch([conditioning for _, conditioning in batch])
        for text, conditioning in batch:
            case.candidates.append(Candidate(text, case.score(conditioning)))
            yield case.candidates[-1], conditioning


def reworded(
    applied: str, text: str, conditioning: Conditioning, rule: Rule | None, resolved: bool = True
) -> Plan:
    return Plan(applied, conditioning, text, rule, resolved=resolved, identity=f"text {text}")


def _search(case: Case, applied: str, rule: Rule | None) -> Iterator[Plan]:
    """The first that passes, or else the lowest. Only a match with a reference asks for more."""
    lowest, passed = case.score(case.probe.prompt), False
    best = Plan(applied, rule=rule, resolved=False)
    try:
        for candidate, conditioning in scored_paraphrases(case):
            if candidate.score <= case.thresholds.flag:
                passed = True
                yield reworded(applied, candidate.prompt, conditioning, rule)
            elif candidate.score < lowest:
                lowest = candidate.score
                best = reworded(applied, candidate.prompt, conditioning, rule, resolved=False)
    except ParaphraseError as error:
        case.notes.append(f"fell back to pr: {error}")
        yield from pr(case)
        return
    if not passed:
        case.notes.append(f"no paraphrase got under the flag; the lowest signal was {lowest:.3g}")
        yield best


def ss(case: Case) -> Iterator[Plan]:
    return _search(case, "ss", None)


def prss(case: Case) -> Iterator[Plan]:
    return _search(case, "prss", case.thresholds.ramp)
