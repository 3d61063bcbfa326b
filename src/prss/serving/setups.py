"""From a request's fields to how the model is set up for it."""

import math
import os
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import ImageOps

from ..core.conditions import Lora
from ..core.errors import InputError, ModelError, UnsupportedError
from ..hosts.diffusers.guidance import as_meant, without_effect
from ..hosts.diffusers.host import DiffusersHost
from ..hosts.diffusers.loading import pipeline_for, scheduler_for
from ..hosts.diffusers.lora.cache import LoraCache, loras_in
from ..hosts.diffusers.lora.loading import by_adapter
from ..hosts.diffusers.pipeline import Pipeline, altered
from ..preflight import SCHEDULERS
from ..store.thresholds import Thresholds
from ..workflows.model import Model
from .protocol import Edit, ImageRequest, Refusal

_SCALES = {"guidance_scale", "true_cfg_scale"}
# Other programs' names for them, once case and separators are set aside.
_SAMPLERS = {name: name for name in SCHEDULERS} | {
    "euler-ancestral": "euler-a",
    "dpm++-2m": "dpm++",
    "dpmpp-2m": "dpm++",
    "dpm++-2m-karras": "dpm++-karras",
    "uni-pc": "unipc",
    "plms": "pndm",
    "euler-sgmuniform": "euler-trailing",
}


@dataclass
class Setup:
    """`loras` has them by the request's names. `ignored` says why, for each field."""

    pipe: Any
    arguments: dict[str, Any]
    ignored: dict[str, str]
    task: str | None = None
    scheduler: str | None = None
    loras: dict[str, Lora] = field(default_factory=dict)

    @property
    def plain(self) -> dict[str, Any]:
        return {k: v for k, v in self.arguments.items() if isinstance(v, str | int | float)}

    @property
    def settings(self) -> dict[str, Any]:
        """With the pipeline's defaults filled in."""
        pipeline = Pipeline.of(self.pipe)
        names = "num_inference_steps", "guidance_scale", "true_cfg_scale", "strength"
        usual = {x: pipeline.setting({}, x) for x in names if x in pipeline.parameters}
        sampler = self.scheduler or type(self.pipe.scheduler).__name__
        return usual | self.plain | {"scheduler": sampler}

    @property
    def shape(self) -> Hashable | None:
        """Equal for requests that can share a batch. An edit shares with none."""
        return (
            None
            if self.task
            else (self.scheduler, *self.loras.values(), *sorted(self.plain.items()))
        )


class Setups:
    def __init__(self, model: Model, thresholds: Thresholds | None, loras: Path | None) -> None:
        self._model, self._folder = model, loras
        own = {adapter: x.scale for adapter, x in by_adapter(model.lora or ()).items()}
        self.own_loras = {x.name: x for x in map(Lora.parse, model.lora or ())}
        self._cache = LoraCache(model.pipe, own) if loras else None
        # Asked now, since it takes the model, which requests must wait their turn for.
        self._heeds_guidance = model.heeds_guidance
        self._editors: dict[str, Any] = {}
        entries = [model, *(thresholds.entries() if thresholds else ())]
        self._sizes = [(x.width, x.height) for each in entries if (x := each.conditions)]

    def lora_files(self) -> dict[str, Path]:
        return loras_in(self._folder) if self._folder else {}

    def of(self, request: ImageRequest, edit: Edit | None, name: str) -> Setup:
        own, given = self._model.host.pipeline, request.pipeline_arguments()
        if own.family.guidance == "true_cfg_scale" and given.keys() & _SCALES:
            # Either of the request's scales takes the place of either of the server's.
            usual = {k: v for k, v in self._model.arguments.items() if k not in _SCALES}
        else:
            usual = self._model.arguments
        idle = without_effect(own, usual | given, lambda: self._heeds_guidance)
        idle = {name: cause for name, cause in idle.items() if name in given}
        if cause := idle.get(scale := "guidance_scale"):
            raise Refusal(400, "unsupported", f"{scale}: It has no effect: {cause}.", scale)
        optional = (*_SCALES, "negative_prompt")
        lacking = [x for x in optional if x in given and x not in own.parameters]
        arguments = as_meant(own, usual | {k: v for k, v in given.items() if k not in lacking})
        ignored = request.unhonoured(name) | idle
        setup = Setup(self._model.pipe, arguments, ignored)
        if edit:
            self._for_edit(setup, request, edit)
        if request.scheduler:
            self._with_sampler(setup, request.scheduler)
        self._with_loras(setup, request)
        pipeline = Pipeline.of(setup.pipe)
        if request.prompt and not pipeline.takes_prompt:
            setup.ignored["prompt"] = "this model takes no prompt"
        return setup

    def model_for(self, setup: Setup, heartbeat: Callable[[], None], exact: bool = True) -> Model:
        def on_turn() -> None:
            try:
                if self._cache:
                    self._cache.activate(list(setup.loras.values()))
            except (ModelError, InputError) as error:
                cause = str(error).replace(f"{self._folder}{os.sep}", "")
                raise Refusal(400, "invalid_lora", f"lora: {cause}", "lora") from error

        return self._model.through(
            DiffusersHost(setup.pipe, heartbeat, on_turn, exact), setup.arguments
        )

    def _for_edit(self, setup: Setup, request: ImageRequest, edit: Edit) -> None:
        setup.task = task = "inpainting" if edit.mask else "img2img"
        if task not in self._editors:
            try:
                self._editors[task] = pipeline_for(setup.pipe, task)
            except UnsupportedError:
                raise Refusal(400, "unsupported", f"This model has no {task}.", "image") from None
        setup.pipe, arguments = self._editors[task], setup.arguments
        aspect = edit.image.width / edit.image.height
        size = request.dimensions or min(
            self._sizes, key=lambda each: abs(math.log(each[0] / each[1] / aspect))
        )
        given = {"width": size[0], "height": size[1], "strength": request.strength}
        given |= {"mask_image": edit.mask and ImageOps.fit(edit.mask, size)}
        parameters = Pipeline.of(setup.pipe).parameters
        for name in given.keys() - {"strength"} & arguments.keys():
            del arguments[name]
        arguments |= {k: v for k, v in given.items() if k in parameters and v is not None}
        arguments["image"] = ImageOps.fit(edit.image, size)
        if request.strength is not None and "strength" not in parameters:
            setup.ignored["strength"] = "this model edits by instruction"
        elif request.strength is not None and not 0 < request.strength <= 1:
            raise Refusal(400, "invalid_value", "strength: Give above 0 and up to 1.", "strength")
        if setup.settings.get("strength", 1) * setup.settings.get("num_inference_steps", 1) < 1:
            message = "strength: Times the steps, it must come to at least one step."
            raise Refusal(400, "invalid_value", message, "strength")
        if edit.more:
            setup.ignored["image"] = f"only the first of {edit.more + 1} pictures was used"

    def _with_sampler(self, setup: Setup, given: str) -> None:
        if not (name := _SAMPLERS.get(re.sub("[ _]", "-", given.strip().lower()))):
            setup.ignored["scheduler"] = f"it is none of {', '.join(SCHEDULERS)}"
            return
        try:
            setup.pipe = altered(setup.pipe, scheduler=scheduler_for(setup.pipe, name))
            setup.scheduler = name
        except UnsupportedError:
            setup.ignored["scheduler"] = f"{name} does not suit this model"

    def _with_loras(self, setup: Setup, request: ImageRequest) -> None:
        # In an edit, `strength` says how far the picture may change.
        strengths = {"lora_strength": request.lora_strength}
        strengths |= {} if setup.task else {"strength": request.strength}
        given = {name: value for name, value in strengths.items() if value is not None}
        if request.lora and not self._folder:
            setup.ignored["lora"] = "this server has no folder of LoRAs"
        elif request.lora:
            files, usual = self.lora_files(), given.pop(next(iter(given), ""), 1.0)
            for lora in request.lora:
                if (name := lora.name.removesuffix(".safetensors")) not in files:
                    message = f"lora: There is no {name[:200]!r} in this server's folder."
                    raise Refusal(400, "unknown_lora", message, "lora")
                if name in setup.loras:
                    raise Refusal(400, "invalid_value", f"lora: {name} is named twice.", "lora")
                strength = usual if lora.strength is None else lora.strength
                setup.loras[name] = Lora(str(files[name]), strength)
        setup.ignored |= dict.fromkeys(given, "it is the strength of no LoRA here")
