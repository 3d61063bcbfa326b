"""A model's LoRAs. ComfyUI keeps no names for them, only their patches and hooks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from comfy.weight_adapter import WeightAdapterBase

Patch = tuple[Any, ...]


@dataclass
class Loaded:
    """One loader's `patches`, each a strength and weights, and the bypass loader's `hooks`."""

    patches: list[Patch] = field(default_factory=list)
    hooks: list[Any] = field(default_factory=list)

    @property
    def changes(self) -> list[Patch]:
        return [*self.patches, *((hook.multiplier, hook.adapter) for hook in self.hooks)]


def is_of_a_lora(patch: Patch) -> bool:
    """A merge's weights are a list, and a LoRA's plain difference is a pair that names its kind."""
    weights = patch[1]
    is_named = isinstance(weights, tuple) and isinstance(weights[0], str)
    return is_named or isinstance(weights, WeightAdapterBase)


def _bypass_hooks(model: Any) -> Iterator[Any]:
    """Each has put itself in place of a layer's `forward`, which may be another one."""
    for layer in model.modules():
        hook = getattr(vars(layer).get("forward"), "__self__", None)
        while hasattr(hook, "adapter") and hasattr(hook, "multiplier"):
            yield hook
            hook = getattr(getattr(hook, "original_forward", None), "__self__", None)


def loaded_in(guider: Any) -> dict[str, Loaded]:
    """In the order of their loaders. One that has no changes here can't be turned down."""
    patcher = guider.model_patcher
    patches = [x for own in patcher.patches.values() for x in own if x[0] and is_of_a_lora(x)]
    hooks = [hook for hook in _bypass_hooks(patcher.model) if hook.multiplier]
    # A file's adapters share one set of its names, and its differences their strength's object.
    adapters = [x[:2] for x in patches if isinstance(x[1], WeightAdapterBase)]
    adapters += [(hook.multiplier, hook.adapter) for hook in hooks]
    files = {id(strength): id(adapter.loaded_keys) for strength, adapter in adapters}
    found: dict[int, Loaded] = {}

    def owner(strength: float, weights: Any) -> Loaded:
        own = getattr(weights, "loaded_keys", None)
        return found.setdefault(
            files.get(id(strength), id(strength)) if own is None else id(own), Loaded()
        )

    for patch in patches:
        owner(*patch[:2]).patches.append(patch)
    for hook in hooks:
        owner(hook.multiplier, hook.adapter).hooks.append(hook)
    names = [f"LoRA {at}" for at in range(1, len(found) + 1)] if len(found) != 1 else ["LoRA"]
    in_conds = any(cond.get("hooks") for conds in guider.conds.values() for cond in conds or ())
    others = {"hooks": Loaded()} if in_conds or (patcher.injections and not hooks) else {}
    return dict(zip(names, found.values(), strict=True)) | others
