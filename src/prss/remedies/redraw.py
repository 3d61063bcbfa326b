"""Remedies that need no thresholds, since the references judge each finished picture."""

from collections.abc import Iterator

from ..core.case import Case
from ..core.errors import ParaphraseError
from ..core.plan import Plan
from ..core.randomness import noise_key, seed_for
from .search import reworded


def new_seeds(case: Case) -> Iterator[Plan]:
    while True:
        seed = seed_for("new seed", noise_key(case.first.latent), len(case.tried))
        yield Plan("new-seed", seed=seed, identity=f"seed {seed}")


def paraphrases(case: Case) -> Iterator[Plan]:
    """A memorized prompt copies from every seed."""
    try:
        for batch in case.paraphrases if case.prompt else ():
            yield from (reworded("paraphrase", text, encoded, None) for text, encoded in batch)
    except ParaphraseError as error:
        case.notes.append(f"went on with new seeds: {error}")
