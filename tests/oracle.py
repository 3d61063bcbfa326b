"""Eq. 15 and 16 as the paper prints them, sharing no code with prss."""

import copy
import functools
import inspect
from unittest import mock

import torch


def eq15(u, p, x, s, start, end, n=None):
    m = (x - u).float().norm().item()
    s_prime = 1 + (s - 1) * max(min(m, end) - start, 0) / (end - start)
    if n is not None:
        # The same push away from the prompt, on top of guidance against the negative prompt.
        return n + s * (x - n) - (s_prime - 1) * (p - n), m, s_prime
    return p + s_prime * (x - p) + (s - s_prime) * (x - u), m, s_prime


@torch.no_grad()
def plain_loop(pipe, prompt, steps, generator, combine, others=(), latents=None):
    """A Stable Diffusion loop. `combine(u, p, *others)` makes each step's prediction."""
    scheduler = copy.deepcopy(pipe.scheduler)
    scheduler.set_timesteps(steps)
    texts = [
        pipe.encode_prompt(text, "cpu", 1, False)[0] if isinstance(text, str) else text
        for text in ("", prompt, *others)
    ]
    if latents is None:
        side = pipe.unet.config.sample_size
        latents = torch.randn(1, 4, side, side, generator=generator)
    latents = latents * scheduler.init_noise_sigma
    noisy = "generator" in inspect.signature(scheduler.step).parameters
    for t in scheduler.timesteps:
        sample = scheduler.scale_model_input(latents, t)
        output = combine(*(pipe.unet(sample, t, text).sample for text in texts))
        latents = scheduler.step(output, t, latents, **{"generator": generator} if noisy else {})[0]
    return latents


def prss_loop(pipe, prompt, substitute, thresholds, steps, generator, s=7.5, negative=None):
    """The final latents, and (m, s') at each step."""
    trace = []

    def combine(u, p, x, n=None):
        output, *step = eq15(u, p, x, s, thresholds.ramp_start, thresholds.ramp_end, n)
        trace.append(step)
        return output

    others = [substitute] if negative is None else [substitute, negative]
    return plain_loop(pipe, prompt, steps, generator, combine, others), trace


def lockstep(pipe, prompt, substitute, thresholds, arguments, new_generator, s, unguided):
    """Any family's result, and m at each step, from what stock calls hand to their scheduler.

    With G for stock guidance, G(p) - p is (s - 1)(p - u), so Eq. 15 is G(x) - w (G(p) - p).
    `unguided` turns guidance off. Each call's scheduler is fed the outputs of the steps before.
    """
    outputs, magnitudes, stock_step = [], [], pipe.scheduler.step

    def replay(text, changes):
        seen = []

        @functools.wraps(stock_step)
        def step(output, *args, **kwargs):
            seen.append(output)
            return stock_step((outputs + seen[len(outputs) :])[len(seen) - 1], *args, **kwargs)

        with mock.patch.object(pipe.scheduler, "step", step):
            images = pipe(prompt=text, generator=new_generator(), **arguments | changes).images
        return images, [*seen, None][len(outputs)]

    while True:
        images, guided_p = replay(prompt, {})
        if guided_p is None:
            return images, magnitudes
        guided_x = replay(substitute, {})[1]
        p, x = (replay(text, unguided)[1] for text in (prompt, substitute))
        magnitudes.append((guided_x - x).norm().item() / (s - 1))
        start, end = thresholds.ramp_start, thresholds.ramp_end
        w = min(max((magnitudes[-1] - start) / (end - start), 0), 1)
        outputs.append(guided_x - w * (guided_p - p))
