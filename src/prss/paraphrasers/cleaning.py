"""Turns a language model's reply into prompts."""

import re
from collections.abc import Iterator

_LIST_MARK = re.compile(r"^(?:\(?\d{1,2}[.)]|\d{1,2}:|[-*•])\s+")
_LABEL = re.compile(
    r"^\**(?:paraphrased?|rewritten|rewrite|reworded|alternative|option|answer|output|prompt)"
    r"(?: (?:prompt|version))?(?: \d+)?\**:\**\s*",
    re.IGNORECASE,
)
_REFUSAL = re.compile(
    r"^(?:sorry|unfortunately|i(?:'m| am) (?:\w+ )?(?:sorry|unable|not able|afraid)|i apologi[sz]e"
    r"|i (?:can't|cannot|can not|won't|will not|must decline|don't|do not))\b"
    r"|\bas an ai\b|\blanguage model\b|\bi (?:can't|cannot) (?:help|assist|provide|comply)",
    re.IGNORECASE,
)
_CHATTER = re.compile(
    r"^(?:sure|certainly|of course|okay)\b|^(?:let me know|i hope|note:)|\bparaphras|:$",
    re.IGNORECASE,
)
_PREAMBLE = re.compile(r"^(?:sure|certainly|of course|here(?:'s| is| are))\b[^:]*:\s+", re.I)
# A chat template may open the reasoning itself, so that the reply has only the closing tag.
_THINKING = re.compile(r"\A.*</think(?:ing)?>|<think(?:ing)?>.*", re.DOTALL | re.IGNORECASE)
_QUOTED = re.compile(r'"([^"]*)"|“([^“”]*)”|\'([^\']*)\'|`([^`]*)`|\*+([^*]*)\*+')


def words(text: str) -> str:
    """What is left of a text when case, spacing and punctuation don't count."""
    return " ".join(re.findall(r"\w+", text.casefold()))


def _unwrap(line: str, prompt: str) -> str:
    for wrapper in (_PREAMBLE, _LIST_MARK, _LABEL):
        if not wrapper.search(prompt):
            line = wrapper.sub("", line)
    quoted = _QUOTED.fullmatch(line)
    return (quoted[quoted.lastindex or 0] if quoted else line).strip()


def candidates_in(reply: str, prompt: str) -> Iterator[str]:
    """The reply's lines, without numbering, chatter or refusals.

    A refusal has a low magnitude, so it would win the search. Words that the prompt itself uses
    ("Sorry We're Closed") are no sign of one.
    """
    for line in _THINKING.sub("", reply).splitlines():
        text = _unwrap(line.strip(), prompt)
        found = (pattern.search(text.replace("\u2019", "'")) for pattern in (_REFUSAL, _CHATTER))
        aside = any(x and (not words(x[0]) or words(x[0]) not in words(prompt)) for x in found)
        if words(text) and not aside:
            yield text
