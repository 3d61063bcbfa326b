"""A few values of every weight tensor, which tell a fine-tune from its base in any dtype."""

import base64
import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

VALUES = 8
_RECORD = np.dtype([("name", "<u4"), ("values", "<f4", VALUES)])


def spread(flat: "Tensor") -> "Tensor":
    flat = flat.repeat(VALUES) if len(flat) < VALUES else flat
    # An odd stride, so that the values don't all come from one column.
    return flat[:: (len(flat) // VALUES - 1) | 1][:VALUES]


def pack(parts: Mapping[str, Mapping[str, list[float]]]) -> str:
    """From each part of a model to its tensors' samples, as one line of text."""

    def packed(samples: Mapping[str, list[float]]) -> str:
        records = [(zlib.crc32(name.encode()), values) for name, values in samples.items()]
        return base64.b64encode(np.array(records, _RECORD).tobytes()).decode()

    return " ".join(f"{part}:{packed(samples)}" for part, samples in parts.items() if samples)


def _unpack(fingerprint: str) -> dict[str, NDArray[np.void]]:
    parts = (part.split(":") for part in fingerprint.split())
    return {name: np.frombuffer(base64.b64decode(text), _RECORD) for name, text in parts}


def _rounding(values: NDArray[np.float32]) -> NDArray[np.float64]:
    """For each tensor, how far bf16 or fp16 may have moved it, if it has been through either."""
    bits = np.ascontiguousarray(values).view("<u4")
    bf16, fp16 = (~(bits & spare).any(1, keepdims=True) for spare in (0xFFFF, 0x1FFF))
    return np.asarray(np.maximum(bf16 * 2.0**-7, fp16 * 2.0**-10))


def changed_parts(then: str, now: str) -> list[str]:
    """Only what both hold is compared, since adapters add tensors and quantising hides them."""
    changed, after = [], _unpack(now)
    for part, before in _unpack(then).items():
        if part in after:
            _, old, new = np.intersect1d(before["name"], after[part]["name"], return_indices=True)
            a, b = before["values"][old], after[part]["values"][new]
            slack = np.maximum(_rounding(a), _rounding(b)) * np.abs(a) + 1e-7
            if not len(old) or (np.abs(a - b) > slack).any():
                changed.append(part)
    return changed
