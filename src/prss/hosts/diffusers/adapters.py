"""A denoiser's LoRAs, turned up or down for a while."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn


def _layers(model: nn.Module) -> list[Any]:
    if not getattr(model, "peft_config", None):
        return []
    return [x for x in model.modules() if hasattr(x, "scaling") and hasattr(x, "set_scale")]


def adapters_of(model: nn.Module) -> tuple[str, ...]:
    """Those that have a say. One that is merged is part of the model."""
    names = (
        name
        for layer in _layers(model)
        if not (layer.disable_adapters or layer.merged)
        for name in layer.active_adapters
        if layer.scaling.get(name)
    )
    return tuple(dict.fromkeys(names))


@contextmanager
def _restored(model: nn.Module) -> Iterator[list[Any]]:
    saved = [(layer, dict(layer.scaling)) for layer in _layers(model)]
    try:
        yield [layer for layer, _ in saved]
    finally:
        for layer, scaling in saved:
            layer.scaling.update(scaling)


@contextmanager
def weakened(model: nn.Module, shares: Mapping[str, float]) -> Iterator[None]:
    """Each of these at a share of its present strength."""
    with _restored(model) as layers:
        for layer in layers:
            layer.scaling.update({k: v * shares.get(k, 1) for k, v in layer.scaling.items()})
        yield


@contextmanager
def alone(model: nn.Module, adapter: str | None, call_scale: float) -> Iterator[None]:
    """One adapter at the strength that it was trained at, or none, in calls that scale them."""
    with _restored(model) as layers:
        for layer in layers:
            for name in list(layer.scaling):
                layer.set_scale(name, 1 / call_scale if name == adapter else 0.0)
        yield
