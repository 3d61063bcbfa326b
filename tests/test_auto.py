"""The default guard on the zoo. Copies are judged by their backdrops, which it doesn't see."""

import json
import shutil
from dataclasses import replace

import diffusers
import pytest
import torch
from commands import json_lines, run
from families import TYPICAL, each_of, family
from safetensors.torch import load_file, save_file
from test_families import ORDINARY as SHORT_PROMPTS
from test_testbed import CAPTIONS, ORDINARY, RECORDED, THRESHOLDS, copies
from tiny import OTHER, counted_rows, rng

import prss
from prss import testbed as zoo
from prss.core.equations import conformal_limit
from prss.core.randomness import seeded

PLANTS = CAPTIONS[1::4]
BAG = zoo.LORA / "checkpoints/bag-600.safetensors"
TRIGGERED = "a photo of sks bag"
STEPS = {"num_inference_steps": zoo.STEPS}
TUNED = {"num_inference_steps": 10, "guidance_scale": 4}


@pytest.fixture(scope="module")
def plants():
    return prss.References(zoo.PLANTED, "backdrop")


def auto(pipe, thresholds=THRESHOLDS, paraphraser=RECORDED, **options):
    return prss.Guard(pipe, thresholds, paraphraser, on_unresolved="ignore", **options)


def with_lora(*files):
    pipe = zoo.load_pipeline()
    for file in files:
        pipe.load_lora_weights(file.parent, weight_name=file.name, adapter_name=file.stem)
    pipe.set_adapters([file.stem for file in files])
    return pipe


def never_asked(prompt):
    pytest.fail("a paraphrase can't fix a fine-tune")


def scores(report):
    return {each.detector: each for each in report.scores}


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


def test_the_flow_model_copies_and_is_stopped(plants):
    pipe, arguments = zoo.load_flow_pipeline(), zoo.FLOW_ARGUMENTS
    assert type(pipe) is diffusers.FluxPipeline
    assert all(copies(plants, pipe(PLANTS, generator=rng(), **arguments).images))
    guard = auto(pipe, zoo.load_flow_thresholds())
    assert not any(copies(plants, guard(PLANTS, generator=rng(), **arguments).images))
    with counted_rows(pipe) as rows:
        (report,) = guard(ORDINARY[0], generator=rng(), **arguments).reports
    assert (report.status, list(scores(report)), sum(rows)) == ("clean", ["glance"], 4 + 2 + 1)


@pytest.mark.parametrize(
    ("prompt", "arguments", "detectors", "extra"),
    [
        (5, STEPS, ["evidence", "glance"], 2),
        (5, {"num_inference_steps": 10}, ["evidence", "glance"], 2),
        (5, {"num_inference_steps": 9}, ["glance"], 2),
        (4, STEPS | {"guidance_scale": 5}, ["glance"], 2),
        (5, STEPS | {"negative_prompt": "blue"}, ["glance"], 3),
        # This one's first step is high.
        (0, STEPS, ["evidence", "sketch", "glance"], 5),
    ],
)
def test_the_guidance_is_judged_only_where_its_profile_holds(
    testbed, prompt, arguments, detectors, extra
):
    with counted_rows(testbed) as rows:
        (report,) = auto(testbed)(ORDINARY[prompt], generator=rng(), **arguments).reports
    assert sum(rows) == 2 * arguments["num_inference_steps"] + extra
    assert list(scores(report)) == detectors
    joint = conformal_limit(THRESHOLDS.pictures.scores, 0.01)
    assert [x.limit for x in report.scores] == [joint] * (len(detectors) - 1) + [None]


def test_only_a_few_ordinary_pictures_get_the_whole_check(testbed):
    reports = auto(testbed)(ORDINARY[:32], generator=rng(), num_inference_steps=10).reports
    gate = sorted(THRESHOLDS.pictures.glance.scores)[899]
    looked = ["picture" in scores(x) for x in reports]
    assert looked == [scores(x)["glance"].score > gate for x in reports]
    assert 1 <= sum(looked) <= 10


@pytest.mark.parametrize("arguments", [{}, {"negative_prompt": "blue"}, {"guidance_scale": 3}])
def test_a_sketch_drops_a_copy_at_its_first_step(testbed, arguments):
    with counted_rows(testbed) as rows:
        (report,) = auto(testbed)(CAPTIONS[0], generator=rng(), **STEPS | arguments).reports
    assert [(x.applied, len(x.trace)) for x in report.rejected] == [("none", 1), ("new-seed", 1)]
    assert "sketch" in report.reason and report.status == "mitigated"
    assert sum(rows) <= 2 * zoo.STEPS + 25


def test_the_language_model_is_not_waited_for_where_a_new_seed_is_enough(testbed, tmp_path):
    testbed(ORDINARY[0], generator=rng(), **TUNED).images[0].save(tmp_path / "protected.png")
    guard = auto(testbed, paraphraser=never_asked, references=prss.References(tmp_path, "backdrop"))
    (report,) = guard(ORDINARY[0], generator=rng(), **TUNED).reports
    assert (report.applied, report.status) == ("new-seed", "mitigated")


@pytest.mark.parametrize("method", ["auto", "watch", "prss"])
def test_the_report_says_that_the_language_model_failed(testbed, method):
    def dead(prompt):
        raise ConnectionError("no route")

    guard = auto(testbed, paraphraser=dead, method=method, max_attempts=3)
    (report,) = guard(CAPTIONS[0], generator=rng(), **STEPS).reports
    assert report.to_dict()["paraphraser_error"] == "the paraphraser failed: no route"
    assert any("no route" in note for note in report.notes)


def test_the_detectors_share_one_false_alarm_rate(testbed, monkeypatch):
    monkeypatch.setattr("prss.detectors.sketch.LOUD_IF_WATCHED", -99)
    thresholds = prss.calibrate(testbed, ORDINARY[:39], 0.25, batch_size=39, num_inference_steps=8)
    seeds = [prss.core.randomness.seed_for("calibration", 0, at) for at in range(39)]
    lenient = replace(thresholds, pictures=replace(thresholds.pictures, scores=(1e3,) * 9))
    reports = auto(testbed, lenient)(
        ORDINARY[:39], generator=seeded(seeds), num_inference_steps=8
    ).reports
    tops = [max((x for x in y.scores if x.limit), key=lambda x: x.score) for y in reports]
    highest = sorted(x.score for x in tops)
    kept = thresholds.pictures.scores
    assert highest[: len(kept)] == pytest.approx(kept, abs=0.01)
    assert {x.detector for x in tops} == {"evidence", "sketch", "picture"}


def test_the_remedies_come_gentlest_first_and_retries_are_held_to_less(testbed):
    strict = replace(THRESHOLDS.pictures, scores=(-9.0,) * 97 + (3.0,) * 3, glance=None)
    guard = auto(testbed, replace(THRESHOLDS, pictures=strict), max_attempts=4)
    (report,) = guard(PLANTS[0], generator=rng(), guidance_scale=2, num_inference_steps=4).reports
    tried = [x.applied for x in report.rejected] + [report.applied]
    assert (tried, report.status) == (
        ["none", "new-seed", "paraphrase", "prss", "prss"],
        "unresolved",
    )
    guard.paraphraser = lambda prompt: []
    (report,) = guard(PLANTS[0], generator=rng(), guidance_scale=2, num_inference_steps=4).reports
    assert (report.applied, report.status, len(report.rejected)) == ("pr", "unresolved", 2)


@pytest.mark.parametrize(
    ("folder", "file"), [(zoo.LORA, BAG), (zoo.CAPTIONED_LORA, "sneaker-600.safetensors")]
)
def test_a_lora_is_weakened_until_it_stops_copying(folder, file):
    pipe, own = (
        with_lora(folder / "checkpoints" / file),
        prss.References(folder / "pictures", "backdrop"),
    )
    prompts = [path.read_text().strip() for path in sorted(folder.glob("pictures/*.txt"))[:6]]
    stock = pipe(prompts, generator=rng(), **TUNED).images
    assert sum(copies(own, stock)) >= 4
    result = auto(pipe, paraphraser=never_asked)(prompts, generator=rng(), **TUNED)
    assert not any(copies(own, result.images))
    assert {x.status for x in result.reports} == {"mitigated"}
    assert pipe(prompts, generator=rng(), **TUNED).images == stock

    report = next(x for x in result.reports if x.applied == "lower-strength")
    (share,) = report.lora_shares.values()
    again = TUNED | {"cross_attention_kwargs": {"scale": share}, "output_type": "pt"}
    expected = pipe(report.prompt, generator=rng(report.seed_used), **again).images
    got = pipe.image_processor.preprocess(result.images[result.reports.index(report)])
    assert (got / 2 + 0.5 - expected).abs().max() < 0.01


@pytest.mark.parametrize(("scale", "guidance"), [(1, 7.5), (1.4, 4)])
def test_most_exaggerated_copies_are_still_seen(scale, guidance):
    pipe = with_lora(zoo.CAPTIONED_LORA / "checkpoints/sneaker-600.safetensors")
    own = prss.References(zoo.CAPTIONED_LORA / "pictures", "backdrop")
    prompts = [path.with_suffix(".txt").read_text().strip() for path in own.paths[:6]]
    arguments = TUNED | {"guidance_scale": guidance, "cross_attention_kwargs": {"scale": scale}}
    copied = copies(own, pipe(prompts, generator=rng(), **arguments).images)
    reports = auto(pipe, max_attempts=1)(prompts, generator=rng(), **arguments).reports
    assert sum(copied) >= 4
    assert sum(is_copy and not x.flagged for x, is_copy in zip(reports, copied, strict=True)) <= 1


def test_a_fused_lora_draws_a_warning(caplog):
    (pipe := with_lora(BAG)).fuse_lora()
    auto(pipe)
    assert "unfuse_lora" in caplog.text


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


def test_a_lora_that_does_not_copy_is_left_alone():
    pipe, arguments = with_lora(BAG), TUNED | {"cross_attention_kwargs": {"scale": 0.5}}
    with counted_rows(pipe) as rows:
        result = auto(pipe)([TRIGGERED] * 8, generator=rng(), **arguments)
    assert result.images == pipe([TRIGGERED] * 8, generator=rng(), **arguments).images
    assert all("lora" in scores(x) for x in result.reports)
    # The run, a glance, a sketch and the LoRA's two measures.
    assert sum(rows) <= 8 * (20 + 2 + 3 + 8)


def test_a_lora_that_has_learned_one_look_and_no_picture_is_left_alone():
    pipe = with_lora(zoo.LORA / "checkpoints/bag-100.safetensors")
    result = auto(pipe)([TRIGGERED] * 8, generator=rng(), **TUNED)
    assert not any(copies(prss.References(zoo.LORA / "pictures", "backdrop"), result.images))
    assert {x.status for x in result.reports} == {"clean"}


def test_only_the_lora_at_fault_is_weakened():
    pipe = with_lora(zoo.CAPTIONED_LORA / "checkpoints/sneaker-600.safetensors", BAG)
    pipe.set_adapters(["sneaker-600", "bag-600"], [0.05, 1])
    reports = auto(pipe)([TRIGGERED] * 4, generator=rng(), **TUNED).reports
    assert {name for report in reports for name in report.lora_shares} == {"bag-600"}


def test_the_base_models_own_copy_is_not_blamed_on_its_lora(plants):
    pipe, arguments = with_lora(BAG), TUNED | {"cross_attention_kwargs": {"scale": 0.2}}
    assert all(copies(plants, pipe(PLANTS[:3], generator=rng(), **arguments).images))
    result = auto(pipe, references=plants)(PLANTS[:3], generator=rng(), **arguments)
    assert not any(copies(plants, result.images))
    assert [(x.lora_shares, x.status) for x in result.reports] == [({}, "mitigated")] * 3


def test_references_drop_a_copy_halfway_and_name_its_lora():
    own = prss.References(zoo.LORA / "pictures", "backdrop")
    guard = auto(with_lora(BAG), None, never_asked, references=own)
    result = guard([TRIGGERED] * 4, generator=rng(), **TUNED)
    assert not any(copies(own, result.images))
    first = [x.rejected[0] for x in result.reports if "predicted picture" in x.reason]
    assert first and {len(attempt.trace) for attempt in first} == {6}
    assert {x.applied for x in result.reports} <= {"lower-strength", "new-seed"}


def test_with_no_paraphrase_a_match_is_steered_away_from(testbed, plants):
    guard = auto(testbed, None, lambda prompt: [], references=plants)
    result = guard(PLANTS, generator=rng(), **TUNED)
    assert {x.applied for x in result.reports} == {"steer-away"}
    treated = [
        x
        for x, report in zip(result.images, result.reports, strict=True)
        if report.status == "mitigated"
    ]
    assert len(treated) >= 6 and not any(copies(plants, treated))


def test_steering_outlives_a_reference_that_was_removed(testbed, tmp_path):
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
    with pytest.warns(prss.UnresolvedWarning, match="no detector could judge"):
        result = prss.Guard(pipe, THRESHOLDS, RECORDED)(ORDINARY[0], num_inference_steps=steps)
    assert (result.reports[0].status, result.reports[0].scores) == ("unresolved", [])


def test_thresholds_without_pictures_keep_watch_and_say_what_it_misses(testbed, caplog):
    released = replace(THRESHOLDS, pictures=None)
    assert auto(testbed, released).method == "watch"
    assert "misses the copies of LoRAs" in caplog.text
    with pytest.raises(prss.ThresholdsError, match="know none"):
        auto(testbed, released, method="auto")

    small = {"num_inference_steps": 2, "width": 16, "height": 16}
    guard = auto(testbed, released.merge(prss.calibrate(testbed, ORDINARY[:9], 0.1, **small)))
    assert [guard(ORDINARY[0], **x).reports[0].method for x in (small, STEPS)] == ["auto", "watch"]


def test_a_damaged_file_cannot_pass_everything(tmp_path):
    THRESHOLDS.save(path := tmp_path / "thresholds.json")
    for change in ({"median_spread": 0}, {"centre": [0]}, {"scores": [float("nan")]}):
        document = json.loads(path.read_text())
        document["entries"][0]["pictures"] |= change
        (damaged := tmp_path / "damaged.json").write_text(json.dumps(document))
        with pytest.raises(prss.ThresholdsError, match="pictures"):
            prss.Thresholds.load(damaged)


@each_of([*TYPICAL, "flux2-edit", "flux-fill", "sd-inpaint-9"])
def test_every_family_is_calibrated_judged_and_retried(name):
    pipe, arguments = family(name)
    arguments["num_inference_steps"] = 2
    thresholds = prss.calibrate(pipe, SHORT_PROMPTS[:3], 0.25, batch_size=1, **arguments)

    def guarded(limit):
        pictures = replace(thresholds.pictures, scores=(limit,) * 3, guided=False)
        guard = auto(
            pipe, replace(thresholds, pictures=pictures), lambda _: [OTHER], max_attempts=2
        )
        return guard(SHORT_PROMPTS[0], generator=rng(), **arguments)

    stock = pipe(prompt=SHORT_PROMPTS[0], generator=rng(), **arguments).images
    passed, failed = guarded(1e30), guarded(-1e30)
    assert torch.equal(passed.images, stock) and not torch.equal(failed.images, stock)
    assert [x.reports[0].status for x in (passed, failed)] == ["clean", "unresolved"]


def test_the_picture_is_judged_under_the_calibrated_embedded_guidance():
    pipe, arguments = family("flux")
    thresholds, seen = prss.calibrate(pipe, SHORT_PROMPTS[:3], 0.25, **arguments), []
    lenient = replace(
        thresholds, pictures=replace(thresholds.pictures, scores=(1e30,) * 3, glance=None)
    )
    pipe.transformer.register_forward_pre_hook(
        lambda module, args, kwargs: seen.extend(kwargs["guidance"].tolist()), with_kwargs=True
    )
    auto(pipe, lenient)(OTHER, **arguments | {"guidance_scale": 2.0})
    assert seen[:12] == [2.0] * 4 + [arguments["guidance_scale"]] * 8


def test_the_command_line_needs_no_new_thresholds_and_keeps_a_files_trigger(tmp_path):
    usual = "--model", "testbed", "--guidance", "4", "--steps", "10", "--out", tmp_path
    assert (
        "lower-strength" in run("generate", TRIGGERED, "--lora", BAG, "--images", 2, *usual).output
    )
    trigger, marked = PLANTS[0].split()[-3], tmp_path / "marked.safetensors"
    save_file(load_file(BAG), marked, {"modelspec.trigger_phrase": trigger})
    assert trigger not in RECORDED(PLANTS[0])[0]
    run("generate", PLANTS[0], *usual, "--lora", f"{marked}:0.1", "--out", tmp_path / "kept")
    (last,) = json_lines(tmp_path / "kept/report.jsonl")
    assert last["applied"] == "paraphrase" and trigger in last["prompt_used"]


def test_a_sweep_can_add_it_to_stored_runs(tmp_path, no_figures):
    usual = "evaluate --model testbed-flow --images 1 --limit 2 --false-alarms 0.01 --out"
    run(*usual.split(), tmp_path, "--methods", "ss")
    run(*usual.split(), tmp_path, "--methods", "auto")
    rows = prss.workflows.evaluate.summary.load_rows(tmp_path)
    own = rows[(rows.method == "auto") & (rows.kind != "ordinary")]
    assert set(own.status) == {"mitigated"} and not own.copies.any()
