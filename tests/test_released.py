"""Today's code against what commit 6645920 made, stored and offered. See released.py."""

import json
import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import released
import requests
from commands import json_lines, run
from released import COMMANDS, GOLDEN, PLAIN, PROMPTS, WHOLE, assert_holds
from safetensors.torch import load_file
from served import decoded
from servers import launched
from tiny import every_unets_rows, relative_error, rng

import prss
from prss.extend import register_method

# CHANGELOG.md has the upgrade steps for those that the manual showed.
REDESIGNED = r"prss\.extend\.(Case|Probe|Method|Signal|register_signal)"
REDESIGNED += r"|prss\.Thresholds($|\.(profile|evidence_limit|select|for_signal))"


@pytest.mark.long
@pytest.mark.parametrize("name", released.RUNS)
def test_a_guarded_run_gives_the_same_latents_and_reports(name):
    result = released.guarded_run(name)
    reports = json.loads((GOLDEN / "runs.json").read_text())[name]
    assert_holds([report.to_dict() for report in result.reports], reports)
    assert relative_error(result.images, load_file(GOLDEN / "runs.safetensors")[name]) < 5e-3


def test_every_name_parameter_and_flag_is_still_taken():
    then, now = json.loads((GOLDEN / "surface.json").read_text()), released.surface()
    for command, flags in then["flags"].items():
        assert set(flags) <= set(now["flags"][command]), command
    kept = {name: x for name, x in then["names"].items() if not re.match(REDESIGNED, name)}
    assert kept.keys() <= now["names"].keys()
    for name, parameters in kept.items():
        if parameters:
            before, after = (
                [p[0] for p in each if p[1] == "POSITIONAL_OR_KEYWORD"]
                for each in (parameters, now["names"][name])
            )
            assert after[: len(before)] == before, name
            assert {p[0] for p in parameters} <= {p[0] for p in now["names"][name]}, name
            required = {p[0] for p in now["names"][name] if p[2]}
            assert required <= {p[0] for p in parameters if p[2]}, name


def test_a_released_name_cannot_be_registered_again():
    with pytest.raises(prss.InputError, match="already"):
        register_method("prss", prss.extend.Method([], []))


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The stored files in the working folder, as if they had been made there."""
    shutil.copytree(GOLDEN / "stored", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    released.write_inputs()
    released.replace_root(tmp_path, released.ROOT, str(tmp_path))
    return tmp_path


def test_thresholds(stored, testbed):
    (then,) = json.loads(Path("thresholds.json").read_text())["entries"]
    prss.Thresholds.load("thresholds.json").save("again.json")
    thresholds = prss.Thresholds.load("again.json")
    assert list(thresholds.scores) == then["scores"]
    assert thresholds.detectors["whole run"].scores == then["profile"]["scores"]
    for method in ("watch", "prss"):
        guard = prss.Guard(testbed, thresholds, lambda prompt: [], method, on_unresolved="ignore")
        (report,) = guard(PLAIN, generator=rng(), num_inference_steps=4).reports
        assert (report.method, report.flag) == (method, then["flag"])


def test_the_default_guard_refuses_them_even_beside_a_newer_entry(stored, testbed):
    old, small = prss.Thresholds.load("thresholds.json"), {"width": 16, "height": 16}
    with pytest.raises(prss.ThresholdsError, match="prss calibrate --model testbed"):
        prss.Guard(testbed, old)
    both = old.merge(prss.calibrate(testbed, PROMPTS, **released.CALIBRATION | small))
    guard = prss.Guard(testbed, both, lambda prompt: [], on_unresolved="ignore")
    assert guard(PLAIN, num_inference_steps=4, **small).reports[0].method == "auto"
    with pytest.raises(prss.ThresholdsError, match=r"prss calibrate .* --width 32"):
        guard(PLAIN, num_inference_steps=4)


def test_a_calibration_beside_its_old_checkpoint_gives_the_same_flag(stored, testbed):
    again = prss.calibrate(testbed, PROMPTS, checkpoint="checkpoint", **released.CALIBRATION)
    assert again.flag == pytest.approx(prss.Thresholds.load("thresholds.json").flag, rel=1e-4)


def test_generates_report(stored):
    assert "Nothing is left" in run(*COMMANDS["generate"].split(), "--resume").output
    run(*COMMANDS["generate"].split(), "--out", "again", "--method", "watch")
    now, then = (json_lines(Path(folder, "report.jsonl")) for folder in ("again", "images"))
    assert_holds(now, [line | {"settings": now[0]["settings"]} for line in then])


def test_an_interrupted_scan(stored):
    then = json_lines(Path("scan.jsonl"))
    Path("scan.jsonl").unlink()
    Path("scan.jsonl.partial/scanning/000001.json").unlink()
    run(*COMMANDS["scan"].split())
    assert json_lines(Path("scan.jsonl"))[:2] == then[:2]
    assert_holds(json_lines(Path("scan.jsonl")), then)


def test_an_audit_and_its_index(stored):
    released.resume_audit(stored, lambda: run(*COMMANDS["audit"].split(), status=4))


@pytest.mark.long
def test_an_evaluation_is_redrawn_and_extended(stored, request):
    then = pd.read_parquet("run/results.parquet")
    assert "ss" in run("report", "run").output
    request.getfixturevalue("no_figures")
    with every_unets_rows() as rows:
        run(*released.EVALUATE.split(), "--methods", "ss", "--false-alarms", "0.04")
    now = pd.read_parquet("run/results.parquet")
    pd.testing.assert_frame_equal(now[: len(then)][then.columns], then)
    assert list(now.false_alarms[len(then) :]) == [0.04] * 2
    # Only first steps: the stored generations serve the new point.
    assert sum(rows) < 20
    assert prss.FixedParaphraser.load("run/paraphrases.jsonl")(WHOLE)


def test_the_paraphrase_cache(stored):
    with mock.patch.object(prss.LocalParaphraser, "ask", side_effect=AssertionError):
        found = list(prss.LocalParaphraser(**released.LLM, cache="paraphrases")(PLAIN))
    assert found == json.loads(Path("paraphrases.json").read_text()) != []


@pytest.mark.long
def test_the_servers_reply_routes_and_log(stored):
    command = "prss serve --model testbed --method watch --detailed --log log.jsonl"
    with launched(*command.split()) as (_, address):
        body = {"prompt": WHOLE, "seed": 0}
        reply = requests.post(f"{address}/v1/images/generations", json=body, timeout=60).json()
        for route in ("", "v1/models", "health", "metrics"):
            assert requests.get(f"{address}/{route}", timeout=60).ok
    then = json.loads(Path("reply.json").read_text())
    # Another CPU rounds differently, so the pictures are compared and not their files.
    ours, theirs = (np.asarray(decoded(x["data"][0].pop("b64_json")), int) for x in (reply, then))
    assert ours.shape == theirs.shape and abs(ours - theirs).max() <= 2
    assert_holds(reply, then | {"created": reply["created"]})
    old, new = json_lines(Path("log.jsonl"))
    assert_holds(new, old | {"time": new["time"]})
