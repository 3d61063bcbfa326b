"""A model's weights: which they are, and with its LoRAs turned up or down for a while."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from comfy import model_management, sampler_helpers
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...core.conditions import Lora
from ...core.fingerprint import pack, spread
from .loras import is_of_a_lora, loaded_in


def _sample(weights: Any) -> list[float]:
    tensors: list[Tensor] = []
    tree_map_only(Tensor, tensors.append, getattr(weights, "weights", weights))
    values: list[float] = spread(tensors[0].flatten()).float().tolist() if tensors else []
    return values


def fingerprint(patcher: Any) -> str:
    """Of the weights under their patches. A merge's count, since they make another model."""
    samples = {}
    for name, weight in patcher.model.diffusion_model.named_parameters(prefix="diffusion_model"):
        weight = patcher.backup[name].weight if name in patcher.backup else weight
        if weight.numel() and type(weight.data) is Tensor:
            samples[name] = spread(weight.data.flatten()).float().tolist()
    merges = (x for own in patcher.patches.values() for x in own if x[0] and not is_of_a_lora(x))
    merged = [patch[0] * sum(_sample(patch[1])) + patch[2] for patch in merges]
    return pack(
        {"denoiser": samples, "merges": {"all": spread(torch.tensor([sum(merged)])).tolist()}}
    )


class Weights:
    """ComfyUI folds LoRAs into the weights, so each change of strength patches them again."""

    def __init__(self, guider: Any, shape: torch.Size) -> None:
        self._own = self._now = patcher = guider.model_patcher
        self._loaded = loaded_in(guider)
        self._clones: dict[Any, Any] = {frozenset(): patcher}
        # What the sampler keeps free for its steps, when only a part of the model fits.
        most, least = sampler_helpers.estimate_memory(patcher, shape, guider.conds)
        self._reserve = {"memory_required": most, "minimum_memory_required": least}

    @property
    def loras(self) -> tuple[Lora, ...]:
        def described(name: str, changes: list[Any]) -> Lora:
            sample = tuple(value for x in changes[:2] + changes[-2:] for value in _sample(x[1]))
            return Lora(name, changes[0][0] if changes else 1.0, sample)

        return tuple(described(name, each.changes) for name, each in self._loaded.items())

    @contextmanager
    def staying_loaded(self) -> Iterator[None]:
        """In the middle of a run, a text encoder or a VAE may push the denoiser off its device."""
        loaded = model_management.loaded_models(only_currently_used=True)
        try:
            yield
        finally:
            model_management.load_models_gpu(loaded, **self._reserve)

    def at_shares(self, shares: Mapping[str, float]) -> None:
        """Of the user's strengths, for the LoRAs that are named."""
        for name, each in self._loaded.items():
            for hook in each.hooks:
                hook.adapter.multiplier = hook.multiplier * shares.get(name, 1)
        patched = {name: share for name, share in shares.items() if self._loaded[name].patches}
        if (key := frozenset(patched.items())) not in self._clones:
            own = {
                id(x): share for name, share in patched.items() for x in self._loaded[name].patches
            }
            clone = self._clones[key] = self._own.clone()
            clone.patches_uuid = uuid.uuid4()
            for weight, patches in self._own.patches.items():
                # One that sets a weight ignores its strength, so at 0 it is left out.
                kept = (x for x in patches if own.get(id(x), 1))
                clone.patches[weight] = [(x[0] * own.get(id(x), 1), *x[1:]) for x in kept]
        if (wanted := self._clones[key]) is not self._now:
            others = model_management.loaded_models(only_currently_used=True)
            others = [each for each in others if not each.is_clone(wanted)]
            model_management.load_models_gpu([wanted, *others], **self._reserve)
            self._now = wanted
