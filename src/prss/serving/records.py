"""What the operator gets to see of each decision: a line in the log, and the metrics."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, Counter

from ..core.conditions import Lora
from ..guard import Guard
from ..store.decisions import Line, limits_of
from ..store.thresholds import thresholds_digest
from .drawing import Drawn
from .readiness import Readiness
from .setups import Setup


@dataclass(frozen=True)
class Caller:
    """Only a `detailed` one is told scores, limits and the references' names."""

    request_id: str
    key_id: str | None = None
    detailed: bool = False


class Records:
    def __init__(
        self,
        guard: Guard,
        own_loras: Mapping[str, Lora],
        readiness: Readiness,
        registry: CollectorRegistry,
    ) -> None:
        self._guard, self._own_loras, self._readiness = guard, own_loras, readiness
        self._digest = guard.thresholds and thresholds_digest(guard.thresholds)[:16]
        self._images = Counter("prss_images", "Images, by status.", ["status"], registry=registry)
        self._flagged = Counter(
            "prss_flagged",
            "Flagged images. For observed ones, the remedy and status that they would have had.",
            ["reason", "remedy", "status", "mode"],
            registry=registry,
        )

    def count(self, tries: Sequence[Sequence[Drawn]]) -> None:
        for report in (own[-1].report for own in tries):
            self._images.labels("blacked_out" if report.blacked_out else report.status).inc()
            if report.flagged:
                outcome, mode = (
                    report.would_have or report,
                    "observe" if report.observed else "enforce",
                )
                self._flagged.labels(report.flagged_by, outcome.applied, outcome.status, mode).inc()

    def write(
        self,
        caller: Caller,
        setup: Setup,
        allowed: str | None,
        images: Sequence[tuple[int, Drawn, bytes, bool]],
    ) -> None:
        """Each image with its place in the request, its file, and whether it is delivered."""
        if not (log := self._readiness.log):
            return
        loras = [*self._own_loras.items(), *setup.loras.items()]
        shared = {
            "request_id": caller.request_id,
            "key": caller.key_id,
            "allowed": allowed,
            "loras": [{"name": name, "strength": lora.scale} for name, lora in loras],
        }
        self._readiness.write(
            {"seed": drawn.seed, "index": index, "replaces": drawn.replaces}
            | shared
            | log.of_report(drawn.report)
            | self._circumstances(drawn, setup, log.with_prompts)
            | {"sha256": hashlib.sha256(content).hexdigest(), "delivered": delivered}
            for index, drawn, content, delivered in images
        )

    def _circumstances(self, drawn: Drawn, setup: Setup, with_prompts: bool) -> Line:
        now, entry, references = drawn.conditions, drawn.thresholds, self._guard.references
        settings: dict[str, Any] = {
            name: value
            for name, value in setup.settings.items()
            if with_prompts or "prompt" not in name
        }
        settings |= {"task": now.task, "width": now.width, "height": now.height}
        settings |= {"dtype": now.dtype, "batch": drawn.together}
        return {
            "model": now.model,
            "settings": settings,
            "thresholds": entry and limits_of(entry) | {"digest": self._digest},
            "references": references
            and references.descriptor.identity | {"count": len(references.paths)},
        }
