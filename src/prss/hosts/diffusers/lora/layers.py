"""A layer with LoRAs on it. PEFT's own can't do all that trainers' files ask for."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn


class AdaptedLayer(nn.Module, BaseTunerLayer):  # type: ignore[misc]
    """Adds `scaling` times `lora_B(lora_A(x))` for each active LoRA, and is scaled as PEFT's is."""

    adapter_layer_names = "lora_A", "lora_B"
    scale_layer, unscale_layer = LoraLayer.scale_layer, LoraLayer.unscale_layer
    set_scale = LoraLayer.set_scale

    def __init__(self, base_layer: nn.Module) -> None:
        super().__init__()
        self.base_layer, self.lora_A, self.lora_B = base_layer, nn.ModuleDict(), nn.ModuleDict()
        self.scaling: dict[str, float] = {}
        self.lora_alpha: dict[str, float] = {}
        self.r: dict[str, int] = {}
        self.use_rslora: dict[str, bool] = {}
        self._active_adapter: list[str] = []
        self.merged_adapters: list[str] = []

    def __getattr__(self, name: str) -> Any:
        """Pipelines read a layer's sizes, as SDXL's does."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "base_layer":
                raise
            return getattr(self.base_layer, name)

    def add(self, name: str, first: nn.Module, second: nn.Module, scale: float) -> None:
        self.lora_A[name], self.lora_B[name] = first, second
        self.scaling[name], self.lora_alpha[name], self.r[name] = scale, scale, 1

    def remove(self, name: str) -> None:
        for held in (self.lora_A, self.lora_B, self.scaling, self.lora_alpha, self.r):
            if name in held:
                del held[name]

    def activate(self, strengths: Mapping[str, float]) -> None:
        self._active_adapter = [name for name in strengths if name in self.scaling]
        for name in self._active_adapter:
            self.set_scale(name, strengths[name])

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result: Tensor = self.base_layer(x, *args, **kwargs)
        for name in self._active_adapter:
            own = x.to(next(self.lora_B[name].parameters()).dtype)
            change = self.lora_B[name](self.lora_A[name](own)) * self.scaling[name]
            result = (result + change).to(result.dtype)
        return result


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.contiguous(), requires_grad=False)


def projection(
    weight: Tensor, like: nn.Module | None = None, bias: Tensor | None = None
) -> nn.Module:
    """A convolution has the stride and padding of `like`, or else is of single pixels."""
    with torch.device("meta"):
        layer: nn.Module = nn.Linear(weight.shape[1], len(weight), bias=False)
        if weight.ndim == 4:
            how = {x: getattr(like, x) for x in ("stride", "padding", "dilation") if like}
            size = weight.shape[2], weight.shape[3]
            layer = nn.Conv2d(weight.shape[1], len(weight), size, bias=False, **how)
    layer.weight = _frozen(weight)
    layer.register_parameter("bias", None if bias is None else _frozen(bias))
    return layer


class Dense(nn.Module):
    """What `base` would give with the change as its weight, which is made anew at each call.

    That holds for a linear layer, a convolution and a normalisation.
    """

    def __init__(
        self,
        base: nn.Module,
        factors: Mapping[str, Tensor],
        change: Callable[[Mapping[str, Tensor]], Tensor],
        bias: Tensor | None,
    ) -> None:
        super().__init__()
        self._change, self._roles = change, list(factors)
        self.weight, *others = map(_frozen, factors.values())
        self.others, self.bias = nn.ParameterList(others), None if bias is None else _frozen(bias)
        # In a tuple, so that its weights don't count as ours.
        self._base = (base,)

    def forward(self, x: Tensor) -> Tensor:
        factors = (each.to(x.device) for each in (self.weight, *self.others))
        weight = self._change(dict(zip(self._roles, factors, strict=True)))
        shadow = copy.copy(base := self._base[0])
        vars(shadow)["_parameters"] = {"weight": weight, "bias": self.bias}
        # Past any hook, and any subclass that would unpack a quantised weight.
        kind = next((x for x in (nn.Linear, nn.Conv2d) if isinstance(base, x)), type(base))
        return torch.as_tensor(kind.forward(shadow, x))


class Decomposed(nn.Module):
    """DoRA's change: the base and its `direction` together are rescaled by `gains`.

    There is a gain for each output, or `by_input`. `bias` is the base's, which is not rescaled.
    """

    def __init__(
        self,
        base: nn.Module,
        direction: nn.Module,
        gains: Tensor,
        by_input: bool,
        bias: Tensor | None,
    ) -> None:
        super().__init__()
        self.direction, self._by_input, self._base = direction, by_input, (base,)
        shape = (-1, 1, 1) if isinstance(base, nn.Conv2d) else (-1,)
        # Less 1, since half precision would round a gain's small distance from 1 away.
        self.weight = _frozen(gains.reshape(shape) - 1)
        self.bias = _frozen(torch.zeros(1) if bias is None else bias.reshape(shape).clone())

    def forward(self, x: Tensor) -> Tensor:
        base, excess = self._base[0], self.weight
        if self._by_input:
            return torch.as_tensor(base(excess * x) - self.bias + self.direction(x + excess * x))
        turned = self.direction(x)
        return torch.as_tensor(turned + excess * (base(x) - self.bias + turned))
