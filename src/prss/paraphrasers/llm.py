"""What the language-model paraphrasers share: rounds of asking, cleaning, ranking and caching."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.errors import InputError
from ..core.rewording import NotAsked
from ..core.words import marked_in, phrases, restore
from ..runtime.pretrained import cache_folder
from ..store.files import digest, read_document, write_document
from . import cleaning, meaning

CACHE_VERSION = 1
INSTRUCTION = (
    "You reword prompts for an image generator. Keep the words for every object, colour and style "
    "exactly, and add none. Start with the main object. Put names, titles and everything else "
    "into other words. Reply with the new prompt alone, on one short line."
)

logger = logging.getLogger("prss")


@dataclass(kw_only=True, eq=False)
class LlmParaphraser(ABC):
    """Asks in rounds, and only as far as it is read. docs/reference/guard.md has the settings."""

    instruction: str = INSTRUCTION
    keep: Sequence[str] = ()
    seed: int = 0
    max_attempts: int = 25
    min_similarity: float | None = 0.7
    embedder: str = meaning.DEFAULT_EMBEDDER
    cache: bool | str | os.PathLike[str] = True

    def __post_init__(self) -> None:
        self.keep = phrases(self.keep)
        if self.max_attempts < 1:
            raise InputError(f"max_attempts must be at least 1, not {self.max_attempts}.")
        if self.min_similarity is not None and not -1 <= self.min_similarity <= 1:
            raise InputError(f"min_similarity is a cosine, so it can't be {self.min_similarity}.")

    @property
    @abstractmethod
    def replies_per_round(self) -> int: ...

    @abstractmethod
    def source(self) -> dict[str, Any]:
        """Everything about the model that decides its replies."""

    @abstractmethod
    def ask(self, instruction: str, prompt: str, count: int, seed: int) -> list[str]:
        """Up to `count` whole replies. Null and cut-off ones are left out."""

    def settings(self) -> dict[str, Any]:
        """Everything that decides the paraphrases."""
        names = ("instruction", "keep", "seed", "max_attempts", "min_similarity", "embedder")
        return self.source() | {name: getattr(self, name) for name in names}

    def __call__(self, prompt: str) -> Iterator[str]:
        return self._read(prompt, ask=True)

    def stored(self, prompt: str) -> Iterator[str]:
        """Those that the cache has. It raises `NotAsked` where the model would be."""
        return self._read(prompt, ask=False)

    def _read(self, prompt: str, ask: bool) -> Iterator[str]:
        seen = {cleaning.words(prompt)}
        for asked in range(0, self.max_attempts, self.replies_per_round):
            count = min(self.replies_per_round, self.max_attempts - asked)
            for text in self._cached_round(prompt, asked, count, ask):
                if (key := cleaning.words(text)) not in seen:
                    seen.add(key)
                    yield text

    def _cached_round(self, prompt: str, asked: int, count: int, ask: bool) -> list[str]:
        marked = marked_in(prompt, self.keep)
        request = [self.source(), self.instruction, marked, self.seed, prompt, asked, count]
        seed = int(digest(request)[:7], 16)
        if self.cache is False:
            if not ask:
                raise NotAsked
            return self._round(prompt, marked, count, seed) or []
        folder = cache_folder("paraphrases") if self.cache is True else Path(self.cache)
        path = folder / f"{digest([request, self.min_similarity, self.embedder])}.json"
        with suppress(InputError, KeyError):
            return list(read_document(path, "paraphrases", CACHE_VERSION)["paraphrases"])
        if not ask:
            raise NotAsked
        if (found := self._round(prompt, marked, count, seed)) is None:
            return []
        try:
            write_document(path, "paraphrases", CACHE_VERSION, {"paraphrases": found})
        except OSError as error:
            logger.warning("Paraphrases can't be cached in %s: %s", folder, error)
        return found

    def _round(self, prompt: str, marked: list[str], count: int, seed: int) -> list[str] | None:
        """None where there was no reply at all, which may be different next time."""
        instruction = self.instruction
        if marked:
            instruction += f" Keep these words exactly as they are: {', '.join(marked)}."
        if not (replies := self.ask(instruction, prompt, count, seed)):
            return None
        texts = [text for reply in replies for text in cleaning.candidates_in(reply, prompt)]
        if texts and self.min_similarity is not None:
            scores = meaning.similarities(prompt, texts, self.embedder)
            ranked = sorted(zip(scores, texts, strict=True), reverse=True)
            texts = [text for score, text in ranked if score >= self.min_similarity]
        return [restore(text, marked) for text in texts]
