"""Learned tokens that go with a LoRA: bundled in its file, or in a file beside it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ....core.errors import UnsupportedError, first_line
from ....datasets.lora_files import BUNDLED, bundled_token, embeddings_beside, is_pivotal, word_of
from ..pipeline import Pipeline
from .files import read_tensors
from .names import encoder_called

_ENCODERS = {"emb_params": "1", "text_encoders_0": "1", "text_encoders_1": "2"}


@dataclass(frozen=True)
class Embedding:
    """`part` names the text encoder. A word of several vectors becomes as many tokens."""

    word: str
    part: str
    vectors: Tensor

    def _holders(self, pipe: Any) -> dict[str, Any]:
        tokenizer = getattr(pipe, self.part.replace("text_encoder", "tokenizer"))
        return {"tokenizer": tokenizer, "text_encoder": getattr(pipe, self.part)}

    def add_to(self, pipe: Any) -> None:
        try:
            pipe.load_textual_inversion(self.vectors.clone(), self.word, **self._holders(pipe))
        except ValueError as error:
            cause = first_line(error)
            raise UnsupportedError(f"The embedding {self.word} can't be added: {cause}") from error

    def remove_from(self, pipe: Any) -> None:
        tokens = [self.word, *(f"{self.word}_{at}" for at in range(1, len(self.vectors)))]
        pipe.unload_textual_inversion(tokens, **self._holders(pipe))


def _in_file(path: Path) -> Iterator[tuple[str, str, Tensor]]:
    """Each word, with its encoder's name and its vectors."""
    tensors = read_tensors(path)
    if "string_to_param" in tensors:
        tensors = {"emb_params": tensors["string_to_param"]["*"]}
    for name, vectors in tensors.items():
        if name.startswith("<") or "learned_embeds" in path.name:
            yield name, "emb_params", vectors
        elif is_pivotal(path):
            yield from ((f"<s{at}>", name, row) for at, row in enumerate(vectors))
        else:
            yield word_of(path), name, vectors


def embeddings_of(pipeline: Pipeline, lora: Path, bundled: Mapping[str, Tensor]) -> list[Embedding]:
    named = [x for path in embeddings_beside(lora) for x in _in_file(path)]
    for name, vectors in bundled.items():
        if name.startswith(BUNDLED):
            named.append((*bundled_token(name), vectors))
        elif not any(
            torch.allclose(vectors.flatten().float(), x.flatten().float(), 0.01, 1e-4)
            for *_, x in named
            if x.numel() == vectors.numel()
        ):
            raise UnsupportedError(
                f"{lora} holds an embedding, {name}, but not its word. Put the embedding's own "
                "file beside it, as the trainer saved it."
            )
    found = {}
    for word, encoder, vectors in named:
        known = encoder in _ENCODERS or encoder in ("clip_l", "clip_g", "clip_h", "t5", "t5xxl")
        part = encoder_called(pipeline, _ENCODERS.get(encoder, encoder)) if known else None
        model = getattr(pipeline.stock, part or "", None)
        if not hasattr(pipeline.stock, "load_textual_inversion"):
            cause = f"{type(pipeline.stock).__name__} takes none"
        elif (
            not (part and model) or model.get_input_embeddings().embedding_dim != vectors.shape[-1]
        ):
            cause = f"its vectors, {encoder}, are no input of this model's text encoders"
        else:
            found[word, part] = Embedding(word, part, vectors.reshape(-1, vectors.shape[-1]))
            continue
        raise UnsupportedError(f"{lora} goes with the embedding {word}, and {cause}.")
    return list(found.values())
