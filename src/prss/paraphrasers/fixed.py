"""Paraphrases that were written beforehand."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..core.errors import InputError
from ..core.words import marked_in, restore
from ..datasets.prompts import read_prompt_rows
from ..store.files import digest, replacing

FORMAT_VERSION = 1
_NUMBERED = re.compile(r"(?:caption|prompt|paraphrase)[ _]?(\d+)")


class FixedParaphraser:
    """Gives each prompt's list as it stands, and nothing for a prompt that has none."""

    def __init__(self, lists: Mapping[str, Sequence[str]], keep: Sequence[str] = ()) -> None:
        self.lists = {prompt: list(texts) for prompt, texts in lists.items()}
        self.keep = list(keep)

    def __call__(self, prompt: str) -> list[str]:
        marked = marked_in(prompt, self.keep)
        return [restore(text, marked) for text in self.lists.get(prompt, [])]

    stored = __call__

    def settings(self) -> dict[str, Any]:
        """Everything that decides the paraphrases."""
        return {"digest": digest([self.lists, self.keep])}

    @classmethod
    def load(cls, path: str | os.PathLike[str], keep: Sequence[str] = ()) -> "FixedParaphraser":
        """Rows of a prompt with a `paraphrases` list, or with `caption1`, `caption2` and so on."""
        lists: dict[str, list[str]] = {}
        for row in read_prompt_rows(Path(path)):
            if row.fields.get("format") == "prss-paraphrase-list" and (
                row.fields.get("version") != FORMAT_VERSION
            ):
                raise InputError(f"{path} is from a newer prss. Upgrade prss.")
            known = lists.setdefault(row.prompt, [])
            known += [text for text in _listed(row.fields, row.place) if text not in known]
        return cls(lists, keep)

    def save(self, path: str | os.PathLike[str]) -> None:
        stamp = {"format": "prss-paraphrase-list", "version": FORMAT_VERSION}
        with replacing(Path(path)) as scratch, scratch.open("w", encoding="utf-8") as file:
            for prompt, texts in self.lists.items():
                print(json.dumps({"prompt": prompt, "paraphrases": texts} | stamp), file=file)


def _listed(fields: dict[str, Any], place: str) -> list[str]:
    numbered = {
        int(x[1]): text for name, text in fields.items() if (x := _NUMBERED.fullmatch(name))
    }
    texts = fields.get("paraphrases", [numbered[n] for n in sorted(numbered)] or None)
    if not isinstance(texts, list) or not all(isinstance(text, str | None) for text in texts):
        raise InputError(
            f"{place} needs a list of strings named paraphrases, or caption1, caption2 and so on."
        )
    return [text for text in texts if text and text.strip()]
