"""Eq. 15 and 16 as the paper prints them, sharing no code with prss."""

import copy
import inspect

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


def lockstep(pipe, prompt, substitute, thresholds, arguments, new_generator):
    """Any family's result, from stock calls alone.

    Each step's u, p and x are read off unmodified runs of the prompt and of its substitute, whose
    scheduler is fed the outputs that Eq. 15 gave for the steps before.
    """
    denoiser = pipe.unet if hasattr(pipe, "unet") else pipe.transformer
    outputs = []

    def replay(text):
        seen = []

        def force(module, args, result):
            seen.append(result[0])
            if len(seen) <= len(outputs):
                return (outputs[len(seen) - 1].repeat(2, 1, 1, 1),)

        hook = denoiser.register_forward_hook(force)
        try:
            return pipe(text, generator=new_generator(), **arguments).images, seen
        finally:
            hook.remove()

    while True:
        images, seen = replay(prompt)
        if len(outputs) == len(seen):
            return images
        u, p = seen[len(outputs)].chunk(2)
        x = replay(substitute)[1][len(outputs)][1:]
        ramp = thresholds.ramp_start, thresholds.ramp_end
        outputs.append(eq15(u, p, x, arguments["guidance_scale"], *ramp)[0])
