"""The circumstances that a magnitude depends on, and whether two sets of them agree."""

import math
import re
from dataclasses import dataclass, field, replace
from enum import IntEnum

from .fingerprint import changed_parts

# A profile made from a noised picture holds only near the strength that it was made at.
START_TOLERANCE = 100


class Reach(IntEnum):
    """How far a call may differ from the one that was calibrated."""

    EXACT = 0
    # Other steps, samplers and guidance.
    ANY_SCHEDULE = 1
    # Other LoRAs too, and img2img or inpainting. A finished picture is judged however it was made.
    ANY_RUN = 2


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
    """`fingerprint` identifies the model wherever it is stored. `weights` is a smaller sample.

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
    prompted: bool = True

    def differences(self, now: "Conditions", reach: Reach) -> list[str]:
        """Each way in which `now` invalidates thresholds that were made under these conditions."""
        found, any_schedule = [], reach > Reach.EXACT
        if reach is Reach.ANY_RUN:
            now = replace(now, loras=self.loras, first_timestep=self.first_timestep)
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

    def reuse_for_task(self, task: str) -> "Conditions":
        """Those of text-to-image stand for a task that starts from a picture."""
        fits = self.task == "text-to-image" and task in ("img2img", "inpainting")
        return replace(self, task=task) if fits else self

    def same_dtype(self, other: "Conditions") -> bool:
        """Rounding adds to the magnitude, most of all in bf16. An unrecorded dtype passes."""
        return self.dtype == other.dtype or not (self.dtype and other.dtype)

    def _lora_names(self) -> str:
        return ", ".join(f"LoRA {x.name} at {x.scale:g}" for x in self.loras) or "no LoRA"
