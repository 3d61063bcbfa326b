"""The default's remedies, gentlest first. Which comes next depends on what was at fault."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, repeat

from ..core.case import Case
from ..core.errors import ParaphraseError
from ..core.plan import Plan
from ..core.randomness import noise_key, seed_for
from . import repel
from .search import reworded
from .watch import Watch

NEW_SEED = Plan("new-seed")
# Shares of the user's strength.
STRENGTHS = (0.75, 0.6, 0.45, 0.3)
# How much of a picture that is steered away from may stay.
KEPT = (0.25, 0.0)


def gentlest_first(case: Case) -> Iterator[Plan]:
    """Every retry has new noise, so that one unlucky seed can't fail them all."""
    others = _other_plans(case)
    plan: Plan | None = NEW_SEED
    while plan:
        seed = seed_for("new seed", noise_key(case.first.latent), len(case.tried))
        strengths = {**case.plan.strengths, **plan.strengths}
        yield replace(plan, seed=seed, strengths=strengths, identity=None)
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
    """With references, the budget's last attempt is kept for steering, which they can verify."""
    best, plans = NEW_SEED, _by_guidance(case) if case.thresholds else _by_references(case)
    while (case.references is None or len(case.tried) < max(case.max_attempts - 1, 2)) and (
        plan := next(plans, None)
    ):
        best = plan if plan.prompt and not best.prompt else best
        yield plan
    for kept in chain(KEPT, repeat(KEPT[-1])) if case.references is not None else ():
        steer = repel.away(case, kept)
        yield replace(best, applied="steer-away", steer=steer) if steer else best


def _by_guidance(case: Case) -> Iterator[Plan]:
    """The first paraphrase is tried as it is, and the later ones with re-anchoring."""
    for number, plan in enumerate((watch := Watch()).ranked(case)):
        yield plan if number and plan.rule else replace(plan, applied="paraphrase", rule=None)
    yield from watch.engineering(case)


def _by_references(case: Case) -> Iterator[Plan]:
    """Nothing says here that the prompt is at fault, so a second seed comes before the LLM."""
    yield NEW_SEED
    try:
        for batch in case.paraphrases if case.prompt else ():
            yield from (reworded("paraphrase", text, encoded, None) for text, encoded in batch)
    except ParaphraseError as error:
        case.notes.append(f"fell back to steering: {error}")
    while len(case.tried) < case.max_attempts - len(KEPT):
        yield NEW_SEED
