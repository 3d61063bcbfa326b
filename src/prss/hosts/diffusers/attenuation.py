"""Damps a UNet's attention to the tokens that stand out, on the way down and in the middle."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from ...core.plan import Attenuation


def early_cross_attention(unet: Any) -> list[Any]:
    named = getattr(unet, "_orig_mod", unet).named_modules()
    early = ("down_blocks", "mid_block")
    return [layer for name, layer in named if name.startswith(early) and name.endswith("attn2")]


def _attenuated(queries: Tensor, keys: Tensor, heads: int, how: Attenuation) -> Tensor:
    """One row's keys. Scaling a head's key scales its logits, so any attention kernel will do."""
    queries, keys = (x.unflatten(-1, (heads, -1)) for x in (queries, keys))
    logits = torch.einsum("phd,thd->pth", queries.float(), keys.float()) / keys.shape[-1] ** 0.5
    peaks = logits.amax(0)
    # The start token always stands out, and is left alone.
    spikes = (peaks - peaks[1:].mean(0)) / (peaks[1:].std(0) + 1e-6) > how.deviations
    spikes[0] = False
    return torch.where(spikes[..., None], how.scale * keys, keys).flatten(-2)


def _hook(layer: Any, rows: Mapping[int, Attenuation], hooks: ExitStack) -> None:
    queries, thread = {}, threading.get_ident()

    def on_queries(module: Any, args: Any, output: Tensor) -> None:
        queries[threading.get_ident()] = output

    def on_keys(module: Any, args: Any, keys: Tensor) -> Tensor:
        if threading.get_ident() != thread:
            return keys
        keys, asked = keys.clone(), queries.pop(thread)
        for at, how in rows.items():
            keys[at] = _attenuated(asked[at], keys[at], layer.heads, how)
        return keys

    hooks.enter_context(layer.to_q.register_forward_hook(on_queries))
    hooks.enter_context(layer.to_k.register_forward_hook(on_keys))


@contextmanager
def attenuated(unet: Any, rows: Mapping[int, Attenuation]) -> Iterator[None]:
    """For these rows of the calls that this thread makes meanwhile."""
    with ExitStack() as hooks:
        for layer in early_cross_attention(unet) if rows else ():
            _hook(layer, rows, hooks)
        yield
