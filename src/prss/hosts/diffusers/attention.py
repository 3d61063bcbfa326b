"""The bright-ending mask: how much each pixel attends to the end-of-text token."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from .calls import Call, Row


def finest_cross_attention(unet: Any) -> tuple[int, list[Any]]:
    """The first down block that has cross-attention: its depth, and those layers, if any."""
    for depth, block in enumerate(getattr(unet, "down_blocks", ())):
        if layers := [layer for name, layer in block.named_modules() if name.endswith("attn2")]:
            return depth, layers
    return 0, []


def is_compiled(unet: Any) -> bool:
    return any(hasattr(part, "_orig_mod") or part._compiled_call_impl for part in unet.modules())


def _end_attention(layer: Any, pixels: Tensor, text: Tensor, end: int) -> Tensor:
    query = layer.head_to_batch_dim(layer.to_q(pixels)).float()
    key = layer.head_to_batch_dim(layer.to_k(text)).float()
    attention: Tensor = (query @ key.mT * layer.scale).softmax(-1)[..., end].mean(0)
    return attention


def _observe(call: Call, rows: Sequence[Row], ends: Mapping[int, int]) -> tuple[Any, Tensor]:
    depth, layers = finest_cross_attention(call.module)
    maps: list[Tensor] = []
    thread = threading.get_ident()

    # Recomputing in a hook leaves the output's bits alone, where another processor would not.
    def read(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if threading.get_ident() != thread:
            return
        pixels, text = args[0], kwargs["encoder_hidden_states"]
        text = text[0] if isinstance(text, tuple) else text  # IP-Adapter adds its image
        per_row = [_end_attention(layer, pixels[[at]], text[[at]], end) for at, end in ends.items()]
        maps.append(torch.stack(per_row))

    hooks = [layer.register_forward_pre_hook(read, with_kwargs=True) for layer in layers]
    try:
        output = call.run(rows)
    finally:
        for hook in hooks:
            hook.remove()
    size = call.latent(0).shape[-2:]
    coarse = [-(-side // 2**depth) for side in size]
    return output, interpolate(torch.stack(maps).mean(0).view(-1, 1, *coarse), size=size)


def run_with_masks(call: Call, rows: Sequence[Row], ends: Mapping[int, int]) -> tuple[Any, Tensor]:
    """The output for `rows`, and a mask for each position in them that `ends` names."""
    if not is_compiled(call.module):
        return _observe(call, rows, ends)
    # Hooks never fire in a compiled graph, so the masks cost an eager row each.
    eager = replace(call, module=getattr(call.module, "_orig_mod", call.module))
    with torch.compiler.set_stance("force_eager"):
        _, masks = _observe(eager, [rows[at] for at in ends], dict(enumerate(ends.values())))
    return call.run(rows), masks
