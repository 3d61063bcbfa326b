"""Paraphrases from an instruction-tuned model on this machine."""

import logging
import threading
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..runtime.pretrained import load_pretrained, pick_device
from .llm import LlmParaphraser

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TOP_TOKENS = 40
MAX_REPLY_TOKENS = 160
# Given an instruction alone, a small model echoes the prompt or chats about it.
EXAMPLES = {
    "Silent Night Parade poster, an old car in the snow": (
        "an old car in the snow, on a poster for Quiet Evening Parade"
    ),
    'a white mug known as "Morning Glory", best price': (
        "a white mug named Morning Splendour, at a good price"
    ),
}

logger = logging.getLogger("prss")


def _conversation(instruction: str, prompt: str) -> list[dict[str, str]]:
    turns = [("system", instruction)]
    for example, rewording in EXAMPLES.items():
        turns += [("user", f"Reword this prompt: {example}"), ("assistant", rewording)]
    turns.append(("user", f"Reword this prompt: {prompt}"))
    return [{"role": role, "content": content} for role, content in turns]


@dataclass(eq=False)
class LocalParaphraser(LlmParaphraser):
    """The model is loaded when a prompt is first flagged and is not in the cache.

    Unless `resident`, it waits on the CPU, and comes to `device` only for a round that fits there.
    """

    model: str = DEFAULT_MODEL
    device: str | None = None
    temperature: float = 0.7
    resident: bool = True
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False, repr=False)

    @property
    def replies_per_round(self) -> int:
        return 5

    def source(self) -> dict[str, Any]:
        return {"model": self.model, "temperature": self.temperature}

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        logger.info("Loading the paraphraser %s", self.model)
        tokenizer = load_pretrained(AutoTokenizer, self.model)
        device = pick_device(self.device)
        # Most CPUs only emulate the half precision that such models are stored in.
        dtype = torch.float32 if device.type == "cpu" else "auto"
        return tokenizer, load_pretrained(AutoModelForCausalLM, self.model, dtype=dtype)

    def ask(self, instruction: str, prompt: str, count: int, seed: int) -> list[str]:
        with self._lock, torch.no_grad():
            _, model = self._loaded
            try:
                model.to(pick_device(self.device))
                return self._replies(instruction, prompt, count, seed)
            except torch.OutOfMemoryError:
                if self.resident:
                    raise
            finally:
                if not self.resident:
                    model.to("cpu")
            return self._replies(instruction, prompt, count, seed)

    def _replies(self, instruction: str, prompt: str, count: int, seed: int) -> list[str]:
        generator = torch.Generator().manual_seed(seed)

        # Gumbel noise under greedy decoding samples without touching the global generator,
        # which the pipeline may be drawing its noise from.
        def sample(_: Tensor, logits: Tensor) -> Tensor:
            top, tokens = logits.float().topk(min(TOP_TOKENS, logits.shape[-1]))
            gumbel = -torch.empty(top.shape).exponential_(generator=generator).log().to(top)
            noisy = top + self.temperature * gumbel
            return torch.full_like(logits, -torch.inf).scatter(1, tokens, noisy.to(logits))

        tokenizer, model = self._loaded
        chat = tokenizer.apply_chat_template(
            [_conversation(instruction, prompt)] * count,
            add_generation_prompt=True,
            return_tensors="pt",
        ).to(model.device)
        # The replies all follow the same text, so it is read once.
        read = model.base_model(chat.input_ids[:1, :-1], use_cache=True).past_key_values
        read.batch_repeat_interleave(count)
        room = min(2 * len(tokenizer(prompt).input_ids) + 16, MAX_REPLY_TOKENS)
        output = model.generate(
            **chat,
            cache=read,
            do_sample=False,
            max_new_tokens=room,
            logits_processor=[sample],
        )
        replies = output[:, chat.input_ids.shape[1] :].cpu()
        ends = torch.tensor(model.generation_config.eos_token_id or tokenizer.eos_token_id)
        whole = replies[torch.isin(replies, ends).any(1)]
        return [tokenizer.decode(reply, skip_special_tokens=True) for reply in whole]
