"""Reads the paraphraser for a call: lazily, and once for all the images that share a prompt."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

from ..core.errors import ParaphraseError, first_line
from ..hosts.diffusers.call import Call
from ..method.probe import Conditioning
from ..replay import Replay
from .randomness import snapshot

Paraphraser = Callable[[str], Iterable[str]]

# Scoring a few candidates at once is nearly free on an accelerator, and pure waste on a CPU.
ACCELERATOR_BATCH = 4

logger = logging.getLogger("prss")


class CallWording:
    """Implements `Wording` for one prompt of a call."""

    def __init__(
        self, call: Call, texts: dict[str, str], paraphraser: Paraphraser | None, limit: int
    ) -> None:
        self.prompt = texts.get("prompt")
        self._call, self._texts, self._paraphraser, self._limit = call, texts, paraphraser, limit
        self._batches = Replay(self._read())

    def paraphrases(self) -> Iterator[list[tuple[str, Conditioning]]]:
        return iter(self._batches)

    def encode(self, text: str) -> Conditioning:
        return self._call.encode({"prompt": text})

    def vocabulary(self) -> list[str]:
        return self._call.vocabulary

    def encode_unpadded(self) -> Conditioning:
        return self._call.encode_unpadded(self._texts["prompt"])

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        """Let other calls use the pipeline meanwhile, unless they would draw this call's noise."""
        if self._call.arguments.get("generator"):
            self._call.lock.release()
            resume: Callable[[], object] = self._call.lock.acquire
        else:
            resume = snapshot(None, self._call.device)
        try:
            yield
        finally:
            resume()

    def _rewordings(self, paraphraser: Paraphraser) -> Iterator[dict[str, str]]:
        """A second prompt may hold the trigger too, so each is reworded in step with the first."""
        distinct = list(dict.fromkeys(self._texts.values()))
        sources = [paraphraser(text) for text in distinct]
        if any(isinstance(source, str) for source in sources):
            raise TypeError("it must return an iterable of strings, not one string")
        for rewordings in islice(zip(*sources, strict=False), self._limit):
            if not all(isinstance(text, str) for text in rewordings):
                raise TypeError(f"it must yield strings, not {rewordings[0]!r}")
            yield {name: rewordings[distinct.index(text)] for name, text in self._texts.items()}

    def _read(self) -> Iterator[list[tuple[str, Conditioning]]]:
        if self.prompt is None or self._paraphraser is None:
            raise ParaphraseError("there is no text to paraphrase")
        rewordings = self._rewordings(self._paraphraser)
        size = 1 if self._call.device.type == "cpu" else ACCELERATOR_BATCH
        read, failure = 0, None
        while failure is None:
            batch: list[dict[str, str]] = []
            with self._waiting():
                try:
                    batch.extend(islice(rewordings, size))
                except Exception as error:
                    failure = error
            if not batch:
                break
            read += len(batch)
            yield [(texts["prompt"], self._call.encode(texts)) for texts in batch]
        if failure:
            logger.warning("The paraphraser failed, so pr is used: %s", first_line(failure))
            raise ParaphraseError(f"the paraphraser failed: {first_line(failure)}") from failure
        if not read:
            raise ParaphraseError("the paraphraser yielded nothing")
