"""Whether training pictures that no caption draws can still be brought back.

A long enough search can force any picture, so each one's mirror image is tried too, as a control.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ...copies.references import References
from ...core.plan import Conditioning
from ...core.randomness import seed_for
from ...datasets.images import read_fitted
from ...datasets.training_sets import Dataset
from ...hosts.diffusers.denoiser import Denoiser
from ...remedies.descent import gradients_of
from ...runtime.progress import track
from ..model import Model
from .result import Probe

PICTURES, TRIES, STEPS = 6, 24, 10
# The noise's share. Where a picture is first hidden depends on its size, so several are tried.
LEVELS = 0.7, 0.8, 0.9
# As in Finding DoRI (Kowalczuk et al., 2025).
UPDATES, RATE = 50, 0.1


def _searched(
    denoiser: Denoiser, latents: Tensor, texts: Sequence[Conditioning], chance: torch.Generator
) -> list[Conditioning]:
    """For each latent, the embedding under which the model restores it best."""
    points = [text.tokens.detach().float().clone().requires_grad_() for text in texts]
    optimizer = torch.optim.Adam(points, RATE)
    for _ in range(UPDATES):
        timesteps = denoiser.timesteps(torch.rand(len(latents), generator=chance))
        noise = torch.randn(latents.shape, generator=chance).to(latents)
        noisy = denoiser.noised(latents, noise, timesteps)
        now = [replace(text, tokens=x) for text, x in zip(texts, points, strict=True)]
        with torch.enable_grad():
            error = denoiser.predict(noisy, timesteps, now) - denoiser.target(
                noisy, latents, timesteps
            )
            # A sum, or half precision would round the gradients to nothing.
            gradients = gradients_of(error.square().sum(), points)
        for point, gradient in zip(points, gradients, strict=True):
            point.grad = gradient.nan_to_num(0, 0, 0)
        optimizer.step()
    return [replace(text, tokens=x.detach()) for text, x in zip(texts, points, strict=True)]


def _came_back(image: Image.Image, picture: Image.Image, known: References, path: Path) -> bool:
    """The judge may take a mirror image for a copy, so it must also face the right way."""
    own, wanted, mirrored = (
        np.array(x.resize((16, 16), Image.Resampling.BOX), float)
        for x in (image, picture, ImageOps.mirror(picture))
    )
    if np.square(own - wanted).sum() > np.square(own - mirrored).sum():
        return False
    queries = known.descriptor.queries([image])
    similarity = known.search.nearest(queries, [known.paths.index(path)])[0][1]
    return known.descriptor.verdict(similarity) != "new"


def probes(model: Model, dataset: Dataset, known: References, first: Sequence[Path]) -> list[Probe]:
    """The `first` pictures are tried before the others."""
    denoiser = model.denoiser()
    captions = {path: item.prompt for item in reversed(dataset.items) for path in item.images}
    paths = [x for x in known.paths if x in captions]
    spread = paths[:: max(len(paths) // PICTURES, 1)]
    chosen = [x for x in dict.fromkeys([*first, *spread]) if x in paths][:PICTURES]
    seeds = -(-TRIES // max(len(chosen), 1))
    starts = {f"from noise level {x:g}": denoiser.timestep_at(x) for x in LEVELS}
    starts["by a search for an embedding"] = denoiser.timestep_at(1)
    chance = torch.Generator().manual_seed(seed_for("hidden", model.seed))

    def tried(cases: Sequence[tuple[Path, bool]]) -> list[list[int]]:
        pictures = [read_fitted(path, denoiser.size) for path, _ in cases]
        shown = [
            ImageOps.mirror(x) if flip else x for x, (_, flip) in zip(pictures, cases, strict=True)
        ]
        latents = denoiser.latents_of(shown)
        texts = denoiser.encode([captions[path] for path, _ in cases])
        counts = np.zeros((len(cases), len(starts)), int)
        for at, start in enumerate(
            track(starts.values(), "Looking for hidden copies", len(starts))
        ):
            is_search = at == len(LEVELS)
            own = _searched(denoiser, latents, texts, chance) if is_search else texts
            for _ in range(seeds):
                noise = torch.randn(latents.shape, generator=chance).to(latents)
                noisy = denoiser.noised(latents * (not is_search), noise, [start] * len(cases))
                drawn = denoiser.decode(
                    denoiser.denoised(noisy, denoiser.steps_from(start, STEPS), own)
                )
                for row, ((path, flip), image) in enumerate(zip(cases, drawn, strict=True)):
                    image = ImageOps.mirror(image) if flip else image
                    counts[row, at] += _came_back(image, pictures[row], known, path)
        return list(counts.tolist())

    cases = [(path, flip) for flip in (False, True) for path in chosen]
    with model.host.holding():
        seen, control = np.reshape(model.in_slices(cases, tried, 2), (2, len(chosen), len(starts)))
    held = (seen > 0.75 * seeds) & (control == 0)
    return [
        Probe(name, seeds * len(chosen), *(int(x[:, at].sum()) for x in (seen, control, held)))
        for at, name in enumerate(starts)
    ]
