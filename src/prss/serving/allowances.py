"""Prompts and keys that an operator has allowed, in a file that replicas share."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..store.files import read_document, write_document
from .access import id_of

FORMAT, VERSION = "allowances", 1

Allowance = dict[str, Any]


@dataclass(frozen=True)
class Allowances:
    path: Path

    def read(self) -> dict[str, Allowance]:
        """By the id of the prompt or key."""
        if not self.path.exists():
            return {}
        return dict(read_document(self.path, FORMAT, VERSION).get("allowed", {}))

    def covering(self, prompt: str | None, key_id: str | None) -> Allowance | None:
        """The wider one, if both are allowed."""
        known = self.read()
        ids = [x for x in (prompt and id_of("prompt", prompt), key_id) if x in known]
        found = [known[x] | {"id": x} for x in ids if x]
        return max(found, key=lambda each: bool(each["despite_references"]), default=None)

    def grant(self, name: str, reason: str | None, despite_references: bool) -> None:
        new = {"time": time.time(), "reason": reason, "despite_references": despite_references}
        self._change(lambda known: known.update({name: new}))

    def revoke(self, name: str) -> None:
        self._change(lambda known: known.pop(name, None))

    def _change(self, change: Callable[[dict[str, Allowance]], object]) -> None:
        with FileLock(f"{self.path}.lock"):
            change(known := self.read())
            write_document(self.path, FORMAT, VERSION, {"allowed": known}, indent=1)
