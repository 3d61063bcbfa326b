"""A model as the commands name it, with the settings that they generate under."""

import copy
import math
import os
import runpy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from ..core.conditions import Conditions
from ..core.errors import InputError, ThresholdsError, UnsupportedError, first_line
from ..core.host import Request
from ..datasets.images import read_image
from ..hosts.diffusers.adapters import weakened
from ..hosts.diffusers.denoiser import Denoiser
from ..hosts.diffusers.guidance import as_meant, without_effect
from ..hosts.diffusers.host import DiffusersHost
from ..hosts.diffusers.identity import lora_samples
from ..hosts.diffusers.loading import check, family_at, load_pipeline, use_speed_scheduler
from ..hosts.diffusers.lora.loading import LoadedLoras
from ..hosts.diffusers.pipeline import altered, decoding_singly, silent
from ..options import LoadingOptions, ModelOptions
from ..preflight import CHECKPOINTS
from ..runtime.pretrained import is_out_of_memory, pick_device, pick_dtype
from ..store.files import content_digest, digest
from ..store.thresholds import Thresholds, conditions_form
from .bundles import bundles

AnyPath = str | os.PathLike[str]
T = TypeVar("T")
U = TypeVar("U")

# On a CPU, a batch of more pixels than this is no faster, and running out of memory is fatal.
CPU_PIXELS = 2**15
_LOADING = [each.name for each in fields(LoadingOptions)]
# These show in a request's conditions and guidance.
_RECORDED = ("num_inference_steps", "guidance_scale", "width", "height")


def _run_plugin(path: AnyPath) -> None:
    try:
        runpy.run_path(str(path))
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise InputError(f"The plugin {path} failed with {cause}") from error


@dataclass
class Model(ModelOptions):
    """`model` is a pipeline or its name. A name is checked at once, and loaded when first used."""

    model: Any = None
    thresholds: Any = None
    _: KW_ONLY
    seed: int = 0
    safety_checker: bool = True
    # Such as `with_loras` will load, which may need another scheduler.
    later_loras: Sequence[str] = ()
    pipeline_arguments: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.model is None:
            raise InputError(
                f"Give --model: a hub id, a folder, a single file, or {' or '.join(bundles())}."
            )
        for name in ("guidance", "true_cfg_scale"):
            if not 0 <= (getattr(self, name) or 0) < math.inf:
                raise InputError(f"--{name.replace('_', '-')} must be finite and not negative.")
        if (self.width or 0) % 8 or (self.height or 0) % 8:
            raise InputError("--width and --height must be multiples of 8.")
        if self.image is None and (self.mask is not None or self.strength is not None):
            raise InputError("--mask and --strength need an --image.")
        for path in self.plugin or ():
            _run_plugin(path)
        self.is_named = isinstance(self.model, str | os.PathLike)
        if self.is_named:
            self.name = os.fspath(self.model)
            bundle = bundles().get(self.name)
            self._source = str(bundle.pipeline) if bundle else self.name
            check(self._source, self)
            self.place = pick_device(self.device)
            pick_dtype(self.place, self.dtype)
        elif given := [name for name in (*_LOADING, "device") if getattr(self, name)]:
            raise InputError(f"{given[0]} goes with a model's name. Set it on your own pipeline.")
        else:
            self.name, self.place = self.host.pipeline.name, self.host.pipeline.device
        self.bundle = bundles().get(self.name)
        self.calibrated = self._thresholds()
        self.arguments = self._arguments()
        self._fitting: dict[int, int] = {}

    def _thresholds(self) -> Thresholds | None:
        if self.thresholds is None:
            own = self.bundle and not self.lora and self.image is None
            return Thresholds.load(self.bundle.thresholds) if self.bundle and own else None
        if isinstance(self.thresholds, Thresholds):
            return self.thresholds
        return Thresholds.load(self.thresholds)

    def _arguments(self) -> dict[str, Any]:
        """Steps and size default to what the thresholds were made for."""
        known = self.calibrated and self.calibrated.conditions
        usual = known.steps if known else self.bundle and self.bundle.steps
        size = self.width or self.height, self.height or self.width
        unsized = not size[0] and not {"width", "height"} & self.pipeline_arguments.keys()
        if known and unsized and self.thresholds is not None and known.task == "text-to-image":
            size = known.width, known.height
        image, mask = (
            read_image(Path(each)) if isinstance(each, str | os.PathLike) else each
            for each in (self.image, self.mask)
        )
        given = {
            "num_inference_steps": self.steps or usual,
            "guidance_scale": self.guidance,
            "width": size[0],
            "height": size[1],
            "true_cfg_scale": self.true_cfg_scale,
            # Without a negative prompt, pipelines ignore that scale.
            "negative_prompt": "" if (self.true_cfg_scale or 0) > 1 else None,
            "image": image,
            "mask_image": mask,
            "strength": self.strength,
        }
        own = {name: value for name, value in given.items() if value is not None}
        return (self.bundle.arguments if self.bundle else {}) | own | dict(self.pipeline_arguments)

    @cached_property
    def pipe(self) -> Any:
        return self._whole if self.safety_checker else altered(self._whole, safety_checker=None)

    @property
    def has_checker(self) -> bool:
        return getattr(self._whole, "safety_checker", None) is not None

    @contextmanager
    def at_inference(self) -> Iterator[None]:
        """A training script's modules have their dropout on."""
        parts = (part for part in vars(self.pipe).values() if isinstance(part, nn.Module))
        training = [module for part in parts for module in part.modules() if module.training]
        try:
            for module in training:
                module.training = False
            yield
        finally:
            for module in training:
                module.training = True

    def with_loras(self, loras: Sequence[str]) -> "Model":
        """The same weights under other LoRAs. This model is of no use afterwards."""
        LoadedLoras.of(self._whole).replace(loras)
        return self._changed(lora=loras, calibrated=None)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """For `with_loras` on the user's own pipeline, which is left as it was."""
        if not self.is_named and self.conditions.loras:
            raise InputError("Give lora with a pipeline that has no LoRA of its own.")
        try:
            yield
        finally:
            if not self.is_named:
                self.with_loras([])

    def without_loras(self) -> AbstractContextManager[None]:
        parts = [x for x in vars(self.pipe).values() if isinstance(x, nn.Module)]
        return weakened(parts, dict.fromkeys(self._sample.adapters, 0))

    def at_strength(self, scale: float) -> "Model":
        """With the LoRAs that the pipeline has scaled for each call, which leaves it as it is."""
        name = next(
            (x for x in self.host.pipeline.parameters if x.endswith("attention_kwargs")), None
        )
        if name is None or not self.conditions.loras:
            raise InputError("lora_scale needs a pipeline with a LoRA that it can scale.")
        options = (self.arguments.get(name) or {}) | {"scale": scale}
        return self._changed(arguments=self.arguments | {name: options})

    def through(self, host: DiffusersHost, arguments: Mapping[str, Any]) -> "Model":
        """The same weights in another view of the pipeline, with other arguments."""
        return self._changed(host=host, pipe=host.pipeline.stock, arguments=dict(arguments))

    def _changed(self, **attributes: Any) -> "Model":
        changed = copy.copy(self)
        vars(changed).update(attributes)
        vars(changed).pop("_sample", None)
        return changed

    @cached_property
    def _whole(self) -> Any:
        if not self.is_named:
            return silent(DiffusersHost(self.model).pipeline.stock)
        task = "text-to-image" if self.image is None else "inpainting" if self.mask else "img2img"
        pipe = load_pipeline(self._source, self.place, self, task)
        pipe.register_to_config(_name_or_path=self.name)
        if not self.scheduler:
            steps = self.arguments.get("num_inference_steps")
            use_speed_scheduler(pipe, [*(self.lora or ()), *self.later_loras], steps)
        return pipe

    @cached_property
    def host(self) -> DiffusersHost:
        return DiffusersHost(self.pipe)

    @property
    def takes_prompt(self) -> bool:
        """For a model's name, this is known before its weights are loaded."""
        if self.is_named and not self.bundle and Path(self.name).suffix not in CHECKPOINTS:
            return family_at(self.name, self.revision).tokens is not None
        return self.is_named or self.host.pipeline.takes_prompt

    def call(self, prompts: Sequence[str], seeds: Sequence[int], **changes: Any) -> dict[str, Any]:
        """The pipeline's arguments for an image of each seed, and prompts if it takes them."""
        arguments = self.host.pipeline.seeded(
            as_meant(self.host.pipeline, self.arguments | changes), seeds
        )
        if not self.host.pipeline.takes_prompt:
            return arguments | {"batch_size": len(seeds)}
        # Some pipelines want as many negative prompts as prompts.
        listed = {
            name: [text] * len(prompts)
            for name, text in arguments.items()
            if name.startswith("negative_prompt") and isinstance(text, str)
        }
        return arguments | listed | {"prompt": list(prompts)}

    def denoiser(self, **changes: Any) -> Denoiser:
        """For use outside a sampling run. It refuses a model whose pictures can't be noised."""
        return Denoiser(self.host, self.call(["any prompt"], [0], **changes))

    @cached_property
    def _sample(self) -> Request:
        with self.host.holding():
            return self.host.request(self.call(["any prompt"], [0]))

    @cached_property
    def heeds_guidance(self) -> bool:
        """A model that was distilled without it takes the argument, and ignores it."""
        pipeline = self.host.pipeline
        if "guidance_scale" not in pipeline.parameters:
            return False
        plain = {k: v for k, v in self.arguments.items() if k != "true_cfg_scale"}
        probe = self._changed(arguments=plain | {"guidance_scale": 4.0})._sample
        return probe.guided or probe.conditions.embedded_guidance is not None

    def without_effect(self, arguments: Mapping[str, Any]) -> dict[str, str]:
        """Why, for each of these settings that would do nothing."""
        return without_effect(self.host.pipeline, arguments, lambda: self.heeds_guidance)

    def check_settings(self, **changes: Any) -> None:
        for name, cause in self.without_effect(self.arguments | changes).items():
            raise UnsupportedError(f"{name} would have no effect on {self.name}: {cause}.")

    @property
    def conditions(self) -> Conditions:
        if self.is_named:
            self.check_settings()
        return self._sample.conditions

    def fitting_thresholds(self) -> Thresholds | None:
        """A bundle's own were not asked for, so they are left out where they don't hold."""
        if self.calibrated and self.thresholds is None:
            try:
                self.calibrated.select("magnitude", self.conditions)
            except ThresholdsError:
                return None
        return self.calibrated

    def identity(self) -> dict[str, Any]:
        """What decides the model's images, as far as a person can read it."""
        return conditions_form(replace(self.conditions, fingerprint="", prompted=True)) | {
            "guidance": self._sample.guidance[:2],
            "scheduler": self.host.pipeline.scheduler_settings(),
            "dtype": str(self.pipe.dtype),
        }

    def details(self) -> dict[str, str]:
        """The rest of it."""
        others = {k: v for k, v in self.arguments.items() if k not in _RECORDED}
        return {
            "weights_digest": digest(self.conditions.fingerprint),
            "loras_digest": digest(lora_samples(self.pipe)),
            "arguments_digest": content_digest(others),
        }

    def in_slices(
        self, items: Sequence[T], work: Callable[[Sequence[T]], Sequence[U]], weight: int = 1
    ) -> list[U]:
        """Does a batch in parts that fit. Each item takes the memory of `weight` images.

        On an accelerator, a part that runs out of memory is halved, down to the one image of a
        stock call.
        """
        most = self._fitting.get(weight, len(items))
        if self.place.type == "cpu":
            pixels = self.conditions.width * self.conditions.height * weight
            most = min(most, max(CPU_PIXELS // pixels, 1))
        done: list[U] = []
        start = 0
        while part := items[start : start + most]:
            try:
                with decoding_singly(self.pipe):
                    done += work(part)
                start += len(part)
            except (RuntimeError, MemoryError) as error:
                if len(part) == 1 or not is_out_of_memory(error):
                    raise
                most = self._fitting[weight] = len(part) // 2
        return done

    def pictures(self, prompts: Sequence[str], seeds: Sequence[int]) -> list[Any]:
        """The stock images."""
        pairs = list(zip(prompts, seeds, strict=True))
        return self.in_slices(pairs, lambda part: self.generate(*zip(*part, strict=True)).images)

    def generate(self, prompts: Sequence[str], seeds: Sequence[int], **changes: Any) -> Any:
        """The stock output."""
        arguments = self.call(prompts, seeds, **changes, output_type="pil")
        with self.host.holding():
            return self.pipe(**self.host.pipeline.bind((), arguments))
