"""What a pipeline holds, and which arguments it takes."""

import copy
import difflib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from PIL.Image import Image
from torch import nn

from ...core.errors import InputError, UnsupportedError
from ...core.randomness import seeded, snapshot
from .families import Family, family_among, unwrapped

_VARIADIC = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
_GUARD_SETTINGS = (
    "thresholds paraphraser method signal on_unresolved references max_candidates max_attempts mode"
)


def parameters_of(kind: type) -> dict[str, inspect.Parameter]:
    """Of `__call__`, and of the ones that it passes its `**kwargs` on to."""
    found: dict[str, inspect.Parameter] = {}
    for owner in (each for each in kind.__mro__ if "__call__" in vars(each)):
        own = list(inspect.signature(vars(owner)["__call__"]).parameters.values())[1:]
        found |= {p.name: p for p in own if p.kind not in _VARIADIC and p.name not in found}
        if not any(p.kind is p.VAR_KEYWORD for p in own):
            break
    return found


def task_of(parameters: Mapping[str, Any], controlnet: bool = False) -> str:
    task = "img2img" if "strength" in parameters else "text-to-image"
    return "ControlNet " * controlnet + ("inpainting" if "mask_image" in parameters else task)


@dataclass(frozen=True)
class Pipeline:
    """`part` names the attribute of `stock` that holds the denoiser."""

    stock: Any
    part: str
    family: Family
    parameters: dict[str, inspect.Parameter]

    @classmethod
    def of(cls, stock: Any) -> "Pipeline":
        name = type(stock).__name__
        if not hasattr(stock, "scheduler") or not hasattr(stock, "maybe_free_model_hooks"):
            raise UnsupportedError(f"A {name} is not a diffusers pipeline with a scheduler.")
        modules = {k: unwrapped(v) for k, v in vars(stock).items() if isinstance(v, nn.Module)}
        classes = {k: [base.__name__ for base in type(v).__mro__] for k, v in modules.items()}
        part, family = family_among(name, dict(classes))
        if "controlnet" in modules and part != "unet":
            raise UnsupportedError(f"{name} can't be guarded: only a UNet's ControlNet can.")
        return cls(stock, part, family, parameters_of(type(stock)))

    @property
    def name(self) -> str:
        return str(self.stock.name_or_path or "an unnamed model")

    @property
    def denoiser(self) -> Any:
        return getattr(self.stock, self.part)

    @property
    def controlnet(self) -> Any:
        return vars(self.stock).get("controlnet")

    @property
    def text_encoders(self) -> dict[str, nn.Module]:
        parts = vars(self.stock).items()
        return {k: v for k, v in parts if "text_encoder" in k and isinstance(v, nn.Module)}

    @property
    def takes_prompt(self) -> bool:
        return self.family.tokens is not None and "prompt" in self.parameters

    @property
    def task(self) -> str:
        return task_of(self.parameters, self.controlnet is not None)

    @cached_property
    def device(self) -> torch.device:
        return torch.device(self.stock._execution_device)

    def snapshot(self, generator: Any = None) -> Callable[[], None]:
        """A function that puts these generators, or else the global ones, back as they are now."""
        # Finding the device walks every module, and only the global generators need it.
        return snapshot(generator, torch.device("cpu") if generator else self.device)

    def offload_denoiser(self) -> None:
        for hook in getattr(self.stock, "_all_hooks", ()):
            if hook.model is self.denoiser:
                hook.offload()

    @property
    def is_stock(self) -> bool:
        """Whether diffusers wrote its `__call__`."""
        return type(self.stock).__call__.__module__.startswith("diffusers.")

    @property
    def is_sd1(self) -> bool:
        epsilon = self.stock.scheduler.config.get("prediction_type", "epsilon") == "epsilon"
        width = self.denoiser.config.get("cross_attention_dim")
        return bool(self.part == "unet" and epsilon and width == 768)

    def scheduler_settings(self) -> dict[str, Any]:
        scheduler = self.stock.scheduler
        public = {k: v for k, v in scheduler.config.items() if not k.startswith("_")}
        return {"name": type(scheduler).__name__, **public}

    def setting(self, arguments: Mapping[str, Any], name: str) -> Any:
        """An argument as given, or the pipeline's default for it."""
        default = self.parameters[name].default if name in self.parameters else None
        return arguments.get(name, None if default is inspect.Parameter.empty else default)

    def seeded(self, arguments: Mapping[str, Any], seeds: Sequence[int]) -> dict[str, Any]:
        """The arguments, with a generator for each image."""
        changes: dict[str, Any] = {"generator": seeded(seeds)}
        if self.task == "img2img" and isinstance(arguments.get("image"), Image):
            # SD3 can't share one picture between generators.
            changes["image"] = [arguments["image"]] * len(seeds)
        return {**arguments, **changes}

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Every argument by name. Stock pipelines swallow those that they don't know."""
        names, kind = list(self.parameters), type(self.stock).__name__
        if args and _is_text(args[0]):
            # Flux 2 has `image` first, and an unconditional model `batch_size`.
            names = ["prompt", *(name for name in names if name != "prompt")]
        arguments = dict(zip(names, args, strict=False))
        if len(args) > len(names) or arguments.keys() & kwargs.keys():
            raise InputError(f"{kind} got too many arguments, or one twice. Give them by name.")
        for name in (arguments := arguments | dict(kwargs)):
            if name not in self.parameters and not self._mentions(name):
                raise InputError(f"{kind} takes no argument {name!r}.{self._hint(name)}")
        return arguments

    def _mentions(self, name: str) -> bool:
        """Whether a `__call__` may read it from its `**kwargs`, as SD's does `callback`."""
        calls = (vars(each).get("__call__") for each in type(self.stock).__mro__)
        codes = (inspect.unwrap(call).__code__ for call in calls if inspect.isfunction(call))
        # These two are the keys of other dicts there.
        return name not in ("scale", "image_embeds") and any(
            code.co_flags & inspect.CO_VARKEYWORDS and name in code.co_consts for code in codes
        )

    def _hint(self, name: str) -> str:
        if name in _GUARD_SETTINGS.split():
            return f" It is a setting of the guard: prss.Guard(pipe, {name}=...)."
        close = difflib.get_close_matches(name, self.parameters, 1)
        return f" Did you mean {close[0]!r}?" if close else ""


def _is_text(value: Any) -> bool:
    return isinstance(value[0] if isinstance(value, list) and value else value, str)


def altered(stock: Any, **attributes: Any) -> Any:
    """A shallow copy with other attributes, which leaves the user's pipeline as it is."""
    view = copy.copy(stock)
    # Through vars(), since assignment would also rewrite the config that the two share.
    # Offloading would lose the denoiser if it were put back through the copy.
    vars(view).update(attributes, maybe_free_model_hooks=stock.maybe_free_model_hooks)
    return view


def silent(stock: Any) -> Any:
    return altered(stock, _progress_bar_config={"disable": True})


@contextmanager
def decoding_singly(stock: Any) -> Iterator[None]:
    """Decoding a batch takes far more memory than denoising it."""
    vae = getattr(stock, "vae", None)
    if vae is None or getattr(vae, "use_slicing", True):
        yield
        return
    vae.enable_slicing()
    try:
        yield
    finally:
        vae.disable_slicing()
