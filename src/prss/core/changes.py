"""How an image may differ from what was asked for, in sentences for whoever asked."""

from collections.abc import Iterator, Sequence

from .plan import Plan
from .reports import Step


def _left_out(prompt: str, used: str) -> list[str] | None:
    """None if `used` is more than the prompt less some words."""
    kept, gone = used.split(), []
    for word in reversed(prompt.split()):
        if kept and kept[-1] == word:
            kept.pop()
        else:
            gone.append(word)
    return None if kept else gone[::-1]


def changes(prompt: str | None, plan: Plan, trace: Sequence[Step]) -> Iterator[str]:
    """A new seed is no change, since any picture of the prompt was asked for."""
    if plan.prompt is not None and plan.prompt != prompt:
        if gone := _left_out(prompt or "", plan.prompt):
            yield f"These words of the prompt were left out: {' '.join(gone)}"
        else:
            yield f"The prompt was reworded as: {plan.prompt}"
    if plan.conditioning is not None and not plan.conditioning.texts:
        yield "The encoded prompt was altered, so the picture may not show all that it asks for."
    if any(step.weight or not step.guided for step in trace):
        yield "The picture was steered away from the prompt, so it may follow it less closely."
    if plan.steer:
        yield "The picture was steered away from a reference, which may have changed its subject."
    for name, share in plan.strengths.items():
        yield f"The strength of {name} was lowered to {share:.0%} of yours."
