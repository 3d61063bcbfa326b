"""The words of a caption without which its copy is shown not to come back."""

from collections.abc import Callable, Sequence

MAX_WORDS = 8


def trigger_words(words: Sequence[tuple[str, float]], copies: Callable[[str], bool]) -> list[int]:
    """The places of as few words as end the copy when they go together, or none if none is found.

    `words` has each one's share in the guidance, which only decides the order of trying.
    """

    def ends_without(places: Sequence[int]) -> bool:
        return not copies(" ".join(word for at, (word, _) in enumerate(words) if at not in places))

    ranked = sorted(range(len(words)), key=lambda at: -words[at][1])
    # Some word must stay, or there would be no prompt.
    prefixes = (ranked[: size + 1] for size in range(min(MAX_WORDS, len(words) - 1)))
    removed = next(filter(ends_without, prefixes), [])
    for at in reversed(removed[:-1]):
        if ends_without(fewer := [each for each in removed if each != at]):
            removed = fewer
    return sorted(removed)
