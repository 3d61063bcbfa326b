"""Prompt engineering (Wen et al., ICLR 2024): gradient descent on the text encoder's output."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from ..core.case import Case
from ..core.plan import Plan, Rule
from .descent import descend, until

LEARNING_RATE = 0.05
MAX_UPDATES = 10


def engineered(case: Case, target: float, applied: str, rule: Rule | None) -> Plan:
    """Lower the first-step signal to `target`, leaving the start token without a gradient."""
    prompt = case.first.prompt

    def signal(tokens: Tensor) -> Tensor:
        return case.signal.score(case.first, replace(prompt, tokens=tokens))

    points = descend(prompt.tokens, signal, LEARNING_RATE, MAX_UPDATES, frozen=1)
    conditionings = ((replace(prompt, tokens=tokens), loss) for tokens, loss in points)
    # A later step or a reference image can flag a prompt that is under the target already.
    goal = target if case.score() > target else case.score() / 2
    updates, conditioning, score = until(
        conditionings, goal, MAX_UPDATES, case.first, ("engineered", case.signal.name)
    )
    case.notes.append(f"{updates} updates of the prompt's embedding left the signal at {score:.3g}")
    identity = f"engineered {case.signal.name} {updates}"
    return Plan(applied, conditioning, rule=rule, resolved=score <= target, identity=identity)


def pe(case: Case) -> Iterator[Plan]:
    yield engineered(case, case.limits.flag, "pe", None)


def pr(case: Case) -> Iterator[Plan]:
    yield engineered(case, case.limits.flag, "pr", case.anchoring(case.limits.ramp))
