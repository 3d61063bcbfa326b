"""The default's remedies, gentlest first. Which comes next depends on what was at fault."""

from collections.abc import Iterator
from dataclasses import replace

from ..core.case import Case
from ..core.conditions import START_TOLERANCE
from ..core.errors import ParaphraseError
from ..core.plan import Plan, Rule
from ..core.randomness import noise_key, seed_for
from . import repel
from .search import reworded
from .watch import Watch

NEW_SEED = Plan("new-seed")
# Shares of the user's strength.
STRENGTHS = (0.75, 0.6, 0.45, 0.3)
# How much of a reference's detail may stay. The last attempt even turns it over.
GENTLE, FIRM = 0.0, -0.5


def gentlest_first(case: Case) -> Iterator[Plan]:
    """Every retry has new noise, so that one unlucky seed can't fail them all."""
    others = _other_plans(case)
    plan: Plan | None = NEW_SEED
    while plan:
        seed = seed_for("new seed", noise_key(case.first.latent), len(case.tried))
        strengths = {**case.plan.strengths, **plan.strengths}
        yield replace(plan, seed=seed, strengths=strengths, identity=None, traced=False)
        plan = _weaker(case) or next(others, None)


def _weaker(case: Case) -> Plan | None:
    """A LoRA's user needs its trigger words, so a paraphrase is of no use against it."""
    if (adapter := case.objection.adapter) is None:
        return None
    now = case.plan.strengths.get(adapter, 1)
    if (share := next((x for x in STRENGTHS if x < now), None)) is None:
        return None
    return replace(case.plan, applied="lower-strength", strengths={adapter: share})


def _other_plans(case: Case) -> Iterator[Plan]:
    """Steering costs the picture most, and only references can verify it, so it comes last."""
    plans = _by_guidance(case) if case.thresholds else _by_references(case)
    if case.references is None:
        yield from plans
        return
    best = NEW_SEED
    while len(case.tried) < max(case.max_attempts - 1, 2) and (plan := next(plans, None)):
        best = plan if plan.prompt and not best.prompt else best
        yield plan
    while True:
        steer = repel.away(case, FIRM if len(case.tried) + 1 == case.max_attempts else GENTLE)
        yield replace(best, applied="steer-away", steer=steer) if steer else best


def _by_guidance(case: Case) -> Iterator[Plan]:
    """The first paraphrase is tried as it is, and the later ones with re-anchoring."""
    watch, then = Watch(), case.limits.conditions
    # First steps can rank paraphrases only near the noise at which they were calibrated.
    near = not then or abs(then.first_timestep - case.first.step.timestep) <= START_TOLERANCE
    plans = watch.ranked(case) if near else _paraphrases(case, watch.rule(case))
    for number, plan in enumerate(plans):
        yield (
            replace(plan, applied="prss")
            if number and plan.rule
            else replace(plan, applied="paraphrase", rule=None)
        )
    yield from watch.engineering(case)


def _paraphrases(case: Case, rule: Rule | None = None) -> Iterator[Plan]:
    try:
        for batch in case.reworded() if case.prompt else ():
            yield from (reworded("paraphrase", text, encoded, rule) for text, encoded in batch)
    except ParaphraseError as error:
        case.notes.append(f"went on without paraphrases: {error}")


def _by_references(case: Case) -> Iterator[Plan]:
    """Nothing says here that the prompt is at fault, so a second seed comes before the LLM."""
    yield NEW_SEED
    yield from _paraphrases(case)
    while len(case.tried) < case.max_attempts - 2:
        yield NEW_SEED
