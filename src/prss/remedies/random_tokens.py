"""Insert random tokens between the prompt's words (Somepalli et al., NeurIPS 2023)."""

import random
from collections.abc import Iterator
from dataclasses import replace

from ..core.attempt import Attempt, History
from ..core.plan import Plan
from ..core.randomness import noise_key
from .search import reworded

TOKENS = 4


def _is_text(token: str) -> bool:
    """A byte-level vocabulary also holds parts of characters, which decode to U+FFFD."""
    return token.isprintable() and bool(token.strip()) and "\ufffd" not in token


def random_tokens(attempt: Attempt, history: History) -> Iterator[Plan]:
    rng, vocabulary = random.Random(noise_key(attempt.first.latent)), attempt.host.vocabulary()
    tokens = filter(_is_text, iter(lambda: rng.choice(vocabulary), None))
    words = str(attempt.prompt).split(" ")
    for _ in range(TOKENS):
        words.insert(rng.randint(0, len(words)), next(tokens))
    conditioning = attempt.first.encode(text := " ".join(words))
    plan = reworded("random-tokens", text, conditioning, None)
    yield replace(plan, resolved=attempt.score(conditioning) <= attempt.limits.flag)
