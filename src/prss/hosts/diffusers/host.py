"""A diffusers pipeline as the loop's host. There is no sampling loop here: the stock call runs."""

import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from ...core.equations import finite
from ...core.errors import UnsupportedError
from ...core.frame import Frame, Guidance
from ...core.host import OnFrame, Output, Request, Restoring
from ...core.plan import Conditioning, Plan
from ...core.reports import Step
from ...datasets.images import UnreadableImage, is_blank, read_fitted
from . import tokens
from .adapters import weakened
from .attention import finest_cross_attention, is_compiled
from .attenuation import early_cross_attention
from .calls import Call
from .codec import Codec
from .estimates import restored, steered
from .families import unwrapped
from .identity import lora_scales_restored
from .pipeline import Pipeline
from .requests import DiffusersRequest, open_request, rehearsal_of
from .steps import Rows
from .view import Seen, Stop, run_stock

_LOCKS: "weakref.WeakKeyDictionary[Any, threading.RLock]" = weakref.WeakKeyDictionary()


def _ours(request: Request) -> DiffusersRequest:
    assert isinstance(request, DiffusersRequest)
    return request


def _is_black(image: Any) -> bool:
    # NaN becomes black too.
    return is_blank(image) if isinstance(image, Image) else not (abs(image) > 0).any()


class DiffusersHost:
    """Use it inside `holding`. `heartbeat` is called at every step, and may raise to end a run.

    `on_turn` is called whenever this host gets the model, which others may have changed.
    `exact` keeps an unflagged image's bits, at the cost of the rows of flagged ones beside it.
    """

    def __init__(
        self,
        pipe: Any,
        heartbeat: Callable[[], None] = lambda: None,
        on_turn: Callable[[], None] = lambda: None,
        exact: bool = True,
    ) -> None:
        self._exact = exact
        self.pipeline, self._heartbeat, self._on_turn = Pipeline.of(pipe), heartbeat, on_turn
        # By denoiser, because pipelines made with from_pipe share it.
        self._lock = _LOCKS.setdefault(unwrapped(self.pipeline.denoiser), threading.RLock())

    @property
    def starts_from_noise(self) -> bool:
        return "text-to-image" in self.pipeline.task

    @property
    def reads_attention(self) -> bool:
        return bool(finest_cross_attention(self.pipeline.denoiser)[1])

    @property
    def attenuates(self) -> bool:
        """Hooks never fire in a compiled graph, nor on projections that were fused."""
        layers = early_cross_attention(unet := self.pipeline.denoiser)
        return bool(layers) and not (is_compiled(unet) or any(x.fused_projections for x in layers))

    @property
    def pads_with_end(self) -> bool:
        tokenizer = tokens.tokenizer_of(self.pipeline.stock)
        single = self.reads_attention and list(self.pipeline.text_encoders) == ["text_encoder"]
        return bool(single and tokenizer.pad_token_id == tokenizer.eos_token_id)

    @property
    def tokens_follow_words(self) -> bool:
        """Whether a conditioning's tokens are CLIP's, in place, with no template around them."""
        family, tokenizer = self.pipeline.family, tokens.tokenizer_of(self.pipeline.stock)
        return "CLIP" in type(tokenizer).__name__ and family.clip_tokens

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock:
            self._on_turn()
            yield

    def _take_turn_again(self) -> None:
        self._lock.acquire()
        self._on_turn()

    @contextmanager
    def holding(self) -> Iterator[None]:
        """LoRA scaling and offloading change the shared modules, so calls take turns."""
        with self._turn(), lora_scales_restored(self.pipeline.stock), torch.no_grad():
            try:
                yield
            except BaseException:
                self.pipeline.stock.maybe_free_model_hooks()
                raise
            # It may have run since the stock call put it away.
            self.pipeline.offload_denoiser()

    @contextmanager
    def idle(self, request: Request) -> Iterator[None]:
        """Let other calls use the pipeline meanwhile, unless they would draw this call's noise."""
        if request.arguments.get("generator"):
            self._lock.release()
            resume: Callable[[], None] = self._take_turn_again
        else:
            resume = self.pipeline.snapshot()
        try:
            yield
        finally:
            resume()

    def request(self, arguments: Mapping[str, Any], masks: bool = False) -> Request:
        return open_request(self.pipeline, self.pipeline.bind((), arguments), masks, self._exact)

    def reseeded(self, request: Request, seeds: Mapping[int, int]) -> Request:
        return self.request(self._seeded(request, seeds), bool(_ours(request).wording.ends))

    def _seeded(self, request: Request, seeds: Mapping[int, int]) -> dict[str, Any]:
        arguments = {name: x for name, x in request.arguments.items() if name != "latents"}
        return self.pipeline.seeded(arguments, [seeds.get(x, 0) for x in range(len(request.first))])

    def rehearsal(self, request: Request, guidance: Guidance) -> Request:
        return rehearsal_of(self.pipeline, _ours(request), guidance)

    def encode(self, request: Request, texts: Mapping[str, str]) -> Conditioning:
        return self.encode_each(request, [texts])[0]

    def encode_each(
        self, request: Request, texts: Sequence[Mapping[str, str]]
    ) -> list[Conditioning]:
        request = _ours(request)
        return request.encoder.encode(texts, request.wording.layout.prompt_first)

    def encode_unpadded(self, text: str) -> Conditioning:
        self.pipeline.offload_denoiser()
        return tokens.encode_unpadded(self.pipeline.stock, text)

    def vocabulary(self) -> list[str]:
        return tokens.vocabulary(self.pipeline.stock)

    def pictures(self, request: Request, outputs: Sequence[Output]) -> Sequence[Image | None]:
        """As PIL, whatever `output_type` made of them."""
        from diffusers.image_processor import VaeImageProcessor as Processor

        if request.arguments.get("output_type") == "latent":
            latents = [x.latent for x in outputs if x.latent is not None]
            return (latents and self.decode(request, torch.cat(latents))) or [None] * len(outputs)
        images = [output.image for output in outputs]
        if isinstance(images[0], torch.Tensor):
            images = Processor.pt_to_numpy(torch.stack(images))
        if not isinstance(images[0], Image):
            images = Processor.numpy_to_pil(np.stack(images))
        return [image.convert("RGB") for image in images]

    def restore(
        self, request: Request, rows: Sequence[Restoring], level: float, off: Collection[str]
    ) -> Tensor:
        self._heartbeat()
        return restored(self.pipeline, _ours(request), rows, level, off)

    def decode(self, request: Request, latents: Tensor) -> list[Image]:
        codec = self._codec(request)
        return (codec and codec.decode(latents)) or []

    def latents_of(self, request: Request, paths: Sequence[str], like: Tensor) -> Tensor | None:
        if (codec := self._codec(request)) is None:
            return None
        pictures = []
        for path in paths:
            # The index outlives a file that has been removed.
            with suppress(UnreadableImage):
                pictures.append(read_fitted(Path(path), codec.size))
        return codec.encode(pictures, like) if pictures else None

    def _codec(self, request: Request) -> Codec | None:
        return Codec.of(self.pipeline, (request.conditions.width, request.conditions.height))

    def run(
        self, request: Request, plans: Mapping[int, Plan], on_frame: OnFrame
    ) -> Mapping[int, Output]:
        request = _ours(request)
        arguments = dict(request.arguments)
        resume = self.pipeline.snapshot(arguments.get("generator"))
        # A call has one set of weights, and either the user's generators or ours. The rest wait.
        lead = min(plans.values(), key=lambda plan: plan.seed is not None)
        kind = lead.seed is None, lead.strengths
        plans = {i: x for i, x in plans.items() if (x.seed is None, x.strengths) == kind}
        if lead.seed is None:
            request.rewind()
        else:
            arguments = self._seeded(request, {at: x.seed or 0 for at, x in plans.items()})
        try:
            return self._run(request, arguments, plans, on_frame)
        finally:
            if request.preserve_rng:
                resume()

    def _run(
        self,
        request: DiffusersRequest,
        arguments: Mapping[str, Any],
        plans: Mapping[int, Plan],
        on_frame: OnFrame,
    ) -> dict[int, Output]:
        timesteps = request.first[0].timesteps
        traces: dict[int, list[Step]] = {image: [] for image in plans}
        rows, guidance = Rows(request.wording, plans, []), request.guidance
        ends: dict[int, tuple[Tensor | None, list[Conditioning]]] = {}
        # Not for the whole run, since other calls use the model while a remedy waits.
        strengths, encoding = next(iter(plans.values())).strengths, ExitStack()
        as_planned = partial(weakened, [self.pipeline.denoiser], strengths)

        def on_call(call: Call, seen: Seen) -> Any:
            nonlocal guidance
            encoding.close()
            rows.calls.append(call)
            if seen.guidance_scale is not None:
                guidance = guidance._replace(scale=float(seen.guidance_scale))
            for image, trace in traces.items() if len(rows.calls) == 1 else ():
                if len(trace) == len(timesteps):
                    raise UnsupportedError("The pipeline takes more steps than its schedule has.")
                rows.frame(image, request.first[image], trace, timesteps)
            with as_planned():
                return rows.answer(call)

        def on_step(prediction: Tensor, latents: Tensor) -> Tensor:
            nonlocal rows, traces
            self._heartbeat()
            with as_planned():
                frames = self._finished(request, rows, guidance)
            prediction = steered(request.noising, frames, plans, prediction, latents)
            for image, frame in frames.items():
                swapped = [rows.branches[True].conditioning(image)] if frame.reprompted else []
                ends[image] = frame.x0, [frame.used, *swapped]
            traces = {image: frames[image].trace for image in on_frame(frames)}
            # The frames and the rows refer to each other.
            frames.clear()
            rows = Rows(request.wording, plans, [])
            if not traces:
                raise Stop
            return prediction

        moves = {
            image: (request.first[image].latent, plan.latent)
            for image, plan in plans.items()
            if plan.latent is not None
        }
        with encoding:
            encoding.enter_context(weakened(self.pipeline.text_encoders.values(), strengths))
            output = run_stock(self.pipeline, arguments, on_call, on_step, moves)
        if output is None:
            return {}
        flags = getattr(output, "nsfw_content_detected", None)
        has_flags = hasattr(output, "nsfw_content_detected")
        images = output.images if hasattr(output, "images") else output[0]
        decoded, outputs = arguments.get("output_type") != "latent", {}
        for image, trace in traces.items():
            nsfw, black = flags and bool(flags[image]), decoded and _is_black(images[image])
            outputs[image] = Output(trace, images[image], nsfw, has_flags, black, *ends[image])
        return outputs

    def _finished(self, request: Request, rows: Rows, guidance: Guidance) -> dict[int, Frame]:
        """The step's frames, now that it is known whether it has a negative branch."""
        if True not in rows.branches:
            raise UnsupportedError("A step never gave the denoiser the prompt.")
        guided = False in rows.branches
        scale = guidance.true_scale if guidance.true_scale > 1 else guidance.scale
        for image, frame in rows.frames.items():
            frame.guidance = guidance if guided or not request.guided else None
            if request.arguments.get("callback_on_step_end") and frame.used is frame.prompt:
                now = rows.branches[True].conditioning(image).tokens
                frame.reprompted = not torch.equal(now, frame.prompt.tokens)
            if guided and rows.plans[image].traced:
                frame.measure()
            weight = frame.step.weight * guided
            push = (scale + self.pipeline.family.scale_offset - 1) * weight
            frame.step = replace(frame.step, weight=weight, scale=1 + push)
            if frame.is_last:
                finite(frame.predict(frame.used).float().abs().max().item())
        for image, mask in rows.masks.items():
            request.first[image].mask = mask
        return rows.frames
