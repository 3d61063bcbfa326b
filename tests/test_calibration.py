import json
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import tiny
import torch
from diffusers.callbacks import SDCFGCutoffCallback
from families import family
from test_stock_features import add_lora
from tiny import PROMPT, counted_rows, guard, rng

import prss
from prss.core.conditions import Reach
from prss.datasets.prompts import read_prompts
from prss.workflows.calibrate.run import ORDINARY_PROMPTS

PROMPTS = read_prompts(ORDINARY_PROMPTS)
SHORT = {"num_inference_steps": 3}


def small():
    """At 8 px, since a calibration takes some thirty evaluations a prompt."""
    (pipe := tiny.sd()).unet.register_to_config(sample_size=8)
    return pipe


@pytest.fixture
def pipe():
    return small()


@pytest.fixture(scope="module")
def calibrated():
    return prss.calibrate(small(), PROMPTS[:39], 0.2, batch_size=20, **SHORT)


@pytest.mark.slow
def test_other_prompts_are_flagged_at_about_the_rate_asked_for(pipe):
    thresholds = prss.calibrate(pipe, PROMPTS[::2], 0.2, batch_size=64, **SHORT)
    for method in ("ss", "watch"):
        guarded = guard(pipe, thresholds, method=method, max_attempts=1)
        reports = guarded(PROMPTS[1::2], generator=rng(), output_type="latent", **SHORT).reports
        assert 0.1 < sum(report.flagged for report in reports) / len(reports) < 0.3, method


@pytest.mark.long
def test_the_batch_size_does_not_change_the_result(pipe, calibrated):
    with counted_rows(pipe) as rows:
        other = prss.calibrate(pipe, PROMPTS[:39], 0.2, batch_size=13, **SHORT)
    assert max(rows) == 2 * 13
    assert other.scores == pytest.approx(calibrated.scores, rel=1e-4)
    assert other.flag == sorted(other.scores)[31]


def test_too_few_prompts_are_refused_before_any_work(pipe):
    with counted_rows(pipe) as rows, pytest.raises(prss.InputError, match=r"at least 99.* 98"):
        prss.calibrate(pipe, PROMPTS[:98], 0.01)
    assert rows == []


@pytest.mark.parametrize("rate", [0, 1, -0.1, math.nan])
def test_impossible_rates_are_refused(pipe, rate):
    with pytest.raises(prss.InputError, match="between 0 and 1"):
        prss.calibrate(pipe, PROMPTS, rate)


@pytest.mark.long
def test_an_interrupted_calibration_resumes(pipe, calibrated, tmp_path):
    def interrupt(module, args):
        if len(args[0]) == 2 * 19:
            raise KeyboardInterrupt

    def run():
        return prss.calibrate(pipe, PROMPTS[:39], 0.2, batch_size=20, checkpoint=tmp_path, **SHORT)

    hook = pipe.unet.register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        run()
    hook.remove()
    with counted_rows(pipe) as rows:
        resumed = run()
    assert resumed.scores == pytest.approx(calibrated.scores, rel=1e-5)
    assert resumed.detectors.keys() == calibrated.detectors.keys()
    for key, own in resumed.detectors.items():
        assert own.scores == pytest.approx(calibrated.detectors[key].scores, abs=0.02), key
    assert rows[:3] == [2 * 19] * 3 and max(rows) == 2 * 19


@pytest.mark.long
def test_a_model_is_calibrated_once(pipe):
    def rows_taken(**options):
        with counted_rows(pipe) as rows:
            made = prss.calibrate(pipe, PROMPTS[:4], 0.2, **SHORT | options)
        return sum(rows), made

    (rows, first), again = rows_taken(), rows_taken()
    assert rows and again == (0, first)
    assert rows_taken(cache=False)[0] == rows_taken(guidance_scale=3)[0] == rows
    pipe.unet.conv_out.weight.data *= 1.1
    assert rows_taken()[0] == rows
    callback = {"callback_on_step_end": lambda pipe, step, timestep, tensors: {}}
    assert rows_taken(**callback)[0] == rows_taken(**callback)[0] == rows


def test_a_cache_does_not_outlive_a_change_to_the_code(pipe, monkeypatch):
    def rows_taken():
        with counted_rows(pipe) as rows:
            prss.calibrate(pipe, PROMPTS[:1], 0.5, num_inference_steps=2)
        return sum(rows)

    first, again = rows_taken(), rows_taken()
    monkeypatch.setattr("prss.store.sources.package_digest", lambda: "edited")
    assert (again, rows_taken()) == (0, first)


def test_another_controlnet_is_calibrated_anew():
    pipe, arguments = family("sd-controlnet")
    first = prss.calibrate(pipe, PROMPTS[:1], 0.5, **arguments)
    for weight in pipe.controlnet.parameters():
        weight.data += 0.1
    assert prss.calibrate(pipe, PROMPTS[:1], 0.5, **arguments).flag != first.flag


@pytest.mark.slow
def test_the_time_is_stated_by_the_second_step(pipe, capsys, monkeypatch):
    clock, said = [0.0], []
    monkeypatch.setattr("prss.runtime.progress.time", SimpleNamespace(monotonic=lambda: clock[0]))

    def tick(*_):
        said.append(capsys.readouterr().err)
        clock[0] += 8

    pipe.unet.register_forward_pre_hook(tick)
    prss.calibrate(pipe, PROMPTS[:40], 0.2, batch_size=4, **SHORT)
    # With the first pass's eight images, there are twelve batches, each of three steps of 8 s.
    assert "Calibrating with 48 images on cpu in float32: about 5 minutes" in "".join(said[:3])


def test_thresholds_know_their_dtype_and_a_file_can_hold_several(pipe, calibrated, tmp_path):
    pipe.to(dtype=torch.bfloat16)
    with pytest.warns(prss.UncalibratedWarning, match="made in float32.* in bfloat16"):
        (report,) = guard(pipe, calibrated)(PROMPT, **SHORT).reports
    assert "bfloat16" in report.notes[0]
    own = prss.calibrate(pipe, PROMPTS[:4], 0.2, **SHORT)
    calibrated.merge(own).save(tmp_path / "both.json")
    both = prss.Thresholds.load(tmp_path / "both.json")
    assert [x.conditions.dtype for x in both.entries()] == ["float32", "bfloat16"]
    assert guard(pipe, both)(PROMPT, **SHORT).reports[0].flag == own.flag != calibrated.flag
    longer = prss.calibrate(pipe, PROMPTS[:4], 0.2, **SHORT | {"num_inference_steps": 4})
    chosen = calibrated.merge(longer).select("magnitude", own.conditions, Reach.ANY_SCHEDULE)
    assert chosen.flag == longer.flag


def test_a_file_holds_everything(calibrated, tmp_path):
    calibrated.save(path := tmp_path / "new" / "thresholds.json")
    assert prss.Thresholds.load(path) == calibrated
    entry = json.loads(path.read_text())["entries"][0]
    assert (entry["signal"], entry["conditions"]["first_timestep"]) == ("magnitude", 667)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 3', '"version": 4', "Upgrade"),
        ('"flag": 1.0', '"flag": NaN', "finite"),
        ('"flag": 1.0', '"flag": "1"', "finite"),
        ('"ramp_end": 5.0', '"ramp_end": 2', "below"),
        ("prss-thresholds", "other", "not a thresholds file"),
        ("{", "", "Can't read"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, old, new, cause):
    prss.Thresholds(1, 3, 5).save(path := tmp_path / "thresholds.json")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(prss.ThresholdsError, match=cause):
        prss.Thresholds.load(path)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [({"num_inference_steps": 4}, "first timestep 667"), ({"height": 8, "width": 24}, "not 24x8")],
)
def test_other_settings_are_caught_before_any_work(pipe, calibrated, arguments, cause):
    with counted_rows(pipe) as rows, pytest.raises(prss.ThresholdsError, match=cause):
        guard(pipe, calibrated, method="prss")(PROMPT, **SHORT | arguments)
    assert rows == []


def test_another_signal_is_caught(pipe, calibrated):
    with pytest.raises(prss.ThresholdsError, match="--signal masked"):
        guard(pipe, calibrated, signal="masked")


def test_a_model_is_known_by_its_weights(pipe, calibrated):
    pipe.register_to_config(_name_or_path="moved/elsewhere")
    pipe.to(dtype=torch.bfloat16).to(dtype=torch.float32)
    assert guard(pipe, calibrated)(PROMPT, **SHORT).reports[0].flag == calibrated.flag
    for parameter in pipe.unet.parameters():
        parameter.data += 1e-3
    with pytest.raises(prss.ThresholdsError, match="weights of moved/elsewhere differ"):
        guard(pipe, calibrated)(PROMPT, **SHORT)


def test_loras_are_recorded_and_a_mismatch_is_caught(pipe, calibrated):
    add_lora(pipe)
    with_lora = prss.calibrate(pipe, PROMPTS[:4], 0.2, **SHORT)
    assert guard(pipe, with_lora)(PROMPT, **SHORT).reports[0].flag == with_lora.flag
    add_lora(other := small(), seed=1)
    half = {"cross_attention_kwargs": {"scale": 0.5}}
    misfits = [
        (pipe, calibrated, {}),
        (small(), with_lora, {}),
        (other, with_lora, {}),
        (pipe, with_lora, half),
    ]
    for model, thresholds, arguments in misfits:
        with pytest.raises(prss.ThresholdsError, match="LoRA"):
            guard(model, thresholds, method="watch")(PROMPT, **SHORT, **arguments)
        (report,) = guard(model, thresholds)(PROMPT, **SHORT, **arguments).reports
        judge = "lora" if hasattr(model.unet, "peft_config") else "upside down"
        assert {"glance", judge} <= {score.detector for score in report.scores}
        assert report.evidence is None


def test_one_file_covers_several_sizes(pipe, calibrated, tmp_path):
    size = SHORT | {"height": 16, "width": 16}
    large = prss.calibrate(pipe, PROMPTS[:4], 0.2, **size)
    calibrated.merge(replace(large, flag=123)).merge(large).save(tmp_path / "both.json")
    guarded = guard(pipe, prss.Thresholds.load(tmp_path / "both.json"))
    assert guarded(PROMPT, **SHORT).reports[0].flag == calibrated.flag
    assert guarded(PROMPT, **size).reports[0].flag == large.flag > calibrated.flag


@pytest.mark.parametrize(
    ("part", "name"),
    [
        ("text_encoder", "encoder.layers.0.mlp.fc1.weight"),
        ("text_encoder", "token_embedding.weight"),
        ("unet", "conv_out.bias"),
        ("unet", "up_blocks.0.resnets.1.conv2.weight"),
    ],
)
def test_a_fine_tune_of_any_layer_is_another_model(pipe, calibrated, part, name):
    (weight,) = [x for key, x in getattr(pipe, part).named_parameters() if key.endswith(name)]
    tuned = weight.data[len(weight) // 2 :]
    tuned += 1e-4 * torch.randn(tuned.shape, generator=rng())
    with pytest.raises(prss.ThresholdsError, match=r"weights .* differ"):
        guard(pipe, calibrated)(PROMPT, **SHORT)


@pytest.mark.parametrize(
    "change",
    [
        lambda pipe: pipe.to(dtype=torch.float16),
        lambda pipe: pipe.to(dtype=torch.float16).to(dtype=torch.bfloat16),
        lambda pipe: pipe.text_encoder.resize_token_embeddings(700, mean_resizing=False),
        lambda pipe: pipe.fuse_qkv_projections(vae=False),
        lambda pipe: (add_lora(pipe), pipe.disable_lora()),
        lambda pipe: pipe.unet.to(memory_format=torch.channels_last),
    ],
)
@pytest.mark.filterwarnings("ignore:The thresholds were made in float32")
def test_what_leaves_the_weights_alone_is_the_same_model(pipe, calibrated, change):
    change(pipe)
    assert guard(pipe, calibrated)(PROMPT, **SHORT).reports[0].flag == calibrated.flag


def test_tensors_that_print_alike_do_not_share_a_checkpoint(pipe, tmp_path):
    one = torch.randn(1, 4, 16, 16, generator=rng())
    (other := one.clone())[:, :, 4:12] *= 3
    assert str(one) == str(other)

    def scores(latents, checkpoint):
        settings = SHORT | {"batch_size": 1, "checkpoint": checkpoint, "latents": latents}
        settings |= {"height": 16, "width": 16}
        return prss.calibrate(pipe, PROMPTS[:2], 0.5, **settings).scores

    assert scores(one, tmp_path) != scores(other, tmp_path) == scores(other, None)
    with counted_rows(pipe) as rows:
        scores(other.clone(), tmp_path)
    assert rows == []


def test_calibration_is_of_the_plain_run_whatever_the_call_adds(pipe):
    def scores(**arguments):
        return prss.calibrate(pipe, PROMPTS[:3], 0.5, batch_size=1, **SHORT, **arguments).detectors

    cutoff = SDCFGCutoffCallback(None, 0)
    assert scores(negative_prompt="blurry") == scores(callback_on_step_end=cutoff) == scores()


def test_a_flag_alone_starts_the_ramp():
    assert prss.Thresholds(flag=3) == prss.Thresholds(3, 3, 5)
    assert prss.Thresholds(flag=-1).ramp(0, [1e-9]) == 1
