"""One intercepted denoiser call, which can be made again for any rows and any text."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...core.plan import Conditioning
from .attenuation import attenuated
from .families import Family
from .gradients import kept_off_device

# A row of the stock batch, and the conditioning to put in it, if another.
Row = tuple[int, Conditioning | None]
# A timestep as a share of a call's own: one for all rows, or one each.
Times = float | Tensor


def rebuilt(value: Any, leaf: Callable[[str, Any], Any] = lambda _, x: x, name: str = "") -> Any:
    """New dicts and lists, since pipelines and denoisers change the ones that they are given."""
    if isinstance(value, dict):
        return {key: rebuilt(item, leaf, key) for key, item in value.items()}
    if isinstance(value, list) or (isinstance(value, tuple) and "residual" in name):
        return [rebuilt(item, leaf, name) for item in value]
    return leaf(name, value)


def _at(arguments: Any, path: str) -> Any:
    return reduce(lambda parent, key: (parent or {}).get(key), path.split("."), arguments)


def _put(arguments: Any, path: str, value: Any) -> None:
    *parents, name = path.split(".")
    reduce(dict.__getitem__, parents, arguments)[name] = value


def shape_of(text: Conditioning) -> Hashable:
    """Conditionings of one shape can share a batch."""
    return text.tokens.shape, tuple(x if x is None else x.shape for x in text.extras.values())


def _scatter(residual: Tensor, positions: list[int], total: int) -> Tensor:
    rows = dict(zip(positions, residual.split(1), strict=True))
    return torch.cat([rows.get(at, torch.zeros_like(residual[:1])) for at in range(total)])


@dataclass(frozen=True, eq=False)
class Call:
    """`positional` names the arguments that came by position, as users' hooks expect them.

    `control` is the call of a ControlNet, put off until now because it reads the text too.
    `tokens` counts those of a packed latent that are the picture's, and not a reference's.
    `bare` is for a module that returns the tensor itself.
    """

    family: Family
    module: Any
    arguments: dict[str, Any]
    positional: Sequence[str]
    control: "Call | None" = None
    tokens: int | None = None
    bare: bool = False

    @property
    def rows(self) -> int:
        return len(self.arguments[self.family.latent])

    @property
    def time(self) -> float:
        return float(torch.as_tensor(self.arguments[self.family.timestep]).flatten()[0])

    def _row(self, path: str | None, row: int) -> Any:
        if path is None or (value := _at(self.arguments, path)) is None:
            return None
        # Some denoisers spread one row of text over all their images.
        return value if path in self.family.shared else value[min(row, len(value) - 1)][None]

    def latent(self, row: int) -> Tensor:
        latent: Tensor = self._row(self.family.latent, row)
        return latent

    def conditioning(self, row: int) -> Conditioning:
        tokens = self._row(self.family.tokens, row)
        return Conditioning(
            torch.empty(0) if tokens is None else tokens,
            self._row(self.family.pooled, row),
            {name: self._row(name, row) for name in self.family.extras},
        )

    def completed(self, text: Conditioning, row: int) -> Conditioning:
        """With the row's own values for whatever a conditioning made by hand leaves out."""
        own = self.conditioning(row)
        pooled = own.pooled if text.pooled is None else text.pooled
        extras = {**own.extras, **text.extras}
        return replace(text, tokens=text.tokens.to(own.tokens), pooled=pooled, extras=extras)

    def read(self, output: Any) -> Tensor:
        """The prediction in a denoiser's output, a row for each latent."""
        value = output if isinstance(output, Tensor) else output[0]
        rows: Tensor = torch.stack(value) if isinstance(value, list) else value
        if self._has_variance:
            return rows.chunk(2, dim=1)[0]
        return rows[:, : self.tokens] if rows.ndim == 3 else rows

    @property
    def _has_variance(self) -> bool:
        channels = self.latent(0).shape[1]
        return self.family.variance and self.module.config.out_channels == 2 * channels

    def reply(self, rows: Tensor) -> Any:
        """The inverse of `read`. Pipelines throw away what that leaves out."""
        from diffusers.models.modeling_outputs import Transformer2DModelOutput

        rows = torch.cat([rows, rows], dim=1) if self._has_variance else rows
        value = list(rows) if self.family.latent in self.family.listed else rows
        if self.bare:
            return value
        return Transformer2DModelOutput(value) if self.arguments.get("return_dict", 1) else (value,)

    def filler(self, like: Tensor | None = None) -> Tensor:
        """Stands in for rows that nobody needs. Predicting the input keeps their latents small."""
        latents = torch.cat([self.latent(row) for row in range(self.rows)])
        if like is None:
            return latents
        filler = like.new_zeros(self.rows, *like.shape[1:])
        common = tuple(slice(min(pair)) for pair in zip(filler.shape, latents.shape, strict=True))
        filler[common] = latents[common]
        return filler

    def run(self, rows: Sequence[Row], latent: Tensor | None = None, time: Times = 1.0) -> Any:
        """The denoiser's own output. `latent` is one for all rows, or one each."""
        arguments = self._arrange(rows, latent, time)
        if self.control:
            arguments |= self._residuals(self.control, rows, latent, time)
        leading = [arguments.pop(name) for name in self.positional]
        damped = {at: x.attenuation for at, (_, x) in enumerate(rows) if x and x.attenuation}
        with kept_off_device(self.module), attenuated(self.module, damped):
            # Under CUDA graphs, the next call would write over these tensors.
            return tree_map_only(Tensor, Tensor.clone, self.module(*leading, **arguments))

    def _residuals(
        self, control: "Call", rows: Sequence[Row], latent: Tensor | None, time: Times
    ) -> dict[str, Any]:
        # In guess mode it sees the prompts only, and adds nothing to the negative branch.
        skipped = self.rows - control.rows
        positions = [at for at, (row, _) in enumerate(rows) if row >= skipped]
        down = mid = None
        if positions:
            seen = [(rows[at][0] - skipped, rows[at][1]) for at in positions]
            down, mid = control.run(seen, latent, time)
            if skipped:
                down = [_scatter(residual, positions, len(rows)) for residual in down]
                mid = _scatter(mid, positions, len(rows))
        return {"down_block_additional_residuals": down, "mid_block_additional_residual": mid}

    def _arrange(self, rows: Sequence[Row], latent: Tensor | None, time: Times) -> dict[str, Any]:
        family, sources = self.family, [row for row, _ in rows]

        def take(name: str, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if name in family.shared or not value.ndim or len(value) != self.rows:
                # What was made under inference_mode can't take part in a gradient. A clone can.
                return value.clone()
            # Indexing by a list would copy it to the device, and wait.
            return torch.cat([value[row : row + 1] for row in sources])

        if sources == list(range(self.rows)) and not torch.is_grad_enabled():
            arguments: dict[str, Any] = rebuilt(self.arguments)
        else:
            arguments = rebuilt(
                {k: v for k, v in self.arguments.items() if k not in family.listed}, take
            )
            for name in family.listed:
                # Qwen-Image lists its shapes by prompt, and they are all alike.
                entries = [self.arguments[name][row % len(self.arguments[name])] for row in sources]
                arguments[name] = [x.clone() if isinstance(x, Tensor) else x for x in entries]
        if any(text for _, text in rows):
            texts = [text or self.conditioning(row) for row, text in rows]
            self._set(arguments, family.tokens, [text.tokens for text in texts])
            self._set(arguments, family.pooled, [text.pooled for text in texts])
            for name in family.extras:
                self._set(arguments, name, [text.extras[name] for text in texts])
        if latent is not None:
            self._set(arguments, family.latent, [*latent.split(1)] * (len(rows) // len(latent)))
        if isinstance(time, Tensor) or time != 1:
            now, clean = arguments[family.timestep], family.clean_time
            then = clean + (now.float() - clean) * time
            arguments[family.timestep] = (then if now.is_floating_point() else then.round()).to(now)
        return arguments

    def _set(self, arguments: dict[str, Any], path: str | None, rows: list[Any]) -> None:
        if path is None or (rows[0] is None and _at(arguments, path) is None):
            return
        if rows[0] is None:
            value: Any = None
        elif path in self.family.listed:
            value = [row[0].clone() for row in rows]
        else:
            value = rows[0].clone() if path in self.family.shared else torch.cat(rows)
        _put(arguments, path, value)
