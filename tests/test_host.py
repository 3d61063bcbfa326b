"""What the diffusers host tells the loop, where no ordinary run would show a break."""

import gc
import math
import weakref
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from families import family
from test_own_pipelines import SHORT, NegativeFirst, subclassed
from tiny import ALWAYS, NEVER, OTHER, PROMPT, counted_rows, guard, rng

import prss
from prss.core.frame import Guidance
from prss.core.plan import STOCK, Plan
from prss.detectors import signals
from prss.hosts.diffusers.branches import Layout
from prss.hosts.diffusers.host import DiffusersHost


def run(pipe, plans=(STOCK,), look=lambda frames: None, host=None, **arguments):
    """Each image's output. `look` gets every step's frames."""
    host = host or DiffusersHost(pipe)
    with host.holding():
        request = host.request({"prompt": PROMPT, "generator": rng()} | SHORT | arguments)
        return host.run(request, dict(enumerate(plans)), lambda frames: look(frames) or frames)


def test_a_new_seed_replaces_the_users_latents(pipe):
    latents = torch.randn(1, 4, 16, 16, generator=rng(3))
    made = run(pipe, [Plan("new", seed=7)], latents=latents)[0].image
    assert torch.allclose(made, pipe(PROMPT, generator=rng(7), **SHORT).images[0], atol=1e-4)


def test_frames_have_the_guidance_that_their_step_really_used(pipe):
    def seen(change, **arguments):
        def callback(view, step, timestep, tensors):
            return change(view, tensors) or tensors if step == 0 else tensors

        found = []
        hooks = {"callback_on_step_end_tensor_inputs": ["prompt_embeds"]}
        look = lambda frames: found.append(frames[0].guidance)  # noqa: E731
        run(pipe, look=look, callback_on_step_end=callback, **hooks | arguments)
        return found[:2]

    def off(view, tensors):
        view._guidance_scale = 0
        return {"prompt_embeds": tensors["prompt_embeds"][-1:]}

    assert seen(lambda view, _: setattr(view, "_guidance_scale", 3)) == [Guidance(7.5), Guidance(3)]
    assert seen(off) == [Guidance(7.5), None]
    assert seen(lambda *_: None, guidance_scale=1) == [Guidance(1)] * 2


def test_a_plans_own_text_is_not_taken_for_a_callbacks(pipe):
    found = []
    with (host := DiffusersHost(pipe)).holding():
        plan = Plan("other", host.request({"prompt": OTHER}).first[0].prompt)
    look = lambda frames: found.append(frames[0].reprompted)  # noqa: E731
    run(pipe, [plan], look, callback_on_step_end=lambda *_: {})
    assert found == [False] * 4


def test_only_a_treated_image_pays_for_its_magnitudes_under_a_negative_prompt(pipe):
    for plan, measured in ((STOCK, False), (Plan("new", seed=1), True)):
        trace = run(pipe, [plan], negative_prompt="blurry")[0].trace
        assert [step.magnitude is not None for step in trace[1:]] == [measured] * 3


def test_the_push_of_a_model_with_two_scales_is_by_its_true_one():
    pipe, arguments = family("flux-true")
    trace = run(pipe, [Plan("push", rule=lambda *_: 0.5)], **arguments)[0].trace
    assert trace[0].scale == pytest.approx(1 + (arguments["true_cfg_scale"] - 1) * 0.5)


def test_the_heartbeat_comes_at_every_step_and_no_step_outlives_its_turn(pipe):
    beats, frames = [], []
    host = DiffusersHost(pipe, lambda: beats.append(sum(x() is not None for x in frames)))
    gc.disable()
    try:
        run(pipe, look=lambda seen: frames.append(weakref.ref(seen[0])), host=host)
    finally:
        gc.enable()
    assert beats == [0] * 4


def test_an_overflow_at_the_last_step_is_an_error(pipe):
    calls = []

    def overflow(module, args, output):
        calls.append(None)
        return (output[0] * math.nan,) if len(calls) == 4 else output

    pipe.unet.register_forward_hook(overflow)
    with pytest.raises(prss.ModelError, match="NaN"):
        run(pipe, guidance_scale=1)


def test_a_failed_call_gives_an_offloaded_model_its_memory_back(pipe):
    with mock.patch.object(type(pipe), "maybe_free_model_hooks") as free:
        with pytest.raises(ZeroDivisionError):
            run(pipe, look=lambda frames: 1 / 0)
        free.assert_called_once()


def test_an_offloaded_denoiser_that_judged_a_picture_is_put_away_again(pipe):
    hook = mock.Mock(model=pipe.unet)
    vars(pipe)["_all_hooks"] = [hook]
    with DiffusersHost(pipe).holding():
        hook.offload.assert_not_called()
    hook.offload.assert_called_once()


def test_a_wait_keeps_the_pipeline_only_if_the_call_draws_from_the_global_noise(pipe):
    host = DiffusersHost(pipe)
    for generator, kept in ((rng(), False), (None, True)):
        with host.holding():
            request = host.request({"prompt": PROMPT, "generator": generator})
            with host.idle(request):
                assert host._lock._is_owned() == kept


def test_a_pipeline_may_return_a_bare_tuple(pipe):
    class Bare(NegativeFirst):
        def __call__(self, prompt, num_inference_steps, generator, output_type):
            return (super().__call__(prompt, num_inference_steps, generator, output_type).images,)

    ours = subclassed(Bare, pipe)
    expected = ours(PROMPT, generator=rng(), **SHORT)[0]
    assert torch.equal(guard(ours, NEVER)(PROMPT, generator=rng(), **SHORT).images, expected)


def test_a_run_that_cannot_be_laid_out_is_refused(pipe):
    with pytest.raises(prss.UnsupportedError, match="3 rows for 2 images"):
        Layout(2, True).roles([SimpleNamespace(rows=3)])
    assert list(Layout(1, False, True).roles([SimpleNamespace(rows=1)])) == [False]
    with pytest.raises(prss.UnsupportedError, match="never gave the denoiser the prompt"):
        DiffusersHost(pipe)._finished(None, SimpleNamespace(branches={False: None}), None)


def test_the_empty_rows_of_a_batch_share_a_call(pipe):
    def measure(frames):
        for frame in frames.values():
            frame.measure()

    with counted_rows(pipe) as rows:
        run(pipe, [STOCK] * 3, measure, guidance_scale=1, num_images_per_prompt=3)
    assert rows == [3, 3] * 4


def test_the_treated_rows_of_a_batch_share_a_call(pipe):
    with counted_rows(pipe) as rows:
        run(pipe, [Plan("new", seed=1), Plan("new", seed=2)], num_images_per_prompt=2)
    assert rows == [4] * 4


def test_what_the_tokenizer_allows(pipe):
    assert DiffusersHost(pipe).pads_with_end and DiffusersHost(pipe).tokens_follow_words
    assert not DiffusersHost(family("flux")[0]).tokens_follow_words
    pipe.tokenizer.pad_token = "!"
    assert not DiffusersHost(pipe).pads_with_end
    vars(pipe)["tokenizer"] = SimpleNamespace()
    assert not DiffusersHost(pipe).tokens_follow_words


def test_the_alignment_of_a_packed_latent_is_that_of_the_same_one_unpacked():
    u, p = torch.randn(2, 1, 4, 3, 5, generator=rng())

    def score(shaped):
        frame = SimpleNamespace(timesteps=[1], predict=lambda x, _=None: shaped(p if x else u))
        return signals.anisotropy(frame, "a").item()

    assert score(lambda x: x.flatten(2).mT) == pytest.approx(score(lambda x: x))
    with pytest.raises(prss.UnsupportedError, match="mask"):
        signals.masked(SimpleNamespace(mask=None), "a")


def test_delayed_guidance_may_wait_until_the_last_step(pipe):
    for waits, status in ((3, "mitigated"), (4, "unresolved")):
        plan = Plan("wait", rule=lambda _, seen, waits=waits: 0 if len(seen) > waits else None)
        preset = replace(
            prss.methods.METHODS["delayed-guidance"], remedies=[lambda *_, x=plan: [x]]
        )
        prss.methods.METHODS["delayed-guidance"] = preset
        report = guard(pipe, ALWAYS, method="delayed-guidance")(PROMPT, **SHORT).reports[0]
        assert report.status == status
