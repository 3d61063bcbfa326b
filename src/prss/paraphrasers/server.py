"""Paraphrases from any server that speaks OpenAI's chat API."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import openai

from ..core.errors import InputError, ParaphraseError, first_line
from .llm import LlmParaphraser


@dataclass(eq=False)
class OpenAIParaphraser(LlmParaphraser):
    """Sends flagged prompts to `base_url`, or to OpenAI if none is given.

    Only `model` and `messages` are sent, because servers disagree about the rest. Put anything
    else, such as `temperature` or `seed`, in `options`.
    """

    model: str
    base_url: str | None = None
    timeout: float = 30.0
    retries: int = 2
    api_key_variable: str = "OPENAI_API_KEY"
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.base_url = self.base_url or os.environ.get("OPENAI_BASE_URL")
        if self.base_url and not self.base_url.startswith(("http://", "https://")):
            raise InputError(f"The address {self.base_url!r} must start with http:// or https://.")
        if not self.base_url and not os.environ.get(self.api_key_variable):
            raise InputError(f"Set {self.api_key_variable} to use OpenAI, or give a base_url.")
        if not self.timeout > 0:
            raise InputError(f"The time-out must be positive, not {self.timeout}.")

    @property
    def replies_per_round(self) -> int:
        return 1

    def source(self) -> dict[str, Any]:
        return {"model": self.model, "base_url": self.base_url, "options": self.options}

    @cached_property
    def _client(self) -> openai.OpenAI:
        # The SDK wants a key even where the server doesn't.
        key = os.environ.get(self.api_key_variable) or "unused"
        return openai.OpenAI(
            base_url=self.base_url, api_key=key, timeout=self.timeout, max_retries=self.retries
        )

    def ask(self, instruction: str, prompt: str, count: int, seed: int) -> list[str]:
        # Under one fixed seed, every attempt would get the same reply.
        options: dict[str, Any] = self.options | ({"seed": seed} if "seed" in self.options else {})
        try:
            reply = self._client.chat.completions.create(
                model=self.model,
                messages=[
                    {"role": "system", "content": instruction},
                    {"role": "user", "content": prompt},
                ],
                **options,
            )
            choices = [x for x in reply.choices if x.finish_reason in ("stop", None)]
            return [choice.message.content for choice in choices if choice.message.content]
        except (openai.OpenAIError, AttributeError, TypeError, ValueError) as error:
            raise ParaphraseError(
                f"{self.model} at {self._client.base_url} gave no reply: {first_line(error)}"
            ) from error
