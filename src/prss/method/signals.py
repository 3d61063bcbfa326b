"""First-step signals of memorization."""

from torch import Tensor
from torch.nn.functional import cosine_similarity

from ..core import equations
from .probe import Conditioning, Probe

# Asthana and Belagiannis fitted this weight on SD 1.4.
ALIGNMENT_WEIGHT = 2.0


def magnitude(probe: Probe, conditioning: Conditioning) -> Tensor:
    """m (Wen et al., ICLR 2024)."""
    return equations.magnitude(probe.predict(conditioning), probe.predict(probe.empty))


def masked(probe: Probe, conditioning: Conditioning) -> Tensor:
    """m' (Chen et al., ICLR 2025). The user's prompt's mask also scores its substitutes."""
    assert probe.mask is not None
    p, u = probe.predict(conditioning), probe.predict(probe.empty)
    # A mask made under inference_mode can't take part in a gradient, but its clone can.
    return equations.masked_magnitude(p, u, probe.mask.clone())


def anisotropy(probe: Probe, conditioning: Conditioning) -> Tensor:
    """m, plus how far guidance lines up with `u` at low noise (Asthana and Belagiannis, 2026)."""
    late = probe.timesteps()[-3:][0]
    u = probe.predict(probe.empty, timestep=late).float()
    p = probe.predict(conditioning, timestep=late).float()
    alignment = cosine_similarity(u, p - u, dim=1).flatten(1).mean(1)
    return magnitude(probe, conditioning) + ALIGNMENT_WEIGHT * alignment
