"""Judges whether a paraphrase still says what the prompt said."""

import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch.nn.functional import normalize

from ..runtime.pretrained import load_pretrained

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
# A fast tokenizer can't be used by two threads at once.
_LOCK = threading.Lock()


@cache
def _load(name: str) -> tuple[Any, Any]:
    from transformers import AutoModel, AutoTokenizer

    return load_pretrained(AutoTokenizer, name), load_pretrained(AutoModel, name)


@torch.no_grad()
def similarities(prompt: str, texts: Sequence[str], embedder: str) -> list[float]:
    """The cosine of each text with the prompt, by mean-pooled sentence embeddings."""
    with _LOCK:
        tokenizer, model = _load(embedder)
        tokens = tokenizer([prompt, *texts], padding=True, truncation=True, return_tensors="pt")
    states = model(**tokens).last_hidden_state * tokens.attention_mask[..., None]
    embeddings = normalize(states.sum(1))
    return (embeddings[1:] @ embeddings[0]).tolist()
