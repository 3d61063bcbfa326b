"""What a backward pass keeps of the denoiser's forward one."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


def _storage(tensor: Tensor) -> int | None:
    """A quantised tensor is a subclass, with no memory of its own."""
    return tensor.untyped_storage().data_ptr() if type(tensor) is Tensor else None


@contextmanager
def kept_off_device(model: nn.Module) -> Iterator[None]:
    """Activations wait on the CPU, so that a gradient fits wherever a stock step does.

    So do the weights that offloading or fp8 storage brings in for a moment, and swaps out again
    under the graph. Those that stay are left where they are.
    """
    if not torch.is_grad_enabled():
        yield
        return
    staying = {None, *(_storage(weight.detach()) for weight in model.parameters())}

    def pack(tensor: Tensor) -> tuple[torch.device, Tensor]:
        alias = tensor.detach()
        return tensor.device, alias if _storage(alias) in staying else alias.cpu()

    # The weights' own gradients would need still more activations.
    trainable = {name for name, weight in model.named_parameters() if weight.requires_grad}

    def set_trainable(value: bool) -> None:
        # By name, since sequential offloading replaces the parameters.
        for name, weight in model.named_parameters():
            if name in trainable:
                weight.requires_grad_(value)

    try:
        set_trainable(False)
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept[1].to(kept[0])):
            yield
    finally:
        set_trainable(True)
