"""The default's remedies, gentlest first. Which comes next depends on what was at fault."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from ..core.attempt import Attempt, History, Rejection
from ..core.conditions import START_TOLERANCE
from ..core.errors import ParaphraseError
from ..core.plan import Plan, Rule
from ..core.randomness import noise_key, seed_for
from ..detectors.upside_down_lora import LoraUpsideDown
from . import repel
from .damping import damped_prompts
from .dropping import dropped_words
from .search import reworded
from .watch import Watch, has_profile
from .weakening import weaker

NEW_SEED = Plan("new-seed")
# How much of a reference's detail may stay. The last attempt even turns it over.
GENTLE, FIRM = 0.0, -0.5
# A score of so many times its limit is no bad luck, so a new seed alone would be wasted.
DECISIVE = 1.5


def gentlest_first(attempt: Attempt, history: History) -> Iterator[Plan]:
    """Retries have new noise, so that one unlucky seed can't fail them all."""
    others = _other_plans(attempt, history)
    plan: Plan | None = NEW_SEED
    if _is_decisive(attempt, history.rejected[0]):
        plan = weaker(attempt, history) or next(others, NEW_SEED)
    while plan:
        seed = seed_for("new seed", noise_key(attempt.first.latent), history.retries)
        # Its first step on the user's own noise is paid for already.
        same_noise = plan.conditioning is not None and not history.retries
        strengths = {**history.rejected[-1].plan.strengths, **plan.strengths}
        plan = replace(plan, strengths=strengths, identity=None, traced=False)
        yield plan if same_noise else replace(plan, seed=seed)
        plan = weaker(attempt, history) or next(others, None)


def _is_decisive(attempt: Attempt, rejection: Rejection) -> bool:
    """What a prompt does at the first step, or a LoRA by halfway, it does from any seed."""
    reading, early = rejection.reading, rejection.steps < len(attempt.first.timesteps)
    by_lora = rejection.detector == LoraUpsideDown.name
    at_once = early and (by_lora if attempt.request.adapters else rejection.steps == 1)
    return bool(reading.among) and (at_once or reading.score > DECISIVE * abs(reading.limit or 0))


def _other_plans(attempt: Attempt, history: History) -> Iterator[Plan]:
    """Steering costs the picture most, and only references can verify it, so it comes last."""
    # A match with a reference says nothing against the prompt, so its meaning is left alone.
    memorized = has_profile(attempt) and any(x.reading.among for x in history.rejected)
    plans = (_by_guidance if memorized else _by_seeds)(attempt, history)
    if attempt.references is None:
        yield from plans
        return
    best, most = NEW_SEED, history.max_attempts
    while history.retries < max(most - 1, 2) and (plan := next(plans, None)):
        best = plan if plan.prompt and not best.prompt else best
        yield plan
    while True:
        steer = repel.away(attempt, history, FIRM if history.retries + 1 == most else GENTLE)
        yield replace(best, applied="steer-away", steer=steer) if steer else best


def _by_guidance(attempt: Attempt, history: History) -> Iterator[Plan]:
    """What needs no language model comes first, but leaves the last attempt to a paraphrase.

    The first paraphrase is tried as it is, and the later ones with re-anchoring.
    """
    unaided = chain(dropped_words(attempt, history), damped_prompts(attempt, history))
    while history.retries < max(history.max_attempts - 1 - (attempt.references is not None), 1):
        if not (plan := next(unaided, None)):
            break
        yield plan
    watch, then = Watch(), attempt.limits.conditions
    # First steps can rank paraphrases only near the noise at which they were calibrated.
    if not then or abs(then.first_timestep - attempt.first.step.timestep) <= START_TOLERANCE:
        plans = watch.ranked(attempt, history)
    else:
        plans = _paraphrases(attempt, history, watch.rule(attempt))
    for number, plan in enumerate(plans):
        yield (
            replace(plan, applied="prss")
            if number and plan.rule
            else replace(plan, applied="paraphrase", rule=None)
        )
    yield from unaided
    if all(each.plan.seed is None for each in history.rejected):
        yield NEW_SEED


def _paraphrases(attempt: Attempt, history: History, rule: Rule | None = None) -> Iterator[Plan]:
    try:
        for batch in history.paraphrases() if attempt.prompt else ():
            yield from (reworded("paraphrase", text, encoded, rule) for text, encoded in batch)
    except ParaphraseError as error:
        history.notes.append(f"went on without paraphrases: {error}")


def _by_seeds(attempt: Attempt, history: History) -> Iterator[Plan]:
    """Only one reference that comes back from both seeds hints here that the prompt is at fault."""
    matches = [x.reading.match and x.reading.match.path for x in history.rejected]
    recurs = not has_profile(attempt) and len(matches) > 1 and matches[0] and len({*matches}) == 1
    drops = dropped_words(attempt, history) if recurs else iter(())
    yield next(drops, NEW_SEED)
    yield from drops
    yield from _paraphrases(attempt, history)
    # With references, the last two attempts are for steering.
    while history.retries < history.max_attempts - 2 * (attempt.references is not None):
        yield NEW_SEED
