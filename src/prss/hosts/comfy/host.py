"""A ComfyUI sampler call as the loop's host. There is no sampling loop here: the user's runs."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from comfy import model_management
from PIL import Image
from torch import Tensor

from ...core.conditions import Conditions
from ...core.equations import finite
from ...core.errors import UnsupportedError
from ...core.frame import Guidance
from ...core.host import OnFrame, Output, Request, Restoring
from ...core.plan import Conditioning, Plan
from ...core.randomness import seeded, snapshot
from ...datasets.images import UnreadableImage, read_fitted
from .sampling import SCALE, Sampling, encode, holds
from .steps import Rows, Run, Stop
from .weights import Weights, fingerprint

# A latent's side in pixels, as ComfyUI's own nodes count it.
PIXELS = 8


def pictures_of(images: Tensor) -> list[Image.Image]:
    """From ComfyUI's IMAGE, rounded as its own nodes save it."""
    pixels = (255 * images[..., :3].flatten(0, -4)).clamp(0, 255).byte().cpu().numpy()
    return [Image.fromarray(each) for each in pixels]


def images_of(pictures: Sequence[Image.Image]) -> Tensor:
    return torch.from_numpy(np.stack([np.array(each) for each in pictures])) / 255


class ComfyHost:
    """For one sampler call. `empty` is the empty prompt, and is needed for thresholds."""

    reads_attention = attenuates = pads_with_end = False

    def __init__(
        self, sampling: Sampling, empty: Conditioning | None, clip: Any = None, vae: Any = None
    ) -> None:
        self._sampling, self._empty, self._clip, self._vae = sampling, empty, clip, vae
        self._weights = Weights(sampling.guider, sampling.noise.shape)
        self._last_x0: dict[Output, Tensor] = {}
        self._rewind = snapshot(None, sampling.noise.device)
        self._encoded = cache(self._encode)

    @property
    def starts_from_noise(self) -> bool:
        return self._sampling.is_plain

    def close(self) -> None:
        self._weights.at_shares({})

    def samples_of(self, outputs: Sequence[Output]) -> Tensor:
        """Also tells the callback, whose last x0 is a custom sampler's `denoised_output`."""
        samples, steps = torch.stack([x.image for x in outputs]), len(self._sampling.sigmas) - 1
        if self._sampling.callback and all(each in self._last_x0 for each in outputs):
            x0 = torch.stack([self._last_x0[each] for each in outputs])
            self._sampling.callback(steps - 1, x0, samples, steps)
        return samples

    def _encode(self, text: str) -> Conditioning:
        if not text and self._empty:
            return self._empty
        if self._clip is None:
            raise UnsupportedError("Another prompt can't be encoded without the clip input.")
        with self._weights.staying_loaded():
            return replace(encode(self._clip, text), texts={"prompt": text})

    def encode(self, request: Request, texts: Mapping[str, str]) -> Conditioning:
        return self._encoded(texts["prompt"])

    def text_among(self, texts: Iterable[str], known: dict[str, Conditioning]) -> str | None:
        """The one that the sampler's positive conditioning was made from. `known` is a cache."""
        for text in texts:
            if text not in known:
                known[text] = self._encoded(text)
            if holds(self._sampling.positive, known[text]):
                return text
        return None

    def request(self, prompt: str | None = None) -> Request:
        sampling = self._sampling
        guider, sigmas, noise = sampling.guider, sampling.sigmas, sampling.noise
        timesteps = [sampling.timestep(sigma) for sigma in sigmas[:-1].tolist()]
        mixing = sampling.model.model_sampling
        highest = float(sigmas[0]) >= float(mixing.sigma_max) * (1 - 1e-5)
        start = mixing.noise_scaling(sigmas[0], noise.clone(), sampling.latent_image, highest)
        as_asked = partial(self._weights.at_shares, {})
        rows = Rows(sampling, self._encoded, as_asked, sampling.flat(start), float(sigmas[0]))
        negative, cfg = guider.conds.get("negative"), float(guider.cfg)
        guided = bool(negative) and not math.isclose(cfg, 1)
        embedded, patcher = sampling.embedded_guidance, guider.model_patcher
        conditions = Conditions(
            type(sampling.model).__name__,
            (),
            "text-to-image" if sampling.is_plain else "img2img",
            noise.shape[-1] * PIXELS,
            noise.shape[-2] * PIXELS,
            timesteps[0],
            len(timesteps),
            loras := self._weights.loras,
            fingerprint(patcher),
            embedded,
            str(sampling.model.get_dtype()).removeprefix("torch."),
        )
        return Request(
            {},
            [{"prompt": prompt} if prompt else {}] * len(noise),
            [rows.frame(image, sampling.prompt, (), timesteps) for image in range(len(noise))],
            conditions,
            Guidance(cfg) if embedded is None else Guidance(embedded, 0, cfg),
            guided,
            guided and not (self._empty and holds(negative, self._empty)),
            adapters=[lora.name for lora in loras],
        )

    def reseeded(self, request: Request, seeds: Mapping[int, int]) -> Request:
        """From now on, this host's runs start from that noise."""
        noise, extra_args = self._noise(seeds)
        self._sampling = replace(self._sampling, noise=noise, extra_args=extra_args, _conds={})
        return self.request(request.texts[0].get("prompt"))

    def _noise(self, seeds: Mapping[int, int]) -> tuple[Tensor, dict[str, Any]]:
        """And the sampler's further arguments, whose seed is for the noise that steps add."""
        noise, extra_args = self._sampling.noise.clone(), dict(self._sampling.extra_args)
        for image, seed in reversed([*seeds.items()]):
            extra_args["seed"] = seed
            # A sampler that goes on from another's latent adds no noise, and nor may we.
            if noise[image].any():
                noise[image] = torch.randn(noise.shape[1:], generator=seeded([seed])[0])
        return noise, extra_args

    def rehearsal(self, request: Request, guidance: Guidance) -> Request:
        """Only `restore` heeds it, which is all that the methods on offer here ask."""
        return replace(request, guidance=guidance)

    def run(
        self, request: Request, plans: Mapping[int, Plan], on_frame: OnFrame
    ) -> Mapping[int, Output]:
        def kind(plan: Plan) -> Any:
            return plan.seed is None, plan.strengths, plan.conditioning

        # A call has one set of weights and one text. The rest wait.
        lead = min(plans.values(), key=lambda plan: plan.seed is not None)
        plans = {image: plan for image, plan in plans.items() if kind(plan) == kind(lead)}
        sampling = self._sampling
        noise, extra_args = self._noise({k: x.seed for k, x in plans.items() if x.seed is not None})
        run = Run(
            sampling, request, plans, on_frame, partial(self._weights.at_shares, lead.strengths)
        )
        told: list[Tensor] = []

        def callback(step: int, x0: Tensor, *others: Any) -> None:
            told[:] = [x0]
            if sampling.callback:
                sampling.callback(step, x0, *others)

        self._rewind()
        sampling.forget_steps()
        rest = sampling.latent_image, sampling.denoise_mask, sampling.disable_pbar
        try:
            samples = sampling.execute(run, sampling.sigmas, extra_args, callback, noise, *rest)
        except Stop:
            return {}
        finite(samples.float().abs().max().item())
        # A run that leaves noise for another sampler is judged by where it is heading.
        latents = run.x0 if sampling.sigmas[-1] else sampling.flat(samples)
        assert latents is not None
        outputs = {
            image: Output(trace, samples[image], latent=latents[[image]], prompts=[run.used])
            for image, trace in run.traces.items()
        }
        self._last_x0 |= {output: x0[image] for x0 in told for image, output in outputs.items()}
        return outputs

    def restore(
        self, request: Request, rows: Sequence[Restoring], level: float, off: Collection[str]
    ) -> Tensor:
        model_management.throw_exception_if_processing_interrupted()
        sampling, sigma = self._sampling, self._sampling.sigma(level * SCALE)
        self._weights.at_shares(dict.fromkeys(off, 0.0))
        # Rows share a call if they have one text, and each its own place in the batch.
        calls: list[tuple[Conditioning, dict[int, int]]] = []
        for at, (image, _, prompt, *_) in enumerate(rows):
            text = self._encoded(prompt) if isinstance(prompt, str) else prompt
            if not (free := [x for own, x in calls if own is text and image not in x]):
                calls.append((text, (free := [{}])[0]))
            free[0][image] = at
        restored: dict[int, Tensor] = {}
        for text, places in calls:
            noisy = torch.zeros_like(sampling.flat(sampling.noise))
            for image, at in places.items():
                _, clean, _, noise, _ = rows[at]
                noisy[image] = clean[0] * (1 - sigma * sampling.is_flow) + sigma * noise[0]
            x0 = sampling.x0(sampling.conds(text, request.guidance.scale, bare=True), noisy, sigma)
            restored |= {at: x0[image] for image, at in places.items()}
        return torch.stack([restored[at] for at in range(len(rows))])

    def pictures(self, request: Request, outputs: Sequence[Output]) -> list[Image.Image]:
        return self._decoded(torch.cat([x.latent for x in outputs if x.latent is not None]))

    def decode(self, request: Request, latents: Tensor) -> list[Image.Image]:
        return self._decoded(latents)

    def _decoded(self, latents: Tensor) -> list[Image.Image]:
        latents = self._sampling.model.process_latent_out(self._sampling.whole(latents).float())
        with self._weights.staying_loaded():
            return pictures_of(self._vae.decode(latents))

    def latents_of(self, request: Request, paths: Sequence[str], like: Tensor) -> Tensor | None:
        size, latents = self._decoded(like[:1])[0].size, []
        with self._weights.staying_loaded():
            for path in paths:
                with suppress(UnreadableImage):
                    picture = read_fitted(Path(path), size)
                    latents.append(self._vae.encode(images_of([picture])))
        if not latents:
            return None
        return self._sampling.flat(self._sampling.model.process_latent_in(torch.cat(latents))).to(
            like
        )

    def idle(self, request: Request) -> AbstractContextManager[None]:
        return self._weights.staying_loaded()

    def encode_unpadded(self, text: str) -> Conditioning:
        raise UnsupportedError("ComfyUI's padding can't be changed.")

    def vocabulary(self) -> list[str]:
        raise UnsupportedError("ComfyUI's vocabulary can't be read.")
