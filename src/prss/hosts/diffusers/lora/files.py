"""Finds a LoRA's file, and reads it into layers."""

import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from ....core.errors import InputError, first_line
from ....datasets.lora_files import (
    BUNDLED,
    WEIGHTS,
    check_understood,
    header_of,
    holds_a_lora,
    is_safetensors,
    role_of,
)
from ....runtime.pretrained import with_hub

_USUAL = "pytorch_lora_weights.safetensors"


def _only(source: str, names: list[str]) -> str:
    names = (
        [x for x in names if x == _USUAL] or [x for x in names if is_safetensors(Path(x))] or names
    )
    if len(names) != 1:
        which = f"{len(names)} LoRAs, such as {names[0]}. Name one file" if names else "no LoRA"
        raise InputError(f"{source} holds {which}.")
    return names[0]


def _download(name: str, **options: Any) -> str:
    """One LoRA of the repository, and what may go with it."""
    from huggingface_hub import list_repo_files, snapshot_download

    beside = ["*_emb.safetensors", "embeddings.*", "learned_embeds.*", "adapter_config.json"]
    if not options:
        weights = (x for x in list_repo_files(name) if x.endswith(WEIGHTS) and "/" not in x)
        beside.append(_only(name, [x for x in weights if not re.search(r"emb(ed\w*)?\.", x)]))
    return str(snapshot_download(name, allow_patterns=beside, **options))


def file_of(source: str) -> Path:
    """`source` is a file, a folder that has one LoRA, or a hub id."""
    path = Path(source if Path(source).exists() else with_hub(_download, source))
    if path.is_file():
        return path
    files = sorted(x for x in path.iterdir() if x.suffix in WEIGHTS and not x.name.startswith("."))
    return path / _only(source, [x.name for x in files if holds_a_lora(x)])


def read_tensors(path: Path) -> dict[str, Any]:
    try:
        return (
            load_file(path)
            if is_safetensors(path)
            else dict(torch.load(path, "cpu", weights_only=True))
        )
    except Exception as error:  # A pickle can fail in any way.
        raise InputError(f"Can't read {path}: {first_line(error)}") from error


def _configurations(path: Path) -> dict[str, dict[str, Any]]:
    """PEFT keeps alpha out of the tensors: by part in diffusers' header, or in a file beside."""
    recorded = header_of(path)[1] if is_safetensors(path) else {}
    beside, parts = path.with_name("adapter_config.json"), defaultdict[str, dict[str, Any]](dict)
    try:
        for name, value in json.loads(recorded.get("lora_adapter_metadata", "{}")).items():
            part, _, setting = name.rpartition(".")
            parts[f"{part}." if part else ""][setting] = value
        if not parts and path.stem == "adapter_model" and beside.is_file():
            parts[""] = json.loads(beside.read_bytes())
    except (ValueError, AttributeError) as error:
        raise InputError(f"Can't read the settings of {path}: {first_line(error)}") from error
    return parts


def _alpha(name: str, rank: int, configuration: dict[str, Any]) -> float:
    patterns = (configuration.get("alpha_pattern") or {}).items()
    own = (x for pattern, x in patterns if re.fullmatch(rf"(.*\.)?({pattern.lstrip('^')})", name))
    alpha = float(next(own, configuration.get("lora_alpha", rank)))
    return alpha * math.sqrt(rank) if configuration.get("use_rslora") else alpha


def read_layers(path: Path) -> tuple[dict[str, dict[str, Tensor]], dict[str, Tensor]]:
    """Each layer's tensors by their roles, and the embeddings that are bundled with them."""
    check_understood(path, tensors := read_tensors(path))
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if not name.startswith(BUNDLED) and (found := role_of(name)):
            layer, role = found
            if role in layers[layer]:
                raise InputError(f"{path} has two tensors for the {role} of {layer}.")
            # PEFT lays a convolution's magnitudes, one for each output, along the second axis.
            layers[layer][role] = tensor.flatten() if "magnitude_vector" in name else tensor
    for prefix, configuration in _configurations(path).items():
        for name, own in layers.items():
            if name.startswith(prefix) and "down" in own and "alpha" not in own:
                own["alpha"] = torch.tensor(_alpha(name, len(own["down"]), configuration))
    return layers, {
        name: x for name, x in tensors.items() if name.startswith(BUNDLED) or not role_of(name)
    }
