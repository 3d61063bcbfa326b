"""Turn down the LoRAs that know the picture. Their users need the trigger words as they are."""

from dataclasses import replace

from torch import Tensor

from ..core.attempt import Attempt, History
from ..core.plan import Plan
from ..detectors.restoration import Picture
from ..detectors.upside_down_lora import LoraUpsideDown, knowledge

# Shares of the user's strength.
STRENGTHS = (0.55, 0.4, 0.3, 0.2)


def at_fault(attempt: Attempt, latent: Tensor, detector: str) -> list[str]:
    """Some LoRA is if their detector objected, since the base model's detectors are asked first.

    Otherwise one is only if the model loses half its knowledge of the picture without them all.
    Of several, those are whose absence costs at least half as much as that of the worst.
    """
    adapters, certain = attempt.request.adapters, detector == LoraUpsideDown.name
    if certain and len(adapters) == 1:
        return list(adapters)
    picture = Picture(attempt, latent, attempt.first.prompt)
    known = knowledge(picture)
    if not certain and not knowledge(picture, adapters) < known / 2:
        return []
    losses = {name: known - knowledge(picture, [name]) for name in adapters}
    return [name for name, loss in losses.items() if loss >= max(losses.values()) / 2]


def weaker(attempt: Attempt, history: History) -> Plan | None:
    """The rejected plan with the LoRAs at fault one step lower, if they have one."""
    last = history.rejected[-1]
    # A run that was stopped at its opening has no picture yet, and no LoRA had a say in that.
    drawn = last.latent if 2 * last.steps > len(attempt.first.timesteps) else None
    blamed = dict(last.plan.strengths)
    if drawn is not None and len(blamed) < len(attempt.request.adapters):
        blamed = dict.fromkeys(at_fault(attempt, drawn, last.detector), 1.0) | blamed
    lower = {name: x for name, now in blamed.items() for x in reversed(STRENGTHS) if x < now}
    return replace(last.plan, applied="lower-strength", strengths=lower) if lower else None
