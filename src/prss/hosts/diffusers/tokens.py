"""What some methods need from a pipeline's tokenizer."""

import re
from typing import Any

import torch

from ...core.plan import Conditioning


def tokenizer_of(pipe: Any) -> Any:
    """The first there is. Flux 2's is inside a processor."""
    first = getattr(pipe, "tokenizer", None) or getattr(pipe, "tokenizer_2", None)
    return getattr(first, "tokenizer", first)


def vocabulary(pipe: Any) -> list[str]:
    tokenizer = tokenizer_of(pipe)
    ordinary = sorted(set(range(len(tokenizer))) - set(tokenizer.all_special_ids))
    words: list[str] = tokenizer.batch_decode([[token] for token in ordinary])
    return words


def unread(pipe: Any, text: str, max_sequence_length: int | None) -> str:
    """The end of the text that is past the limit of every one of the pipeline's tokenizers."""
    ends = []
    for name, part in vars(pipe).items():
        tokenizer = getattr(part, "tokenizer", part) if name.startswith("tokenizer") else None
        if not getattr(tokenizer, "is_fast", False):
            continue
        assert tokenizer is not None
        limit = None if "CLIP" in type(tokenizer).__name__ else max_sequence_length
        options = {"max_length": min(limit or tokenizer.model_max_length, 2**31)}
        read = tokenizer(text, truncation=True, return_offsets_mapping=True, **options)
        if len(read.input_ids) < options["max_length"]:
            return ""
        ends.append(max(end for _, end in read.offset_mapping))
    return text[max(ends) :].strip() if ends else ""


def clip_ids(pipe: Any, text: str) -> list[int]:
    """Without padding, so the last is the first end-of-text token."""
    tokenizer = tokenizer_of(pipe)
    ids: list[int] = tokenizer(
        pipe.maybe_convert_prompt(text, tokenizer), truncation=True
    ).input_ids
    return ids[: ids.index(tokenizer.eos_token_id) + 1]


def clip_words(pipe: Any, text: str) -> list[tuple[str, list[int]]]:
    """Each word as typed, with the positions of its tokens. Past the limit it has none."""
    spans = tokenizer_of(pipe)(text, truncation=True, return_offsets_mapping=True).offset_mapping
    return [
        (word[0], [at for at, (_, end) in enumerate(spans) if word.start() < end <= word.end()])
        for word in re.finditer(r"\S+", text)
    ]


@torch.no_grad()
def encode_unpadded(pipe: Any, text: str) -> Conditioning:
    tokenizer, ids = pipe.tokenizer, clip_ids(pipe, text)
    padding = [tokenizer.convert_tokens_to_ids("!")] * (tokenizer.model_max_length - len(ids))
    tokens = pipe.text_encoder(torch.tensor([ids + padding], device=pipe._execution_device))[0]
    tokens[:, len(ids) - 1] = 0
    return Conditioning(tokens)
