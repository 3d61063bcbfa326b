"""Backs the table in docs/reference/models.md."""

import functools
from unittest import mock

import diffusers
import oracle
import pytest
import tiny
import torch
from families import GUIDED, PROMPTED, TYPICAL, UNCONDITIONAL, UNETS, UNGUIDED, family
from tiny import ALWAYS, NEVER, PROMPT, counted_rows, guard, relative_error, rng

import prss
from prss.detectors.evidence import profile_of
from prss.extend import FirstStep, Method, Plan, Reading, register_method

every_family = pytest.mark.parametrize("name", PROMPTED)
CANDIDATES = [tiny.OTHER, "a", "zzzz zzzz zzzz zzzz zzzz zzzz zzzz"]
ORDINARY = [f"{count} boats in a harbour" for count in range(9)]
TYPICAL += [
    "chroma",
    "qwen",
    "z-image",
    "z-image-turbo",
    "pixart",
    "sana",
    "lumina",
    "turbo",
    "lcm",
]
typical_families = pytest.mark.parametrize("name", TYPICAL)


def stock(pipe, prompt, arguments, seed=0):
    return pipe(prompt=prompt, generator=rng(seed), **arguments).images


def share_missed(got, expected, unguarded):
    """Random weights hardly read their prompt, so errors count against what treatment changed."""
    return ((got - expected).norm() / (unguarded - expected).norm()).item()


def with_a_better_candidate(pipe, arguments, thresholds=ALWAYS, **options):
    """A run in which the search did swap the prompt. Random weights make any order possible."""
    texts = [PROMPT, *CANDIDATES]
    scores = [
        guard(pipe, NEVER, **options)(text, generator=rng(), **arguments).reports[0].magnitude
        for text in texts
    ]
    prompt, substitute = texts[scores.index(max(scores))], texts[scores.index(min(scores))]
    result = guard(pipe, thresholds, [substitute], **options)(prompt, generator=rng(), **arguments)
    assert result.reports[0].prompt_used == substitute != prompt
    return prompt, substitute, result


def assert_eq_15(name, **options):
    pipe, arguments = family(name)
    arguments["num_inference_steps"] = 3
    usual = guard(pipe, NEVER)(PROMPT, generator=rng(), **arguments).reports[0].magnitude
    thresholds = prss.Thresholds(0, 0, 10 * usual)
    prompt, substitute, result = with_a_better_candidate(pipe, arguments, thresholds, **options)
    s, off = 6.0 + (name == "z-image"), {"guidance_scale": 0.0}
    if "true_cfg_scale" in arguments:
        s, off = 4.0, {"true_cfg_scale": 1.0}
    expected, m = oracle.lockstep(pipe, prompt, substitute, thresholds, arguments, rng, s, off)
    trace = result.reports[0].trace
    assert 0 < trace[0].weight < 1
    assert [step.magnitude for step in trace] == pytest.approx(m, rel=0.01)
    assert trace[0].scale == pytest.approx(1 + (s - 1) * trace[0].weight)
    assert share_missed(result.images, expected, stock(pipe, prompt, arguments)) < 0.01


@every_family
def test_unflagged_is_bit_identical_for_at_most_one_more_row_an_image(name):
    pipe, arguments = family(name)
    arguments |= {"num_images_per_prompt": 2, "output_type": "pt"}
    timesteps, stock_step = [], pipe.scheduler.step

    @functools.wraps(stock_step)
    def step(output, timestep, *args, **kwargs):
        timesteps.append(float(timestep.flatten()[0]))
        return stock_step(output, timestep, *args, **kwargs)

    with counted_rows(pipe) as stock_rows, mock.patch.object(pipe.scheduler, "step", step):
        expected = stock(pipe, PROMPT, arguments)
    with counted_rows(pipe) as rows:
        result = guard(pipe, NEVER)(PROMPT, generator=rng(), **arguments)
    assert torch.equal(result.images, expected)
    assert sum(rows) == sum(stock_rows) + (2 if name in UNGUIDED else 0)
    assert [step.timestep for step in result.reports[1].trace] == timesteps


# Qwen-Image rescales its guidance, which hides the rows from the oracle.
@pytest.mark.sampled
@pytest.mark.parametrize("name", [name for name in GUIDED if "qwen" not in name])
def test_flagged_is_eq_15(name):
    assert_eq_15(name)


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["sd2", "sd-inpaint-9", "sd-controlnet-guess", "sdxl-img2img"])
def test_a_retry_under_the_masked_signal_is_too(name):
    assert_eq_15(name, signal="masked")


@pytest.mark.parametrize("name", ["qwen", "qwen-img2img", "qwen-inpaint", "flux-true", "chroma"])
def test_a_full_push_is_the_prompt_as_negative_prompt(name):
    pipe, arguments = family(name)
    prompt, substitute, result = with_a_better_candidate(pipe, arguments, prss.Thresholds(0))
    expected = stock(pipe, substitute, arguments | {"negative_prompt": prompt})
    assert share_missed(result.images, expected, stock(pipe, prompt, arguments)) < 0.01


@pytest.mark.sampled
@pytest.mark.parametrize("name", UNGUIDED)
def test_flagged_without_guidance_is_the_paraphrases_own_image(name):
    pipe, arguments = family(name)
    prompt, substitute, result = with_a_better_candidate(pipe, arguments)
    expected = stock(pipe, substitute, arguments)
    assert share_missed(result.images, expected, stock(pipe, prompt, arguments)) < 0.01
    assert not any(step.weight for step in result.reports[0].trace)


@pytest.mark.parametrize("name", ["flux", "turbo"])
def test_without_guidance_or_a_better_paraphrase_it_is_still_treated(name):
    pipe, arguments = family(name)
    result = guard(pipe, paraphrases=[PROMPT])(PROMPT, generator=rng(), **arguments)
    assert result.reports[0].applied == "pr"
    assert not torch.equal(result.images, stock(pipe, PROMPT, arguments))


@pytest.mark.sampled
@pytest.mark.parametrize("name", [x for x in TYPICAL if x in GUIDED] + ["sdxl", "qwen-img2img"])
def test_the_signal_is_the_same_with_a_negative_prompt_and_without_guidance(name):
    pipe, arguments = family(name)
    changes = [
        {},
        {"true_cfg_scale": 1.0} if "true_cfg_scale" in arguments else {"guidance_scale": 0},
    ]
    changes += [{"negative_prompt": PROMPT}] * (name != "klein-base")
    first, *others = (
        guard(pipe, NEVER)(PROMPT, generator=rng(), **arguments | each).reports[0].magnitude
        for each in changes
    )
    assert others == pytest.approx([first] * len(others), rel=5e-3)


@pytest.mark.sampled
@pytest.mark.parametrize("name", [name for name in TYPICAL if name != "sdxl-controlnet"])
def test_in_a_batch_the_unflagged_keep_their_bits_beside_a_treated_one(name):
    pipe, arguments = family(name)
    prompts, substitute = [PROMPT, "a cat"], f"{PROMPT}, and more"

    class Chosen(FirstStep):
        def read(self, attempts):
            return [Reading(x.prompt == PROMPT and not x.is_retry, limit=0.5) for x in attempts]

    reword = lambda attempt, history: [Plan("reworded", prompt=substitute)]  # noqa: E731
    register_method("first-only", Method([Chosen()], [reword]))
    if "negative_prompt" in arguments:
        arguments["negative_prompt"] = ["", ""]

    def run(call, texts):
        return call(prompt=list(texts), generator=[rng(1), rng(2)], **arguments).images

    images, unguarded = run(guard(pipe, method="first-only"), prompts), run(pipe, prompts)
    assert torch.equal(images[1], unguarded[1])
    assert share_missed(images[0], run(pipe, [substitute, "a cat"])[0], unguarded[0]) < 0.02


@pytest.mark.sampled
@pytest.mark.parametrize("name", TYPICAL[::3])
def test_watch_calibrates_and_flags_its_rarest_runs(name):
    pipe, arguments = family(name)
    thresholds = prss.calibrate(
        pipe, ORDINARY, 0.5, batch_size=1 if "image" in arguments else 9, **arguments
    )
    guarded, seen = guard(pipe, thresholds, method="watch", max_attempts=1), set()
    for seed, prompt in enumerate(ORDINARY):
        result = guarded(prompt, generator=rng(seed), **arguments)
        same = torch.equal(result.images, stock(pipe, prompt, arguments, seed))
        assert same == (result.reports[0].applied == "none")
        seen.add(result.reports[0].flagged)
    assert seen == {True, False}


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("flux", {"guidance_scale": 2.0}),
        ("flux", {"true_cfg_scale": 3.0, "negative_prompt": "blurry"}),
        ("flux-true", {"true_cfg_scale": 1.0}),
        ("qwen", {"negative_prompt": " "}),
        ("z-image", {"guidance_scale": 0.0}),
        ("z-image", {"cfg_truncation": 0.01}),
        ("turbo", {"guidance_scale": 3.0}),
        ("sd1", {"guidance_scale": 1.0}),
    ],
)
def test_watch_judges_other_guidance_as_it_would_the_calibrated(name, change):
    pipe, arguments = family(name)
    arguments["num_inference_steps"] = 7
    thresholds = prss.calibrate(pipe, ORDINARY[:4], 0.2, **arguments)
    guarded = guard(pipe, tiny.limited(thresholds, 1e9), method="watch")
    usual, other = (guarded(PROMPT, generator=rng(), **arguments | x) for x in ({}, change))
    opening = usual.reports[0].trace[:2]
    expected = profile_of(thresholds).evidence(
        *zip(*((x.timestep, x.magnitude) for x in opening), strict=True)
    )
    assert other.reports[0].evidence == pytest.approx(expected[-1], rel=0.01, abs=0.01)
    assert torch.equal(other.images, stock(pipe, PROMPT, arguments | change))


def test_a_first_step_flag_holds_for_one_embedded_guidance_scale():
    pipe, arguments = family("flux")
    guarded = guard(pipe, prss.calibrate(pipe, ORDINARY[:4], 0.2, **arguments), method="prss")
    with pytest.raises(prss.ThresholdsError, match=r"guidance 6\.0, not 2\.0"):
        guarded(PROMPT, **arguments | {"guidance_scale": 2.0})
    with pytest.raises(prss.ThresholdsError, match="32x16 px, not 16x32"):
        guarded(PROMPT, **arguments | {"width": 16, "height": 32})


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["sd1", "sdxl"])
def test_watch_rehearses_embeddings_of_several_windows(name):
    pipe, arguments = family(name)
    guarded = guard(pipe, prss.calibrate(pipe, ORDINARY, 0.1, **arguments), method="watch")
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


def test_a_run_that_leaves_its_end_to_a_refiner():
    pipe, arguments = family("sdxl")
    seen = []
    register_method(
        "peek", Method([FirstStep()], [lambda x, _: seen.extend(x.first.timesteps) or ()])
    )
    (report,) = guard(pipe, method="peek")(PROMPT, denoising_end=0.6, **arguments).reports
    assert seen == [step.timestep for step in report.trace]
    assert len(seen) < arguments["num_inference_steps"]


@pytest.mark.parametrize("name", ["sdxl", "sd3"])
def test_a_second_prompt_is_reworded_too(name):
    pipe, arguments = family(name)
    rewordings = {PROMPT: ["a"], "ink sketch": ["b"]}
    guarded = prss.Guard(pipe, ALWAYS, rewordings.get, "ss", on_unresolved="ignore")
    report = guarded(PROMPT, prompt_2="ink sketch", generator=rng(), **arguments).reports[0]
    direct = guard(pipe, NEVER)("a", prompt_2="b", generator=rng(), **arguments).reports[0]
    assert report.candidates[0].score == pytest.approx(direct.magnitude, rel=1e-3)


@pytest.mark.sampled
@typical_families
def test_every_other_method_and_signal_runs_or_is_refused_by_name(name, monkeypatch):
    monkeypatch.setattr("prss.remedies.initial_noise.MAX_UPDATES", 1)
    monkeypatch.setattr("prss.remedies.engineering.MAX_UPDATES", 1)
    pipe, arguments = family(name)
    arguments["num_inference_steps"] = 3
    lacking = {
        "padding": name not in ("sd1", "sd-inpaint", "lcm"),
        "initial-noise": "paint" in name,
        "attenuation": name not in (*UNETS, "turbo", "lcm"),
    }
    unguarded = stock(pipe, PROMPT, arguments)
    for method in (
        "pe",
        "padding",
        "initial-noise",
        "random-tokens",
        "delayed-guidance",
        "attenuation",
    ):
        if lacking.get(method):
            with pytest.raises(prss.UnsupportedError, match=method):
                guard(pipe, method=method)
            continue
        result = guard(pipe, method=method)(PROMPT, generator=rng(), **arguments)
        (report,) = result.reports
        assert report.applied == method
        assert 0 < relative_error(result.images, unguarded) < float("inf")
    if name in UNETS or name in ("turbo", "lcm"):
        assert guard(pipe, NEVER, signal="masked")(PROMPT, **arguments).reports[0].magnitude > 0
    else:
        with pytest.raises(prss.UnsupportedError, match="masked"):
            guard(pipe, signal="masked")


@pytest.mark.parametrize("name", ["sd-controlnet", "sdxl", "sd3", "chroma", "z-image", "lumina"])
def test_pr_lowers_the_signal(name):
    pipe, arguments = family(name)
    with torch.inference_mode():
        report = guard(pipe, method="pr")(PROMPT, generator=rng(), **arguments).reports[0]
    assert report.trace[0].magnitude < report.magnitude


@pytest.mark.parametrize("name", ["sd1", "sd3", "flux", "z-image", "lumina", "sana"])
def test_a_prediction_at_another_timestep_gets_that_steps_own_argument(name):
    pipe, arguments = family(name)
    times = []

    def note(module, args, kwargs):
        times.append(float(kwargs.get("timestep", args[1:2] and args[1]).flatten()[0]))

    with tiny.denoiser_of(pipe).register_forward_pre_hook(note, with_kwargs=True):
        stock(pipe, PROMPT, arguments)
        third_last = list(dict.fromkeys(times))[-3]
        times.clear()
        guard(pipe, NEVER, signal="anisotropy")(PROMPT, generator=rng(), **arguments)
    assert next(time for time in times if time != times[0]) == pytest.approx(third_last, rel=1e-4)


@pytest.mark.parametrize(
    "name", [*UNCONDITIONAL, "sd1", "sd3-img2img", "flux", "qwen", "z-image-turbo", "pixart"]
)
def test_references_alone_redraw_a_match_from_another_seed(name, tmp_path):
    pipe, arguments = family(name)
    arguments["output_type"] = "pil"
    arguments |= (
        {"prompt": PROMPT, "num_images_per_prompt": 2} if name in PROMPTED else {"batch_size": 2}
    )
    own = pipe(generator=(after := rng()), **arguments).images
    own[1].save(tmp_path / "protected.png")
    references = prss.References(tmp_path, "backdrop", threshold=0.99)
    guarded = prss.Guard(pipe, references=references, paraphraser=lambda _: pytest.fail("unneeded"))
    result = guarded(generator=(generator := rng()), **arguments)
    clean, matched = result.reports

    assert (result.images[0], clean.status, clean.magnitude) == (own[0], "clean", None)
    assert (matched.status, matched.applied, matched.method) == (
        "mitigated",
        "new-seed",
        "references",
    )
    assert "protected.png" in matched.reason
    assert matched.nearest.similarity <= 0.99
    arguments |= {"image": [arguments["image"]] * 2} if "image" in arguments else {}
    again = pipe(generator=[rng(matched.seed_used), rng(matched.seed_used)], **arguments).images[1]
    assert result.images[1] != own[1]
    assert references.descriptor.embed([again, result.images[1]]).prod(0).sum() > 0.999
    assert torch.equal(generator.get_state(), after.get_state())


def test_a_model_with_no_prompt_has_no_guidance_to_judge():
    pipe, _ = family("ddpm")
    for attempt in (guard, lambda x: prss.scan(x, ["a"])):
        with pytest.raises(prss.UnsupportedError, match=r"no prompt.*references"):
            attempt(pipe)


def test_pag_is_refused_by_name(pipe):
    pag = diffusers.StableDiffusionPAGPipeline(**pipe.components, requires_safety_checker=False)
    with pytest.raises(prss.UnsupportedError, match="PAG"):
        guard(pag)


def test_a_scale_that_is_no_number_is_refused_before_any_work(pipe):
    with counted_rows(pipe) as rows, pytest.raises(prss.UnsupportedError, match="guidance_scale"):
        guard(pipe)([PROMPT, PROMPT], guidance_scale=float("nan"))
    assert rows == []


def test_nan_without_guidance_is_never_clean():
    pipe, arguments = family("flux")

    def spoil(module, args, kwargs, output):
        output[0].mul_(float("nan") if kwargs["timestep"][0] < 0.9 else 1)

    pipe.transformer.register_forward_hook(spoil, with_kwargs=True)
    with pytest.raises(prss.ModelError, match="NaN"):
        guard(pipe, NEVER)(PROMPT, **arguments)


@pytest.mark.parametrize("name", ["qwen", "flux-true"])
def test_one_negative_prompt_may_serve_a_list_of_prompts(name):
    pipe, arguments = family(name)
    prompts, arguments["negative_prompt"] = [PROMPT, "a cat"], "blurry"
    result = guard(pipe, NEVER)(prompts, generator=rng(), **arguments)
    assert torch.equal(result.images, stock(pipe, prompts, arguments))
    one, listed = (
        guard(pipe)(prompts, generator=rng(), **arguments | {"negative_prompt": negative}).images
        for negative in ("blurry", ["blurry"] * 2)
    )
    assert relative_error(one, listed) < 1e-5


def test_watch_rehearses_embeddings_that_come_with_their_masks():
    pipe, arguments = family("pixart")
    guarded = guard(pipe, prss.calibrate(pipe, ORDINARY[:4], 0.2, **arguments), method="watch")
    names = "prompt_embeds", "prompt_attention_mask"
    encoded = pipe.encode_prompt(PROMPT, negative_prompt="blurry", max_sequence_length=64)
    embedded = dict(zip([*names, *(f"negative_{x}" for x in names)], encoded, strict=True))
    by_text, by_embeddings = (
        guarded(generator=rng(), **arguments, **given).reports[0].evidence
        for given in (
            {"prompt": PROMPT, "negative_prompt": "blurry"},
            embedded | {"negative_prompt": None},
        )
    )
    assert by_embeddings == pytest.approx(by_text, rel=1e-3)
