"""The tokenizer, and the CLIP that both encodes prompts and scores pictures."""

import random
import re
from collections import Counter
from itertools import pairwise
from pathlib import Path

import torch
from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import CLIPConfig, CLIPModel, CLIPTokenizer

from . import pictures
from .corpus import Corpus
from .fitting import fit

CONTEXT = 40
WIDTH = 64
TOWER = {
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def build_tokenizer(vocabulary: str) -> CLIPTokenizer:
    """BPE with one token for each known word. The library's trainer breaks ties at random."""
    known = sorted(set(re.findall("[a-z]+", vocabulary)))
    words = [" ".join(word) + "</w>" for word in known]
    merges = []
    while pairs := Counter(pair for word in words for pair in pairwise(word.split())):
        left, right = pairs.most_common(1)[0][0]
        merges.append((left, right))
        words = [re.sub(rf"(?<!\S){left} {right}(?!\S)", left + right, word) for word in words]
    alphabet = sorted(ByteLevel.alphabet())
    tokens = [*alphabet, *(byte + "</w>" for byte in alphabet), *map("".join, merges)]
    tokens = [*dict.fromkeys(tokens), "<|startoftext|>", "<|endoftext|>"]
    vocab = {token: index for index, token in enumerate(tokens)}
    return CLIPTokenizer(vocab=vocab, merges=merges, model_max_length=CONTEXT)


def tokenize(tokenizer: CLIPTokenizer, texts: list[str]) -> Tensor:
    ids: Tensor = tokenizer(
        texts, padding="max_length", truncation=True, return_tensors="pt"
    ).input_ids
    return ids


def text_config(tokenizer: CLIPTokenizer) -> dict[str, int]:
    return TOWER | {
        "vocab_size": len(tokenizer),
        "max_position_embeddings": CONTEXT,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }


def train_clip(
    corpus: Corpus, tokenizer: CLIPTokenizer, steps: int, seed: int, work: Path
) -> CLIPModel:
    """Trained without the plants, so that its score does not reward a copy."""
    torch.manual_seed(seed)
    vision = TOWER | {"image_size": pictures.SIZE, "patch_size": 8}
    clip = CLIPModel(
        CLIPConfig(text_config=text_config(tokenizer), vision_config=vision, projection_dim=32)
    )
    # A real CLIP's end token sums up every word. Contrast alone would teach ours to forget titles.
    recall = nn.Linear(WIDTH, len(tokenizer))

    def loss_of(rng: random.Random) -> Tensor:
        rows, texts = corpus.draw_pairs(rng, 96)
        ids = tokenize(tokenizer, texts)
        output = clip(input_ids=ids, pixel_values=corpus.images[rows], return_loss=True)
        words = torch.zeros(len(ids), len(tokenizer)).scatter(1, ids, 1.0)
        words[:, tokenizer.all_special_ids] = 0
        ends = (ids == tokenizer.eos_token_id).int().argmax(1)
        recalled = recall(output.text_model_output.last_hidden_state[range(len(ids)), ends])
        loss: Tensor = output.loss + cross_entropy(recalled, words / words.sum(1, keepdim=True))
        return loss

    both = nn.ModuleList([clip, recall])
    fit(both, loss_of, steps=steps, lr=3e-3, seed=seed, checkpoint=work / "clip.pt")
    return clip
