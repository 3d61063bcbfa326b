"""One sampler call, as ComfyUI hands it to a wrapper, and the denoiser rows that go with it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from comfy import model_sampling, samplers
from torch import Tensor

from ...core.errors import UnsupportedError
from ...core.plan import Conditioning

Conds = list[dict[str, Any]]

# A timestep here is the noise's share of the mix, in thousandths, which suits every model.
SCALE = 1000
DEFAULT_GUIDANCE = 3.5
_STEP_CACHE = "easycache"
_TEXT = "cross_attn", "pooled_output", "attention_mask"
# Marks the first of a sampler's conditionings, so that what is made from it replaces no other.
_FIRST_ONLY = "first only"


def conditioning_of(cond: dict[str, Any]) -> Conditioning:
    tokens, pooled, mask = map(cond.get, _TEXT)
    if tokens is None:
        raise UnsupportedError("The conditioning holds no encoded text.")
    return Conditioning(tokens, pooled, {"attention_mask": mask})


def encode(clip: Any, text: str) -> Conditioning:
    tokens, extras = clip.encode_from_tokens_scheduled(clip.tokenize(text))[0]
    return conditioning_of(extras | {"cross_attn": tokens})


def holds(conds: Conds | None, text: Conditioning) -> bool:
    """Whether these are that text and no other."""
    if not conds or len(conds) > 1 or (tokens := conds[0].get("cross_attn")) is None:
        return False
    return tokens.shape == text.tokens.shape and torch.allclose(tokens, text.tokens.to(tokens))


@dataclass(eq=False)
class Sampling:
    """The fields after `execute` are its arguments. Latents have any frame axis folded away."""

    execute: Callable[..., Tensor]
    guider: Any
    sigmas: Tensor
    extra_args: dict[str, Any]
    callback: Any
    noise: Tensor
    latent_image: Tensor
    denoise_mask: Tensor | None = None
    disable_pbar: bool = False
    _conds: dict[Any, Conds] = field(default_factory=dict)

    def __post_init__(self) -> None:
        shape = self.noise.shape
        if len(shape) != 4 and (len(shape) != 5 or shape[2] != 1):
            raise UnsupportedError("Only still images can be guarded, not video or sound.")
        if not self.guider.conds.get("positive"):
            raise UnsupportedError("The sampler's guider has no positive conditioning.")
        self.model, self.positive = self.guider.inner_model, self.guider.conds["positive"]
        first = conditioning_of(self.positive[0])
        self.prompt = replace(first, extras={**first.extras, _FIRST_ONLY: None})
        self.is_flow = isinstance(self.model.model_sampling, model_sampling.CONST)

    def timestep(self, sigma: float) -> float:
        return SCALE * (sigma if self.is_flow else sigma / (1 + sigma))

    def sigma(self, timestep: float) -> float:
        level = timestep / SCALE
        return level if self.is_flow else level / (1 - level)

    @cached_property
    def embedded_guidance(self) -> float | None:
        params = getattr(self.model.diffusion_model, "params", None)
        if not getattr(params, "guidance_embed", False):
            return None
        scale = self.positive[0].get("guidance", DEFAULT_GUIDANCE)
        return None if scale is None else float(scale)

    @property
    def is_plain(self) -> bool:
        """Whether it is a whole run from noise, on one text and nothing else."""
        sigma_max, (cond, *others) = float(self.model.model_sampling.sigma_max), self.positive
        steered = others or {"control", "gligen", "area", "mask"} & cond.keys()
        whole = self.timestep(float(self.sigmas[0])) > 0.95 * self.timestep(sigma_max)
        blank = not self.latent_image.any() and self.denoise_mask is None
        return bool(whole and blank and self.noise.any() and not steered)

    def flat(self, latents: Tensor) -> Tensor:
        return latents[:, :, 0] if self.noise.ndim == 5 else latents

    def whole(self, latents: Tensor) -> Tensor:
        return latents[:, :, None] if self.noise.ndim == 5 else latents

    def conds(self, text: Conditioning, guidance: float | None = None, bare: bool = False) -> Conds:
        """The positive conditioning with this text. A `bare` one has no ControlNet."""
        if text is self.prompt and guidance in (None, self.embedded_guidance) and not bare:
            return list(self.positive)
        if (key := (text, guidance, bare)) in self._conds:
            return self._conds[key]
        conds = [dict(each) for each in self.positive]
        given = text.tokens, text.pooled, text.extras.get("attention_mask")
        for at, cond in enumerate(conds):
            cond["model_conds"] = {}
            changes = text is not self.prompt and not (at and _FIRST_ONLY in text.extras)
            for name in ("control", "gligen") * bare + _TEXT * changes:
                cond.pop(name, None)
            if changes:
                cond |= {k: v for k, v in zip(_TEXT, given, strict=True) if v is not None}
            if guidance is not None and self.embedded_guidance is not None:
                cond["guidance"] = guidance
        run = {"latent_image": self.latent_image, "denoise_mask": self.denoise_mask}
        noise, run["seed"] = self.noise, self.extra_args.get("seed")
        samplers.encode_model_conds(
            self.model.extra_conds, conds, noise, noise.device, "positive", **run
        )
        self._conds[key] = conds
        return conds

    @cached_property
    def _uncached_options(self) -> dict[str, Any]:
        """A step cache would answer our rows with the run's, and the run's with ours."""
        options = self.extra_args["model_options"]
        inner = {k: v for k, v in options["transformer_options"].items() if k != _STEP_CACHE}
        inner["wrappers"] = {
            kind: {key: own for key, own in named.items() if "cache" not in str(key).lower()}
            for kind, named in inner.get("wrappers", {}).items()
        }
        return {**options, "transformer_options": inner}

    def forget_steps(self) -> None:
        """EasyCache and LazyCache would carry the last attempt's into the next."""
        options = self.extra_args["model_options"]["transformer_options"]
        if holder := options.get(_STEP_CACHE):
            # Its own `reset` leaves it unfit for another run.
            options[_STEP_CACHE] = holder.clone().prepare_timesteps(self.model.model_sampling)

    def x0(self, conds: Conds, latents: Tensor, sigma: float) -> Tensor:
        """For the whole batch, since hints and masks are laid out for it."""
        sigmas, options = latents.new_full([len(latents)], sigma), self._uncached_options
        (x0,) = samplers.calc_cond_batch(self.model, [conds], self.whole(latents), sigmas, options)
        return self.flat(x0)

    def guider_with(self, text: Conditioning) -> Any:
        guider = copy.copy(self.guider)
        guider.conds = self.guider.conds | {"positive": self.conds(text)}
        return guider
