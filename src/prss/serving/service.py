"""Answers one image request. Nothing here knows about connections."""

import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from prometheus_client import CollectorRegistry

from ..copies.references import References
from ..core.errors import InputError, ModelError, ThresholdsError
from ..datasets.prompts import check_prompt
from ..guard import Guard
from ..runtime.pretrained import is_out_of_memory
from ..store.decisions import DecisionLog
from ..store.files import portable
from ..workflows.model import Model
from . import replies
from .allowances import Allowance, Allowances
from .drawing import Drawer, Drawn, HungUp, Order
from .links import Links
from .protocol import Edit, ImageRequest, Refusal
from .readiness import Readiness
from .records import Caller, Records
from .setups import Setup, Setups

# All that a customer is told of a remedy that went beyond new noise.
CHANGED = (
    "The request was altered to avoid a copy, so the picture may not show all that it asks for."
)


@dataclass(frozen=True)
class Asked:
    """`links` is the address under which pictures can be fetched."""

    request: ImageRequest
    caller: Caller
    links: str
    compare: bool = False
    edit: Callable[[], Edit | None] = lambda: None


@dataclass
class Service:
    guard: Guard
    model: Model
    return_unresolved: bool = False
    compare: bool = False
    compare_with: References | None = None
    log: DecisionLog | None = None
    brief: bool = True
    batch: int = 1
    loras: Path | None = None
    allowances: Allowances | None = None
    registry: CollectorRegistry = field(default_factory=CollectorRegistry)

    def __post_init__(self) -> None:
        guard, self.name = self.guard, portable(self.model.name)
        self.links = Links(guard.references if guard.mode == "enforce" else None)
        self.readiness = Readiness(guard.references, self.log)
        self.setups = Setups(self.model, guard.thresholds, self.loras)
        self.drawer = Drawer(guard, self.setups, self.batch)
        self._records = Records(guard, self.setups.own_loras, self.readiness, self.registry)
        places = self.model.name, self.loras, guard.references and guard.references.folder
        self.discreet = replies.Discretion([Path(each) for each in places if each])

    def answer(self, asked: Asked, hung_up: Callable[[], bool]) -> dict[str, Any]:
        """Image number k of a request has the seed `seed` + k, unless it is a replacement."""
        request, caller = asked.request, asked.caller
        first = secrets.randbelow(2**48) if request.seed is None else request.seed
        order = Order(request.prompt or "", range(first, first + (request.n or 1)), hung_up)
        allowed = self.allowances
        allowance = allowed.covering(request.prompt, caller.key_id) if allowed else None
        self.readiness.check_log()
        with _as_refusals():
            if self.model.host.pipeline.takes_prompt:
                if request.prompt is None:
                    raise Refusal(400, "invalid_value", "prompt: Field required", "prompt")
                check_prompt(request.prompt)
            setup = self.setups.of(request, asked.edit(), self.name)
            tries, standard = self._drawn(setup, order, allowance)
            stock = self.drawer.stock(setup, order.prompt, order.seeds) if asked.compare else []

        kind = request.output_format or "png"
        files = [
            [replies.file_of(x.picture, kind, request.output_compression) for x in own]
            for own in tries
        ]
        refused = not self.return_unresolved and any(own[-1].must_be_withheld for own in tries)
        kept = () if refused else zip(tries, files, strict=True)
        data = [self._entry(asked, own[-1], x[-1], standard) for own, x in kept]
        known = self.compare_with, self.guard.references
        for entry, own, picture in zip(data, tries, stock, strict=False):
            entry["unguarded"] = replies.comparison(own[-1].picture, picture, *known)
        left = hung_up()
        made = [
            (index, each, content, each is own[-1] and not refused and not left)
            for index, own in enumerate(tries)
            for each, content in zip(own, files[index], strict=True)
        ]
        # Before anything goes out: what can't be logged is not delivered.
        self._records.write(caller, setup, allowance["id"] if allowance else None, made)
        self._records.count(tries)
        if refused:
            raise replies.unresolved(tries, caller.detailed)
        if left:
            raise HungUp
        return self._reply(asked, setup, [own[-1] for own in tries]) | {"data": data}

    def _drawn(
        self, setup: Setup, order: Order, allowance: Allowance | None
    ) -> tuple[list[list[Drawn]], str]:
        """And the takedowns that they were held to. One may come while a request waits."""
        self.readiness.refresh()
        while True:
            standard = self.links.standard
            tries = self.drawer.draw(setup, order, allowance, not self.return_unresolved)
            self.readiness.refresh()
            if standard == self.links.standard:
                return tries, standard
            if not self.links.any_taken_down([own[-1].picture for own in tries]):
                return tries, standard

    def _entry(self, asked: Asked, drawn: Drawn, content: bytes, standard: str) -> dict[str, Any]:
        request, report = asked.request, drawn.report
        entry: dict[str, Any] = {"seed": drawn.seed}
        if request.response_format == "url" and not request.stream:
            kind = request.output_format or "png"
            entry["url"] = asked.links + self.links.store(content, kind, standard)
        else:
            entry["b64_json"] = replies.text_of(content)
        if drawn.replaces is not None:
            entry["replaces"] = drawn.replaces
        if not asked.caller.detailed:
            brief = {"status": report.status, "request_id": asked.caller.request_id}
            told = {"changes": report.changes and [CHANGED], "blacked_out": report.blacked_out}
            return entry | {"prss": brief | {name: x for name, x in told.items() if x}}
        told = self.discreet(report.to_dict()) | {"request_id": asked.caller.request_id}
        return entry | {
            "revised_prompt": report.prompt_used,
            "prss": told,
            "band": replies.band(drawn),
        }

    def _reply(self, asked: Asked, setup: Setup, drawn: Sequence[Drawn]) -> dict[str, Any]:
        ignored = dict(setup.ignored)
        if unread := drawn[0].report.prompt_unread:
            ignored["prompt"] = f"its last {len(unread)} characters are past the model's limit"
        return {
            "created": int(time.time()),
            "request_id": asked.caller.request_id,
            "output_format": asked.request.output_format or "png",
            "size": "{}x{}".format(*drawn[0].picture.size),
            "ignored": ignored,
        }


@contextmanager
def _as_refusals() -> Iterator[None]:
    try:
        yield
    except ThresholdsError as error:
        raise Refusal(400, "uncalibrated_settings", str(error)) from error
    except InputError as error:
        raise Refusal(400, "invalid_value", str(error)) from error
    except ModelError as error:
        raise Refusal(500, "model_error", str(error)) from error
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        torch.cuda.empty_cache()
        raise Refusal(
            503, "out_of_memory", "Out of memory. Ask for fewer or smaller images."
        ) from None
