"""Subclasses of stock pipelines, and denoisers that prss has no row for."""

from types import SimpleNamespace

import diffusers
import oracle
import pytest
import torch
from families import family
from test_families import with_a_better_candidate
from tiny import ALWAYS, NEVER, OTHER, PROMPT, counted_rows, guard, relative_error, rng

import prss
from prss.extend import Family, register_family

SHORT = {"num_inference_steps": 4, "output_type": "latent"}


def subclassed(kind, pipe):
    made = kind(**pipe.components)
    made.set_progress_bar_config(disable=True)
    return made


class Styled(diffusers.StableDiffusionPipeline):
    def __call__(self, prompt, *args, **kwargs):
        try:
            return super().__call__(prompt + kwargs.pop("style", ""), *args, **kwargs)
        except Exception:
            pytest.fail("the guard's own signal reached the subclass's error handling")


class NegativeFirst(diffusers.StableDiffusionPipeline):
    """Saves memory with a call for each branch, in the order that no stock pipeline uses."""

    @torch.no_grad()
    def __call__(self, prompt, num_inference_steps, generator, output_type, guidance_scale=7.5):
        p, u = self.encode_prompt(prompt, "cpu", 1, True)
        self.scheduler.set_timesteps(num_inference_steps)
        latents = torch.randn(1, 4, 16, 16, generator=generator)
        for t in self.scheduler.timesteps:
            by_u, by_p = (self.unet(latents, t, text).sample for text in (u, p))
            latents = self.scheduler.step(by_u + guidance_scale * (by_p - by_u), t, latents)[0]
        return SimpleNamespace(images=latents)


@pytest.mark.parametrize(("kind", "own"), [(Styled, {"style": ""}), (NegativeFirst, {})])
def test_a_subclass_with_its_own_call(pipe, kind, own):
    ours, arguments = subclassed(kind, pipe), SHORT | own
    unflagged = guard(ours, NEVER)(PROMPT, generator=rng(), **arguments)
    assert torch.equal(unflagged.images, ours(PROMPT, generator=rng(), **arguments).images)
    flagged = guard(ours)(PROMPT, generator=rng(), **arguments)
    expected, _ = oracle.prss_loop(pipe, PROMPT, OTHER, ALWAYS, 4, rng())
    assert relative_error(flagged.images, expected) < 1e-4
    with pytest.raises(prss.InputError, match="stile"):
        guard(ours)(PROMPT, stile="", **arguments)


def test_a_subclass_of_a_denoiser_has_its_row():
    pipe, arguments = family("flux")
    pipe.transformer.__class__ = type("Tuned", (diffusers.FluxTransformer2DModel,), {})
    assert guard(pipe, NEVER)(PROMPT, **arguments).reports[0].status == "clean"


def _twice(self, prompt, **kwargs):
    diffusers.StableDiffusionPipeline.__call__(self, prompt, **kwargs)
    return diffusers.StableDiffusionPipeline.__call__(self, prompt, **kwargs)


def _deaf(self, prompt, **kwargs):
    return diffusers.StableDiffusionPipeline.__call__(self, "always this", **kwargs)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda self, prompt, **kwargs: None, "never called its denoiser"),
        (_twice, "more steps than its schedule"),
        (_deaf, "doesn't reach the denoiser"),
    ],
)
def test_a_call_that_cannot_be_followed_is_refused(pipe, call, cause):
    kind = type("Odd", (diffusers.StableDiffusionPipeline,), {"__call__": call})
    with pytest.raises(prss.UnsupportedError, match=cause):
        guard(subclassed(kind, pipe), NEVER)(PROMPT, **SHORT)


def test_a_third_branch_is_refused_before_any_work(pipe):
    parts = pipe.components | {"requires_safety_checker": False}
    parts["unet"] = diffusers.UNet2DConditionModel.from_config(pipe.unet.config, in_channels=8)
    edit = diffusers.StableDiffusionInstructPix2PixPipeline(**parts)
    with counted_rows(edit) as rows, pytest.raises(prss.UnsupportedError, match="3 rows for 1"):
        guard(edit)(PROMPT, image=torch.zeros(1, 3, 16, 16), **SHORT)
    assert rows == []


class Mixer(diffusers.ModelMixin, diffusers.ConfigMixin):
    config_name = "config.json"

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.mix = torch.nn.Linear(16, 4)

    def forward(self, noisy, level, words):
        return noisy * torch.tanh(self.mix(words.mean(1)) + level / 1000)[..., None, None]


class MixerPipeline(diffusers.DiffusionPipeline):
    def __init__(self, tokenizer, text_encoder, mixer, scheduler):
        self.register_modules(
            tokenizer=tokenizer, text_encoder=text_encoder, mixer=mixer, scheduler=scheduler
        )

    @torch.no_grad()
    def __call__(self, prompt, generator=None, num_inference_steps=3):
        words = self.text_encoder(self.tokenizer(prompt, return_tensors="pt").input_ids)[0]
        self.scheduler.set_timesteps(num_inference_steps)
        latents = torch.randn(1, 4, 8, 8, generator=generator)
        for t in self.scheduler.timesteps:
            latents = self.scheduler.step(self.mixer(latents, t, words), t, latents)[0]
        return diffusers.ImagePipelineOutput(latents)


def test_an_unknown_denoiser_says_how_to_add_its_row_and_then_works(pipe):
    ours = MixerPipeline(pipe.tokenizer, pipe.text_encoder, Mixer(), pipe.scheduler)
    with pytest.raises(prss.UnsupportedError, match=r"MixerPipeline.*register_family\(.*Family\("):
        guard(ours)
    register_family(Mixer, Family("Mixer", latent="noisy", timestep="level", tokens="words"))

    assert torch.equal(guard(ours, NEVER)(PROMPT, rng()).images, ours(PROMPT, rng()).images)
    prompt, substitute, flagged = with_a_better_candidate(ours, {})
    assert torch.allclose(flagged.images, ours(substitute, rng()).images)
    assert not torch.allclose(flagged.images, ours(prompt, rng()).images)
    with pytest.raises(prss.InputError, match="already"):
        register_family("Mixer", Family("Other"))


def test_a_wrong_row_names_the_arguments_that_there_are(pipe):
    register_family(Mixer, Family("Mixer", latent="noisy", timestep="level"))
    ours = MixerPipeline(pipe.tokenizer, pipe.text_encoder, Mixer(), pipe.scheduler)
    with pytest.raises(prss.UnsupportedError, match=r"'encoder_hidden.*noisy, level, words"):
        guard(ours)(PROMPT)
