"""A model's weights: which they are, and with its LoRAs turned up or down for a while."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from comfy import model_management, sampler_helpers
from comfy.weight_adapter import WeightAdapterBase
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ...core.conditions import Lora
from ...core.fingerprint import pack, spread

# ComfyUI keeps no names for LoRAs, so all that a model has count as one.
ADAPTER = "LoRA"


def _patches(patcher: Any, of_loras: bool) -> list[tuple[Any, ...]]:
    """Each starts with its strength and its weights."""
    every = (patch for own in patcher.patches.values() for patch in own)
    return [x for x in every if x[0] and isinstance(x[1], WeightAdapterBase) == of_loras]


def _sample(weights: Any) -> list[float]:
    tensors: list[Tensor] = []
    tree_map_only(Tensor, tensors.append, getattr(weights, "weights", weights))
    values: list[float] = spread(tensors[0].flatten()).float().tolist() if tensors else []
    return values


def loras_of(patcher: Any) -> tuple[Lora, ...]:
    patches = _patches(patcher, True)
    if not patches:
        return ()
    sample = tuple(value for patch in patches[:2] + patches[-2:] for value in _sample(patch[1]))
    return (Lora(ADAPTER, sum(patch[0] for patch in patches) / len(patches), sample),)


def fingerprint(patcher: Any) -> str:
    """Of the weights under their patches. A merge's count, since they make another model."""
    samples = {}
    for name, weight in patcher.model.diffusion_model.named_parameters(prefix="diffusion_model"):
        weight = patcher.backup[name].weight if name in patcher.backup else weight
        if weight.numel() and type(weight.data) is Tensor:
            samples[name] = spread(weight.data.flatten()).float().tolist()
    merged = [patch[0] * sum(_sample(patch[1])) + patch[2] for patch in _patches(patcher, False)]
    return pack(
        {"denoiser": samples, "merges": {"all": spread(torch.tensor([sum(merged)])).tolist()}}
    )


class Weights:
    """ComfyUI folds LoRAs into the weights, so each change of strength patches them again."""

    def __init__(self, guider: Any, shape: torch.Size) -> None:
        self._own = self._now = patcher = guider.model_patcher
        self._clones: dict[Any, Any] = {1.0: patcher}
        # What the sampler keeps free for its steps, when only a part of the model fits.
        most, least = sampler_helpers.estimate_memory(patcher, shape, guider.conds)
        self._reserve = {"memory_required": most, "minimum_memory_required": least}

    @contextmanager
    def staying_loaded(self) -> Iterator[None]:
        """In the middle of a run, a text encoder or a VAE may push the denoiser off its device."""
        loaded = model_management.loaded_models(only_currently_used=True)
        try:
            yield
        finally:
            model_management.load_models_gpu(loaded, **self._reserve)

    def at_share(self, share: float) -> None:
        """Of the user's strengths."""
        if not _patches(self._own, True):
            return
        if share not in self._clones:
            clone = self._clones[share] = self._own.clone()
            clone.patches_uuid = uuid.uuid4()
            for name, patches in self._own.patches.items():
                clone.patches[name] = [
                    (x[0] * share, *x[1:]) if isinstance(x[1], WeightAdapterBase) else x
                    for x in patches
                ]
        if (wanted := self._clones[share]) is not self._now:
            others = model_management.loaded_models(only_currently_used=True)
            others = [each for each in others if not each.is_clone(wanted)]
            model_management.load_models_gpu([wanted, *others], **self._reserve)
            self._now = wanted


class Differentiable(TorchFunctionMode):
    """ComfyUI loads weights under inference mode, where they can take no part in a gradient."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def plain(tensor: Tensor) -> Tensor:
            if not tensor.is_inference():
                return tensor
            # The same memory, not a copy.
            place = tensor.storage_offset(), tensor.shape, tensor.stride()
            empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            return empty.set_(tensor.untyped_storage(), *place)

        args, kwargs = tree_map_only(Tensor, plain, (args, kwargs or {}))
        return func(*args, **kwargs)
