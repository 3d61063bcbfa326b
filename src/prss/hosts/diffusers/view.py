"""Runs the stock `__call__` on a throwaway view of the pipeline, whose denoiser is ours."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from traceback import walk_tb
from typing import Any

import torch
from torch import Tensor

from ...core.errors import InputError, UnsupportedError
from .calls import Call, rebuilt
from .families import unwrapped
from .pipeline import Pipeline, altered, silent

# For some images, their old and new first denoiser input.
Moves = Mapping[int, tuple[Tensor, Tensor]]


class Stop(BaseException):
    """Leaves the stock call, so that what would be thrown away is never computed or decoded.

    It is no `Exception`, or a subclass's own error handling might swallow it.
    """


@dataclass(frozen=True)
class Seen:
    """The pipeline's state at a denoiser call. A callback may have changed `guidance_scale`.

    `steps` is how many of the scheduler's it takes, and `size` what its latents were made for.
    """

    scheduler: Any
    steps: int | None
    guidance_scale: float | None
    size: tuple[int, int] | None


class _Proxy:
    """Looks like `module` in every way, `isinstance` included, but for being called."""

    def __init__(self, module: Any, call: Callable[..., Any]) -> None:
        vars(self).update(_module=module, _call=call)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


@functools.cache
def _names(function: Callable[..., Any]) -> list[str]:
    """Of a method's parameters, after `self`."""
    return list(inspect.signature(function).parameters)[1:]


def _moved(latents: Tensor, moves: Moves) -> Tensor:
    """Carry a change of the denoiser's first input back to the latent that a scheduler scales."""
    latents = latents.clone()
    for image, (old, new) in moves.items():
        if old.numel() != latents[image].numel():
            raise UnsupportedError("The denoiser's input is not the initial noise alone.")
        scale = latents[image].float().norm() / old.float().norm()
        latents[image] = new.view_as(latents[image]) * scale
    return latents


def run_stock(
    pipeline: Pipeline,
    arguments: Mapping[str, Any],
    on_call: Callable[[Call, Seen], Any],
    on_step: Callable[[Tensor, Tensor], Tensor],
    moves: Moves | None = None,
) -> Any:
    """The stock output, or None if a handler raised `Stop`.

    `on_call` answers for the denoiser. `on_step` comes after each step's last call, with the
    guided prediction and the latents, and gives the prediction to go on with.
    """
    control: Call | None = None
    tokens: int | None = None
    size: tuple[int, int] | None = None
    called = False

    def recorded(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        names = _names(type(unwrapped(module)).forward)
        positional = names[: len(args)]
        named = rebuilt(dict(zip(positional, args, strict=True)) | kwargs)
        bare = not {"return_dict", "kwargs"} & set(names)
        return Call(pipeline.family, module, named, positional, tokens=tokens, bare=bare)

    def defer_controlnet(*args: Any, **kwargs: Any) -> Any:
        nonlocal control
        control = recorded(pipeline.controlnet, args, kwargs)
        return [], torch.zeros(0)

    def denoise(*args: Any, **kwargs: Any) -> Any:
        nonlocal called
        called, family = True, pipeline.family
        call = replace(recorded(pipeline.denoiser, args, kwargs), control=control)
        for name in filter(None, (family.latent, family.timestep, family.tokens)):
            if name.partition(".")[0] not in call.arguments:
                raise UnsupportedError(
                    f"The row for {family.name} names the argument {name!r}, but the denoiser "
                    f"was called with {', '.join(call.arguments)}."
                )
        state = vars(view)
        return on_call(
            call, Seen(scheduler, state.get("_num_timesteps"), state.get("_guidance_scale"), size)
        )

    scheduler = copy.deepcopy(pipeline.stock.scheduler)
    stock_step = scheduler.step

    # Pipelines read its signature, to see what to pass.
    @functools.wraps(stock_step)
    def step(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(stock_step).bind(*args, **kwargs)
        prediction, _, latents = list(given.arguments.items())[:3]
        given.arguments[prediction[0]] = on_step(prediction[1], latents[1])
        return stock_step(*given.args, **given.kwargs)

    def prepare_latents(*args: Any, **kwargs: Any) -> Any:
        nonlocal tokens, size
        prepare = type(view).prepare_latents
        given = dict(zip(_names(prepare), args, strict=False)) | kwargs
        size = (given["width"], given["height"]) if {"width", "height"} <= given.keys() else None
        made = prepare(view, *args, **kwargs)
        latents = made[0] if isinstance(made, tuple) else made
        tokens = latents.shape[1]
        if not moves:
            return made
        latents = _moved(latents, moves)
        return (latents, *made[1:]) if isinstance(made, tuple) else latents

    vars(scheduler)["step"] = step
    parts: dict[str, Any] = {pipeline.part: _Proxy(pipeline.denoiser, denoise)}
    if pipeline.controlnet is not None:
        parts["controlnet"] = _Proxy(pipeline.controlnet, defer_controlnet)
    if hasattr(pipeline.stock, "prepare_latents"):
        parts["prepare_latents"] = prepare_latents
    view = altered(pipeline.stock, scheduler=scheduler, **parts)
    for stale in ("_num_timesteps", "_guidance_scale"):
        vars(view).pop(stale, None)
    wanted = {"return_dict": True} if "return_dict" in pipeline.parameters else {}
    # After a stopped run, an offloaded denoiser would share its device with the text encoders.
    pipeline.offload_denoiser()
    try:
        # Z-Image rewrites the list of prompts that it is given.
        output = view(**rebuilt(dict(arguments)) | wanted)
    except Stop:
        return None
    finally:
        # The proxies refer to the view, and the cycles would keep a step's tensors alive.
        vars(view).clear()
        del vars(scheduler)["step"]
    if not called:
        raise UnsupportedError("The pipeline never called its denoiser, so nothing was judged.")
    return output


def first_step(pipeline: Pipeline, arguments: Mapping[str, Any]) -> tuple[list[Call], Seen]:
    """The denoiser calls of the stock call's first step, none of which is computed."""
    calls: list[tuple[Call, Seen]] = []

    def on_call(call: Call, seen: Seen) -> Any:
        calls.append((call, seen))
        return call.reply(call.filler())

    def on_step(prediction: Tensor, latents: Tensor) -> Tensor:
        raise Stop

    quiet = replace(pipeline, stock=silent(pipeline.stock))
    try:
        finished = run_stock(quiet, arguments, on_call, on_step)
    except ValueError as error:
        *_, (frame, _) = walk_tb(error.__traceback__)
        if frame.f_globals["__name__"].startswith("diffusers."):
            # The pipeline has refused an argument, such as a size that it can't make.
            raise InputError(str(error)) from error
        raise
    if finished is not None or not calls:
        raise UnsupportedError("The pipeline doesn't call its denoiser and then `scheduler.step`.")
    return [call for call, _ in calls], calls[0][1]
