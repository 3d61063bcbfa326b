"""Which model a pipeline holds, told from its weights."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...core.conditions import Lora
from ...core.fingerprint import pack, spread
from .adapters import adapted_layers
from .families import unwrapped

SAMPLE = 24
# An embedding is sampled in bands of so many rows, since textual inversion appends more.
_BAND = 256
_PLAIN = torch.float32, torch.float16, torch.bfloat16
_ADAPTING = re.compile("lora_|lokr_|hada_")
# What wrappers put into a tensor's name, and what some releases of transformers do.
_WRAPPING = re.compile(r"\b(base_layer|_orig_mod|text_model)\.")


def readable(layer: Any, name: str) -> Tensor | None:
    """Offloaded weights are read where they lie. Quantised ones can't be compared."""
    if not isinstance(weight := getattr(layer, name, None), Tensor):
        return None
    if weight.is_meta and (stored := getattr(getattr(layer, "_hf_hook", 0), "weights_map", None)):
        weight = stored[name]
    plain = type(weight) in (Tensor, nn.Parameter) and weight.dtype in _PLAIN
    return weight.detach() if plain and not weight.is_meta else None


def _sample(layer: Any, name: str = "weight") -> tuple[float, ...]:
    if (weight := readable(layer, name)) is None:
        return ()
    flat = weight.flatten()
    return tuple(flat[:: max(1, len(flat) // SAMPLE)][:SAMPLE].float().tolist())


def weight_sample(denoiser: nn.Module) -> tuple[float, ...]:
    """From three projections that read the text."""
    names = ("attn2.to_k", "attn2.to_v", "attn.add_v_proj", "attn.to_v")
    layers = [layer for name, layer in denoiser.named_modules() if name.endswith(names)]
    chosen = [getattr(layer, "base_layer", layer) for layer in layers[:2] + layers[-1:]]
    return tuple(value for layer in chosen for value in _sample(layer))


def _samples(model: nn.Module, of_loras: bool = False) -> dict[str, list[float]]:
    picked: dict[str, Tensor] = {}
    for path, layer in unwrapped(model).named_modules():
        adapts = bool(_ADAPTING.search(path))
        for name, parameter in layer._parameters.items() if adapts == of_loras else ():
            if parameter is None or (weight := readable(layer, name)) is None:
                continue
            key = _WRAPPING.sub("", f"{path}.{name}")
            if isinstance(layer, nn.Embedding) and len(weight) >= _BAND:
                bands = weight[: len(weight) // _BAND * _BAND].view(-1, _BAND * weight.shape[1])
                picked |= {f"{key}@{at}": spread(band) for at, band in enumerate(bands)}
            elif weight.numel():
                picked[key] = spread(weight.flatten())
    # One transfer for each device, and not one for each tensor.
    samples: dict[str, list[float]] = {}
    for place in {(values.device, values.dtype) for values in picked.values()}:
        own = {k: v for k, v in picked.items() if (v.device, v.dtype) == place}
        samples.update(zip(own, torch.stack(list(own.values())).tolist(), strict=True))
    return {name: samples[name] for name in picked}


def fingerprint(parts: Mapping[str, nn.Module]) -> str:
    return pack({name: _samples(model) for name, model in parts.items()})


def lora_samples(pipe: Any) -> list[dict[str, list[float]]]:
    """From every layer of its LoRAs, where a `Lora` has the first alone."""
    return [_samples(x, True) for x in vars(pipe).values() if isinstance(x, nn.Module)]


def part_samples(pipe: Any) -> dict[str, Any]:
    """Of all that a fingerprint leaves out too: ControlNets, LoRAs, an IP-Adapter's scales."""
    return {
        name: [
            _samples(part),
            _samples(part, of_loras=True),
            [str(layer.scale) for layer in part.modules() if hasattr(layer, "to_k_ip")],
        ]
        for name, part in vars(pipe).items()
        if isinstance(part, nn.Module)
    }


def _lora_layers(pipe: Any) -> Iterator[tuple[str, Any]]:
    for part, component in vars(pipe).items():
        if isinstance(component, nn.Module):
            yield from ((part, layer) for layer in adapted_layers(component))


def _adapter_sample(layer: Any, name: str) -> tuple[float, ...]:
    """Of a LoRA's B, and of all the factors of a LoKr or LoHa."""
    if hasattr(layer, "lora_B"):
        return _sample(layer.lora_B[name]) if name in layer.lora_B else ()
    return sum((_sample(getattr(layer, x), name) for x in layer.adapter_layer_names), ())


def active_loras(pipe: Any, call_scale: float) -> tuple[Lora, ...]:
    found: dict[tuple[str, str], Lora] = {}
    for part, layer in _lora_layers(pipe):
        for name in [] if layer.disable_adapters else layer.active_adapters:
            if name in layer.scaling and (part, name) not in found:
                scale = float(layer.scaling[name]) * call_scale
                found[part, name] = Lora(f"{name} ({part})", scale, _adapter_sample(layer, name))
    return tuple(lora for lora in found.values() if lora.scale)


@contextmanager
def lora_scales_restored(pipe: Any) -> Iterator[None]:
    """Stock scales the text encoder's LoRA for a call, and leaves it so if the call fails."""
    # A layer that was prepared for hot-swapping keeps its scales in tensors, and changes those.
    saved = [
        (layer.scaling, name, scale, float(scale))
        for _, layer in _lora_layers(pipe)
        for name, scale in layer.scaling.items()
    ]
    try:
        yield
    finally:
        for scaling, name, scale, value in saved:
            scaling[name] = scale.fill_(value) if isinstance(scale, Tensor) else scale
