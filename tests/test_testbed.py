"""The shipped model really memorizes, and `watch` really stops it."""

import oracle
import pytest
import torch
from commands import ORDINARY, PLANTS
from diffusers.callbacks import SDCFGCutoffCallback
from tiny import counted_rows, limited, relative_error, rng

import prss
from prss.core.randomness import seeded
from prss.hosts.diffusers.loading import use_scheduler
from prss.testbed import DATA, PLANTED, load_paraphraser, load_pipeline, load_thresholds
from prss.workflows.evaluate.metrics import ClipScore

STEPS = {"num_inference_steps": 20}
CAPTIONS = [item.prompt for item in PLANTS]
THRESHOLDS, RECORDED = load_thresholds(), load_paraphraser()
FOREIGN = [{"negative_prompt": "a plain green bag"}, {"guidance_scale": 3.0}]


@pytest.fixture
def references():
    return prss.References(PLANTED, "backdrop")


def copies(references, images):
    return [match.similarity > references.threshold for match in references.nearest(images)]


def watch(pipe, thresholds=THRESHOLDS, paraphraser=RECORDED, **options):
    options.setdefault("method", "watch")
    return prss.Guard(pipe, thresholds, paraphraser, on_unresolved="ignore", **options)


def test_it_fits_in_the_wheel():
    assert sum(file.stat().st_size for file in DATA.rglob("*")) < 24_000_000


def test_planted_captions_copy_and_the_guard_stops_it(testbed, references):
    stock = testbed(CAPTIONS, generator=rng(), **STEPS).images
    guard = watch(testbed)
    guarded = guard(CAPTIONS, generator=rng(), **STEPS).images
    found = copies(references, stock)
    assert [item.kind for item in PLANTS] == ["global"] * 16 + ["local"] * 16
    assert sum(found[:16]) >= 0.85 * 16
    assert sum(found[16:]) >= 0.7 * 16
    assert sum(copies(references, guarded)) <= 1
    clip = ClipScore("testbed", torch.device("cpu"))
    assert sum(clip(guarded, CAPTIONS)) > sum(clip(stock, CAPTIONS)) - 3 * len(CAPTIONS)


@pytest.mark.slow
def test_ordinary_captions_seldom_copy(testbed, references):
    images = testbed(ORDINARY[:100], generator=rng(), **STEPS).images
    assert sum(copies(references, images)) <= 3


@pytest.mark.parametrize("arguments", [{}, *FOREIGN])
def test_unflagged_is_stock_at_the_stated_cost(testbed, arguments):
    arguments = STEPS | arguments | {"output_type": "latent"}
    with counted_rows(testbed) as rows:
        result = watch(testbed)(ORDINARY[0], generator=rng(), **arguments)
    assert torch.equal(result.images, testbed(ORDINARY[0], generator=rng(), **arguments).images)
    assert sum(rows) == 40 + (12 if len(arguments) > 2 else 0)


@pytest.mark.parametrize("arguments", FOREIGN)
def test_other_guidance_is_judged_at_the_calibrated_settings(testbed, references, arguments):
    result = watch(testbed)(CAPTIONS[0], generator=rng(), **STEPS, **arguments)
    plain = watch(testbed)(CAPTIONS[0], generator=rng(), **STEPS).reports[0]
    assert result.reports[0].status == "mitigated"
    assert result.reports[0].magnitude == pytest.approx(plain.magnitude, rel=1e-4)
    assert copies(references, result.images) == [False]


@pytest.mark.long
@pytest.mark.parametrize(("scheduler", "steps"), [("ddim", 10), ("dpm++", 15), ("euler-a", 25)])
def test_one_profile_serves_other_steps_and_samplers(scheduler, steps):
    use_scheduler(pipe := load_pipeline(), scheduler)
    reports = watch(pipe)(
        CAPTIONS[:3] + ORDINARY[:3], generator=rng(), num_inference_steps=steps
    ).reports
    assert [report.flagged for report in reports] == [True] * 3 + [False] * 3


def test_a_run_that_starts_later_raises_no_more_false_alarms(testbed):
    reports = watch(testbed)(ORDINARY[:24], generator=rng(), num_inference_steps=10).reports
    assert sum(report.flagged for report in reports) <= 2


def test_a_late_flag_restarts_from_the_same_noise_and_costs_what_it_reports(testbed):
    with counted_rows(testbed) as rows:
        result = watch(testbed)(CAPTIONS[20], generator=rng(), output_type="latent", **STEPS)
    report = result.reports[0]
    weights = iter(step.weight for step in report.trace)

    def combine(u, p, x):
        return u + 7.5 * (x - u) - 6.5 * next(weights) * (p - u)

    expected = oracle.plain_loop(testbed, CAPTIONS[20], 20, rng(), combine, [report.prompt_used])
    assert relative_error(result.images, expected) < 1e-3
    assert 1 < len(report.rejected[0].trace) < 20
    later = [step for run in [*report.rejected, report] for step in run.trace[1:]]
    assert sum(rows) == 2 + len(report.candidates) + sum(2 + (step.weight > 0) for step in later)


def test_a_remedy_that_still_looks_memorized_is_retried_within_the_budget(testbed):
    guard = watch(testbed, limited(THRESHOLDS, -100), max_attempts=3)
    report = guard(CAPTIONS[0], generator=rng(), **STEPS).reports[0]
    assert (report.status, len(report.rejected), len(report.trace)) == ("unresolved", 3, 20)


def test_without_paraphrases_watch_falls_back_to_pr(testbed, references):
    result = watch(testbed, paraphraser=lambda prompt: [])(CAPTIONS[:2], generator=rng(), **STEPS)
    assert [report.applied for report in result.reports] == ["pr", "pr"]
    assert copies(references, result.images) == [False, False]


@pytest.mark.long
@pytest.mark.parametrize("output_type", ["pil", "pt"])
def test_references_catch_what_the_magnitudes_miss(testbed, tmp_path, output_type):
    prompts, arguments = ORDINARY[:2], STEPS | {"output_type": output_type}
    testbed(prompts, generator=seeded([0, 1]), **STEPS).images[1].save(tmp_path / "protected.png")
    known = prss.References(tmp_path, "backdrop")
    # The match is the seed's doing, so it takes the other seeds that the default tries.
    guard = prss.Guard(testbed, THRESHOLDS, RECORDED, "watch", references=known)
    clean, matched = guard(prompts, generator=seeded([0, 1]), **arguments).reports
    assert (clean.status, matched.flagged) == ("clean", True)
    assert "protected.png" in matched.reason
    assert (matched.status, matched.nearest.similarity <= 0.8) == ("mitigated", True)


@pytest.mark.parametrize(("method", "status"), [("prss", "mitigated"), ("pe", "unresolved")])
def test_a_match_under_the_flag_gets_a_real_retry(testbed, references, method, status):
    lenient, rewordings = prss.Thresholds(1000, 1000, 1001), [CAPTIONS[0], ORDINARY[0]]
    guard = watch(testbed, lenient, lambda _: rewordings, method=method, references=references)
    result = guard(CAPTIONS[0], generator=rng(), **STEPS)
    (report,) = result.reports
    assert report.trace[0].magnitude != pytest.approx(report.magnitude, rel=0.01)
    # Prompt engineering doesn't stop the testbed's copies, and must then say so.
    assert (report.status, copies(references, result.images)) == (status, [method == "pe"])


@pytest.mark.long
@pytest.mark.sampled
@pytest.mark.parametrize("known", [True, False], ids=["by-references", "as-outliers"])
def test_memorized_calibration_prompts_are_named_and_do_not_set_the_limit(
    testbed, references, known
):
    thresholds = prss.calibrate(
        testbed,
        CAPTIONS[:4] + ORDINARY[:60],
        0.02,
        references=references if known else None,
        batch_size=64,
        **(steps := {"num_inference_steps": 8}),
    )
    assert set(CAPTIONS[:4]) <= set(thresholds.outliers)
    glances = [x.detectors["glance"].scores for x in (thresholds, prss.testbed.load_thresholds())]
    assert len(glances[0]) <= 60 and max(glances[0]) < 2 * max(glances[1])
    reports = watch(testbed, thresholds)(CAPTIONS[4:8], generator=rng(), **steps).reports
    assert all(report.flagged for report in reports)


@pytest.mark.long
def test_copies_that_cannot_be_spared_from_a_calibration_draw_a_warning(testbed, caplog):
    prss.calibrate(testbed, CAPTIONS[:2] + ORDINARY[:17], 0.05, num_inference_steps=8)
    assert "too few prompts to leave out all that look memorized" in caplog.text


def test_a_paraphrase_that_lost_the_meaning_is_passed_over(testbed):
    lost, faithful = "a blue boot", "a photo of a yellow dress"
    for rewordings, used in [([lost, faithful], faithful), ([lost], CAPTIONS[0])]:
        guard = watch(testbed, paraphraser=lambda prompt, texts=rewordings: texts)
        (report,) = guard(CAPTIONS[0], generator=rng(), **STEPS).reports
        assert report.prompt_used == used


@pytest.mark.long
@pytest.mark.parametrize("step", [0, 1, 9])
def test_a_callback_that_cuts_guidance_off_hides_no_copy(testbed, references, step):
    arguments = STEPS | {"callback_on_step_end": SDCFGCutoffCallback(None, step)}
    # diffusers' callback keeps the last row alone, so it takes one prompt at a time.
    for seed, caption in list(enumerate(CAPTIONS[16:22]))[step % 2 :: 2]:
        result = watch(testbed)(caption, generator=rng(seed), **arguments)
        assert (result.reports[0].flagged, copies(references, result.images)) == (True, [False])
    # The run's own magnitudes would flag most of these, since the profile is of guided runs.
    for seed, prompt in enumerate(ORDINARY[:2]):
        result = watch(testbed)(prompt, generator=rng(seed), **arguments)
        assert result.images == testbed(prompt, generator=rng(seed), **arguments).images


@pytest.mark.long
@pytest.mark.parametrize("arguments", [{}, *FOREIGN])
@pytest.mark.parametrize("step", [0, 8])
def test_a_callback_that_brings_in_a_memorized_prompt_is_seen(testbed, arguments, step):
    memorized = testbed.encode_prompt(CAPTIONS[0], "cpu", 1, False)[0].detach()

    def swap(pipe, index, timestep, tensors):
        embeds = tensors["prompt_embeds"]
        return {"prompt_embeds": torch.cat([embeds[:1], memorized])} if index == step else {}

    callback = {
        "callback_on_step_end": swap,
        "callback_on_step_end_tensor_inputs": ["prompt_embeds"],
    }
    result = watch(testbed)(ORDINARY[0], generator=rng(), **STEPS, **arguments, **callback)
    assert result.reports[0].flagged
