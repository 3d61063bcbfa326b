"""Seeds, and generator states that can be put back."""

import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def snapshot(generator: Any, device: torch.device) -> Callable[[], None]:
    """A function that puts the call's generators, or else the global ones, back as they are now."""
    generators = (
        generator if isinstance(generator, list) else [generator or torch.default_generator]
    )
    states = [each.get_state() for each in generators]
    backend = None if generator or device.type == "cpu" else torch.get_device_module(device)
    device_state = backend.get_rng_state(device) if backend else None

    def restore() -> None:
        for each, state in zip(generators, states, strict=True):
            each.set_state(state)
        if backend:
            backend.set_rng_state(device_state, device)

    return restore


def seed_for(*key: object) -> int:
    """A seed that depends on `key` alone, and not on what else is generated, or in what order."""
    return int(hashlib.sha256(json.dumps(key).encode()).hexdigest()[:12], 16)


def first_seed(generator: torch.Generator | list[torch.Generator]) -> int:
    return (generator[0] if isinstance(generator, list) else generator).initial_seed()


def seeded(seeds: Sequence[int]) -> list[torch.Generator]:
    """One generator an image, on the CPU, so that a seed gives the same noise on any device."""
    return [torch.Generator().manual_seed(seed) for seed in seeds]


def noise_key(latent: Tensor) -> str:
    """For choices that repeat with the image, on any device, and draw on no generator."""
    return str((latent.flatten()[:64] > 0).tolist())
