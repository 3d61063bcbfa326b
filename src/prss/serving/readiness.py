"""What the service can't work without: references that it can read, and a log that it can write."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..copies.references import References
from ..core.errors import InputError
from ..store.decisions import DecisionLog, Line
from .protocol import Refusal

_MESSAGES = {"references": "The references can't be read.", "log": "The log can't be written."}

logger = logging.getLogger("prss")


@dataclass
class Readiness:
    """A fault's cause names files, so it is for the operator. Customers get a 503."""

    references: References | None
    log: DecisionLog | None
    _told: dict[str, str] = field(default_factory=dict)

    @contextmanager
    def _using(self, part: str) -> Iterator[None]:
        try:
            yield
        except (InputError, OSError) as error:
            if self._told.get(part) != str(error):
                logger.error("Requests are refused: %s", error)
            self._told[part] = str(error)
            raise Refusal(503, f"{part}_unavailable", _MESSAGES[part]) from error
        self._told.pop(part, None)

    def refresh(self) -> None:
        with self._using("references"):
            if self.references is not None:
                self.references.refresh()

    def write(self, lines: Iterable[Line]) -> None:
        with self._using("log"):
            if self.log:
                self.log.append(lines)

    def check_log(self) -> None:
        """A full disk shows only when something is written, so after a fault something is."""
        self.write([{"event": "log restored"}] if "log" in self._told else [])

    def faults(self, detailed: bool) -> dict[str, str]:
        checks: dict[str, Callable[[], None]] = {"references": self.refresh, "log": self.check_log}
        found = {}
        for part, check in checks.items():
            try:
                check()
            except Refusal as refusal:
                found[part] = str(refusal.__cause__ if detailed else refusal)
        return found
