"""A denoiser's LoRAs, turned up or down for a while."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn


def adapted_layers(model: nn.Module) -> list[Any]:
    if not getattr(model, "peft_config", None):
        return []
    return [x for x in model.modules() if hasattr(x, "scaling") and hasattr(x, "set_scale")]


def adapters_of(model: nn.Module) -> tuple[str, ...]:
    """Those that have a say. One that is merged is part of the model."""
    names = (
        name
        for layer in adapted_layers(model)
        if not (layer.disable_adapters or layer.merged)
        for name in layer.active_adapters
        if layer.scaling.get(name)
    )
    return tuple(dict.fromkeys(names))


def has_fused(model: nn.Module) -> bool:
    return any(layer.merged for layer in adapted_layers(model))


@contextmanager
def _restored(layers: list[Any]) -> Iterator[list[Any]]:
    saved = [(layer, dict(layer.scaling), layer._active_adapter) for layer in layers]
    try:
        yield layers
    finally:
        for layer, scaling, active in saved:
            layer.scaling.update(scaling)
            layer._active_adapter = active


@contextmanager
def weakened(model: nn.Module, shares: Mapping[str, float]) -> Iterator[None]:
    """Each of these at a share of its present strength."""
    with _restored(adapted_layers(model) if shares else []) as layers:
        for layer in layers:
            layer.scaling.update({k: v * shares.get(k, 1) for k, v in layer.scaling.items()})
        yield


@contextmanager
def alone(model: nn.Module, adapter: str | None, call_scale: float) -> Iterator[None]:
    """One adapter at the strength that it was trained at, or none, in calls that scale them."""
    with _restored(adapted_layers(model)) as layers:
        for layer in layers:
            # A scale of 0 would leave DoRA on, and `set_adapter` would change what is trainable.
            layer._active_adapter = [adapter] if adapter in layer.scaling else []
            for name in layer.active_adapters:
                layer.set_scale(name, 1 / call_scale)
        yield
