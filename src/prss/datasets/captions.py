"""From what a caption file says to the prompts that a trainer made of it."""

import re
from dataclasses import dataclass, replace
from itertools import islice, product
from math import prod
from pathlib import Path

from ..core.errors import InputError

# ai-toolkit's and the web UI's placeholders.
TRIGGER = re.compile(r"\[(?:trigger|name)\]")
_CAPTION = re.compile(r"\[filewords\]|\{caption\}")
_FILE_NAME = "[filename]"
# kohya's: a choice of words, and the marks that keep tags in place or together.
_WILDCARD = re.compile(r"(?<!\{)\{([^{}]*\|[^{}]*)\}")
_MARKS = re.compile(r"\s*,?\s*(?:\|\|\||;;;)\s*")
# kohya captions a picture by its folder, REPEATS_CAPTION. Four digits are a year.
REPEATS = re.compile(r"\d{1,3}_(.+)")
MAX_WILDCARD_FORMS = 256


def _choices(line: str) -> list[list[str]]:
    parts = _WILDCARD.split(_MARKS.sub(", ", line))
    return [part.split("|") if at % 2 else [part] for at, part in enumerate(parts)]


def has_word(text: str, word: str) -> bool:
    """In any case, since kohya records its tags in lower case."""
    return bool(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text, re.IGNORECASE))


def has_too_many_forms(caption: str) -> bool:
    return any(prod(map(len, _choices(x))) > MAX_WILDCARD_FORMS for x in caption.splitlines())


def _forms(caption: str) -> list[str]:
    """As it stands, as each of its lines, and with each choice of its wildcards."""
    lines = [line for line in caption.splitlines() if line.strip()]
    forms = [caption if len(lines) > 1 else "", *lines]
    for line in lines:
        forms += map("".join, islice(product(*_choices(line)), MAX_WILDCARD_FORMS))
    return [form for form in dict.fromkeys(forms) if form.strip()]


@dataclass(frozen=True)
class Wording:
    """`prompt` and `defaults` are for pictures with no caption. A template `prompt` is for all.

    Trainers differ in what they make of a file, and some ignore it. `every_reading` tries them all.
    Each `recorded` word is a trigger that the LoRA's file names, and gives further readings.
    """

    prompt: str | None = None
    trigger: str | None = None
    defaults: tuple[str, ...] = ()
    prefix: str = ""
    suffix: str = ""
    every_reading: bool = False
    replacements: tuple[tuple[str, str], ...] = ()
    recorded: tuple[str, ...] = ()

    @property
    def is_template(self) -> bool:
        return bool(self.prompt and (_CAPTION.search(self.prompt) or _FILE_NAME in self.prompt))

    def prompts(self, picture: Path, captions: list[str]) -> list[str]:
        for old, new in self.replacements:
            captions = [caption.replace(old, new) for caption in captions]
        # A placeholder, or a picture with no caption, has no reading without a word.
        is_open = not captions or any(map(TRIGGER.search, captions))
        if is_open and self.recorded and not (self.trigger or self.prompt):
            readings = [replace(self, trigger=word) for word in self.recorded] + [self] * (
                not captions
            )
        else:
            readings = [self]
        plain = [x for each in readings for x in each._read(picture, captions)]
        led = (f"{word} {x}" for word in self.recorded for x in plain if not has_word(x, word))
        return list(dict.fromkeys([*plain, *led]))

    def _read(self, picture: Path, captions: list[str]) -> list[str]:
        forms = [form for x in captions for form in _forms(x)] if self.every_reading else captions
        if not forms or self.every_reading:
            by_folder = REPEATS.fullmatch(picture.parent.name)
            forms = [*forms, *(self.defaults or ([by_folder[1]] if by_folder else []))]
            if self.prompt is not None and not self.is_template:
                forms += [self.prompt] if self.prompt or not forms else []
            elif self.trigger and not forms and not self.prompt:
                forms.append(self.trigger)
        if self.prompt and self.is_template:
            around = _CAPTION.split(self.prompt)
            forms = [form.join(around) for form in forms] if len(around) > 1 else [self.prompt]
        framed = (f"{self.prefix}{form}{self.suffix}" for form in forms)
        named = (form.replace(_FILE_NAME, picture.stem) for form in framed)
        return list(dict.fromkeys(self._triggered(form, picture) for form in named))

    def _triggered(self, text: str, picture: Path) -> str:
        if TRIGGER.search(text):
            plain = None if self.is_template or TRIGGER.search(self.prompt or "") else self.prompt
            if (word := self.trigger or plain) is None:
                raise InputError(
                    f"The caption of {picture} has a placeholder for a trigger: {text[:80]!r}. "
                    "Give the word with --trigger."
                )
            return TRIGGER.sub(lambda _: word, text)
        # As ai-toolkit does.
        return f"{self.trigger} {text}" if self.trigger and self.trigger not in text else text
