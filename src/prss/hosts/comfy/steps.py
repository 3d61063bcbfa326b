"""One run of the stock sampler, whose denoiser calls become the loop's frames."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...core.equations import anchor
from ...core.frame import Frame, Prompt
from ...core.host import OnFrame, Request
from ...core.plan import Conditioning, Plan
from ...core.reports import Step
from .sampling import Sampling

# Below this sigma, a change of x0 is one that samplers can't bear.
LEAST_NOISE_TO_STEER = 0.1
_HOOK = "sampler_pre_cfg_function"


class Stop(BaseException):
    """Leaves the sampler. It is no `Exception`, or another node's wrapper might swallow it."""


@dataclass(eq=False)
class Rows:
    """The batch at one denoiser call. A prediction is the way from x0 to the latent, per sigma.

    `load` puts the weights as this call had them, since a restoration may have come between.
    """

    sampling: Sampling
    encode: Callable[[str], Conditioning]
    load: Callable[[], None]
    latents: Tensor
    sigma: float
    known: dict[Conditioning, Tensor] = field(default_factory=dict)

    def x0(self, prompt: Prompt) -> Tensor:
        text = self.encode(prompt) if isinstance(prompt, str) else prompt
        if text not in self.known:
            self.load()
            self.known[text] = self.sampling.x0(self.sampling.conds(text), self.latents, self.sigma)
        return self.known[text]

    def denoise(
        self, image: int, prompts: Sequence[Prompt], latent: Tensor | None, timestep: float | None
    ) -> Tensor:
        assert latent is None and timestep is None
        x0 = torch.stack([self.x0(each)[image] for each in prompts])
        return (self.latents[image].clone() - x0) / self.sigma

    def frame(
        self, image: int, used: Conditioning, before: Sequence[Step], timesteps: Sequence[float]
    ) -> Frame:
        scale = self.sampling.model.model_sampling.calculate_input
        latent = scale(self.latents.new_tensor([self.sigma]), self.latents[image : image + 1])
        step, prompt = Step(timesteps[len(before)], None), self.sampling.prompt
        denoise = partial(self.denoise, image)
        return Frame(timesteps, before, step, latent, prompt, used, denoise, self.encode)


class Run:
    """Stands in for the guider. All its plans follow one text, `used`.

    A step's frame is its first call. A sampler's further calls are steered alike, and not judged.
    """

    def __init__(
        self,
        sampling: Sampling,
        request: Request,
        plans: Mapping[int, Plan],
        on_frame: OnFrame,
        load: Callable[[], None],
    ) -> None:
        self._sampling, self._request, self._plans = sampling, request, plans
        self._on_frame, self._load = on_frame, load
        self.used = next(iter(plans.values())).conditioning or sampling.prompt
        self._guider = sampling.guider_with(self.used)
        self.traces: dict[int, list[Step]] = {image: [] for image in plans}
        self.x0: Tensor | None = None
        self._sigmas = sampling.sigmas[:-1].tolist()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._guider, name)

    def __call__(self, x: Tensor, sigmas: Tensor, model_options: Any, seed: Any = None) -> Tensor:
        self._load()
        sampling, first = self._sampling, self._request.first[0]
        rows = Rows(
            sampling, first.encode, self._load, sampling.flat(x), float(sigmas.flatten()[0])
        )
        step = len(next(iter(self.traces.values())))
        is_step = not step or any(rows.sigma <= 1.001 * x for x in self._sigmas[step : step + 1])
        frames = {
            image: rows.frame(image, self.used, trace, first.timesteps)
            for image, trace in (self.traces.items() if is_step else ())
        }
        hooks = [partial(self._before_guidance, rows, frames), *model_options.get(_HOOK, ())]
        x0: Tensor = self._guider(
            x, sigmas, model_options=model_options | {_HOOK: hooks}, seed=seed
        )
        for image in self.traces:
            if (steer := self._plans[image].steer) and rows.sigma > LEAST_NOISE_TO_STEER:
                x0[image] = sampling.whole(steer(sampling.flat(x0[image : image + 1])))[0]
        if is_step:
            self.x0 = sampling.flat(x0).clone()
            self._judge(rows, frames, self.x0)
        return x0

    def _before_guidance(self, rows: Rows, frames: Mapping[int, Frame], call: Any) -> list[Tensor]:
        """Keeps the stock rows, and re-anchors the negative one so that guidance gives Eq. 15."""
        flat, request = self._sampling.flat, self._request
        positive, negative, *others = call["conds_out"]
        rows.known[self.used] = flat(positive).clone()
        if call["conds"][1] is None:
            return [positive, negative, *others]
        if not request.has_negative and request.guided:
            rows.known[rows.encode("")] = flat(negative).clone()
        for image, trace in self.traces.items():
            if (rule := self._plans[image].rule) and (frame := frames.get(image)):
                weight = rule(frame.step.timestep, [x.magnitude or 0 for x in frame.measure()]) or 0
                scale = 1 + (call["cond_scale"] - 1) * weight
                frame.step = replace(frame.step, weight=weight, scale=scale)
            if weight := (frames[image].step if frames else trace[-1]).weight:
                own = self._sampling.whole(rows.x0(self._sampling.prompt))
                negative[image] = anchor(negative[image], own[image], weight)
        return [positive, negative, *others]

    def _judge(self, rows: Rows, frames: Mapping[int, Frame], x0: Tensor) -> None:
        for image, frame in frames.items():
            frame.x0 = x0[image : image + 1]
            # A guider of another kind shows us no rows, and follows no profile.
            frame.guidance = self._request.guidance if self.used in rows.known else None
            if self._request.guided and not self._request.has_negative and frame.guidance:
                frame.measure()
            if frame.is_first and self._plans[image].keeps_the_start:
                self._request.first[image].predictions |= frame.predictions
        self.traces = {image: frames[image].trace for image in self._on_frame(frames)}
        if not self.traces:
            raise Stop
