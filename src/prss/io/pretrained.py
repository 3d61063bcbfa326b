"""Loading models by name, and where to run them."""

import os
from pathlib import Path
from typing import Any

import platformdirs
import torch

from ..core.errors import InputError, ModelError, first_line

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def load_error(name: str, error: Exception) -> ModelError:
    hint = "Check the folder's contents."
    if not Path(name).exists():
        hint = (
            "It is no local path, so check the id, the network and, for a gated model, "
            "`hf auth login`."
        )
    return ModelError(f"Can't load {name}: {first_line(error).rstrip('.')}. {hint}")


def load_pretrained(loader: Any, name: str, **options: Any) -> Any:
    try:
        return loader.from_pretrained(name, **options)
    except Exception as error:  # The hub, its HTTP client and each loader have errors of their own.
        raise load_error(name, error) from error


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """By default the accelerator: under `accelerate launch`, this process's own."""
    if name is None:
        found = torch.accelerator.current_accelerator(check_available=True)
        if found and "LOCAL_RANK" in os.environ:
            return torch.device(found.type, int(os.environ["LOCAL_RANK"]))
        return found or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The device {name} is not available: {first_line(error)}") from error


def pick_dtype(device: torch.device, name: str | None = None, usual: str = "fp16") -> torch.dtype:
    """`usual` is the default on an accelerator."""
    if name is None:
        return torch.float32 if device.type == "cpu" else DTYPES[usual]
    if name not in DTYPES:
        raise InputError(f"There is no dtype {name!r}. Choose from: {', '.join(DTYPES)}.")
    return DTYPES[name]


def cache_folder(kind: str) -> Path:
    return Path(os.environ.get("PRSS_CACHE") or platformdirs.user_cache_dir("prss")) / kind


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has a class for it. The CPU and MPS say so in a RuntimeError."""
    said = "allocate memory" in str(error) or "out of memory" in str(error)
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or said
