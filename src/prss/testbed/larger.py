"""The testbed as exact models of larger pictures. Its LoRAs load as before.

Both draw, and memorize, just what the small model does. They differ in how much noise it takes to
hide a picture, so no rule that reads the noise level off the size suits both.
"""

from typing import Any

import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate


def _become(pipe: Any, denoiser: type, autoencoder: type, factor: int) -> Any:
    pipe.unet.__class__, pipe.vae.__class__ = denoiser, autoencoder
    pipe.unet.register_to_config(sample_size=pipe.unet.config.sample_size * factor)
    return pipe


def _returned(output: Any, sample: Tensor, return_dict: bool) -> Any:
    output.sample = sample
    return output if return_dict else (sample,)


def enlarge(pipe: Any, factor: int) -> Any:
    """Each latent cell becomes `factor` x `factor` equal cells, each with its own noise.

    Averaging them is the best that any denoiser can do, so it takes `factor` times the noise.
    """
    small = pipe.scheduler.alphas_cumprod.double().clamp(min=1e-8)
    large = small / (small + factor**2 * (1 - small))

    def weights(table: Tensor, timestep: Any, like: Tensor) -> tuple[Tensor, Tensor]:
        share = table[torch.as_tensor(timestep).long().cpu()].reshape(-1, 1, 1, 1)
        return share.sqrt().float().to(like.device), (1 - share).sqrt().float().to(like.device)

    class Denoiser(UNet2DConditionModel):  # type: ignore[misc]
        def forward(
            self,
            sample: Tensor,
            timestep: Any,
            encoder_hidden_states: Tensor,
            *,
            return_dict: bool = True,
            **more: Any,
        ) -> Any:
            (a, s), (big_a, big_s) = (weights(x, timestep, sample) for x in (small, large))
            mean = avg_pool2d(sample, factor) * a / big_a
            output = super().forward(mean.to(sample), timestep, encoder_hidden_states, **more)
            picture = interpolate(a * mean - s * output.sample, scale_factor=factor)
            return _returned(output, ((big_a * sample - picture) / big_s).to(sample), return_dict)

    class Autoencoder(AutoencoderKL):  # type: ignore[misc]
        def _encode(self, x: Tensor) -> Any:
            return interpolate(super()._encode(avg_pool2d(x, factor)), scale_factor=factor)

        def _decode(self, z: Tensor, return_dict: bool = True) -> Any:
            output = super()._decode(avg_pool2d(z, factor))
            return _returned(output, interpolate(output.sample, scale_factor=factor), return_dict)

    betas = 1 - large / torch.cat([large.new_ones(1), large[:-1]])
    pipe.scheduler = type(pipe.scheduler).from_config(
        dict(pipe.scheduler.config), trained_betas=betas.tolist(), set_alpha_to_one=True
    )
    return _become(pipe, Denoiser, Autoencoder, factor)


def tiles_of(mosaics: Tensor, factor: int) -> Tensor:
    split = mosaics.unflatten(3, (factor, -1)).unflatten(2, (factor, -1))
    tiles: Tensor = split.permute(0, 2, 4, 1, 3, 5).flatten(0, 2)
    return tiles


def tile(pipe: Any, factor: int) -> Any:
    """A mosaic of `factor` x `factor` small pictures of one prompt. It takes no more noise."""

    def joined(tiles: Tensor) -> Tensor:
        split = tiles.unflatten(0, (-1, factor, factor))
        mosaics: Tensor = split.permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)
        return mosaics

    class Denoiser(UNet2DConditionModel):  # type: ignore[misc]
        def forward(
            self,
            sample: Tensor,
            timestep: Any,
            encoder_hidden_states: Tensor,
            *,
            return_dict: bool = True,
            **more: Any,
        ) -> Any:
            each = torch.as_tensor(timestep).expand(len(sample)), encoder_hidden_states
            repeated = (x.repeat_interleave(factor**2, 0) for x in each)
            output = super().forward(tiles_of(sample, factor), *repeated, **more)
            return _returned(output, joined(output.sample), return_dict)

    class Autoencoder(AutoencoderKL):  # type: ignore[misc]
        def _encode(self, x: Tensor) -> Any:
            return joined(super()._encode(tiles_of(x, factor)))

        def _decode(self, z: Tensor, return_dict: bool = True) -> Any:
            output = super()._decode(tiles_of(z, factor))
            return _returned(output, joined(output.sample), return_dict)

    return _become(pipe, Denoiser, Autoencoder, factor)
