"""Prompt engineering (Wen et al., ICLR 2024): gradient descent on the text encoder's output."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from ..core.attempt import Attempt, History
from ..core.plan import Plan, Rule
from .descent import descend, until

LEARNING_RATE = 0.05
MAX_UPDATES = 10


def engineered(
    attempt: Attempt, history: History, target: float, applied: str, rule: Rule | None
) -> Plan:
    """Lower the first-step signal to `target`, leaving the start token without a gradient."""
    prompt = attempt.first.prompt

    def signal(tokens: Tensor) -> Tensor:
        return attempt.signal.score(attempt.first, replace(prompt, tokens=tokens))

    points = descend(prompt.tokens, signal, LEARNING_RATE, MAX_UPDATES, frozen=1)
    conditionings = ((replace(prompt, tokens=tokens), loss) for tokens, loss in points)
    # A later step or a reference image can flag a prompt that is under the target already.
    goal = target if attempt.score() > target else attempt.score() / 2
    updates, conditioning, score = until(
        conditionings, goal, MAX_UPDATES, attempt.first, ("engineered", attempt.signal.name)
    )
    history.notes.append(
        f"{updates} updates of the prompt's embedding left the signal at {score:.3g}"
    )
    identity = f"engineered {attempt.signal.name} {updates}"
    return Plan(applied, conditioning, rule=rule, resolved=score <= target, identity=identity)


def pe(attempt: Attempt, history: History) -> Iterator[Plan]:
    yield engineered(attempt, history, attempt.limits.flag, "pe", None)


def pr(attempt: Attempt, history: History) -> Iterator[Plan]:
    yield engineered(
        attempt, history, attempt.limits.flag, "pr", attempt.anchoring(attempt.limits.ramp)
    )
