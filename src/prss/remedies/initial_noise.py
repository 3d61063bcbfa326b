"""Move the initial latent until the first-step m is low (Han et al., NeurIPS 2025)."""

from collections.abc import Iterator

from torch import Tensor

from ..core.attempt import Attempt, History
from ..core.equations import magnitude
from ..core.host import Host
from ..core.plan import Plan
from .descent import descend, until

# As in the authors' generate_images.py.
LEARNING_RATE = 0.01
MAX_UPDATES = 1000


def lacking(host: Host) -> str | None:
    return None if host.starts_from_noise else "a text-to-image pipeline"


def initial_noise(attempt: Attempt, history: History) -> Iterator[Plan]:
    first, flag = attempt.first, attempt.limits.flag

    def first_magnitude(latent: Tensor) -> Tensor:
        return magnitude(*first.denoise([first.prompt, ""], latent, None).chunk(2))

    points = descend(first.latent, first_magnitude, LEARNING_RATE, MAX_UPDATES)
    updates, latent, value = until(points, flag, MAX_UPDATES, first, "initial-noise")
    history.notes.append(f"{updates} updates of the initial noise left m at {value:.3g}")
    yield Plan("initial-noise", latent=latent, resolved=value <= flag, identity=f"noise {updates}")
