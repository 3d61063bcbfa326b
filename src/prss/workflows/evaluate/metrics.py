"""The measures of copying, utility and detection."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL.Image import Image, Resampling
from sklearn.metrics import precision_recall_curve, roc_auc_score, roc_curve
from torch import Tensor
from torch.nn.functional import interpolate, normalize

from ...runtime.pretrained import load_pretrained
from ..bundles import bundles


class ClipScore:
    """100 times the cosine of each image with its prompt."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self._device = name, device
        self._source = str(bundles()[name].clip) if name in bundles() else name

    @cached_property
    def parts(self) -> tuple[Any, Any, Any]:
        from transformers import AutoTokenizer, CLIPImageProcessorPil, CLIPModel

        dtype = torch.float32 if self._device.type == "cpu" else torch.float16
        model = load_pretrained(CLIPModel, self._source, dtype=dtype).to(self._device)
        processor = load_pretrained(CLIPImageProcessorPil, self._source)
        return model, load_pretrained(AutoTokenizer, self._source), processor

    @torch.no_grad()
    def embed(self, images: Sequence[Image]) -> Tensor:
        """A unit vector for each image."""
        model, _, processor = self.parts
        pixels = processor(list(images), return_tensors="pt").pixel_values
        pooled = model.vision_model(pixels.to(self._device, model.dtype)).pooler_output
        return normalize(model.visual_projection(pooled).float()).cpu()

    @torch.no_grad()
    def __call__(self, images: Sequence[Image], prompts: Sequence[str]) -> list[float]:
        model, tokenizer, processor = self.parts
        limit = model.config.text_config.max_position_embeddings
        text = tokenizer(
            list(prompts), padding=True, truncation=True, max_length=limit, return_tensors="pt"
        )
        pixels = processor(list(images), return_tensors="pt").pixel_values
        output = model(**text.to(self._device), pixel_values=pixels.to(self._device, model.dtype))
        scores: list[float] = (100 * (output.image_embeds * output.text_embeds).sum(1)).tolist()
        return scores


def masked_distance(image: Image, reference: Image, mask: Tensor) -> float:
    """norm((image - reference) * M), with pixels in [0, 1], at the image's size."""
    resized = reference.resize(image.size, Resampling.BICUBIC)
    weights = interpolate(mask.float().cpu(), size=image.size[::-1], mode="bilinear")[0, 0]
    difference = (np.asarray(image, float) - np.asarray(resized, float)) / 255
    return float(np.linalg.norm(difference * weights.numpy()[..., None]))


def localized_similarity(similarity: Any, distance: Any, threshold: float) -> tuple[Any, Any]:
    """LS as the paper prints it, and with its inequality reversed so that a copy scores highest."""
    return -distance * (similarity > threshold), -distance * (similarity <= threshold)


def detection(memorized: ArrayLike, scores: ArrayLike) -> dict[str, float]:
    false_positives, true_positives, _ = roc_curve(memorized, scores, drop_intermediate=False)
    precision, recall, _ = precision_recall_curve(memorized, scores)
    return {
        "auc": float(roc_auc_score(memorized, scores)),
        "f1": float(np.max(2 * precision * recall / np.maximum(precision + recall, 1e-12))),
        "tpr_at_1": float(true_positives[false_positives <= 0.01].max()),
    }
