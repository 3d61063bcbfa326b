"""The default's remedies, gentlest first. Which comes next depends on what was at fault."""

from collections.abc import Iterator
from dataclasses import replace

from ..core.attempt import Attempt, History
from ..core.conditions import START_TOLERANCE
from ..core.errors import ParaphraseError
from ..core.plan import Plan, Rule
from ..core.randomness import noise_key, seed_for
from . import repel
from .search import reworded
from .watch import Watch
from .weakening import weaker

NEW_SEED = Plan("new-seed")
# How much of a reference's detail may stay. The last attempt even turns it over.
GENTLE, FIRM = 0.0, -0.5


def gentlest_first(attempt: Attempt, history: History) -> Iterator[Plan]:
    """Every retry has new noise, so that one unlucky seed can't fail them all."""
    others = _other_plans(attempt, history)
    plan: Plan | None = NEW_SEED
    while plan:
        seed = seed_for("new seed", noise_key(attempt.first.latent), history.retries)
        strengths = {**history.rejected[-1].plan.strengths, **plan.strengths}
        yield replace(plan, seed=seed, strengths=strengths, identity=None, traced=False)
        plan = weaker(attempt, history) or next(others, None)


def _other_plans(attempt: Attempt, history: History) -> Iterator[Plan]:
    """Steering costs the picture most, and only references can verify it, so it comes last."""
    guided = attempt.thresholds and attempt.request.conditions.prompted
    plans = (_by_guidance if guided else _by_seeds)(attempt, history)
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
    """The first paraphrase is tried as it is, and the later ones with re-anchoring."""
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
    yield from watch.engineering(attempt, history)


def _paraphrases(attempt: Attempt, history: History, rule: Rule | None = None) -> Iterator[Plan]:
    try:
        for batch in history.paraphrases() if attempt.prompt else ():
            yield from (reworded("paraphrase", text, encoded, rule) for text, encoded in batch)
    except ParaphraseError as error:
        history.notes.append(f"went on without paraphrases: {error}")


def _by_seeds(attempt: Attempt, history: History) -> Iterator[Plan]:
    """Nothing says here that the prompt is at fault, so a second seed comes before the LLM."""
    yield NEW_SEED
    yield from _paraphrases(attempt, history)
    # With references, the last two attempts are for steering.
    while history.retries < history.max_attempts - 2 * (attempt.references is not None):
        yield NEW_SEED
