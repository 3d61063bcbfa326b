"""The default guard on the zoo. Copies are judged by their backdrops, which it doesn't see."""

import json
import math
import shutil
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch
from commands import run
from families import TYPICAL, family
from test_families import ORDINARY as SHORT_PROMPTS
from test_testbed import CAPTIONS, ORDINARY, RECORDED, THRESHOLDS, copies
from tiny import OTHER, counted_rows, limited, rng, scored

import prss
from prss import testbed as zoo
from prss.core.randomness import seeded
from prss.extend import method_named, register_method

PLANTS = CAPTIONS[1::4]
STEPS = {"num_inference_steps": zoo.STEPS}
TUNED = {"num_inference_steps": 10, "guidance_scale": 4}


@pytest.fixture(scope="module")
def plants():
    return prss.References(zoo.PLANTED, "backdrop")


def auto(pipe, thresholds=THRESHOLDS, paraphraser=RECORDED, **options):
    return prss.Guard(pipe, thresholds, paraphraser, on_unresolved="ignore", **options)


def never_asked(prompt):
    pytest.fail("a paraphrase can't fix a fine-tune")


def judges(report):
    return [each.detector for each in report.scores if each.limit is not None]


def scores(report):
    return {each.detector: each for each in report.scores}


@pytest.mark.long
@pytest.mark.parametrize(
    "arguments",
    [
        STEPS,
        {"guidance_scale": 2, "num_inference_steps": 6},
        {"guidance_scale": 1, "num_inference_steps": 3},
        {"num_inference_steps": 10, "negative_prompt": ["a plain picture"] * len(PLANTS)},
    ],
)
def test_one_calibration_stops_copies_at_any_setting(testbed, plants, arguments):
    assert sum(copies(plants, testbed(PLANTS, generator=rng(), **arguments).images)) >= 6
    result = auto(testbed)(PLANTS, generator=rng(), **arguments)
    assert not any(copies(plants, result.images))
    assert {(x.method, x.status) for x in result.reports} == {("auto", "mitigated")}

    ordinary = auto(testbed)(ORDINARY[:8], generator=rng(), **arguments)
    assert ordinary.images == testbed(ORDINARY[:8], generator=rng(), **arguments).images


def test_the_blurred_pictures_of_one_step_are_not_taken_for_copies():
    pipe = zoo.load_pipeline()
    pipe.scheduler = pipe.scheduler.from_config(pipe.scheduler.config, timestep_spacing="trailing")
    result = auto(pipe)(ORDINARY[:16], generator=rng(), guidance_scale=1, num_inference_steps=1)
    assert sum(x.flagged for x in result.reports) <= 1


def test_the_flow_model_copies_and_is_stopped(plants):
    pipe, arguments = zoo.load_flow_pipeline(), zoo.FLOW_ARGUMENTS
    assert type(pipe) is diffusers.FluxPipeline
    assert all(copies(plants, pipe(PLANTS, generator=rng(), **arguments).images))
    guard = auto(pipe, zoo.load_flow_thresholds())
    assert not any(copies(plants, guard(PLANTS, generator=rng(), **arguments).images))
    with counted_rows(pipe) as rows:
        (report,) = guard(ORDINARY[0], generator=rng(), **arguments).reports
    assert (report.status, judges(report), sum(rows)) == ("clean", ["upside down"], 4 + 2 + 2 + 1)


@pytest.mark.parametrize(
    ("prompt", "arguments", "detectors", "extra"),
    [
        (5, STEPS, ["evidence"], 4),
        (5, {"num_inference_steps": 10}, ["evidence"], 4),
        (5, {"num_inference_steps": 9}, [], 4),
        (4, STEPS | {"guidance_scale": 5}, [], 4),
        (5, STEPS | {"negative_prompt": "blue"}, [], 5),
        # This one's first step is high.
        (0, STEPS, ["evidence", "sketch"], 7),
    ],
)
def test_the_guidance_is_judged_only_where_its_profile_holds(
    testbed, prompt, arguments, detectors, extra
):
    with counted_rows(testbed) as rows:
        (report,) = auto(testbed)(ORDINARY[prompt], generator=rng(), **arguments).reports
    assert sum(rows) == 2 * arguments["num_inference_steps"] + extra
    assert judges(report) == [*detectors, "upside down"]


def test_only_a_few_ordinary_pictures_get_the_whole_check(testbed):
    reports = auto(testbed)(ORDINARY[:32], generator=rng(), num_inference_steps=10).reports
    gate = np.quantile(THRESHOLDS.detectors["glance"].scores, 0.9, method="lower")
    looked = ["picture" in scores(x) for x in reports]
    assert looked == [scores(x)["glance"].score > gate for x in reports]
    assert 1 <= sum(looked) <= 10


@pytest.mark.parametrize("arguments", [{}, {"negative_prompt": "blue"}, {"guidance_scale": 3}])
def test_a_sketch_drops_a_copy_at_its_first_step(testbed, arguments):
    with counted_rows(testbed) as rows:
        (report,) = auto(testbed)(CAPTIONS[0], generator=rng(), **STEPS | arguments).reports
    assert [(x.applied, len(x.trace)) for x in report.rejected] == [("none", 1)]
    assert "preview" in report.reason and report.status == "mitigated"
    assert sum(rows) <= 2 * zoo.STEPS + 25


def test_the_language_model_is_not_waited_for_where_a_new_seed_is_enough(testbed, tmp_path):
    testbed(ORDINARY[0], generator=rng(), **TUNED).images[0].save(tmp_path / "protected.png")
    guard = auto(testbed, paraphraser=never_asked, references=prss.References(tmp_path, "backdrop"))
    (report,) = guard(ORDINARY[0], generator=rng(), **TUNED).reports
    assert (report.applied, report.status) == ("new-seed", "mitigated")


@pytest.mark.parametrize("method", ["auto", "watch", "prss"])
def test_the_report_says_that_the_language_model_failed(testbed, method, only_paraphrases):
    def dead(prompt):
        raise ConnectionError("no route")

    guard = auto(testbed, paraphraser=dead, method=method, max_attempts=3)
    (report,) = guard(CAPTIONS[0], generator=rng(), **STEPS).reports
    assert report.to_dict()["paraphraser_error"] == "the paraphraser failed: no route"
    assert any("no route" in note for note in report.notes)


@pytest.mark.long
def test_the_detectors_share_one_false_alarm_rate(testbed):
    thresholds = prss.calibrate(testbed, ORDINARY[:39], 0.25, batch_size=39, num_inference_steps=8)
    seeds = [prss.core.randomness.seed_for("calibration", 0, at) for at in range(39)]
    # Only the verdicts count here.
    register_method("verdict", replace(method_named("auto"), remedies=[]))
    guard = auto(testbed, thresholds, method="verdict")
    reports = guard(ORDINARY[:39], generator=seeded(seeds), num_inference_steps=8).reports
    # Of the calibration's own runs, the limit is the 30th. Alone, each detector would flag nine.
    assert 5 <= sum(x.flagged for x in reports) <= 10
    assert len({x.flagged_by for x in reports if x.flagged}) >= 3


def test_the_remedies_come_gentlest_first_and_retries_are_held_to_less(testbed):
    strict = scored(limited(THRESHOLDS, -1e3), picture=[-9] * 97 + [3] * 3, upside_down=[1e3] * 100)

    def tried(paraphraser, attempts):
        guard = auto(testbed, strict, paraphraser, max_attempts=attempts)
        arguments = {"guidance_scale": 2, "num_inference_steps": 4}
        (report,) = guard(PLANTS[0], generator=rng(), **arguments).reports
        assert report.status == "unresolved"
        return [x.applied for x in report.rejected[1:]] + [report.applied]

    *unaided, last = tried(RECORDED, 4)
    assert (unaided[0], unaided[-1], last) == ("drop-words", "damp-prompt", "paraphrase")
    assert tried(lambda prompt: [], 4) == [*unaided, "damp-prompt"]
    assert tried(never_asked, 1) == ["drop-words"]


def test_later_paraphrases_are_anchored(testbed, only_paraphrases):
    guard = auto(testbed, limited(THRESHOLDS, -1e3), max_attempts=3)
    (report,) = guard(PLANTS[0], generator=rng(), guidance_scale=2, num_inference_steps=4).reports
    assert [x.applied for x in report.rejected[1:]] + [report.applied] == [
        "paraphrase",
        "prss",
        "prss",
    ]


@pytest.mark.long
def test_most_copies_are_seen_under_a_sampler_that_adds_noise(plants):
    pipe, arguments = zoo.load_pipeline(), {"guidance_scale": 5, "num_inference_steps": 6}
    pipe.scheduler = diffusers.LCMScheduler.from_config(pipe.scheduler.config)
    assert sum(copies(plants, pipe(CAPTIONS[::2], generator=rng(), **arguments).images)) >= 8
    assert sum(copies(plants, auto(pipe)(CAPTIONS[::2], generator=rng(), **arguments).images)) <= 1


@pytest.mark.parametrize(("start", "end", "step"), [(0, 1, 7), (1, 0, 0)])
def test_a_callback_that_changes_the_prompt_hides_no_copy(testbed, start, end, step):
    texts = PLANTS[0], ORDINARY[0]
    swapped = testbed.encode_prompt(texts[end], "cpu", 1, False)[0].detach()

    def swap(pipe, index, timestep, tensors):
        embeds = torch.cat([tensors["prompt_embeds"][:1], swapped])
        return {"prompt_embeds": embeds} if index == step else {}

    hooks = {"callback_on_step_end": swap, "callback_on_step_end_tensor_inputs": ["prompt_embeds"]}
    assert auto(testbed)(texts[start], generator=rng(), **TUNED | hooks).reports[0].flagged


def test_with_no_paraphrase_a_match_is_steered_away_from(testbed, plants, only_paraphrases):
    guard = auto(testbed, None, lambda prompt: [], references=plants)
    result = guard(PLANTS, generator=rng(), **TUNED)
    assert {x.applied for x in result.reports} == {"steer-away"}
    treated = [
        x
        for x, report in zip(result.images, result.reports, strict=True)
        if report.status == "mitigated"
    ]
    assert len(treated) >= 6 and not any(copies(plants, treated))


def test_steering_outlives_a_reference_that_was_removed(testbed, tmp_path, only_paraphrases):
    shutil.copytree(zoo.PLANTED, tmp_path, dirs_exist_ok=True)
    guard = auto(testbed, None, references=prss.References(tmp_path, "backdrop"), max_attempts=3)
    (tmp_path / "00-global.png").unlink()
    assert guard(PLANTS[0], generator=rng(), **TUNED).reports[0].applied == "steer-away"


def test_spell_pushes_only_what_comes_within_a_shield(testbed, tmp_path):
    stock = testbed(ORDINARY[:2], generator=seeded([0, 1]), **TUNED).images
    stock[1].save(tmp_path / "protected.png")
    references = prss.References(tmp_path, "backdrop")
    result = auto(testbed, None, method="spell", references=references)(
        ORDINARY[:2], generator=seeded([0, 1]), **TUNED
    )
    assert [x.applied for x in result.reports] == ["none", "spell"]
    assert result.images[0] == stock[0]
    assert result.reports[1].nearest.similarity < 0.8
    with pytest.raises(prss.InputError, match="needs references"):
        auto(testbed, method="spell")


@pytest.mark.parametrize(
    ("scheduler", "steps"), [(diffusers.EDMEulerScheduler, 10), (diffusers.DDIMScheduler, 1)]
)
def test_with_no_evidence_it_says_so(scheduler, steps):
    pipe = zoo.load_pipeline()
    pipe.scheduler = scheduler()
    with pytest.warns(prss.UnresolvedWarning, match="could (not )?judge it"):
        result = prss.Guard(pipe, THRESHOLDS, RECORDED, on_unresolved="warn")(
            ORDINARY[0], num_inference_steps=steps
        )
    assert (result.reports[0].status, judges(result.reports[0])) == ("unresolved", [])


def test_a_copy_of_a_guard_chooses_its_method_anew(testbed, plants):
    by_references = auto(testbed, None, references=plants)
    both = replace(by_references, thresholds=THRESHOLDS)
    assert (by_references.method, both.method) == ("references", "auto")
    assert replace(both, thresholds=None).method == "references"
    assert replace(auto(testbed, method="watch"), references=plants).method == "watch"


@pytest.mark.parametrize("key", ["picture", "glance", "sketch", "upside down", "evidence"])
@pytest.mark.parametrize(
    "change", [{"spread": [0]}, {"centre": [math.nan]}, {"centre": []}, [math.nan], []]
)
def test_a_damaged_file_cannot_pass_everything(testbed, tmp_path, key, change):
    limited(THRESHOLDS, 1e30).save(path := tmp_path / "thresholds.json")
    document = json.loads(path.read_text())
    own = document["entries"][0]["detectors"][key]
    if isinstance(change, dict):
        own["state"].get("usual", own["state"]).update(change)
    else:
        own["scores"] = change
    path.write_text(json.dumps(document))
    with pytest.raises(prss.ThresholdsError):
        auto(testbed, prss.Thresholds.load(path))(ORDINARY[0], num_inference_steps=10)


@pytest.mark.sampled
@pytest.mark.parametrize("name", [*TYPICAL, "flux2-edit", "flux-fill", "sd-inpaint-9"])
def test_every_family_is_calibrated_judged_and_retried(name):
    pipe, arguments = family(name)
    arguments["num_inference_steps"], batch = 2, 1 if "image" in arguments else 3
    thresholds = prss.calibrate(pipe, SHORT_PROMPTS[:3], 0.25, batch_size=batch, **arguments)

    def guarded(limit):
        guard = auto(pipe, limited(thresholds, limit), lambda _: [OTHER], max_attempts=2)
        return guard(SHORT_PROMPTS[0], generator=rng(), **arguments)

    stock = pipe(prompt=SHORT_PROMPTS[0], generator=rng(), **arguments).images
    passed, failed = guarded(1e30), guarded(-1e30)
    assert torch.equal(passed.images, stock) and not torch.equal(failed.images, stock)
    assert [x.reports[0].status for x in (passed, failed)] == ["clean", "unresolved"]


def test_the_picture_is_judged_under_the_calibrated_embedded_guidance():
    pipe, arguments = family("flux")
    thresholds, seen = prss.calibrate(pipe, SHORT_PROMPTS[:3], 0.25, **arguments), []
    lenient = limited(thresholds, 1e30)
    pipe.transformer.register_forward_pre_hook(
        lambda module, args, kwargs: seen.extend(kwargs["guidance"].tolist()), with_kwargs=True
    )
    auto(pipe, lenient)(OTHER, **arguments | {"guidance_scale": 2.0})
    # The first step and its empty row, the preview, the other steps, and the checks.
    calibrated = arguments["guidance_scale"]
    assert seen[:17] == [2.0] * 2 + [calibrated] * 3 + [2.0] * 3 + [calibrated] * 9


def test_a_sweep_can_add_it_to_stored_runs(tmp_path, no_figures):
    usual = "evaluate --model testbed-flow --images 1 --limit 2 --false-alarms 0.01 --out"
    run(*usual.split(), tmp_path, "--methods", "ss")
    run(*usual.split(), tmp_path, "--methods", "auto")
    rows = prss.workflows.evaluate.summary.load_rows(tmp_path)
    own = rows[(rows.method == "auto") & (rows.kind != "ordinary")]
    assert set(own.status) == {"mitigated"} and not own.copies.any()
