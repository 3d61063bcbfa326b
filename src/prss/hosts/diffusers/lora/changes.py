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


def adapters(
    tensors: Factors, bases: Sequence[nn.Module], swapped: bool
) -> Iterator[tuple[nn.Module, nn.Module, float]]:
    """For each of the layers that the file has as one, its two modules and their scale."""
    shapes = list(map(_shape, bases))
    outputs, inputs = sum(shape[0] for shape in shapes), prod(shapes[0][1:])
    factors = {role: x.float() for role, x in tensors.items() if role not in _BESIDE}
    if not factors and "diff_b" in tensors:
        factors = {"up": torch.zeros(outputs, 1), "down": torch.zeros(1, inputs)}
    if set(factors) not in _FORMS:
        raise Misfit(f"has {' and '.join(sorted(tensors))}, which make no whole change")
    if not all(x.float().isfinite().all() for x in tensors.values()):
        raise Misfit("holds NaN or infinity, as after a training run that diverged")
    if "mid" in factors:
        factors["down"] = torch.einsum(
            "abhw,bi->aihw", factors.pop("mid"), factors["down"].flatten(1)
        )
    try:
        found = tuple(_unscaled({role: x.to("meta") for role, x in factors.items()}).shape)
    except RuntimeError:
        raise Misfit("has factors whose shapes don't go together") from None
    if found != (outputs, inputs):
        raise Misfit(f"is {found[0]} by {found[1]} in the file, and {outputs} by {inputs} here")
    ranks = [len(x) for role, x in factors.items() if role == "down" or role.endswith("_b")]
    scale = float(tensors["alpha"]) / ranks[-1] if ranks and "alpha" in tensors else 1.0

    order = torch.arange(outputs).roll(outputs // 2 * swapped)
    biases = [
        tensors[x].float() * k for x, k in (("up_bias", scale), ("diff_b", 1)) if x in tensors
    ]
    if any(x.shape != (outputs,) for x in biases) or (biases and "magnitude" in tensors):
        raise Misfit("has a bias that doesn't suit it")
    if "magnitude" in tensors:
        change = scale * _unscaled(factors)[order]
        magnitude = tensors["magnitude"].float()
        gains, by_input = _gains(
            magnitude[order] if len(magnitude) == outputs else magnitude, change, bases
        )
    parts = order.split([shape[0] for shape in shapes])
    places = torch.arange(outputs).split([shape[0] for shape in shapes])
    for base, shape, rows, place in zip(bases, shapes, parts, places, strict=True):
        # Only a plain LoRA keeps its scale apart, as diffusers has it.
        is_plain = "up" in factors and len(shape) > 1 and not biases and "magnitude" not in tensors
        bias, folded = (
            torch.stack(biases).sum(0)[rows] if biases else None,
            1.0 if is_plain else scale,
        )
        first: nn.Module = nn.Identity()
        if "up" in factors and len(shape) > 1:
            first = projection(factors["down"].reshape(-1, *shape[1:]), base)
            up = factors["up"][rows].reshape(len(rows), -1, *[1] * (len(shape) - 2))
            second = projection(up * folded, bias=bias)
        else:
            lead = next(iter(factors))
            change_of = partial(_rows_of, rows=rows, shape=shape)
            second = Dense(base, factors | {lead: factors[lead] * folded}, change_of, bias)
        if "magnitude" in tensors:
            own, direction = gains if by_input else gains[place], nn.Sequential(first, second)
            first, second = (
                nn.Identity(),
                Decomposed(base, direction, own, by_input, readable(base, "bias")),
            )
        yield first, second, scale if is_plain else 1.0
