"""What the nodes share: their inputs, and the line of text under each."""

import logging
import math
from functools import lru_cache
from pathlib import Path
from typing import Any

import folder_paths
from server import PromptServer

from ..copies.descriptors import PRESETS
from ..copies.references import References
from ..datasets.images import state_of

CATEGORY = KEY = "prss"

logger = logging.getLogger("prss")


def text(tooltip: str, multiline: bool = False) -> tuple[str, dict[str, Any]]:
    return "STRING", {"default": "", "tooltip": tooltip, "multiline": multiline}


def number(default: float, most: float, tooltip: str) -> tuple[str, dict[str, Any]]:
    return "FLOAT", {"default": default, "min": 0.0, "max": most, "step": 0.01, "tooltip": tooltip}


def reference_inputs() -> dict[str, Any]:
    return {
        "references": text(
            "A folder of pictures not to reproduce: a whole path, or one in input/."
        ),
        "descriptor": (list(PRESETS), {"tooltip": "How pictures are compared."}),
        "copy_threshold": number(
            0.0, 0.9999, "The similarity above which an image is a copy. 0 takes the usual one."
        ),
    }


def path_of(typed: str) -> Path:
    # Windows copies a path with quotes around it.
    return Path(folder_paths.get_input_directory(), Path(typed.strip().strip('"')).expanduser())


def folder_state(typed: str | None) -> float:
    """Tells ComfyUI whether a cached result is stale. NaN equals nothing, so it always is."""
    if typed is None:
        # It comes by a wire, which ComfyUI doesn't follow for this.
        return math.nan
    return state_of(path_of(typed)) if typed.strip() else 0


@lru_cache(4)
def _indexed(folder: Path, descriptor: str, threshold: float) -> References:
    return References(folder, descriptor, threshold=threshold or None)


def references_in(typed: str, descriptor: str, threshold: float) -> References:
    (references := _indexed(path_of(typed), descriptor, threshold)).refresh()
    return references


def tell(node: str | None, message: str) -> None:
    logger.info("prss: %s", message)
    if node is not None:
        PromptServer.instance.send_progress_text(message, node)


def workflow_texts() -> list[str]:
    """What the running workflow's text encoders were given, typed in or by a wire from a text."""

    def typed(graph: Any, value: Any) -> list[Any]:
        # A wire is a node's id, and the number of its output.
        return [*graph[value[0]]["inputs"].values()] if isinstance(value, list) else [value]

    running, _ = PromptServer.instance.prompt_queue.get_current_queue_volatile()
    found = (
        text
        for _, _, graph, *_ in running
        for node in graph.values()
        if {"clip", "text"} <= node["inputs"].keys()
        for text in typed(graph, node["inputs"]["text"])
    )
    return list(dict.fromkeys(x for x in found if isinstance(x, str) and x.strip()))
