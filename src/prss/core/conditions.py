"""The circumstances that a magnitude depends on, and whether two sets of them agree."""

import math
import re
from dataclasses import dataclass, field

from .fingerprint import changed_parts

# A profile made from a noised picture holds only near the strength that it was made at.
START_TOLERANCE = 100


def _same_weights(these: tuple[float, ...], those: tuple[float, ...]) -> bool:
    """Equal but for the rounding of bf16, so that a change of dtype is no change of model."""
    return len(these) == len(those) and all(
        math.isclose(a, b, rel_tol=2**-7, abs_tol=1e-7) for a, b in zip(these, those, strict=True)
    )


@dataclass(frozen=True)
class Lora:
    """`name` is its file, hub id or adapter. `weights` are a sample of them, once it is loaded."""

    name: str
    scale: float = 1.0
    weights: tuple[float, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Lora":
        """From NAME or NAME:SCALE."""
        name, _, scale = text.rpartition(":")
        is_number = re.fullmatch(r"-?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", scale)
        return cls(name, float(scale)) if name and is_number else cls(text)

    def same_as(self, other: "Lora") -> bool:
        return math.isclose(self.scale, other.scale) and _same_weights(self.weights, other.weights)


@dataclass(frozen=True)
class Conditions:
    """`fingerprint` identifies the model wherever it is stored. Version 1 has `weights` only.

    `embedded_guidance` is the guidance scale, for a denoiser that takes it as an input.
    """

    model: str
    weights: tuple[float, ...]
    task: str
    width: int
    height: int
    first_timestep: float
    steps: int
    loras: tuple[Lora, ...] = ()
    fingerprint: str = field(default="", repr=False)
    embedded_guidance: float | None = None
    dtype: str = field(default="", repr=False)

    def differences(self, now: "Conditions", *, any_schedule: bool) -> list[str]:
        """Each way in which `now` invalidates thresholds that were made under these conditions."""
        found = []
        if self.fingerprint and now.fingerprint:
            if parts := ", ".join(changed_parts(self.fingerprint, now.fingerprint)):
                found.append(
                    f"the model {self.model}, and the weights of {now.model} differ ({parts})"
                )
        elif self.weights and now.weights:
            if not _same_weights(self.weights, now.weights):
                found.append(f"the model {self.model}, and the weights of {now.model} differ")
        elif self.model != now.model:
            found.append(f"the model {self.model}, not {now.model}")
        if self.task != now.task:
            found.append(f"{self.task}, not {now.task}")
        if (self.width, self.height) != (now.width, now.height):
            found.append(f"{self.width}x{self.height} px, not {now.width}x{now.height}")
        if len(self.loras) != len(now.loras) or not all(
            any(lora.same_as(other) for other in now.loras) for lora in self.loras
        ):
            found.append(
                f"{self._lora_names()}, and this call has {now._lora_names()} (by weights)"
            )
        if self.embedded_guidance != now.embedded_guidance and not any_schedule:
            found.append(f"guidance {self.embedded_guidance}, not {now.embedded_guidance}")
        tolerance = 0.5
        if any_schedule:
            tolerance = math.inf if "text-to-image" in self.task else START_TOLERANCE
        if abs(self.first_timestep - now.first_timestep) > tolerance:
            found.append(
                f"first timestep {self.first_timestep:g} ({self.steps} steps), not "
                f"{now.first_timestep:g}, which follows from the steps, sampler and strength"
            )
        return found

    def same_dtype(self, other: "Conditions") -> bool:
        """Rounding adds to the magnitude, most of all in bf16. Version 1 has no dtype."""
        return self.dtype == other.dtype or not (self.dtype and other.dtype)

    def _lora_names(self) -> str:
        return ", ".join(f"LoRA {x.name} at {x.scale:g}" for x in self.loras) or "no LoRA"
