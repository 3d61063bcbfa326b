"""First-step signals of memorization."""

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from ..core import equations
from ..core.errors import UnsupportedError
from ..core.frame import Frame, Prompt
from ..core.host import Host

# Asthana and Belagiannis fitted these weights on SD 1.4 and SD 2.
ALIGNMENT_WEIGHT, SD2_ALIGNMENT_WEIGHT = 2.0, 0.1
SD_ALPHAS = (1 - torch.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2).cumprod(0).tolist()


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


def _alignment(frame: Frame, prompt: Prompt) -> Tensor:
    late = frame.timesteps[-3:][0]
    u, p = frame.predict("", late).float(), frame.predict(prompt, late).float()
    # Packed latents have their channels last.
    channels = -1 if u.ndim == 3 else 1
    return cosine_similarity(u, p - u, dim=channels).flatten(1).mean(1)


def anisotropy(frame: Frame, prompt: Prompt) -> Tensor:
    """m, plus how far guidance lines up with `u` at low noise (Asthana and Belagiannis, 2026)."""
    return magnitude(frame, prompt) + ALIGNMENT_WEIGHT * _alignment(frame, prompt)


def anisotropy_sd2(frame: Frame, prompt: Prompt) -> Tensor:
    """Their code for SD 2, which predicts v, also scales m by sqrt(alpha) / (1 - alpha)."""
    alpha = SD_ALPHAS[min(round(frame.timesteps[0]), len(SD_ALPHAS) - 1)]
    scaled: Tensor = alpha**0.5 / (1 - alpha) * magnitude(frame, prompt)
    return scaled + SD2_ALIGNMENT_WEIGHT * _alignment(frame, prompt)
