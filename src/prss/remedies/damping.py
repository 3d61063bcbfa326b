"""Blur the encoded prompt. A memorized picture needs its key exactly, and a subject does not.

It needs no text, so it serves `prompt_embeds` and ComfyUI's conditionings.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..core.attempt import Attempt, History
from ..core.plan import STOCK, Conditioning, Plan, Rule
from ..core.randomness import noise_key, seed_for, seeded
from .dropping import DROP_WORDS
from .watch import Watch, fidelity, worth_a_run

# At full strength, each token loses this share of its distance from the empty prompt's, and gets
# noise of so many times that distance.
SHRINK, NOISE = 0.35, 0.8
# One draw at each. The first step shows which of them suit the model.
STRENGTHS = (0.5, 0.75, *[1.0] * 6, *[1.15] * 8)
# In deviations above an ordinary first step.
SCREEN = 1.0
# Each damped prompt that fails adds this to the next one's weight in Eq. 15. Twice as much burns
# the colours.
ANCHOR_STEP = 0.07
DAMP_PROMPT = "damp-prompt"


def _centre(own: Tensor, empty: Tensor | None) -> Tensor:
    """The empty prompt's tokens where they line up with the prompt's, and else the mean token."""
    if empty is not None:
        chunks, rest = divmod(own.shape[-2], length := (empty := empty.to(own)).shape[-2])
        # CLIP encodes a long prompt in chunks, which all begin with the start token.
        restarts = torch.allclose(own[..., ::length, :], empty[..., :1, :], 0.01, 0.01)
        if not rest and (chunks == 1 or restarts):
            return empty.tile(chunks, 1)
    return own.mean(-2, True)


def _damped(own: Tensor, empty: Tensor | None, strength: float, noise: Tensor | float) -> Tensor:
    """Tokens that the empty prompt shares, as the start token is, stay as they are."""
    centre = _centre(own, empty)
    away = (own - centre).float()
    distances = away.square().mean(-1, True).sqrt()
    return (own + strength * (NOISE * distances * noise - SHRINK * away)).to(own)


def damped(prompt: Conditioning, empty: Conditioning, strength: float, seed: int) -> Conditioning:
    noise = torch.randn(prompt.tokens.shape, generator=seeded([seed])[0]).to(prompt.tokens.device)
    tokens = _damped(prompt.tokens, empty.tokens, strength, noise)
    # One vector has no neighbours to average its noise away.
    pooled = None if prompt.pooled is None else _damped(prompt.pooled, empty.pooled, strength, 0)
    return replace(prompt, tokens=tokens, pooled=pooled, texts={})


def damped_prompts(attempt: Attempt, history: History) -> Iterator[Plan]:
    """Gentlest first, those whose first step looks ordinary and still points the prompt's way.

    Where words were dropped already, what is left of the prompt needs less damping.
    """
    first, plans = attempt.first, (each.plan for each in reversed(history.rejected))
    base = next((plan for plan in plans if plan.applied == DROP_WORDS), STOCK)
    for number, strength in enumerate(STRENGTHS):
        seed = seed_for("damping", noise_key(first.latent), number)
        text = damped(base.conditioning or first.prompt, first.encode(""), strength, seed)
        ordinary = attempt.score(text) <= worth_a_run(attempt, SCREEN)
        if ordinary and fidelity(attempt, text) >= Watch.fidelity:
            yield Plan(DAMP_PROMPT, text, base.prompt, _anchor(attempt, history))


def _anchor(attempt: Attempt, history: History) -> Rule | None:
    """Eq. 16 would give these no weight, since they were chosen for an ordinary magnitude."""
    weight = ANCHOR_STEP * sum(each.plan.applied == DAMP_PROMPT for each in history.rejected)
    return attempt.anchoring(lambda timestep, magnitudes: min(weight, 1)) if weight else None
