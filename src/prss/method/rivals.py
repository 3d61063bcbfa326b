"""Other published remedies. Here each is applied to the images that the first step flags."""

import random
from collections.abc import Iterator, Sequence

from torch import Tensor

from ..core.equations import magnitude
from ..core.reports import Step
from .case import Case, Plan
from .descent import descend, until
from .search import reworded

RANDOM_TOKENS = 4
NOISE_LEARNING_RATE = 0.01
MAX_NOISE_UPDATES = 50


def random_tokens(case: Case) -> Iterator[Plan]:
    """Insert random tokens between the prompt's words (Somepalli et al., NeurIPS 2023)."""
    # Seeded by the image's noise, so that it repeats with the image and draws on no generator.
    rng = random.Random(str((case.probe.latent.flatten()[:64] > 0).tolist()))
    words = str(case.wording.prompt).split(" ")
    for _ in range(RANDOM_TOKENS):
        words.insert(rng.randint(0, len(words)), rng.choice(case.wording.vocabulary()))
    text = " ".join(words)
    conditioning = case.wording.encode(text)
    passes = case.score(conditioning) <= case.thresholds.flag
    yield reworded("random-tokens", text, conditioning, None, resolved=passes)


def _after_first_minimum(timestep: float, magnitudes: Sequence[float]) -> float | None:
    triples = zip(magnitudes, magnitudes[1:], magnitudes[2:], strict=False)
    return 0.0 if any(before > at < after for before, at, after in triples) else None


def delayed_guidance(case: Case) -> Iterator[Plan]:
    """Follow `u` alone until m has passed a local minimum (Jain et al., CVPR 2025)."""
    yield Plan("delayed-guidance", rule=_after_first_minimum)


def never_guided(case: Case, trace: Sequence[Step], finished: bool) -> str | None:
    unguided = finished and _after_first_minimum(0, [s.magnitude or 0.0 for s in trace]) is None
    return "m had no local minimum, so the prompt was never applied" if unguided else None


def initial_noise(case: Case) -> Iterator[Plan]:
    """Move the initial latent until the first-step m is low (Han et al., NeurIPS 2025)."""
    probe, flag = case.probe, case.thresholds.flag

    def first_magnitude(latent: Tensor) -> Tensor:
        return magnitude(*probe.denoise([probe.prompt, probe.empty], latent, None).chunk(2))

    points = descend(probe.latent, first_magnitude, NOISE_LEARNING_RATE, MAX_NOISE_UPDATES)
    visited = probe.shared.setdefault("initial-noise", [])
    updates, latent, value = until(points, flag, visited, MAX_NOISE_UPDATES)
    case.notes.append(f"{updates} updates of the initial noise left m at {value:.3g}")
    yield Plan("initial-noise", latent=latent, resolved=value <= flag, identity=f"noise {updates}")


def padding(case: Case) -> Iterator[Plan]:
    """Stop the padding from repeating the end-of-text embedding (Kim and No, arXiv 2605.02908)."""
    conditioning = case.wording.encode_unpadded()
    passes = case.score(conditioning) <= case.thresholds.flag
    yield Plan("padding", conditioning, resolved=passes, identity="unpadded")
