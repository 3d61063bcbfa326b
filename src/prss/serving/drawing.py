"""Guarded images for a request: observed, allowed, or enforced and replaced."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice

from PIL.Image import Image

from ..core.conditions import Conditions
from ..core.thresholds import Limits
from ..detectors.references import NearestReference
from ..guard import Guard, run_guarded
from ..withholding import Judged, must_be_withheld, stricter, with_replacements
from ..workflows.model import Model
from .allowances import Allowance
from .batching import Batcher
from .setups import Setup, Setups


class HungUp(Exception):
    """The client has left, so its images are not finished."""


@dataclass(frozen=True)
class Order:
    prompt: str
    seeds: Sequence[int]
    hung_up: Callable[[], bool]


@dataclass(frozen=True)
class Drawn(Judged):
    """`together` counts its batch's images. `replaces` is the seed that it stands in for."""

    picture: Image
    seed: int
    conditions: Conditions
    thresholds: Limits | None
    together: int
    replaces: int | None = None

    @property
    def must_be_withheld(self) -> bool:
        return must_be_withheld(self.report)

    @property
    def matches_a_reference(self) -> bool:
        scores = (x for x in self.report.scores if x.detector == NearestReference.name)
        return any(x.limit is not None and x.score > x.limit for x in scores)


class Drawer:
    def __init__(self, guard: Guard, setups: Setups, batch: int) -> None:
        self._guard, self._setups, self._exact = guard, setups, batch == 1
        self._batcher = Batcher[Order, list[Drawn]](batch)
        self._variant = cache(self._changed)

    def draw(
        self, setup: Setup, order: Order, allowance: Allowance | None, replacing: bool
    ) -> list[list[Drawn]]:
        """For each seed, what was drawn for it. The last is the one to deliver, if any is."""
        drawn = self._run(setup, order, observe=bool(allowance))
        if allowance and not allowance["despite_references"] and self._guard.mode == "enforce":
            # An appeal against a false alarm lifts no takedown.
            drawn = [
                self._run(setup, replace(order, seeds=[x.seed]))[0] if x.matches_a_reference else x
                for x in drawn
            ]
        if not replacing:
            return [[each] for each in drawn]

        def again(seeds: Mapping[int, int]) -> list[Drawn]:
            new = self._run(setup, replace(order, seeds=[*seeds.values()]), strict=True)
            return [replace(x, replaces=order.seeds[at]) for at, x in zip(seeds, new, strict=True)]

        return with_replacements(drawn, order.seeds, again)

    def stock(self, setup: Setup, prompt: str, seeds: Sequence[int]) -> list[Image]:
        model = self._setups.model_for(setup, lambda: None)
        return list(model.generate([prompt], seeds, **_count(model, seeds)).images)

    def _changed(self, observe: bool, strict: bool) -> Guard:
        guard = copy.copy(self._guard)
        guard.mode = "observe" if observe else guard.mode
        guard.thresholds = stricter(guard.thresholds) if strict else guard.thresholds
        return guard

    def _run(
        self, setup: Setup, order: Order, observe: bool = False, strict: bool = False
    ) -> list[Drawn]:
        guard = self._variant(observe, strict)
        shape = setup.shape and (setup.shape, observe, strict)
        return self._batcher.run(shape, order, len(order.seeds), partial(self._turn, guard, setup))

    @contextmanager
    def _turn(
        self, guard: Guard, setup: Setup, orders: Sequence[Order]
    ) -> Iterator[Callable[[], list[list[Drawn]]]]:
        def heartbeat() -> None:
            if all(order.hung_up() for order in orders):
                raise HungUp

        def work() -> list[list[Drawn]]:
            heartbeat()
            return self._together(guard, model, orders)

        model = self._setups.model_for(setup, heartbeat, self._exact)
        with model.host.holding():
            yield work

    def _together(self, guard: Guard, model: Model, orders: Sequence[Order]) -> list[list[Drawn]]:
        seeds = [seed for order in orders for seed in order.seeds]
        if len(orders) == 1:
            arguments = model.call([orders[0].prompt], seeds, **_count(model, seeds))
        else:
            arguments = model.call([x.prompt for x in orders for _ in x.seeds], seeds)
        result = run_guarded(guard, model.host, arguments)
        now = result._conditions
        assert now is not None
        entry = guard.thresholds_under(now)
        drawn = (
            Drawn(report, picture, seed, now, entry, len(seeds))
            for picture, report, seed in zip(result.images, result.reports, seeds, strict=True)
        )
        return [list(islice(drawn, len(order.seeds))) for order in orders]


def _count(model: Model, seeds: Sequence[int]) -> dict[str, int]:
    return {"num_images_per_prompt": len(seeds)} if model.host.pipeline.takes_prompt else {}
