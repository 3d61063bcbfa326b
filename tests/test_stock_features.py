"""Everything that a stock call takes, and the state that it leaves."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import accelerate
import oracle
import pytest
import torch
from diffusers.callbacks import SDCFGCutoffCallback
from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker
from peft import LoraConfig
from tiny import ALWAYS, NEVER, PROMPT, guard, relative_error, rng
from transformers import CLIPConfig, CLIPImageProcessorPil

import prss
from prss.hosts.diffusers.loading import SCHEDULERS, use_scheduler

SHORT = {"num_inference_steps": 4, "output_type": "latent"}
LOW = "an oil painting of a coastal lighthouse at sundown"
both_ways = pytest.mark.parametrize("signal", ["magnitude", "masked"], ids=["in-place", "retry"])


def flagged(pipe, signal="magnitude", **arguments):
    result = guard(pipe, ALWAYS, [LOW], signal=signal)(PROMPT, generator=rng(), **SHORT | arguments)
    assert result.reports[0].prompt_used == LOW
    return result.images


def assert_stock_when_unflagged(pipe, prompt=PROMPT, **arguments):
    arguments = SHORT | arguments
    result = guard(pipe, NEVER)(prompt, generator=rng(), **arguments)
    assert torch.equal(result.images, pipe(prompt, generator=rng(), **arguments).images)


def offload_by_model(pipe):
    pipe.enable_model_cpu_offload(device="cpu")


def offload_by_layer(pipe):
    """What enable_sequential_cpu_offload does. It can't itself take the CPU as its device."""
    for module in (pipe.text_encoder, pipe.unet, pipe.vae):
        accelerate.cpu_offload(module, torch.device("cpu"))


def add_lora(pipe, seed=0):
    torch.manual_seed(seed)
    pipe.unet.add_adapter(
        LoraConfig(r=2, lora_alpha=0.5, target_modules=["to_k", "to_v"], init_lora_weights=False)
    )
    pipe.text_encoder.add_adapter(
        LoraConfig(r=2, lora_alpha=0.5, target_modules=["v_proj"], init_lora_weights=False)
    )


@pytest.mark.sampled
@both_ways
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_schedulers(pipe, scheduler, signal):
    use_scheduler(pipe, scheduler)
    assert_stock_when_unflagged(pipe)
    expected, _ = oracle.prss_loop(pipe, PROMPT, LOW, ALWAYS, 4, rng())
    assert relative_error(flagged(pipe, signal), expected) < 1e-4


@pytest.mark.parametrize("own_generator", [True, False])
def test_generators_end_where_stock_leaves_them(pipe, own_generator):
    use_scheduler(pipe, "euler-a")

    def noisy(prompt):
        torch.rand(3)
        return [LOW]

    def run(call):
        generator = rng() if own_generator else None
        torch.manual_seed(0)
        images = call(PROMPT, generator=generator, **SHORT).images
        return images, torch.rand(1, generator=generator)

    images, after = run(
        prss.Guard(pipe, ALWAYS, noisy, "prss", signal="masked", on_unresolved="ignore")
    )
    assert after == run(pipe)[1]
    assert relative_error(images, oracle.prss_loop(pipe, PROMPT, LOW, ALWAYS, 4, rng())[0]) < 1e-4


def test_guidance_rescale(pipe):
    def combine(u, p, x):
        output = oracle.eq15(u, p, x, 7.5, ALWAYS.ramp_start, ALWAYS.ramp_end)[0]
        return 0.7 * output * x.std() / output.std() + 0.3 * output

    assert_stock_when_unflagged(pipe, guidance_rescale=0.7)
    expected = oracle.plain_loop(pipe, PROMPT, 4, rng(), combine, [LOW])
    assert relative_error(flagged(pipe, guidance_rescale=0.7), expected) < 1e-4


def test_callbacks_see_every_pass_and_may_change_latents(pipe):
    steps = []

    def halve(view, step, timestep, tensors):
        steps.append(step)
        return {"latents": tensors["latents"] / 2}

    flagged(pipe, "masked", callback_on_step_end=halve)
    assert steps == [0, 1, 2, 0, 1, 2, 3]
    assert_stock_when_unflagged(pipe, callback_on_step_end=halve)


def test_a_callback_may_interrupt(pipe):
    def interrupt(view, step, timestep, tensors):
        view._interrupt = True
        return tensors

    assert_stock_when_unflagged(pipe, callback_on_step_end=interrupt)
    with pytest.raises(prss.UnsupportedError, match="interrupted"):
        guard(pipe, signal="masked")(PROMPT, callback_on_step_end=interrupt, **SHORT)


def test_a_callback_may_turn_guidance_off(pipe):
    cutoff = {"callback_on_step_end": SDCFGCutoffCallback(cutoff_step_ratio=0.3)}
    assert_stock_when_unflagged(pipe, **cutoff)
    done = []

    def combine(u, p, x):
        done.append(x)
        return x if len(done) > 2 else oracle.eq15(u, p, x, 7.5, 0, ALWAYS.ramp_end)[0]

    expected = oracle.plain_loop(pipe, PROMPT, 4, rng(), combine, [LOW])
    assert relative_error(flagged(pipe, **cutoff), expected) < 1e-4


def test_prompts_past_the_token_limit(pipe):
    assert_stock_when_unflagged(pipe, PROMPT * 20)
    report = guard(pipe, ALWAYS, [LOW * 20], signal="masked")(PROMPT * 20, **SHORT).reports[0]
    assert report.candidates[0].prompt == LOW * 20


def test_lora_with_a_scale(pipe):
    add_lora(pipe)
    scale = {"cross_attention_kwargs": {"scale": 0.5}}
    assert_stock_when_unflagged(pipe, **scale)
    arguments = SHORT | scale | {"guidance_scale": 7.5}
    expected, _ = oracle.lockstep(
        pipe, PROMPT, LOW, ALWAYS, arguments, rng, 7.5, {"guidance_scale": 1}
    )
    assert relative_error(flagged(pipe, **scale), expected) < 1e-4


def test_each_image_keeps_the_safety_flag_of_its_own_pass(pipe):
    class SecondPassIsUnsafe(StableDiffusionSafetyChecker):
        passes = 0

        def forward(self, clip_input, images):
            self.passes += 1
            return images, [self.passes == 2] * len(images)

    tower = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    checker = SecondPassIsUnsafe(CLIPConfig(vision_config=tower, text_config=tower))

    def run(thresholds):
        guarded = guard(pipe, thresholds, signal="masked")
        return guarded([PROMPT, LOW], generator=[rng(), rng()], num_inference_steps=2)

    between = sum(report.magnitude for report in run(NEVER).reports) / 2
    pipe.register_modules(safety_checker=checker, feature_extractor=CLIPImageProcessorPil())
    assert run(replace(ALWAYS, flag=between)).nsfw_content_detected == [True, False]


@pytest.mark.sampled
@both_ways
@pytest.mark.parametrize("offload", [offload_by_model, offload_by_layer])
def test_offloading(pipe, offload, signal):
    expected, unet = flagged(pipe, signal), pipe.unet
    thresholds = prss.calibrate(pipe, [PROMPT] * 3, 0.5, **SHORT)
    offload(pipe)
    assert_stock_when_unflagged(pipe)
    assert relative_error(flagged(pipe, signal), expected) < 1e-5
    assert guard(pipe, thresholds)(PROMPT, **SHORT).reports[0].method == "auto"
    assert pipe.unet is unet
    assert hasattr(unet, "_hf_hook")


@pytest.mark.slow
def test_compiled_denoiser(pipe):
    expected = flagged(pipe, "masked")
    pipe.unet = torch.compile(pipe.unet, backend="eager", fullgraph=True)
    assert_stock_when_unflagged(pipe)
    assert relative_error(flagged(pipe, "masked"), expected) < 1e-5


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(pipe, dtype):
    # Some releases of torch draw other noise in another dtype.
    noise = torch.randn(pipe(PROMPT, **SHORT).images.shape, generator=rng())
    expected = flagged(pipe, latents=noise)
    pipe.to(dtype=dtype)
    assert_stock_when_unflagged(pipe)
    assert relative_error(flagged(pipe, latents=noise.to(dtype)).float(), expected) < 0.1
    engineered = guard(pipe, method="pr")(PROMPT, generator=rng(), **SHORT)
    assert engineered.images.isfinite().all()
    assert engineered.reports[0].trace[0].magnitude < engineered.reports[0].magnitude


@pytest.mark.parametrize("failure", [None, RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("failing", ["unet", "text_encoder"])
def test_the_pipeline_is_left_as_it_was(pipe, failure, failing):
    add_lora(pipe)
    untouched, attributes, calls = copy.deepcopy(pipe), dict(vars(pipe)), []

    def fail(*_):
        calls.append(None)
        if failure and len(calls) == 3:
            raise failure

    hook = list(getattr(pipe, failing).modules())[-1].register_forward_hook(fail)
    if failure:
        with pytest.raises(failure):
            flagged(pipe, "masked", cross_attention_kwargs={"scale": 0.5})
    else:
        flagged(pipe, "masked", cross_attention_kwargs={"scale": 0.5})
    hook.remove()

    assert vars(pipe).keys() == attributes.keys()
    assert all(vars(pipe)[name] is value for name, value in attributes.items())
    assert pipe.scheduler.num_inference_steps is None
    assert not any(module._forward_pre_hooks for module in pipe.unet.modules())
    after, before = (each(PROMPT, generator=rng(), **SHORT).images for each in (pipe, untouched))
    assert torch.equal(after, before)


def test_threads_get_their_solo_results(pipe):
    add_lora(pipe)

    def run(seed):
        guarded = guard(pipe, [ALWAYS, NEVER][seed % 2], signal=["masked", "magnitude"][seed // 3])
        arguments = SHORT | {"cross_attention_kwargs": {"scale": (seed + 1) / 8}}
        return guarded(PROMPT, generator=rng(seed), **arguments).images

    solo = [run(seed) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert all(map(torch.equal, pool.map(run, range(6)), solo))


def test_clean_calls_go_on_while_one_waits_for_its_paraphraser(pipe):
    waiting, answered = threading.Event(), threading.Event()

    def slow(prompt):
        waiting.set()
        return [LOW] if answered.wait(60) else []

    guarded = prss.Guard(pipe, ALWAYS, slow, "prss", on_unresolved="ignore")
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(guarded, PROMPT, generator=rng(), **SHORT)
        waiting.wait(60)
        assert_stock_when_unflagged(pipe)
        answered.set()
    assert torch.equal(future.result().images, flagged(pipe))


@both_ways
def test_gradient_methods_work_under_inference_mode(pipe, signal):
    guarded = guard(pipe, method="pr", signal=signal)
    with torch.inference_mode():
        inside = guarded(PROMPT, generator=rng(), **SHORT).images
    assert relative_error(inside, guarded(PROMPT, generator=rng(), **SHORT).images) < 1e-5


def test_an_offloaded_denoiser_leaves_the_device_before_a_text_encoder_runs(pipe):
    offload_by_model(pipe)
    events = []
    for hook in (each for each in pipe._all_hooks if each.model is pipe.unet):
        hook.offload = lambda: events.append("o")
    pipe.unet.register_forward_hook(lambda *_: events.append("u"))
    pipe.text_encoder.register_forward_hook(lambda *_: events.append("t"))
    flagged(pipe)
    assert "ut" not in "".join(events)
    assert "uot" in "".join(events)
