"""A miniature Stable Diffusion that has memorized 32 of its training images."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..io.thresholds import Thresholds
    from ..paraphrasers.fixed import FixedParaphraser

__all__ = ["LORA", "PLANTED", "STEPS", "load_paraphraser", "load_pipeline", "load_thresholds"]

NAME = "testbed"
STEPS = 20
DATA = Path(__file__).with_name("data")
PLANTED = DATA / "planted"
LORA = DATA / "lora"


def load_pipeline() -> Any:
    """A stock `StableDiffusionPipeline`, in fp32 on the CPU. Call it with `STEPS` steps."""
    import torch

    from ..hosts.diffusers import loading

    pipe = loading.load_pipeline(str(DATA / "pipeline"), torch.device("cpu"))
    pipe.register_to_config(_name_or_path=NAME)
    return pipe


def load_thresholds() -> "Thresholds":
    from ..io.thresholds import Thresholds

    return Thresholds.load(DATA / "thresholds.json")


def load_paraphraser() -> "FixedParaphraser":
    """Rule-made paraphrases of the planted captions and of the evaluation's ordinary prompts."""
    from ..paraphrasers.fixed import FixedParaphraser

    return FixedParaphraser.load(DATA / "paraphrases.jsonl")
