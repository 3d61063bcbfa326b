"""A miniature Stable Diffusion that has memorized 32 of its training images."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..paraphrasers.fixed import FixedParaphraser
    from ..store.thresholds import Thresholds

__all__ = [
    "CAPTIONED_LORA",
    "FLOW_ARGUMENTS",
    "LORA",
    "PLANTED",
    "STEPS",
    "load_flow_pipeline",
    "load_flow_thresholds",
    "load_paraphraser",
    "load_pipeline",
    "load_thresholds",
]

NAME = "testbed"
STEPS = 20
DATA = Path(__file__).with_name("data")
PLANTED = DATA / "planted"
LORA = DATA / "lora"
CAPTIONED_LORA = DATA / "captioned-lora"
FLOW_ARGUMENTS: dict[str, Any] = {
    "num_inference_steps": 4,
    "width": 32,
    "height": 32,
    "max_sequence_length": 16,
}


def _pipeline(folder: Path, name: str) -> Any:
    import torch

    from ..hosts.diffusers import loading

    pipe = loading.load_pipeline(str(folder / "pipeline"), torch.device("cpu"))
    pipe.register_to_config(_name_or_path=name)
    return pipe


def _thresholds(folder: Path) -> "Thresholds":
    from ..store.thresholds import Thresholds

    return Thresholds.load(folder / "thresholds.json")


def load_pipeline() -> Any:
    """A stock `StableDiffusionPipeline`, in fp32 on the CPU. Call it with `STEPS` steps."""
    return _pipeline(DATA, NAME)


def load_thresholds() -> "Thresholds":
    return _thresholds(DATA)


def load_flow_pipeline() -> Any:
    """A stock `FluxPipeline` with the same plants. Call it with `FLOW_ARGUMENTS`."""
    return _pipeline(DATA / "flow", f"{NAME}-flow")


def load_flow_thresholds() -> "Thresholds":
    return _thresholds(DATA / "flow")


def load_paraphraser() -> "FixedParaphraser":
    """Rule-made paraphrases of the planted captions and of the evaluation's ordinary prompts."""
    from ..paraphrasers.fixed import FixedParaphraser

    return FixedParaphraser.load(DATA / "paraphrases.jsonl")
