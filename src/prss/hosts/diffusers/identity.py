"""Which model a pipeline holds, told from its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ...core.conditions import Lora

SAMPLE = 24


def _sample(layer: Any) -> tuple[float, ...]:
    weight = layer.weight
    if weight.is_meta and hasattr(layer, "_hf_hook"):
        weight = layer._hf_hook.weights_map["weight"]
    if weight.is_meta or weight.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return ()
    flat = weight.detach().flatten()
    return tuple(flat[:: max(1, len(flat) // SAMPLE)][:SAMPLE].float().tolist())


def weight_sample(denoiser: nn.Module) -> tuple[float, ...]:
    """From the projections that read the text, which every fine-tune and fused LoRA changes."""
    names = ("attn2.to_k", "attn2.to_v", "attn.add_v_proj", "attn.to_v")
    layers = [layer for name, layer in denoiser.named_modules() if name.endswith(names)]
    chosen = [getattr(layer, "base_layer", layer) for layer in layers[:2] + layers[-1:]]
    return tuple(value for layer in chosen for value in _sample(layer))


def _lora_layers(pipe: Any) -> Iterator[tuple[str, Any]]:
    for part, component in pipe.components.items():
        if getattr(component, "peft_config", None):
            yield from ((part, x) for x in component.modules() if hasattr(x, "lora_B"))


def active_loras(pipe: Any, call_scale: float) -> tuple[Lora, ...]:
    found: dict[tuple[str, str], Lora] = {}
    for part, layer in _lora_layers(pipe):
        for name in [] if layer.disable_adapters else layer.active_adapters:
            if name in layer.lora_B and (part, name) not in found:
                scale = layer.scaling[name] * call_scale
                found[part, name] = Lora(f"{name} ({part})", scale, _sample(layer.lora_B[name]))
    return tuple(lora for lora in found.values() if lora.scale)


@contextmanager
def lora_scales_restored(pipe: Any) -> Iterator[None]:
    """Stock scales the text encoder's LoRA for a call, and leaves it so if the call fails."""
    saved = [(layer, dict(layer.scaling)) for _, layer in _lora_layers(pipe)]
    try:
        yield
    finally:
        for layer, scaling in saved:
            layer.scaling.update(scaling)
