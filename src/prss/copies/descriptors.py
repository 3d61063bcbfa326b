"""Copy descriptors: the cosine of two images' embeddings says whether one copies the other."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

from ..core.errors import InputError, ModelError, first_line
from ..io.pretrained import cache_folder, load_pretrained, pick_device

SSCD_ADDRESS = "https://dl.fbaipublicfiles.com/sscd-copy-detection/{}.torchscript.pt"
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
HALVES = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
MAX_ASPECT = 8

Network = Callable[[Tensor], Tensor]


def _load_sscd(source: str, device: torch.device) -> Network:
    path = Path(source)
    try:
        if source.startswith("https://"):
            path = cache_folder("models") / path.name
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                torch.hub.download_url_to_file(source, str(path))
        with warnings.catch_warnings():
            # SSCD is published as TorchScript only, so there is nothing to move on to.
            warnings.filterwarnings("ignore", message=".*torch.jit.load.*")
            network: Network = torch.jit.load(path, map_location=device).eval()
    except (OSError, RuntimeError, ValueError) as error:
        raise ModelError(
            f"Can't load SSCD from {source}: {first_line(error)}. "
            "Give a downloaded copy with --descriptor-weights."
        ) from error
    return network


def _load_dinov2(source: str, device: torch.device) -> Network:
    from transformers import Dinov2Model

    model = load_pretrained(Dinov2Model, source).to(device)
    return lambda pixels: model(pixel_values=pixels).pooler_output


def _backdrop(pixels: Tensor) -> Tensor:
    """The top and upper sides of a 32 px picture, which a centred subject leaves free."""
    strips = pixels[..., :7, :], pixels[..., 7:16, :4], pixels[..., 7:16, 28:]
    border = torch.cat([strip.flatten(2) for strip in strips], dim=2)
    return (border - border.mean(2, keepdim=True)).flatten(1)


@dataclass(frozen=True)
class Preset:
    load: Callable[[str, torch.device], Network]
    weights: str
    short_edge: int
    crop: int | None
    statistics: tuple[tuple[float, ...], tuple[float, ...]]
    threshold: float | None
    resample: Image.Resampling = Image.Resampling.BILINEAR


PRESETS = {
    "sscd_disc_mixup": Preset(
        _load_sscd, SSCD_ADDRESS.format("sscd_disc_mixup"), 288, None, IMAGENET, 0.5
    ),
    "sscd_disc_large": Preset(
        _load_sscd, SSCD_ADDRESS.format("sscd_disc_large"), 256, 224, HALVES, 0.5
    ),
    "dinov2": Preset(
        _load_dinov2, "facebook/dinov2-small", 256, 224, IMAGENET, None, Image.Resampling.BICUBIC
    ),
    "backdrop": Preset(lambda source, device: _backdrop, "", 32, 32, HALVES, 0.8),
}
DEFAULT_DESCRIPTOR = "sscd_disc_mixup"


class Descriptor:
    """Above `threshold`, a cosine counts as a copy. The network is loaded when first needed."""

    def __init__(
        self,
        name: str = DEFAULT_DESCRIPTOR,
        weights: str | None = None,
        threshold: float | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        if name not in PRESETS:
            raise InputError(f"There is no descriptor {name!r}. Choose from: {', '.join(PRESETS)}.")
        self.name, self._preset, self._device = name, PRESETS[name], pick_device(device)
        self.weights = weights or self._preset.weights
        threshold = self._preset.threshold if threshold is None else threshold
        if threshold is None:
            raise InputError(
                f"{name} has no published copy threshold. Give one with --copy-threshold, chosen "
                "on known copies and non-copies of your own."
            )
        if not -1 < threshold < 1:
            raise InputError(f"The copy threshold is a cosine, so it can't be {threshold}.")
        self.threshold = threshold

    def with_settings(self, weights: str | None, threshold: float | None) -> "Descriptor":
        threshold = self.threshold if threshold is None else threshold
        return Descriptor(self.name, weights or self.weights, threshold, self._device)

    @property
    def identity(self) -> dict[str, Any]:
        return {"name": self.name, "weights": self.weights, "threshold": self.threshold}

    @cached_property
    def network(self) -> Network:
        return self._preset.load(self.weights, self._device)

    def prepare(self, image: Image.Image) -> Tensor:
        preset, short = self._preset, min(image.size)
        width, height = (
            preset.short_edge * min(side, MAX_ASPECT * short) // short for side in image.size
        )
        image = image.resize((width, height), preset.resample)
        if crop := preset.crop:
            left, top = round((width - crop) / 2), round((height - crop) / 2)
            image = image.crop((left, top, left + crop, top + crop))
        mean, std = (torch.tensor(values) for values in preset.statistics)
        return ((torch.from_numpy(np.array(image)) / 255 - mean) / std).permute(2, 0, 1)

    @torch.no_grad()
    def embed_prepared(self, pixels: Sequence[Tensor]) -> Tensor:
        alike = len({each.shape for each in pixels}) == 1
        batches = [torch.stack(list(pixels))] if alike else [each[None] for each in pixels]
        embeddings = torch.cat([self.network(batch.to(self._device)) for batch in batches])
        return normalize(embeddings.float()).cpu()

    def embed(self, images: Sequence[Image.Image]) -> Tensor:
        """A unit vector for each RGB image."""
        return self.embed_prepared([self.prepare(image.convert("RGB")) for image in images])
