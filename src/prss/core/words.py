"""A prompt's words: which of them can be left out, and which the user has marked to stay."""

import re
from collections.abc import Collection, Sequence
from itertools import compress

from .errors import InputError

# They draw nothing alone, but a prompt without them asks for the opposite. After the English come
# the commonest of German, Dutch, French, Spanish, Portuguese, Italian and Russian.
_NEGATION = re.compile(
    r"\b(no|not|non|none|nothing|nobody|neither|nor|never|without|cannot|\w+n['\u2019]t|except"
    r"|excluding|avoid|avoiding|minus|instead|ohne|nicht|kein\w*|zonder|geen|niet|sans|pas|aucune?"
    r"|sin|sem|não|senza|без|нет?)\b",
    re.IGNORECASE,
)
_CLAUSE_ENDS = tuple(",.;")


def _spans(prompt: str) -> list[tuple[int, int]]:
    """A group in brackets is one word, since it may be a weight, as (red dress:1.3) is."""
    letters, opened = list(prompt), []
    for at, letter in enumerate(prompt):
        if letter == "(":
            opened.append(at)
        elif letter == ")" and opened:
            start = opened.pop()
            letters[start:at] = "(" * (at - start)
    return [word.span() for word in re.finditer(r"\S+", "".join(letters))]


def words_of(prompt: str) -> list[str]:
    return [prompt[start:end] for start, end in _spans(prompt)]


def without(prompt: str, places: Collection[int], keep: Sequence[str] = ()) -> str:
    """The prompt less the words at these places, but for the phrases in `keep`.

    A negation stays if a later word of its clause does, and so do the words between the two.
    One that stays alone keeps its whole clause, or it would negate the next.
    """
    marked = [found.span() for phrase in keep for found in _whole(phrase).finditer(prompt)]
    words, stays, negated = [], [], None
    for at, (start, end) in enumerate(_spans(prompt)):
        words.append(word := prompt[start:end])
        stays.append(at not in places or any(a < end and start < b for a, b in marked))
        ends = word.endswith(_CLAUSE_ENDS)
        if negated is not None and (stays[at] or (ends and stays[negated])):
            stays[negated:], negated = [True] * (at + 1 - negated), None
        if negated is None and _NEGATION.search(word):
            negated = at
        if ends:
            negated = None
    return " ".join(compress(words, stays))


def phrases(keep: str | Sequence[str]) -> list[str]:
    """The user's words to keep, as a list."""
    listed = [keep] if isinstance(keep, str) else list(keep)
    if not all(isinstance(each, str) and each.strip() for each in listed):
        raise InputError("A word to keep is empty, or is not text.")
    return listed


def _whole(marked: str) -> re.Pattern[str]:
    return re.compile(rf"(?<!\w){re.escape(marked)}(?!\w)", re.IGNORECASE)


def marked_in(prompt: str, keep: Sequence[str]) -> list[str]:
    """The words to keep that this prompt has, as it spells them."""
    return [found[0] for marked in keep if (found := _whole(marked).search(prompt))]


def restore(text: str, marked: Sequence[str]) -> str:
    """Put marked words back in their own spelling, at the front where they were dropped."""
    for word in reversed(marked):
        text, count = _whole(word).subn(word.replace("\\", r"\\"), text)
        if not count:
            text = f"{word}, {text}"
    return text
