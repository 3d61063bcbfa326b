"""Turn down the LoRAs that know the picture. Their users need the trigger words as they are."""

from dataclasses import replace

from torch import Tensor

from ..core.attempt import Attempt, History, Rejection
from ..core.plan import Plan
from ..detectors.restoration import Picture
from ..detectors.upside_down_lora import LoraUpsideDown, knowledge

# Shares of the user's strength: the first to try, and the lowest.
FIRST, LOWEST = 0.36, 0.2
# With no score to go by, each further try keeps this much. With one, it aims under the limit.
STEP, AIM = 0.7, 0.8


def at_fault(attempt: Attempt, latent: Tensor, certain: bool) -> list[str]:
    """It is `certain` that some LoRA is, if the base model's detectors passed what theirs flagged.

    Otherwise one is only if the model knows the picture under a third as well without them all.
    Of several, those are whose absence costs at least half as much as that of the worst.
    """
    adapters = attempt.request.adapters
    if certain and len(adapters) == 1:
        return list(adapters)
    picture = Picture(attempt, latent, attempt.first.prompt)
    known = knowledge(picture)
    if not certain and not knowledge(picture, adapters) < known / 3:
        return []
    if len(adapters) == 1:
        return list(adapters)
    losses = {name: known - knowledge(picture, [name]) for name in adapters}
    return [name for name, loss in losses.items() if loss >= max(losses.values()) / 2]


def _lowered(share: float, last: Rejection) -> float:
    """What a LoRA knows of its picture grows with about the square of its strength."""
    if share == 1:
        return FIRST
    reading, step = last.reading, STEP
    if last.detector == LoraUpsideDown.name and reading.limit and reading.limit > 0:
        step = (AIM * reading.limit / reading.score) ** 0.5
    return max(round(share * step, 2), LOWEST)


def weaker(attempt: Attempt, history: History) -> Plan | None:
    """The rejected plan with the LoRAs at fault turned further down, if they can be."""
    last, steps = history.rejected[-1], len(attempt.first.timesteps)
    # A run that was stopped at its opening has no picture yet, and no LoRA had a say in that.
    drawn = next((x.latent for x in reversed(history.rejected) if 2 * x.steps > steps), None)
    certain = any(x.detector == LoraUpsideDown.name and x.steps >= steps for x in history.rejected)
    blamed = dict(last.plan.strengths)
    if drawn is not None and len(blamed) < len(attempt.request.adapters):
        blamed = dict.fromkeys(at_fault(attempt, drawn, certain), 1.0) | blamed
    lower = {name: _lowered(now, last) for name, now in blamed.items() if now > LOWEST}
    return replace(last.plan, applied="lower-strength", strengths=lower) if lower else None
