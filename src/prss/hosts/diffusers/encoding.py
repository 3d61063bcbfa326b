"""Another prompt's conditioning, read off the stock call's first step.

`encode_prompt` is never called, since its signature differs in every family.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...core.errors import UnsupportedError
from ...core.plan import Conditioning
from .branches import Branch, Layout
from .pipeline import Pipeline
from .view import first_step

Texts = Mapping[str, str]

_BESIDE_THE_POINT = ("prompt", "negative_", "pooled_", "ip_adapter", "callback", "latents")
# Guidance scales at which every pipeline leaves the negative branch out, and makes it if it can.
_UNGUIDED, _GUIDED = 0.0, 2.0


@dataclass(frozen=True)
class Encoder:
    """Encodes under a call's own `arguments`, such as its LoRA scale. It has `prompts` prompts."""

    pipeline: Pipeline
    arguments: Mapping[str, Any]
    prompts: int

    def encode(self, texts: Sequence[Texts], prompt_first: bool) -> list[Conditioning]:
        if self._tied_to_pictures and len(texts) > 1:
            return [self.encode([each], prompt_first)[0] for each in texts]
        branch = self._branches(texts, _UNGUIDED)[0 if prompt_first else -1]
        return [replace(branch.conditioning(row), texts=each) for row, each in enumerate(texts)]

    def empty(self, prompt_first: bool) -> Conditioning:
        """What a negative branch holds by default. SDXL has zeros there, not "" encoded."""
        return self._branches([{"prompt": ""}], _GUIDED)[-1 if prompt_first else 0].conditioning(0)

    def prompt_comes_first(self, usually: bool) -> bool:
        """Seen from which branch changes with the prompt, for a `__call__` that we don't know."""
        one, other = (self._branches([{"prompt": text}], _GUIDED) for text in ("a", "the old sea"))
        changed = [
            not torch.equal(a.conditioning(0).tokens, b.conditioning(0).tokens)
            for a, b in zip(one, other, strict=True)
        ]
        if not any(changed):
            raise UnsupportedError("The prompt doesn't reach the denoiser's text argument.")
        return usually if all(changed) else changed[0]

    @property
    def _kept(self) -> dict[str, Any]:
        return {k: v for k, v in self.arguments.items() if not k.startswith(_BESIDE_THE_POINT)}

    @property
    def _tied_to_pictures(self) -> bool:
        """A batch of pictures fixes the number of prompts."""
        pictures = (v for k, v in self._kept.items() if "image" in k or "mask" in k)
        return any(isinstance(v, list | tuple) or getattr(v, "ndim", 0) > 2 for v in pictures)

    def _branches(self, texts: Sequence[Texts], scale: float) -> list[Branch]:
        pipeline, arguments = self.pipeline, self._kept
        if pipeline.is_stock and not pipeline.text_encoders:
            raise UnsupportedError(
                "The guard has to encode a prompt of its own, and the pipeline has no text encoder."
            )
        if self._tied_to_pictures:
            texts = [texts[0]] * self.prompts
        else:
            arguments.pop("num_images_per_prompt", None)
        for name in texts[0]:
            arguments[name] = [each[name] for each in texts] if len(texts) > 1 else texts[0][name]
        if pipeline.setting(arguments, "guidance_scale") is not None:
            arguments["guidance_scale"] = scale
        if "generator" in pipeline.parameters:
            arguments["generator"] = torch.Generator()
        restore = pipeline.snapshot()
        try:
            calls, _ = first_step(pipeline, arguments)
        finally:
            restore()
        layout = Layout(len(texts) * (arguments.get("num_images_per_prompt") or 1), True)
        return [branch for call in calls for branch in layout.branches(call)]
