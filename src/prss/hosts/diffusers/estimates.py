"""Predictions as finished latents: each step's own, and those of a picture that is noised again."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...core.frame import Frame, Prompt
from ...core.host import Request, Restoring
from ...core.latents import flipped
from ...core.plan import Plan
from ...runtime.progress import batched
from .adapters import adapted_layers, adapters_of, weakened
from .calls import Call
from .noising import Noising, picture_part
from .pipeline import Pipeline
from .requests import DiffusersRequest

# Below this weight of noise, a change of x0 takes a prediction that samplers can't bear.
LEAST_NOISE_TO_STEER = 0.1


def steered(
    noising: Noising | None,
    frames: Mapping[int, Frame],
    plans: Mapping[int, Plan],
    prediction: Tensor,
    latents: Tensor,
) -> Tensor:
    """Gives each frame its x0, and returns the guided prediction as the plans steer it."""
    if any(plans[image].steer for image in frames):
        prediction = prediction.clone()
    for image, frame in frames.items():
        noisy = picture_part(frame.latent, latents)
        own = picture_part(prediction[image : image + 1], latents)
        if noising is None or noisy is None or own is None:
            continue
        frame.x0 = noising.x0(noisy, own, timestep := frame.step.timestep)
        if (steer := plans[image].steer) and noising.weights(timestep)[1] > LEAST_NOISE_TO_STEER:
            frame.x0 = steer(frame.x0)
            own.copy_(noising.prediction(noisy, frame.x0, timestep))
    return prediction


def _without(
    pipeline: Pipeline, request: DiffusersRequest, row: Restoring, off: Collection[str]
) -> Prompt:
    """The row's prompt, encoded with those LoRAs off. Embeddings that have no text stay."""
    if isinstance(prompt := row.prompt, str):
        texts: Mapping[str, str] = {"prompt": prompt}
    else:
        own = prompt is request.first[row.image].prompt
        texts = request.texts[row.image] if own else prompt.texts
    if not texts:
        return prompt
    if (key := (*texts.items(), frozenset(off))) not in request.reencoded:
        encoder, first = request.encoder, request.wording.layout.prompt_first
        with weakened(pipeline.text_encoders.values(), dict.fromkeys(off, 0)):
            encoded = encoder.encode([texts], first)[0] if prompt else encoder.empty(first)
        request.reencoded[key] = encoded
    return request.reencoded[key]


def _flipped_input(request: Request, row: Restoring) -> Tensor:
    """The first step's, whose masks and further pictures lie as the row's latent does."""
    whole, size = request.first[row.image].latent, request.conditions
    if whole.ndim != 3:
        return whole.flip(row.axes)
    parts = whole.split(tokens := row.latent.shape[1], 1)
    return torch.cat([flipped(x, row.axes, size) if x.shape[1] == tokens else x for x in parts], 1)


def _flipped_hints(call: Call, axes: tuple[int, ...]) -> Call:
    if not (control := call.control) or not axes:
        return call
    hints = tree_map_only(Tensor, lambda x: x.flip(axes), control.arguments["controlnet_cond"])
    control = replace(control, arguments=control.arguments | {"controlnet_cond": hints})
    return replace(call, control=control)


def restored(
    pipeline: Pipeline,
    request: DiffusersRequest,
    rows: Sequence[Restoring],
    level: float,
    off: Collection[str],
) -> Tensor:
    """The first step's call is made again, with another latent and timestep."""
    noising, like = request.noising, rows[0].latent
    assert noising is not None
    signal, noise = noising.weights(timestep := noising.timestep_at(level))
    inputs = torch.cat([_flipped_input(request, row) for row in rows])
    noisy = picture_part(inputs, like)
    assert noisy is not None
    noisy.copy_(torch.cat([signal * row.latent + noise * row.noise for row in rows]))
    in_text = set(off) & set(adapters_of(adapted_layers(*pipeline.text_encoders.values())))
    wanted = [
        (row.image, _without(pipeline, request, row, in_text) if in_text else row.prompt)
        for row in rows
    ]
    time, predicted = timestep / request.first[0].timesteps[0], []
    with weakened([pipeline.denoiser], dict.fromkeys(off, 0)):
        for axes, run in groupby(range(len(rows)), lambda at: rows[at].axes):
            first = replace(
                request.rows, calls=[_flipped_hints(x, axes) for x in request.rows.calls]
            )
            # No call is larger than one of the stock run's with guidance.
            for part in batched(run, 2 * len(request.first)):
                predicted += first.compute([wanted[at] for at in part], inputs[part], time)
    prediction = picture_part(torch.cat(predicted), like)
    assert prediction is not None
    # A model that counts upwards predicts the way towards the picture.
    return noising.x0(noisy, -prediction if pipeline.family.clean_time else prediction, timestep)
