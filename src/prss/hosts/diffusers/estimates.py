"""Predictions as finished latents: each step's own, and those of a picture that is noised again."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ...core.frame import Frame, Prompt
from ...core.plan import Plan
from .adapters import alone
from .noising import Noising, picture_part
from .pipeline import Pipeline
from .requests import DiffusersRequest, lora_scale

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


def restored(
    pipeline: Pipeline,
    request: DiffusersRequest,
    rows: Sequence[tuple[int, Tensor, Prompt, Tensor]],
    level: float,
    adapter: str | None,
) -> Tensor:
    """The first step's call is made again, with another latent and timestep."""
    noising = request.noising
    assert noising is not None
    images, clean, prompts, noises = zip(*rows, strict=True)
    signal, noise = noising.weights(timestep := noising.timestep_at(level))
    inputs = torch.cat([request.first[image].latent for image in images])
    noisy = picture_part(inputs, clean[0])
    assert noisy is not None
    noisy.copy_(signal * torch.cat(clean) + noise * torch.cat(noises))
    wanted, time = list(zip(images, prompts, strict=True)), timestep / request.first[0].timesteps[0]
    # No call is larger than one of the stock run's with guidance.
    size, predicted = 2 * len(request.first), []
    with alone(pipeline.denoiser, adapter, lora_scale(request.arguments)):
        for at in range(0, len(rows), size):
            predicted += request.rows.compute(wanted[at : at + size], inputs[at : at + size], time)
    prediction = picture_part(torch.cat(predicted), clean[0])
    assert prediction is not None
    # A model that counts upwards predicts the way towards the picture.
    return noising.x0(noisy, -prediction if pipeline.family.clean_time else prediction, timestep)
