"""Puts LoRA files on a pipeline. Every tensor is applied, or the file is refused."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ....core.conditions import Lora
from ....core.errors import UnsupportedError
from ..adapters import ADAPTED
from ..pipeline import Pipeline
from .changes import Misfit, adapters
from .embeddings import Embedding, embeddings_of
from .files import file_of, read_layers
from .layers import AdaptedLayer
from .names import Names

_KEPT = "_prss_loras"


def by_adapter(loras: Sequence[str]) -> dict[str, Lora]:
    """Each `--lora` under its name in the pipeline. Of a repeated one, the last counts."""
    distinct = {lora.name: lora for lora in map(Lora.parse, loras)}
    return {f"lora{number}": lora for number, lora in enumerate(distinct.values(), 1)}


def _base(layer: nn.Module) -> nn.Module:
    return layer.base_layer if isinstance(layer, AdaptedLayer) else layer


class LoadedLoras:
    """Those of one denoiser and its text encoders, whichever views of the pipeline share them."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._layers: dict[tuple[nn.Module, str], AdaptedLayer] = {}
        self._pipeline = pipeline
        self._embeddings: dict[str, list[Embedding]] = {}
        self._in_use: list[Embedding] = []

    @classmethod
    def of(cls, pipe: Any) -> "LoadedLoras":
        pipeline = Pipeline.of(pipe)
        kept: LoadedLoras = vars(pipeline.denoiser).setdefault(_KEPT, cls(pipeline))
        return kept

    def load(self, name: str, source: str) -> None:
        """It is off until it is activated. A file that is refused changes nothing."""
        pipeline, path = Pipeline.of(self._pipeline.stock), file_of(source)
        (layers, bundled), names = read_layers(path), Names(pipeline)
        targets = {layer: target for layer in layers if (target := names.target(layer))}
        if absent := [layer for layer in layers if layer not in targets]:
            raise UnsupportedError(
                f"{source} is not for this {pipeline.family.name} model, or not wholly: "
                f"{len(absent)} of its {len(layers)} layers are not in it, such as {absent[0]}."
            )
        made: dict[tuple[Any, str], tuple[nn.Module, nn.Module, float]] = {}
        for layer, target in targets.items():
            bases = [_base(target.model.get_submodule(x)) for x in target.paths]
            try:
                own = list(adapters(layers[layer], bases, target.swapped))
                if any((target.model, x) in made for x in target.paths):
                    raise Misfit("is there under another name too")
            except Misfit as cause:
                raise UnsupportedError(f"Can't load {source}: its layer {layer} {cause}.") from None
            made |= {(target.model, x): each for x, each in zip(target.paths, own, strict=True)}
        self._embeddings[name] = embeddings_of(pipeline, path, bundled)
        dtypes = {model: model.dtype for model in {model for model, _ in made}}
        for (model, where), (first, second, scale) in made.items():
            if (model, where) not in self._layers:
                self._layers[model, where] = AdaptedLayer(model.get_submodule(where))
                model.set_submodule(where, self._layers[model, where])
                vars(model)[ADAPTED] = True
            adapted = self._layers[model, where]
            # T5 keeps some layers in fp32, since their sums overflow in fp16.
            dtype = torch.float32 if adapted.weight.dtype == torch.float32 else dtypes[model]
            placed = (x.to(pipeline.device, dtype).eval() for x in (first, second))
            adapted.add(name, next(placed), next(placed), scale)

    def activate(self, strengths: Mapping[str, float]) -> None:
        """These, and no others."""
        for layer in self._layers.values():
            layer.activate(strengths)
        wanted = [x for name in strengths for x in self._embeddings[name]]
        if list(map(id, wanted)) != list(map(id, self._in_use)):
            while self._in_use:
                self._in_use.pop().remove_from(self._pipeline.stock)
            for embedding in wanted:
                embedding.add_to(self._pipeline.stock)
                self._in_use.append(embedding)

    def unload(self, name: str) -> None:
        """It must not be active."""
        del self._embeddings[name]
        for (model, where), layer in list(self._layers.items()):
            layer.remove(name)
            if not layer.scaling:
                model.set_submodule(where, self._layers.pop((model, where)).base_layer)

    def replace(self, loras: Sequence[str]) -> None:
        self.activate({})
        for name in list(self._embeddings):
            self.unload(name)
        for name, lora in (named := by_adapter(loras)).items():
            self.load(name, lora.name)
        self.activate({name: lora.scale for name, lora in named.items()})
