"""A pipeline's LoRAs, turned up or down for a while."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

# Marks a model whose layers we have adapted, as `peft_config` does for PEFT.
ADAPTED = "_prss_adapted"


def adapted_layers(*models: nn.Module) -> list[Any]:
    marked = (x for x in models if getattr(x, "peft_config", None) or getattr(x, ADAPTED, False))
    layers = (layer for model in marked for layer in model.modules())
    return [x for x in layers if hasattr(x, "scaling") and hasattr(x, "set_scale")]


def adapters_of(layers: Iterable[Any]) -> tuple[str, ...]:
    """Those that have a say. One that is merged is part of the model."""
    names = (
        name
        for layer in layers
        if not (layer.disable_adapters or layer.merged)
        for name in layer.active_adapters
        if layer.scaling.get(name)
    )
    return tuple(dict.fromkeys(names))


@contextmanager
def weakened(models: Iterable[nn.Module], shares: Mapping[str, float]) -> Iterator[None]:
    """Each of these at a share of its present strength."""
    layers = adapted_layers(*models) if shares else []
    saved = [(layer, dict(layer.scaling), layer._active_adapter) for layer in layers]
    try:
        for layer in layers:
            layer.scaling.update({k: v * (shares.get(k) or 1) for k, v in layer.scaling.items()})
            # A scale of 0 would leave DoRA on, and `set_adapter` would change what is trainable.
            layer._active_adapter = [x for x in layer.active_adapters if shares.get(x, 1)]
        yield
    finally:
        for layer, scaling, active in saved:
            layer.scaling.update(scaling)
            layer._active_adapter = active
