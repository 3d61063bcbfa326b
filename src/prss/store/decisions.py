"""The decision log: JSON lines that any number of processes append to, and anything may rotate."""

import bz2
import gzip
import json
import lzma
import os
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..core.errors import InputError, first_line
from ..core.reports import Report
from ..core.thresholds import Limits
from .files import writing

LOG_VERSION = 1
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_ALWAYS = (
    "status flagged method applied magnitude evidence blacked_out flagged_by reason scores matched "
    "nearest seed_used lora_shares observed would_have"
)
# Notes go with the prompts, since an LLM server's error may quote one.
_WITH_PROMPTS = "prompt prompt_used prompt_unread candidates notes changes"

Line = dict[str, Any]


@dataclass
class DecisionLog:
    """It is opened for each write, so a rotated file is never written to again."""

    path: Path
    with_prompts: bool = False

    def __post_init__(self) -> None:
        self._end_last_line()

    def _end_last_line(self) -> None:
        """A kill or a full disk may have cut it short."""
        with writing(self.path), self.path.open("ab") as log:
            if self.path.is_file() and log.tell():
                with self.path.open("rb") as file:
                    file.seek(-1, os.SEEK_END)
                    log.write(b"\n" * (file.read(1) != b"\n"))
        self._torn = False

    def of_report(self, report: Report) -> Line:
        whole, names = asdict(report), _ALWAYS.split() + _WITH_PROMPTS.split() * self.with_prompts
        if report.would_have and not self.with_prompts:
            del whole["would_have"]["prompt_used"]
        return {name: whole[name] for name in names} | {"attempts": len(report.rejected) + 1}

    def append(self, lines: Iterable[Line]) -> None:
        stamp = {"version": LOG_VERSION, "time": time.time()}
        text = "".join(json.dumps(stamp | line) + "\n" for line in lines).encode()
        if self._torn:
            self._end_last_line()
        try:
            with writing(self.path), self.path.open("ab") as file:
                file.write(text)
        except OSError:
            self._torn = True
            raise


def limits_of(entry: Limits) -> Line:
    lowest = entry.lowest_rate if entry.scores else None
    return {"false_alarms": entry.false_alarms, "flag": entry.flag, "lowest_rate": lowest}


def with_rotated(path: Path) -> list[Path]:
    """A log, and those that logrotate made of it: NAME.1, NAME.2.gz, NAME-20260131 and so on."""
    name = re.compile(rf"{re.escape(path.name)}([.-][\d_-]+(\.(gz|bz2|xz))?)?")
    return sorted(each for each in path.parent.glob("*") if name.fullmatch(each.name))


@dataclass
class Decisions:
    """Each line of these files. `damaged` gets the place of each that is no decision."""

    paths: list[Path]
    damaged: list[str] = field(default_factory=list)

    def __iter__(self) -> Iterator[Line]:
        for path in self.paths:
            try:
                with _OPENERS.get(path.suffix, open)(path, "rb") as file:
                    for number, text in enumerate(file, 1):
                        if text.strip() and (line := self._parsed(text, f"{path}, line {number}")):
                            yield line
            except (OSError, EOFError, lzma.LZMAError) as error:
                raise InputError(f"Can't read the log {path}: {first_line(error)}") from error

    def _parsed(self, text: bytes, place: str) -> Line | None:
        try:
            line: Line = json.loads(text)
            newer, _ = line["version"] > LOG_VERSION, time.gmtime(line["time"] + 0)
            if "event" not in line and not newer:
                _ = line["status"], line["flagged"], line["applied"]
        except (ValueError, KeyError, TypeError, OverflowError, OSError):
            self.damaged.append(place)
            return None
        if newer:
            raise InputError(f"{place} is from a newer prss. Upgrade prss.")
        return line
