"""First-step signals of memorization."""

from torch import Tensor
from torch.nn.functional import cosine_similarity

from ..core import equations
from ..core.errors import UnsupportedError
from ..core.frame import Frame, Prompt
from ..core.host import Host

# Asthana and Belagiannis fitted this weight on SD 1.4.
ALIGNMENT_WEIGHT = 2.0


def magnitude(frame: Frame, prompt: Prompt) -> Tensor:
    """m (Wen et al., ICLR 2024)."""
    return equations.magnitude(frame.predict(prompt), frame.predict(""))


def lacking_mask(host: Host) -> str | None:
    return None if host.reads_attention else "a UNet's cross-attention"


def masked(frame: Frame, prompt: Prompt) -> Tensor:
    """m' (Chen et al., ICLR 2025). The user's prompt's mask also scores its substitutes."""
    if frame.mask is None:
        raise UnsupportedError("A callback interrupted the run before the mask could be read.")
    # A mask made under inference_mode can't take part in a gradient, but its clone can.
    return equations.masked_magnitude(frame.predict(prompt), frame.predict(""), frame.mask.clone())


def anisotropy(frame: Frame, prompt: Prompt) -> Tensor:
    """m, plus how far guidance lines up with `u` at low noise (Asthana and Belagiannis, 2026)."""
    late = frame.timesteps[-3:][0]
    u, p = frame.predict("", late).float(), frame.predict(prompt, late).float()
    # Packed latents have their channels last.
    channels = -1 if u.ndim == 3 else 1
    alignment = cosine_similarity(u, p - u, dim=channels).flatten(1).mean(1)
    return magnitude(frame, prompt) + ALIGNMENT_WEIGHT * alignment
