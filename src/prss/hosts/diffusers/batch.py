"""One intercepted denoiser call, which can be made again for any rows and any text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any

import torch
from torch import Tensor

from ...method.probe import Conditioning
from .families import Family

# A row of the stock batch, and the conditioning to put in it, if another.
Row = tuple[int, Conditioning | None]


def _take(value: Any, rows: list[int], total: int) -> Any:
    if isinstance(value, Tensor) and value.ndim and len(value) == total:
        # Indexing by a list would copy it to the device, and wait.
        return torch.cat([value[row : row + 1] for row in rows])
    if isinstance(value, dict):
        return {key: _take(item, rows, total) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_take(item, rows, total) for item in value]
    return value


def _with_rows(tensor: Tensor, replacements: Sequence[Tensor | None]) -> Tensor:
    pairs = zip(tensor.split(1), replacements, strict=True)
    return torch.cat([old if new is None else new.to(old) for old, new in pairs])


def _scatter(residual: Tensor, positions: list[int], total: int) -> Tensor:
    rows = dict(zip(positions, residual.split(1), strict=True))
    return torch.cat([rows.get(at, torch.zeros_like(residual[:1])) for at in range(total)])


@dataclass(frozen=True)
class Batch:
    """Rows 0 to `images` - 1 are the negative branch, and the rest the prompts."""

    family: Family
    denoiser: Any
    arguments: dict[str, Any]
    controlnet: Any
    control_arguments: dict[str, Any]
    schedule: Tensor
    guidance_scale: float
    images: int

    @property
    def latents(self) -> Tensor:
        latents: Tensor = self.arguments[self.family.latent]
        return latents

    @property
    def guided(self) -> bool:
        """False once a callback has turned guidance off, which leaves the prompts' rows only."""
        return len(self.latents) > self.images

    @property
    def timestep(self) -> Tensor:
        return torch.as_tensor(self.arguments["timestep"]).flatten()[:1]

    def conditioning(self, row: int) -> Conditioning:
        pooled = None
        if self.family.pooled:
            arguments: Any = self.arguments
            pooled = reduce(getitem, self.family.pooled, arguments)[row : row + 1]
        return Conditioning(self.arguments["encoder_hidden_states"][row : row + 1], pooled)

    def filler(self) -> Tensor:
        """Stands in for rows that nobody needs. Predicting the input keeps their latents small."""
        return self.latents[: self.images, : self.denoiser.config.out_channels].clone()

    def predict(
        self, rows: Sequence[Row], latent: Tensor | None = None, timestep: float | None = None
    ) -> Tensor:
        total = len(self.latents)
        arguments = self._arrange(self.arguments, rows, total, latent, timestep)
        if self.controlnet is not None:
            arguments |= self._residuals(rows, latent, timestep)
        # By position where the stock pipeline does so, for the sake of users' hooks and wrappers.
        leading = [arguments.pop(name) for name in self.family.positional]
        prediction: Tensor = self.denoiser(*leading, **arguments)[0]
        return prediction

    def _residuals(
        self, rows: Sequence[Row], latent: Tensor | None, timestep: float | None
    ) -> dict[str, Any]:
        """ControlNet reads the text too, so its residuals can't be reused for a substitute."""
        # In guess mode it sees the prompts only, and adds nothing to the negative branch.
        skipped = len(self.latents) - len(self.control_arguments["sample"])
        positions = [at for at, (row, _) in enumerate(rows) if row >= skipped]
        down = mid = None
        if positions:
            seen = [(rows[at][0] - skipped, rows[at][1]) for at in positions]
            total = len(self.latents) - skipped
            arguments = self._arrange(self.control_arguments, seen, total, latent, timestep)
            down, mid = self.controlnet(**arguments)
            if skipped:
                down = [_scatter(residual, positions, len(rows)) for residual in down]
                mid = _scatter(mid, positions, len(rows))
        return {"down_block_additional_residuals": down, "mid_block_additional_residual": mid}

    def _arrange(
        self,
        stock: dict[str, Any],
        rows: Sequence[Row],
        total: int,
        latent: Tensor | None,
        timestep: float | None,
    ) -> dict[str, Any]:
        arguments, sources = dict(stock), [row for row, _ in rows]
        if sources != list(range(total)):
            per_row = {k: v for k, v in stock.items() if k != self.family.attention_kwargs}
            arguments |= _take(per_row, sources, total)
        if any(conditioning for _, conditioning in rows):
            self._swap_text(arguments, [conditioning for _, conditioning in rows])
        if latent is not None:
            arguments[self.family.latent] = latent.repeat(len(rows), 1, 1, 1)
        if timestep is not None:
            arguments["timestep"] = torch.full_like(arguments["timestep"], timestep)
        return arguments

    def _swap_text(self, arguments: dict[str, Any], texts: list[Conditioning | None]) -> None:
        tokens = [text.tokens if text else None for text in texts]
        arguments["encoder_hidden_states"] = _with_rows(arguments["encoder_hidden_states"], tokens)
        if self.family.pooled:
            *parents, name = self.family.pooled
            for parent in parents:
                arguments[parent] = arguments = dict(arguments[parent])
            pooled = [text.pooled if text else None for text in texts]
            arguments[name] = _with_rows(arguments[name], pooled)
