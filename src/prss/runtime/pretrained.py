"""Loading models by name, and where to run them."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import platformdirs
import torch

from ..core.errors import InputError, ModelError, first_line

T = TypeVar("T")

HUB_SECONDS = 4
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def load_error(name: str, error: BaseException) -> ModelError:
    hint = "Check the folder's contents."
    if not Path(name).exists():
        hint = (
            "It is no local path, so check the id, the network and, for a gated model, "
            "`hf auth login`."
        )
    return ModelError(f"Can't load {name}: {first_line(error).rstrip('.')}. {hint}")


def _hub_answers() -> bool:
    """The hub's client retries each file for half a minute before it looks in its cache."""
    from huggingface_hub import constants, get_session

    try:
        get_session().head(constants.ENDPOINT, timeout=HUB_SECONDS, follow_redirects=False)
    except Exception as error:  # Its class depends on the client's release.
        return type(error).__name__ == "ReadTimeout"
    return True


def with_hub(load: Callable[..., T], name: str, **options: Any) -> T:
    """`load(name)`, from the cache alone if `name` is on a hub that can't be reached."""
    offline = not Path(name).exists() and not _hub_answers()
    try:
        return load(name, **options | ({"local_files_only": True} if offline else {}))
    except Exception as error:  # The hub, its HTTP client and each loader have errors of their own.
        if offline:
            raise ModelError(
                f"Can't load {name}: it is no local path, it is not all in the cache, and the hub "
                "can't be reached. Check the network, HF_ENDPOINT and HF_HUB_OFFLINE."
            ) from error
        raise load_error(name, error) from error


def load_pretrained(loader: Any, name: str, **options: Any) -> Any:
    return with_hub(loader.from_pretrained, name, **options)


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """By default the accelerator. With no number, under a launcher, this process's own."""
    found = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = torch.device(name or (found.type if found else "cpu"))
        if device.type != "cpu" and device.index is None and "LOCAL_RANK" in os.environ:
            # Several processes may share a GPU, or each be shown only its own.
            rank = int(os.environ["LOCAL_RANK"]) % max(torch.accelerator.device_count(), 1)
            device = torch.device(device.type, rank)
        if not found or found.type != device.type or device.index is None:
            return torch.empty(0, device=device).device
        if device.index >= (count := torch.accelerator.device_count()):
            raise RuntimeError(f"this machine shows {count}, numbered from 0")
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The device {name} is not available: {first_line(error)}") from error
    return device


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
