"""Reads the paraphraser: lazily, and once for all the images that share a prompt."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice, tee

from .errors import ParaphraseError, first_line
from .host import Host, Request
from .plan import Conditioning
from .words import marked_in, restore

Paraphraser = Callable[[str], Iterable[str]]
Batch = list[tuple[str, Conditioning]]

MAX_CANDIDATES = 25
# Scoring a few candidates at once is nearly free on an accelerator, and pure waste on a CPU.
ACCELERATOR_BATCH = 4

NOT_ASKED = "the guard only observes, so it did not wait for a language model"

logger = logging.getLogger("prss")


class NotAsked(Exception):
    """The paraphrases that were at hand have run out, and only a language model has more."""


class Paraphrases:
    """Every reader meets the same encoded paraphrases, and then the error that ended them."""

    def __init__(self, source: Iterator[Batch | ParaphraseError]) -> None:
        self._unread = source

    def __iter__(self) -> Iterator[Batch]:
        self._unread, reader = tee(self._unread)
        for batch in reader:
            if isinstance(batch, ParaphraseError):
                raise batch
            yield batch


def at_hand(paraphraser: Paraphraser | None) -> Paraphraser | None:
    """The same, as far as it answers with no wait. Any but ours may be a language model."""

    def refuse(prompt: str) -> Iterator[str]:
        raise NotAsked

    return paraphraser and getattr(paraphraser, "stored", refuse)


def paraphrases_of(
    host: Host,
    request: Request,
    paraphraser: Paraphraser | None,
    limit: int = MAX_CANDIDATES,
    keep: Sequence[str] = (),
) -> list[Paraphrases]:
    """For each image of the request. The words in `keep` are put back where one has lost them."""

    def read(texts: Mapping[str, str]) -> Iterator[Batch | ParaphraseError]:
        if not texts or paraphraser is None:
            return iter([ParaphraseError("there is no text to paraphrase")])
        return _read(host, request, _rewordings(texts, paraphraser, limit, keep))

    keys = [tuple(texts.items()) for texts in request.texts]
    shared = {key: Paraphrases(read(dict(key))) for key in keys}
    return [shared[key] for key in keys]


def _rewordings(
    texts: Mapping[str, str], paraphraser: Paraphraser, limit: int, keep: Sequence[str]
) -> Iterator[dict[str, str]]:
    """A second prompt may hold the trigger too, so each is reworded in step with the first."""
    distinct = list(dict.fromkeys(texts.values()))
    sources = [paraphraser(text) for text in distinct]
    if any(isinstance(source, str) for source in sources):
        raise TypeError("it must return an iterable of strings, not one string")
    for rewordings in islice(zip(*sources, strict=False), limit):
        if not all(isinstance(text, str) for text in rewordings):
            raise TypeError(f"it must yield strings, not {rewordings[0]!r}")
        # A blank has no guidance at all, so it would win the search.
        if all(text.strip() for text in rewordings):
            yield {
                name: restore(rewordings[distinct.index(text)], marked_in(text, keep))
                for name, text in texts.items()
            }


def _read(
    host: Host, request: Request, rewordings: Iterator[dict[str, str]]
) -> Iterator[Batch | ParaphraseError]:
    size = 1 if request.first[0].latent.is_cpu else ACCELERATOR_BATCH
    read, failure, skipped = 0, None, False
    while failure is None and not skipped:
        batch: list[dict[str, str]] = []
        with host.idle(request):
            try:
                batch.extend(islice(rewordings, size))
            except NotAsked:
                skipped = True
            except Exception as error:
                failure = first_line(error)
        if not batch:
            break
        read += len(batch)
        yield [(each["prompt"], host.encode(request, each)) for each in batch]
    if failure:
        logger.warning("The paraphraser failed, so another remedy is used: %s", failure)
        yield ParaphraseError(f"the paraphraser failed: {failure}")
    elif skipped:
        yield ParaphraseError(NOT_ASKED)
    elif not read:
        yield ParaphraseError("the paraphraser yielded nothing")
