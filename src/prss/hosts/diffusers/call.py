"""One call of a pipeline: its arguments, checked, and its text encoders."""

import copy
import inspect
import re
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from ...core.conditions import Conditions
from ...core.errors import UnsupportedError
from ...io.prompts import check_prompt
from ...method.probe import Conditioning
from .batch import Batch
from .families import SD, identify
from .identity import active_loras, weight_sample
from .view import run_stock

_LOCKS: "weakref.WeakKeyDictionary[Any, threading.RLock]" = weakref.WeakKeyDictionary()
_LACKS = {
    "mask": "a UNet's cross-attention",
    "padding": "an SD 1.x tokenizer, which pads with its end-of-text token",
    "noise": "a text-to-image pipeline",
}


def check_needs(pipe: Any, needs: frozenset[str], what: str) -> None:
    """Refuse a method or signal that this pipeline can't serve."""
    family, task = identify(pipe)
    offers = set(family.offers)
    if "text-to-image" in task:
        offers.add("noise")
    if "padding" in offers and pipe.tokenizer.pad_token_id != pipe.tokenizer.eos_token_id:
        offers.remove("padding")
    for need in needs & _LACKS.keys() - offers:
        raise UnsupportedError(f"{what} needs {_LACKS[need]}, which {type(pipe).__name__} lacks.")


def is_sd1(pipe: Any) -> bool:
    if identify(pipe)[0] is not SD:
        return False
    epsilon = pipe.scheduler.config.get("prediction_type", "epsilon") == "epsilon"
    return bool(epsilon and pipe.unet.config.cross_attention_dim == 768)


def model_name(pipe: Any) -> str:
    return str(pipe.name_or_path or "an unnamed model")


def scheduler_settings(pipe: Any) -> dict[str, Any]:
    public = {k: v for k, v in pipe.scheduler.config.items() if not k.startswith("_")}
    return {"name": type(pipe.scheduler).__name__, **public}


def silent(pipe: Any) -> Any:
    """The same pipeline without its progress bar, leaving the user's own as it is."""
    identify(pipe)
    quiet = copy.copy(pipe)
    vars(quiet).update(
        _progress_bar_config={"disable": True}, maybe_free_model_hooks=pipe.maybe_free_model_hooks
    )
    return quiet


class Call:
    """Everything that is done to the pipeline must be done while holding `lock`."""

    def __init__(self, pipe: Any, *args: Any, **kwargs: Any) -> None:
        self.pipe = pipe
        self.family, self.task = identify(pipe)
        self.denoiser = getattr(pipe, self.family.denoiser)
        # By denoiser, because pipelines made with from_pipe share it.
        module = getattr(self.denoiser, "_orig_mod", self.denoiser)
        self.lock = _LOCKS.setdefault(module, threading.RLock())
        self._signature = inspect.signature(pipe.__call__)
        self.arguments = {**self._signature.bind_partial(*args).arguments, **kwargs}
        self._check_guidance()
        self.images = self._count_prompts() * (self.arguments.get("num_images_per_prompt") or 1)

    def setting(self, name: str) -> Any:
        """An argument as given, or the pipeline's default for it."""
        parameter = self._signature.parameters.get(name)
        return self.arguments.get(name, parameter.default if parameter else None)

    def _check_guidance(self) -> None:
        if not 1 < (scale := self.setting("guidance_scale")) < float("inf"):
            raise UnsupportedError(
                f"guidance_scale is {scale}. The guard measures classifier-free guidance, so it "
                "needs a finite scale above 1."
            )
        if self.denoiser.config.get("time_cond_proj_dim") is not None:
            raise UnsupportedError(
                "This model has its guidance distilled in (LCM): none to measure."
            )
        if getattr(self.denoiser, "is_cache_enabled", False):
            raise UnsupportedError("The denoiser's step cache would mix up prompts. Disable it.")
        for name in self.family.refuses:
            if self.arguments.get(name) is not None:
                raise UnsupportedError(f"A call with {name} can't be guarded.")

    def _count_prompts(self) -> int:
        prompt, embeds = self.arguments.get("prompt"), self.arguments.get("prompt_embeds")
        if prompt is None and embeds is not None:
            return len(embeds)
        prompts = prompt if isinstance(prompt, list) else [prompt or ""]
        for text in prompts or [""]:
            check_prompt(text)
        return len(prompts)

    def texts(self, image: int) -> dict[str, str]:
        """The image's prompt for each text encoder that was given one. Empty for embeddings."""
        index = image // (self.arguments.get("num_images_per_prompt") or 1)
        given = {name: self.arguments.get(name) for name in self.family.prompts}
        return {k: v if isinstance(v, str) else v[index] for k, v in given.items() if v}

    @cached_property
    def _negatives(self) -> list[str]:
        def given(value: Any) -> bool:
            if self.family.blank_is_empty and isinstance(value, str | list):
                return any(value)
            return value is not None

        names = [k for k in self.arguments if k.startswith("negative_") and "prompt" in k]
        return [name for name in names if given(self.arguments[name])]

    @property
    def has_negative(self) -> bool:
        return bool(self._negatives)

    @property
    def guidance(self) -> tuple[float, float]:
        """The guidance scale and rescale."""
        return float(self.setting("guidance_scale")), float(self.setting("guidance_rescale") or 0)

    def guided_as(self, scale: float, rescale: float) -> "Call":
        """The same call under other guidance, with no negative prompt."""
        arguments = {k: v for k, v in self.arguments.items() if k not in self._negatives}
        arguments["guidance_scale"] = scale
        if "guidance_rescale" in self._signature.parameters:
            arguments["guidance_rescale"] = rescale
        if (embeds := arguments.get("prompt_embeds")) is not None:
            # Stock can't encode an empty prompt that is as long as several windows.
            arguments["negative_prompt_embeds"] = self.empty.tokens.expand_as(embeds)
            if self.empty.pooled is not None:
                pooled = self.empty.pooled.expand(len(embeds), -1)
                arguments["negative_pooled_prompt_embeds"] = pooled
        call = Call(self.pipe, **arguments)
        call._negatives = []
        return call

    @property
    def device(self) -> torch.device:
        return torch.device(self.pipe._execution_device)

    @property
    def _lora_scale(self) -> float | None:
        scale: float | None = (self.arguments.get(self.family.attention_kwargs) or {}).get("scale")
        return scale

    def _encode(self, texts: dict[str, Any], guided: bool) -> Any:
        options = dict.fromkeys(self.family.prompts) | texts
        if "max_sequence_length" in self._signature.parameters:
            options["max_sequence_length"] = self.setting("max_sequence_length")
        # On a copy, because encode_prompt stores the LoRA scale on its pipeline.
        with torch.no_grad():
            return copy.copy(self.pipe).encode_prompt(
                **options,
                device=self.device,
                num_images_per_prompt=1,
                do_classifier_free_guidance=guided,
                lora_scale=self._lora_scale,
                clip_skip=self.arguments.get("clip_skip"),
            )

    def encode(self, texts: dict[str, str]) -> Conditioning:
        encoded = self._encode(texts, guided=False)
        return Conditioning(encoded[0], encoded[2] if self.family.pooled else None)

    def encode_each(self, prompts: Sequence[str]) -> list[Conditioning]:
        encoded = self._encode({"prompt": list(prompts)}, guided=False)
        pooled = encoded[2].split(1) if self.family.pooled else [None] * len(prompts)
        return list(map(Conditioning, encoded[0].split(1), pooled))

    @cached_property
    def empty(self) -> Conditioning:
        """What the negative branch would hold without a negative prompt."""
        encoded = self._encode({"prompt": ""}, guided=True)
        tokens = encoded[1]
        if (embeds := self.arguments.get("prompt_embeds")) is not None:
            # Long prompts arrive as several encoded windows, end to end.
            windows = -(-embeds.shape[1] // tokens.shape[1])
            tokens = tokens.repeat(1, windows, 1)[:, : embeds.shape[1]]
        return Conditioning(tokens, encoded[3] if self.family.pooled else None)

    def token_ids(self, text: str) -> list[int]:
        """Without padding, so the last is the first end-of-text token."""
        tokenizer = self.pipe.tokenizer or self.pipe.tokenizer_2
        text = self.pipe.maybe_convert_prompt(text, tokenizer)
        ids: list[int] = tokenizer(text, truncation=True).input_ids
        return ids[: ids.index(tokenizer.eos_token_id) + 1]

    def word_tokens(self, text: str) -> list[tuple[str, list[int]]]:
        """Each word as typed, with the positions of its tokens. Past the limit it has none."""
        spans = self.pipe.tokenizer(
            text, truncation=True, return_offsets_mapping=True
        ).offset_mapping
        return [
            (word[0], [at for at, (_, end) in enumerate(spans) if word.start() < end <= word.end()])
            for word in re.finditer(r"\S+", text)
        ]

    @torch.no_grad()
    def encode_unpadded(self, text: str) -> Conditioning:
        tokenizer, ids = self.pipe.tokenizer, self.token_ids(text)
        padding = [tokenizer.convert_tokens_to_ids("!")] * (tokenizer.model_max_length - len(ids))
        tokens = self.pipe.text_encoder(torch.tensor([ids + padding], device=self.device))[0]
        tokens[:, len(ids) - 1] = 0
        return Conditioning(tokens)

    @cached_property
    def vocabulary(self) -> list[str]:
        tokenizer = self.pipe.tokenizer or self.pipe.tokenizer_2
        ordinary = sorted(set(range(len(tokenizer))) - set(tokenizer.all_special_ids))
        words: list[str] = tokenizer.batch_decode([[token] for token in ordinary])
        return words

    def conditions(self, batch: Batch) -> Conditions:
        height, width = (side * self.pipe.vae_scale_factor for side in batch.latents.shape[-2:])
        return Conditions(
            model=model_name(self.pipe),
            weights=weight_sample(self.denoiser),
            task=self.task,
            width=width,
            height=height,
            first_timestep=float(batch.timestep),
            steps=self.setting("num_inference_steps"),
            loras=active_loras(self.pipe, 1.0 if self._lora_scale is None else self._lora_scale),
        )

    def run(
        self, denoise: Callable[[Batch], Tensor], moves: dict[int, tuple[Tensor, Tensor]]
    ) -> Any:
        return run_stock(self.pipe, self.family, self.arguments, self.images, denoise, moves)

    def pictures(self, images: Sequence[Any]) -> list[Image]:
        """Finished images as PIL, whatever `output_type` made of them."""
        processor = self.pipe.image_processor
        if isinstance(images[0], Image):
            return list(images)
        if isinstance(images[0], np.ndarray):
            return list(processor.numpy_to_pil(np.stack(images)))
        return list(processor.numpy_to_pil(processor.pt_to_numpy(torch.stack(list(images)))))
