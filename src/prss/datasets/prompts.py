"""Prompts exactly as they were typed: odd characters can be part of what triggers a copy."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.errors import InputError
from .tables import column_key, read_records

PROMPT_COLUMNS = ("prompt", "caption", "text", "prompts", "captions")
MAX_PROMPT_CHARACTERS = 100_000
# A NUL is the mark of UTF-16. No tokenizer takes half of a surrogate pair, such as a cut emoji.
_BROKEN_TEXT = re.compile("[\\0\\ud800-\\udfff]")


@dataclass(frozen=True)
class PromptRow:
    """`fields` holds the whole row, under lower-case names."""

    prompt: str
    fields: dict[str, Any]
    place: str


def check_prompt(prompt: Any) -> None:
    if not isinstance(prompt, str):
        raise InputError(f"A prompt must be a string, not {prompt!r}.")
    if not prompt.strip():
        raise InputError("The prompt is empty.")
    if _BROKEN_TEXT.search(prompt):
        raise InputError(f"The prompt {prompt[:60]!r} is not UTF-8 text.")


def check_cell(prompt: Any, place: str) -> None:
    if not isinstance(prompt, str):
        raise InputError(f"{place} has {str(prompt)[:60]} where a prompt must be a string.")
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise InputError(f"{place} has a prompt of over {MAX_PROMPT_CHARACTERS:,} characters.")
    if _BROKEN_TEXT.search(prompt):
        raise InputError(f"{place} is not UTF-8 text, or has half of an emoji.")


def read_prompt_rows(path: Path, column: str | None = None) -> Iterator[PromptRow]:
    """Streams the file. Rows with a blank prompt are passed over."""
    wanted = (column_key(column),) if column else PROMPT_COLUMNS
    found = False
    for where, record in read_records(path, wanted):
        place, fields, prompt = f"{path}, {where},", {}, record
        if isinstance(record, dict) and record:
            fields = {column_key(name): value for name, value in record.items()}
            if (name := next((name for name in wanted if name in fields), None)) is None:
                raise InputError(
                    f"{place} has no column named {' or '.join(wanted)}, only "
                    f"{', '.join(fields)}. Name one with --column."
                )
            prompt = fields[name]
        if prompt in (None, {}):
            continue
        check_cell(prompt, place)
        if prompt.strip():
            found = True
            yield PromptRow(prompt, fields, place)
    if not found:
        raise InputError(f"{path} holds no prompts.")


def read_prompts(path: Path, column: str | None = None) -> list[str]:
    return [row.prompt for row in read_prompt_rows(path, column)]
