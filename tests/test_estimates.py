"""Finished latents, restorations and decoding, against the schedulers and the stock pipelines."""

from functools import partial
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from families import FAMILIES, UNGUIDED, family
from peft import LoraConfig
from test_stock_features import add_lora
from tiny import PROMPT, relative_error, rng

from prss.core.host import Restoring
from prss.core.latents import MIRRORED, UPSIDE_DOWN, flipped
from prss.core.plan import STOCK, Plan
from prss.hosts.diffusers.adapters import weakened
from prss.hosts.diffusers.host import DiffusersHost
from prss.hosts.diffusers.noising import Noising

KINDS = ["epsilon", "v_prediction", "sample"]


@pytest.mark.parametrize("predicts", KINDS)
@pytest.mark.parametrize("timestep", [20, 500, 980])
def test_the_mix_and_x0_are_the_schedulers(predicts, timestep):
    scheduler = diffusers.DDIMScheduler(prediction_type=predicts, clip_sample=False)
    scheduler.set_timesteps(50)
    noising, (clean, noise, said) = Noising.of(scheduler), torch.randn(3, 1, 4, 2, generator=rng())
    signal, level = noising.weights(timestep)
    noisy = scheduler.add_noise(clean, noise, torch.tensor([timestep]))
    assert relative_error(signal * clean + level * noise, noisy) < 1e-5
    x0 = noising.x0(noisy, said, timestep)
    assert relative_error(x0, scheduler.step(said, timestep, noisy).pred_original_sample) < 1e-4
    assert relative_error(noising.prediction(noisy, x0, timestep), said) < 1e-3
    assert noising.timestep_at(level / (signal + level)) == timestep


def test_a_flow_models_noise_level_is_its_time():
    flows = diffusers.FlowMatchEulerDiscreteScheduler(shift=3)
    solver = diffusers.DPMSolverMultistepScheduler(prediction_type="flow_prediction")
    for noising in map(Noising.of, (flows, solver)):
        assert noising.timestep_at(0.7) == 700
        assert noising.weights(700) == pytest.approx((0.3, 0.7))
    assert Noising.of(diffusers.EDMEulerScheduler()) is None


def run(pipe, arguments, plan=STOCK):
    """The host, the request, each step's frame, and the output."""
    host, frames = DiffusersHost(pipe), []
    prompt = {"prompt": PROMPT} if host.pipeline.takes_prompt else {}
    with host.holding():
        request = host.request(prompt | {"generator": rng()} | arguments)
        made = host.run(request, {0: plan}, lambda seen: frames.append(seen[0]) or seen)
    return host, request, frames, made[0]


# The first is preconditioned, and the others put the user's picture back after each step.
NO_X0 = ["sana-sprint"]
DRAWN = [name for name in FAMILIES if name not in NO_X0 and "inpaint" not in name]


@pytest.mark.sampled
@pytest.mark.parametrize("name", DRAWN)
def test_the_last_x0_is_the_stock_picture(name):
    pipe, arguments = family(name)
    if isinstance(pipe.scheduler, diffusers.DDIMScheduler | diffusers.DDPMScheduler):
        exact = {"set_alpha_to_one": True} if "set_alpha_to_one" in pipe.scheduler.config else {}
        pipe.scheduler = pipe.scheduler.from_config(
            pipe.scheduler.config, clip_sample=False, **exact
        )
    host, request, _, output = run(pipe, arguments | {"output_type": "pil"})
    with host.holding():
        decoded = host.decode(request, output.latent)
        if name.startswith(("flux2", "klein", "qwen", "sana")):
            assert decoded == []
            return
    difference = np.asarray(decoded[0], float) - np.asarray(output.image, float)
    assert np.abs(difference).mean() < 1.5


@pytest.mark.parametrize("name", ["sd1", "sd3", "flux", "z-image", "ddpm"])
def test_a_reference_is_encoded_as_img2img_would(name, tmp_path):
    pipe, arguments = family(name)
    host, request, _, output = run(pipe, arguments | {"output_type": "pil"})
    output.image.save(path := tmp_path / "picture.png")
    with host.holding():
        latent = host.latents_of(request, [str(path)], output.latent)
        expected = diffusers.image_processor.VaeImageProcessor(do_resize=False).preprocess(
            output.image
        )
        if name != "ddpm":
            expected = pipe.vae.decode(pipe.vae.encode(expected).latent_dist.mean).sample
        got = torch.from_numpy(np.asarray(host.decode(request, latent)[0], "float32"))
    assert (got.permute(2, 0, 1) / 127.5 - 1 - expected[0].clamp(-1, 1)).abs().max() < 0.01


@pytest.mark.sampled
@pytest.mark.parametrize(
    "name",
    [x for x in UNGUIDED if x not in NO_X0]
    + ["lumina", "pixart", "sana", "sd3", "sd-inpaint-9", "sd-controlnet", "chroma"],
)
def test_a_restoration_is_what_a_step_at_that_noise_predicts(name):
    pipe, arguments = family(name)
    host, request, frames, _ = run(
        pipe, arguments | ({} if name in UNGUIDED else {"guidance_scale": 1})
    )
    frame = frames[-2]
    signal, noise = request.noising.weights(frame.step.timestep)
    noisy = frame.latent[:, :, 0] if frame.latent.ndim == 5 else frame.latent
    noisy = noisy[(slice(None), *map(slice, frame.x0.shape[1:]))]
    row = Restoring(0, noisy / signal, frame.prompt, torch.zeros_like(noisy))
    with host.holding():
        restored = host.restore(request, [row], noise / (signal + noise), ())
    assert relative_error(restored, frame.x0) < 0.02


@pytest.mark.parametrize("name", ["sd1", "turbo", "flux", "z-image", "pixart", "ddim"])
def test_steering_decides_where_a_run_ends(name):
    pipe, arguments = family(name)
    if hasattr(pipe.scheduler, "alphas_cumprod"):
        settings = {"clip_sample": False, "timestep_spacing": "trailing", "set_alpha_to_one": True}
        pipe.scheduler = diffusers.DDIMScheduler.from_config(pipe.scheduler.config, **settings)
    steer = Plan("flat", steer=lambda x0: torch.full_like(x0, 0.5))
    output = run(pipe, arguments | {"output_type": "np" if name == "ddim" else "latent"}, steer)[3]
    assert torch.as_tensor(output.image).mean().item() == pytest.approx(
        0.75 if name == "ddim" else 0.5, abs=0.02
    )
    assert torch.as_tensor(output.image).std() < 0.02


def test_a_weaker_lora_is_the_stock_call_at_that_strength_and_is_put_back(pipe):
    add_lora(pipe)
    (name,) = pipe.unet.active_adapters()
    arguments = {"num_inference_steps": 3, "output_type": "latent"}

    def stock(scale):
        return pipe(PROMPT, generator=rng(), cross_attention_kwargs={"scale": scale}, **arguments)

    whole, scaled = stock(1).images, arguments | {"cross_attention_kwargs": {"scale": 0.5}}
    weaker = run(pipe, scaled, Plan("weaker", strengths={name: 0.6}))[3].image
    assert (
        relative_error(weaker, stock(0.3).images[0])
        < 1e-4
        < relative_error(weaker, stock(0.5).images[0])
    )
    assert torch.equal(stock(1).images, whole)


@pytest.mark.parametrize("strength", [1, -0.4])
def test_a_restoration_has_each_lora_as_it_is_set_or_off_in_the_text_encoder_too(pipe, strength):
    clean, noise = torch.randn(2, 1, 4, 16, 16, generator=rng())

    def restored(*off):
        with (host := DiffusersHost(pipe)).holding():
            request = host.request({"prompt": PROMPT})
            row = Restoring(0, clean, request.first[0].prompt, noise)
            return host.restore(request, [row], 0.5, off)

    def add(name):
        for part, layer in ((pipe.unet, "to_v"), (pipe.text_encoder, "v_proj")):
            config = LoraConfig(r=2, target_modules=[layer], init_lora_weights=False)
            part.add_adapter(config, name)

    base = restored()
    add("a")
    pipe.set_adapters(["a"], [strength])
    one = restored()
    add("b")
    pipe.set_adapters(["a", "b"], [strength, 1])
    assert relative_error(restored("a", "b"), base) < 1e-5 < relative_error(one, base)
    assert relative_error(restored("b"), one) < 1e-5 < relative_error(restored(), one)


@pytest.mark.parametrize("axes", [UPSIDE_DOWN, MIRRORED])
def test_a_packed_latent_is_flipped_as_its_picture_is(axes):
    latent, size = torch.randn(1, 4, 6, 10, generator=rng()), SimpleNamespace(width=80, height=48)
    packed = partial(
        diffusers.FluxPipeline._pack_latents,
        batch_size=1,
        num_channels_latents=4,
        height=6,
        width=10,
    )
    assert torch.equal(flipped(packed(latent), axes, size), packed(latent.flip(axes)))


def test_between_its_steps_a_run_leaves_the_lora_as_other_calls_need_it(pipe):
    add_lora(pipe)
    (name,), host, seen = pipe.unet.active_adapters(), DiffusersHost(pipe), []
    layer = next(each for each in pipe.unet.modules() if hasattr(each, "lora_B"))
    usual, plans = layer.scaling[name], {0: Plan("weaker", strengths={name: 0.5})}
    with host.holding():
        request = host.request({"prompt": PROMPT, "num_inference_steps": 2})
        host.run(request, plans, lambda frames: seen.append(layer.scaling[name]) or frames)
    assert seen == [usual] * 2


def test_dora_is_off_when_no_adapter_is_asked_for(pipe):
    inputs = (
        torch.randn(1, 4, 16, 16, generator=rng()),
        5,
        pipe.encode_prompt("a", "cpu", 1, False)[0],
    )
    base = pipe.unet(*inputs).sample
    pipe.unet.add_adapter(LoraConfig(r=2, target_modules=["to_v"], use_dora=True))
    for name, weight in pipe.unet.named_parameters():
        weight.data *= 2 if "magnitude" in name else 1
    with weakened([pipe.unet], {"default": 0}):
        assert torch.equal(pipe.unet(*inputs).sample, base)
    assert not torch.equal(pipe.unet(*inputs).sample, base)
