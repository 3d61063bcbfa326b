"""Runs the stock `__call__` on a throwaway view of the pipeline, whose denoiser is ours."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...core.errors import UnsupportedError
from .batch import Batch
from .families import Family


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


def _moved(latents: Tensor, moves: dict[int, tuple[Tensor, Tensor]]) -> Tensor:
    """Carry a change of the denoiser's first input back to the latent that a scheduler scales."""
    latents = latents.clone()
    for index, (old, new) in moves.items():
        latents[index] = new[0] * (latents[index].float().norm() / old.float().norm())
    return latents


def run_stock(
    pipe: Any,
    family: Family,
    arguments: dict[str, Any],
    images: int,
    denoise: Callable[[Batch], Tensor],
    moves: dict[int, tuple[Tensor, Tensor]],
) -> Any:
    """The stock output. `moves` maps an image to its old and new first denoiser input."""
    view = copy.copy(pipe)
    denoiser, controlnet = getattr(pipe, family.denoiser), getattr(pipe, "controlnet", None)
    control_arguments: dict[str, Any] = {}
    calls = start = 0

    def defer_controlnet(sample: Tensor, timestep: Tensor, **kwargs: Any) -> Any:
        control_arguments.update(kwargs, sample=sample, timestep=timestep)
        return [], torch.zeros(0)

    def intercept(*args: Any, **kwargs: Any) -> tuple[Tensor]:
        nonlocal calls, start
        calls += 1
        kwargs.update(zip(family.positional, args, strict=False))
        # A callback may turn guidance off once the run is under way.
        guided = calls == 1 or view.do_classifier_free_guidance
        if (rows := len(kwargs[family.latent])) != (2 if guided else 1) * images:
            raise UnsupportedError(
                f"The denoiser got {rows} rows for {images} images, which is not plain "
                "classifier-free guidance, so the run can't be guarded."
            )
        if calls == 1:
            start = len(view.scheduler.timesteps) - view.num_timesteps
            if arguments.get("denoising_end"):
                start = int((view.scheduler.timesteps > kwargs["timestep"]).sum())
        schedule = view.scheduler.timesteps[start : start + view.num_timesteps]
        control = dict(control_arguments)
        scale = view.guidance_scale
        batch = Batch(family, denoiser, kwargs, controlnet, control, schedule, scale, images)
        return (denoise(batch),)

    # Through vars(), since assignment would also rewrite the config that the view shares.
    vars(view).update(
        {family.denoiser: _Proxy(denoiser, intercept)},
        scheduler=copy.deepcopy(pipe.scheduler),
        maybe_free_model_hooks=pipe.maybe_free_model_hooks,
    )
    if controlnet is not None:
        vars(view)["controlnet"] = _Proxy(controlnet, defer_controlnet)
    if moves:
        prepare = view.prepare_latents
        vars(view)["prepare_latents"] = lambda *args, **kw: _moved(prepare(*args, **kw), moves)

    try:
        output = view(**arguments | {"return_dict": True})
    finally:
        # The proxies refer to the view, and the cycle would keep a step's tensors alive.
        vars(view).clear()
    if not calls:
        raise UnsupportedError("The pipeline never called its denoiser, so nothing was judged.")
    return output
