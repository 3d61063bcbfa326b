"""Backs the table in docs/pipelines.md."""

import diffusers
import oracle
import pytest
import tiny
import torch
from tiny import ALWAYS, NEVER, PROMPT, counted_rows, guard, relative_error, rng

import prss
from prss.extend import Method
from prss.method.registry import METHODS

every_family = pytest.mark.parametrize("name", tiny.FAMILIES)
CANDIDATES = [tiny.OTHER, "a", "oil", "dusk at a coast", "zzzz zzzz zzzz zzzz zzzz zzzz zzzz"]
ORDINARY = [f"{count} boats in a harbour" for count in range(9)]


def with_a_better_candidate(pipe, arguments, **options):
    """A run in which the search did swap the prompt. Random weights make any order possible."""
    texts = [PROMPT, *CANDIDATES]
    scores = [
        guard(pipe, NEVER, **options)(text, generator=rng(), **arguments).reports[0].magnitude
        for text in texts
    ]
    prompt, substitute = texts[scores.index(max(scores))], texts[scores.index(min(scores))]
    result = guard(pipe, ALWAYS, [substitute], **options)(prompt, generator=rng(), **arguments)
    assert result.reports[0].prompt_used == substitute != prompt
    return prompt, substitute, result


@every_family
def test_unflagged_is_bit_identical(name):
    pipe, arguments = tiny.family(name)
    arguments |= {"num_images_per_prompt": 2, "output_type": "pt"}
    with counted_rows(pipe) as stock_rows:
        stock = pipe(PROMPT, generator=rng(), **arguments).images
    with counted_rows(pipe) as rows:
        result = guard(pipe, NEVER)(PROMPT, generator=rng(), **arguments)
    assert torch.equal(result.images, stock)
    assert rows == stock_rows


@every_family
def test_flagged_matches_an_independent_loop(name):
    pipe, arguments = tiny.family(name)
    prompt, substitute, result = with_a_better_candidate(pipe, arguments)
    expected = oracle.lockstep(pipe, prompt, substitute, ALWAYS, arguments, rng)
    assert all(0 < step.weight < 1 for step in result.reports[0].trace)
    assert relative_error(result.images, expected) < 1e-4


@pytest.mark.parametrize("name", [name for name in tiny.FAMILIES if name != "sd3"])
def test_a_retry_under_the_masked_signal_matches_too(name):
    pipe, arguments = tiny.family(name)
    arguments["num_inference_steps"] = 3
    prompt, substitute, result = with_a_better_candidate(pipe, arguments, signal="masked")
    expected = oracle.lockstep(pipe, prompt, substitute, ALWAYS, arguments, rng)
    assert relative_error(result.images, expected) < 1e-4


@every_family
def test_a_negative_prompt_does_not_alter_the_signal(name):
    pipe, arguments = tiny.family(name)
    plain, negative = (
        guard(pipe, NEVER)(PROMPT, generator=rng(), **arguments, **extra).reports[0].magnitude
        for extra in ({}, {"negative_prompt": PROMPT})
    )
    assert negative == pytest.approx(plain, rel=1e-3)


@every_family
def test_pr_lowers_the_signal(name):
    pipe, arguments = tiny.family(name)
    report = guard(pipe, method="pr")(PROMPT, generator=rng(), **arguments).reports[0]
    assert report.trace[0].magnitude < report.magnitude


@every_family
def test_watch_calibrates_and_flags_its_rarest_run(name):
    pipe, arguments = tiny.family(name)
    thresholds = prss.calibrate(pipe, ORDINARY, 0.5, batch_size=1, **arguments)
    guarded = guard(pipe, thresholds, max_attempts=1)
    seen = set()
    for seed, prompt in enumerate(ORDINARY):
        result = guarded(prompt, generator=rng(seed), **arguments)
        stock = pipe(prompt, generator=rng(seed), **arguments).images
        assert torch.equal(result.images, stock) == (result.reports[0].applied == "none")
        seen.add(result.reports[0].flagged)
    assert (guarded.method, seen) == ("watch", {True, False})


@pytest.mark.parametrize("name", ["sd1", "sdxl"])
def test_watch_rehearses_embeddings_of_several_windows(name):
    pipe, arguments = tiny.family(name)
    guarded = guard(pipe, prss.calibrate(pipe, ORDINARY, 0.1, **arguments))
    encoded = pipe.encode_prompt(
        PROMPT, device="cpu", num_images_per_prompt=1, do_classifier_free_guidance=True
    )
    long = encoded[0].repeat(1, 2, 1)
    arguments |= {"prompt_embeds": long, "negative_prompt_embeds": long}
    if name == "sdxl":
        arguments |= dict.fromkeys(
            ["pooled_prompt_embeds", "negative_pooled_prompt_embeds"], encoded[2]
        )
    result = guarded(generator=rng(), **arguments)
    assert result.reports[0].magnitude > 0.01
    assert result.images.isfinite().all()


def test_a_run_that_leaves_its_end_to_a_refiner(monkeypatch):
    pipe, arguments = tiny.family("sdxl")
    seen = []
    monkeypatch.setitem(METHODS, "peek", Method(lambda x: seen.extend(x.probe.timesteps()) or ()))
    (report,) = guard(pipe, method="peek")(PROMPT, denoising_end=0.6, **arguments).reports
    assert seen == [step.timestep for step in report.trace]
    assert len(seen) < arguments["num_inference_steps"]


@pytest.mark.parametrize("name", ["sdxl", "sd3"])
def test_a_second_prompt_is_reworded_too(name):
    pipe, arguments = tiny.family(name)
    rewordings = {PROMPT: ["a"], "ink sketch": ["b"]}
    guarded = prss.Guard(pipe, ALWAYS, rewordings.get, "ss", on_unresolved="ignore")
    report = guarded(PROMPT, prompt_2="ink sketch", generator=rng(), **arguments).reports[0]
    direct = guard(pipe, NEVER)("a", prompt_2="b", generator=rng(), **arguments).reports[0]
    assert report.candidates[0].score == pytest.approx(direct.magnitude, rel=1e-3)


@every_family
def test_every_other_method_and_signal_runs_or_is_refused_by_name(name, monkeypatch):
    monkeypatch.setattr("prss.method.rivals.MAX_NOISE_UPDATES", 1)
    pipe, arguments = tiny.family(name)
    arguments["num_inference_steps"] = 3
    lacking = {
        "padding": not name.startswith(("sd1", "sd-")),
        "initial-noise": "img2img" in name or "inpaint" in name,
    }
    stock = pipe(PROMPT, generator=rng(), **arguments).images
    for method in ("padding", "initial-noise", "random-tokens", "delayed-guidance"):
        if lacking.get(method):
            with pytest.raises(prss.UnsupportedError, match=method):
                guard(pipe, method=method)
            continue
        result = guard(pipe, method=method)(PROMPT, generator=rng(), **arguments)
        assert result.reports[0].applied == method
        assert 0 < relative_error(result.images, stock) < float("inf")
    result = guard(pipe, NEVER, signal="anisotropy")(PROMPT, generator=rng(), **arguments)
    assert torch.equal(result.images, stock)
    assert 0 < abs(result.reports[0].magnitude - result.reports[0].trace[0].magnitude) <= 2


def test_sd3_has_no_mask():
    with pytest.raises(prss.UnsupportedError, match="masked"):
        guard(tiny.family("sd3")[0], signal="masked")


def test_unknown_pipelines_are_refused_by_name(pipe):
    class Community(diffusers.StableDiffusionPipeline):
        def __call__(self, *args, **kwargs): ...

    pag = diffusers.StableDiffusionPAGPipeline(**pipe.components, requires_safety_checker=False)
    with pytest.raises(prss.UnsupportedError, match="PAG"):
        guard(pag)
    with pytest.raises(prss.UnsupportedError, match="Community"):
        guard(Community(**pipe.components, requires_safety_checker=False))


@pytest.mark.parametrize("scale", [1.0, 0.0, float("nan")])
def test_no_guidance_is_refused_before_any_work(pipe, scale):
    with counted_rows(pipe) as rows, pytest.raises(prss.UnsupportedError, match="guidance_scale"):
        guard(pipe)([PROMPT, PROMPT], guidance_scale=scale)
    assert rows == []
