"""The arithmetic of a file's layer: LoRA, LoCon, DoRA, LoHa, LoKr and plain differences."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from math import prod

import torch
from torch import Tensor, nn

from ..identity import readable
from .layers import Decomposed, Dense, projection

Factors = Mapping[str, Tensor]

_LOHA = {"hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"}
_FORMS = [{"down", "up"}, {"down", "mid", "up"}, {"diff"}, _LOHA]
_FORMS += [
    {f"lokr_w1{x}" for x in first} | {f"lokr_w2{x}" for x in second}
    for first in ([""], ["_a", "_b"])
    for second in ([""], ["_a", "_b"])
]
_BESIDE = {"alpha", "magnitude", "up_bias", "diff_b"}


class Misfit(ValueError):
    """The tensors don't make a change of their layer."""


def _product(factors: Factors, stem: str) -> Tensor:
    if stem in factors:
        return factors[stem].flatten(1)
    return factors[f"{stem}_a"].flatten(1) @ factors[f"{stem}_b"].flatten(1)


def _unscaled(factors: Factors) -> Tensor:
    """With a row for each output."""
    if "diff" in factors:
        return factors["diff"].reshape(len(factors["diff"]), -1)
    if "up" in factors:
        return factors["up"].flatten(1) @ factors["down"].flatten(1)
    if factors.keys() >= _LOHA:
        return _product(factors, "hada_w1") * _product(factors, "hada_w2")
    return torch.kron(*(_product(factors, x).contiguous() for x in ("lokr_w1", "lokr_w2")))


def _rows_of(factors: Factors, rows: Tensor, shape: Sequence[int]) -> Tensor:
    whole = _unscaled(factors)
    return whole[rows.to(whole.device)].reshape(shape)


def _shape(layer: nn.Module) -> tuple[int, ...]:
    """A quantised weight has another."""
    if hasattr(layer, "in_features"):
        return int(layer.out_features), int(layer.in_features)  # type: ignore[arg-type]
    # Gemma's normalisation adds 1 to its weight.
    is_norm = "Norm" in type(layer).__name__ and "Gemma" not in type(layer).__name__
    if not is_norm and not (isinstance(layer, nn.Conv2d) and layer.groups == 1):
        raise Misfit(f"is a {type(layer).__name__}, which prss can't change")
    return tuple(layer.weight.shape)  # type: ignore[arg-type]


def _gains(magnitude: Tensor, change: Tensor, bases: Sequence[nn.Module]) -> tuple[Tensor, bool]:
    """Each magnitude over the changed weight's norm, and whether they go by input."""
    weights = [x for base in bases if (x := readable(base, "weight")) is not None]
    if len(weights) < len(bases):
        raise Misfit("is quantised, and a DoRA needs its exact weights")
    changed = torch.cat(weights).float().cpu()
    changed = (changed + change.reshape(changed.shape)).reshape(*changed.shape[:2], -1)
    by_input = magnitude.shape[0] == 1 and magnitude.numel() == changed.shape[1]
    norms = torch.linalg.vector_norm(changed, dim=(0, 2) if by_input else (1, 2))
    if magnitude.numel() != len(norms):
        raise Misfit(f"has {magnitude.numel()} magnitudes for {len(norms)} outputs")
    return magnitude.flatten() / norms.clamp(min=torch.finfo().tiny), by_input


def _factors(tensors: Factors, outputs: int, inputs: int) -> dict[str, Tensor]:
    """Those that multiply out to a change of a layer of this size."""
    factors = {role: x.float() for role, x in tensors.items() if role not in _BESIDE}
    if not factors and "diff_b" in tensors:
        factors = {"up": torch.zeros(outputs, 1), "down": torch.zeros(1, inputs)}
    if set(factors) not in _FORMS:
        raise Misfit(f"has {' and '.join(sorted(tensors))}, which make no whole change")
    if not all(x.float().isfinite().all() for x in tensors.values()):
        raise Misfit("holds NaN or infinity, as after a training run that diverged")
    try:
        if (mid := factors.pop("mid", None)) is not None:
            factors["down"] = torch.einsum("abhw,bi->aihw", mid, factors["down"].flatten(1))
        found = tuple(_unscaled({role: x.to("meta") for role, x in factors.items()}).shape)
    except (RuntimeError, IndexError, TypeError):
        raise Misfit("has factors whose shapes don't go together") from None
    if found != (outputs, inputs):
        raise Misfit(f"is {found[0]} by {found[1]} in the file, and {outputs} by {inputs} here")
    return factors


def _modules(
    base: nn.Module, factors: Factors, rows: Tensor, scale: float, bias: Tensor | None
) -> tuple[nn.Module, nn.Module]:
    """Two that give, one after the other, what those rows of the change add to the output."""
    if "up" in factors and len(shape := _shape(base)) > 1:
        up = factors["up"][rows].reshape(len(rows), -1, *[1] * (len(shape) - 2))
        down = factors["down"].reshape(-1, *shape[1:])
        return projection(down, base), projection(up * scale, bias=bias)
    lead, change = next(iter(factors)), partial(_rows_of, rows=rows, shape=_shape(base))
    return nn.Identity(), Dense(base, {**factors, lead: factors[lead] * scale}, change, bias)


def adapters(
    tensors: Factors, bases: Sequence[nn.Module], swapped: bool
) -> Iterator[tuple[nn.Module, nn.Module, float]]:
    """For each of the layers that the file has as one, its two modules and their scale."""
    sizes = [_shape(base)[0] for base in bases]
    factors = _factors(tensors, outputs := sum(sizes), prod(_shape(bases[0])[1:]))
    ranks = [len(x) for role, x in factors.items() if role == "down" or role.endswith("_b")]
    scale = float(tensors["alpha"]) / ranks[-1] if ranks and "alpha" in tensors else 1.0
    order, magnitude = torch.arange(outputs).roll(outputs // 2 * swapped), tensors.get("magnitude")
    scales = {"up_bias": scale, "diff_b": 1}
    biases = [tensors[role].float() * x for role, x in scales.items() if role in tensors]
    if any(x.shape != (outputs,) or magnitude is not None for x in biases):
        raise Misfit("has a bias that doesn't suit it")
    if magnitude is not None:
        magnitude = (magnitude[order] if len(magnitude) == outputs else magnitude).float()
        gains, by_input = _gains(magnitude, scale * _unscaled(factors)[order], bases)
    for base, place in zip(bases, torch.arange(outputs).split(sizes), strict=True):
        rows = order[place]
        if magnitude is not None:
            direction = nn.Sequential(*_modules(base, factors, rows, scale, None))
            own, bias = gains if by_input else gains[place], readable(base, "bias")
            yield nn.Identity(), Decomposed(base, direction, own, by_input, bias), 1.0
        elif biases:
            yield *_modules(base, factors, rows, scale, torch.stack(biases).sum(0)[rows]), 1.0
        else:
            # The scale stays apart, as diffusers has it, so stored thresholds know the LoRA.
            yield *_modules(base, factors, rows, 1.0, None), scale
