"""Which of a pipeline's layers a file's name stands for. Dots and underscores count alike."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.resources import files
from itertools import count, product

from torch import nn

from ..pipeline import Pipeline
from .layers import AdaptedLayer

_WRAPPERS = re.compile(r"base_model_model_|_orig_mod_|processor_")
_DENOISER = re.compile(
    r"((lora_|lycoris_)?(unet|transformer)_|lycoris_|(model_)?diffusion_model_)?"
)
_ENCODER = re.compile(
    r"(?:lora_te|text_encoder_?)(?P<number>\d?)_"
    r"|(?:text_encoders_)?(?P<kind>clip_[lgh]|t5(?:xxl)?)_(?:transformer_)?"
    r"|text_encoders_(?:qwen|gemma|mistral)\w*?_transformer_"
)
# Releases of transformers differ in what they wrap a text encoder in.
_OUTER = re.compile(r"^((text|language)_model_|model_)+")
_RESNET = {"norm1": "in_layers.0", "conv1": "in_layers.2", "time_emb_proj": "emb_layers.1"}
_RESNET |= {"norm2": "out_layers.0", "conv2": "out_layers.3", "conv_shortcut": "skip_connection"}


@dataclass(frozen=True)
class Target:
    """The rows of the file's layer are those of the layers at `paths`, in order.

    If `swapped`, they come as shift and scale, and diffusers has scale and shift.
    """

    model: nn.Module
    paths: tuple[str, ...]
    swapped: bool = False


def _flat(name: str) -> str:
    return name.replace(".", "_")


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    """Those that have a weight, as they were before any LoRA."""
    inside = re.compile(r"\.(base_layer|lora_[AB])\b")
    return {
        path: layer
        for path, layer in model.named_modules()
        if not inside.search(path)
        if isinstance(layer, AdaptedLayer) or layer._parameters.get("weight") is not None
    }


def _unet_blocks(unet: nn.Module) -> Iterator[tuple[str, str]]:
    """The original UNet numbers its layers straight through each half."""
    halves = ("down", "input", count(1)), ("up", "output", count())
    for ours, theirs, numbers in halves:
        for at, block in enumerate(unet.get_submodule(f"{ours}_blocks").children()):
            path, attends = f"{ours}_blocks.{at}", hasattr(block, "attentions")
            for layer, _ in enumerate(block.get_submodule("resnets").children()):
                original = f"{theirs}_blocks.{next(numbers)}"
                yield f"{original}.0", f"{path}.resnets.{layer}"
                yield f"{original}.1", f"{path}.attentions.{layer}"
            if ours == "up":
                yield f"{original}.{1 + attends}", f"{path}.upsamplers.0"
            else:
                yield f"input_blocks.{next(numbers)}.0.op", f"{path}.downsamplers.0.conv"
    for at, name in enumerate(["resnets.0", "attentions.0", "resnets.1"]):
        yield f"middle_block.{at}", f"mid_block.{name}"


def _original_names(pipeline: Pipeline, layers: Mapping[str, nn.Module]) -> Iterator[list[str]]:
    """Each is an original name, and then the paths that it may stand for."""
    for original, block in _unet_blocks(pipeline.denoiser) if pipeline.part == "unet" else ():
        for path in (x for x in layers if f"{x}.".startswith(f"{block}.")):
            rest = path.removeprefix(block)
            yield [original + (f".{_RESNET.get(rest[1:])}" if "resnets" in block else rest), path]
    tables = tomllib.loads(files(__package__).joinpath("names.toml").read_text("utf-8"))["tables"]
    for table in (x for x in tables if pipeline.family.name in x["families"]):
        prefixes = [] if "blocks" in table else [("", "")]
        for theirs, ours in table.get("blocks", ()):
            numbers = {x[1] for path in layers if (x := re.match(rf"{ours}\.(\d+)\.", path))}
            prefixes += [(f"{theirs}.{number}.", f"{ours}.{number}.") for number in numbers]
        for (theirs, ours), (name, choices) in product(prefixes, table["names"].items()):
            for choice in choices.split("|"):
                yield [theirs + name, *(ours + part for part in choice.split())]


def _denoiser_targets(pipeline: Pipeline) -> dict[str, Target]:
    model, targets = pipeline.denoiser, {}
    for original, *paths in _original_names(pipeline, layers := _layers(model)):
        if all(path in layers for path in paths):
            parent = model.get_submodule(paths[0].rpartition(".")[0])
            swapped = type(parent).__name__ == "AdaLayerNormContinuous"
            targets[_flat(original)] = Target(model, tuple(paths), swapped)
    for path in layers:
        for name in (path, re.sub(r"to_out\.0$", "to_out", path)):
            targets[_flat(name)] = Target(model, (path,))
    return targets


def encoder_called(pipeline: Pipeline, name: str) -> str | None:
    """The text encoder that trainers call by a number, or clip_l, clip_g or t5."""
    kinds = {part: type(x).__name__ for part, x in pipeline.text_encoders.items()}
    clips = sorted(part for part, kind in kinds.items() if "CLIP" in kind)
    t5 = next((part for part, kind in kinds.items() if "T5" in kind), None)
    if name.startswith("clip"):
        return clips[-(name == "clip_g")] if clips else None
    # kohya's T5 is the third, also in a model that has two.
    if name.startswith("t5") or name == "3":
        return t5
    return next(
        (x for x in kinds if x == ("text_encoder_2" if name == "2" else "text_encoder")), None
    )


class Names:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._denoiser = pipeline, _denoiser_targets(pipeline)
        self._encoders = {
            part: {_OUTER.sub("", _flat(path)): Target(model, (path,)) for path in _layers(model)}
            for part, model in pipeline.text_encoders.items()
        }

    def target(self, name: str) -> Target | None:
        name = _WRAPPERS.sub("", _flat(name))
        if found := _ENCODER.match(name):
            part = encoder_called(self._pipeline, found["kind"] or found["number"] or "1")
            return self._encoders.get(part or "", {}).get(_OUTER.sub("", name[found.end() :]))
        # A bare name may itself begin with `transformer`.
        return self._denoiser.get(name) or self._denoiser.get(_DENOISER.sub("", name, 1))
