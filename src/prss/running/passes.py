"""A pass: one stock call, under a plan for each image."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..core.equations import anchor, magnitude
from ..core.reports import Step
from ..hosts.diffusers.attention import predict_with_masks
from ..hosts.diffusers.batch import Batch, Row
from ..hosts.diffusers.call import Call
from ..method.case import STOCK, finite
from .treatment import Treatment


class _Stop(Exception):
    """Leaves the stock call, so that what would be thrown away is never computed or decoded."""


@dataclass(eq=False)
class Pass:
    """`begin` names the images to generate, given the first denoiser call.

    An image that gets a new plan leaves `live`, unless that happens at the first step, where the
    new plan takes over in place. A `horizon` ends the pass after that many steps, with no output.
    `observe` is given `x - u` at each step.
    """

    call: Call
    begin: Callable[[Batch], dict[int, Treatment]]
    judged: bool = True
    masks: bool = False
    horizon: Callable[[int], int] | None = None
    observe: Callable[[Tensor], None] | None = None
    moves: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    live: dict[int, Treatment] = field(default_factory=dict)
    traces: dict[int, list[Step]] = field(default_factory=dict)
    _steps: int = 0
    _unread: list[tuple[Tensor, set[int]]] = field(default_factory=list)

    def run(self) -> Any:
        """The stock pipeline's output, or None if the pass was stopped."""
        try:
            output = self.call.run(self._denoise, self.moves)
        except _Stop:
            return None
        self._read()
        return output

    def _denoise(self, batch: Batch) -> Tensor:
        if self._steps == 0:
            self.live = self.begin(batch)
            self.traces = {image: [] for image in self.live}
        if not self.live:
            raise _Stop
        if not batch.guided:
            return self._unguided(batch)
        self._steps += 1
        total = len(batch.schedule)
        last = self._steps == (min(self.horizon(total), total) if self.horizon else total)

        n, x = self._guidance_rows(batch, last)
        u, measured = self._empty_rows(batch, n)
        magnitudes = magnitude(x, u)
        if self.observe:
            self.observe(x.float() - u.float())
        self._unread.append((torch.cat([batch.timestep.to(magnitudes), magnitudes]), measured))
        if self._steps == 1 or last or any(map(self._is_watched, self.live.values())):
            self._read()
            if self.judged:
                self._review(x, u, last)
            if not self.live or (last and self.horizon):
                raise _Stop
            self._steer(batch, n, x, u)
        return torch.cat([n, x])

    def _unguided(self, batch: Batch) -> Tensor:
        """With no guidance there is nothing to measure or steer, but substitutes stay in place."""
        if self.horizon:
            self._read()
            raise _Stop
        plans = {image: treatment.plan for image, treatment in self.live.items()}
        return batch.predict([(i, plans.get(i, STOCK).conditioning) for i in range(batch.images)])

    def _is_watched(self, treatment: Treatment) -> bool:
        whole_run = self.judged and "profile" in treatment.method.needs
        return whole_run or treatment.plan is not STOCK

    def _on_probed_latent(self, image: int) -> bool:
        return self._steps == 1 and image not in self.moves

    def _guidance_rows(self, batch: Batch, last: bool) -> tuple[Tensor, Tensor]:
        """The negative branch and the prompt in use, for every image."""
        stock = [image for image, treatment in self.live.items() if treatment.plan is STOCK]
        if stock:
            n, x = self._whole_batch(batch, stock, last)
            return n, x
        n, x = batch.filler(), batch.filler()
        if not self.call.has_negative and all(map(self._on_probed_latent, self.live)):
            for image, treatment in self.live.items():
                probe = treatment.case.probe
                n[image] = probe.predict(probe.empty)[0]
                x[image] = probe.predict(treatment.plan.conditioning or probe.prompt)[0]
        else:
            negative, prompted = batch.predict(self._rows(batch, list(self.live))).chunk(2)
            for at, image in enumerate(self.live):
                n[image], x[image] = negative[at], prompted[at]
        return n, x

    def _rows(self, batch: Batch, images: list[int]) -> list[Row]:
        plans = {image: treatment.plan for image, treatment in self.live.items()}
        negative: list[Row] = [(image, None) for image in images]
        return negative + [(batch.images + i, plans.get(i, STOCK).conditioning) for i in images]

    def _whole_batch(self, batch: Batch, stock: list[int], last: bool) -> tuple[Tensor, ...]:
        """Another batch shape would change the bits of the images that stay unguarded."""
        rows = self._rows(batch, list(range(batch.images)))
        if last and self.masks:
            prompts = {image: self.call.texts(image)["prompt"] for image in stock}
            ends = {batch.images + i: len(self.call.token_ids(p)) - 1 for i, p in prompts.items()}
            prediction, masks = predict_with_masks(batch, rows, ends)
            for image, mask in zip(stock, masks.split(1), strict=True):
                self.live[image].case.probe.mask = mask
        else:
            prediction = batch.predict(rows)
        if self._steps == 1:
            kept = prediction.clone().split(1)
            for image in stock:
                probe = self.live[image].case.probe
                probe.predictions.setdefault((probe.prompt, None), kept[batch.images + image])
                if not self.call.has_negative:
                    probe.predictions.setdefault((probe.empty, None), kept[image])
        return prediction.chunk(2)

    def _empty_rows(self, batch: Batch, n: Tensor) -> tuple[Tensor, set[int]]:
        """`u`, and the images that have it. A negative prompt in its place would corrupt m."""
        if not self.call.has_negative:
            return n, set(self.live)
        u, missing = n.clone(), []
        wanted = {i for i, t in self.live.items() if self._steps == 1 or t.plan is not STOCK}
        for image in sorted(wanted):
            probe = self.live[image].case.probe
            if self._on_probed_latent(image) and (probe.empty, None) in probe.predictions:
                u[image] = probe.predict(probe.empty)[0]
            else:
                missing.append(image)
        if missing:
            rows = batch.predict([(image, self.call.empty) for image in missing]).clone().split(1)
            for image, row in zip(missing, rows, strict=True):
                u[image], probe = row[0], self.live[image].case.probe
                if self._on_probed_latent(image):
                    probe.predictions[probe.empty, None] = row
        return u, wanted

    def _read(self) -> None:
        """Bring magnitudes off the device. This waits for it, so it is put off while it can be."""
        if not self._unread:
            return
        rows = torch.stack([values for values, _ in self._unread]).tolist()
        for (timestep, *magnitudes), (_, measured) in zip(rows, self._unread, strict=True):
            for image in self.live:
                value = finite(magnitudes[image])
                self.traces[image].append(Step(timestep, value if image in measured else None))
        self._unread.clear()

    def _review(self, x: Tensor, u: Tensor, last: bool) -> None:
        for image, treatment in list(self.live.items()):
            probe, trace = treatment.case.probe, self.traces[image]
            while treatment.review(trace, last):
                if not self._on_probed_latent(image) or treatment.plan.latent is not None:
                    del self.live[image]
                    break
                substitute = probe.predict(treatment.plan.conditioning or probe.prompt)
                x[image] = substitute[0]
                value = magnitude(substitute, u[image : image + 1]).item()
                trace[0] = replace(trace[0], magnitude=finite(value))

    def _steer(self, batch: Batch, n: Tensor, x: Tensor, u: Tensor) -> None:
        """Rewrite `n`, so that the stock guidance line computes Eq. 15."""
        weights = {}
        for image, treatment in self.live.items():
            if (rule := treatment.plan.rule) is None:
                continue
            trace = self.traces[image]
            weight = rule(trace[-1].timestep, [step.magnitude or 0.0 for step in trace])
            if weight is None:
                n[image] = x[image] = u[image]
                trace[-1] = replace(trace[-1], guided=False)
            elif weight:
                weights[image] = weight
                scale = 1 + (batch.guidance_scale - 1) * weight
                trace[-1] = replace(trace[-1], weight=weight, scale=scale)
        for image, p in self._prompt_rows(batch, x, list(weights)).items():
            n[image] = anchor(n[image], p, weights[image])

    def _prompt_rows(self, batch: Batch, x: Tensor, images: list[int]) -> dict[int, Tensor]:
        """`p` for these images, calling the denoiser only where it is not yet known."""
        known = {}
        for image in images:
            treatment = self.live[image]
            if treatment.plan.conditioning is None:
                known[image] = x[image]
            elif self._on_probed_latent(image):
                known[image] = treatment.case.probe.predict(treatment.case.probe.prompt)[0]
        if missing := [image for image in images if image not in known]:
            rows = batch.predict([(batch.images + image, None) for image in missing])
            known.update(zip(missing, rows, strict=True))
        return known
