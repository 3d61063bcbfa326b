"""Today's code against what commit 0d441be stored. See released_0d441be.py."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
import released
import released_0d441be as then
import requests
from commands import json_lines, run
from released import PARTLY, PLAIN, assert_holds
from released_0d441be import COMMANDS, GOLDEN
from servers import launched

import prss
from prss.workflows.evaluate.fetching import fetch


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The stored files in the working folder, as if they had been made there."""
    shutil.copytree(GOLDEN, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PRSS_CACHE", str(tmp_path / "cache"))
    released.write_inputs()
    released.replace_root(tmp_path, released.ROOT, str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("name", then.RUNS)
def test_thresholds_go_on_guarding_their_base_model(stored, name):
    prss.Thresholds.load("thresholds.json").save("again.json")
    report = then.guarded_run(name, prss.Thresholds.load("again.json"))
    before = json.loads(Path("runs.json").read_text())[name]
    kept = "method status flagged flagged_by flag magnitude evidence evidence_limit"
    assert_holds(report, {key: before[key] for key in kept.split()})
    scores = [{x["detector"]: x for x in each["scores"]} for each in (report, before)]
    assert_holds(*scores)


def test_thresholds_refuse_a_lora_that_they_cannot_judge(stored):
    pipe = prss.testbed.load_pipeline()
    pipe.load_lora_weights(prss.testbed.LORA / "checkpoints", weight_name="bag-600.safetensors")
    with pytest.raises(prss.ThresholdsError, match=r"a LoRA can't be judged.*prss calibrate"):
        prss.Guard(pipe, prss.Thresholds.load("thresholds.json"))("a photo of sks bag")


@pytest.mark.long
def test_a_calibration_beside_the_old_cache_gives_the_same_flag(stored):
    Path("ordinary.txt").write_text("\n".join(then.ORDINARY))
    run(*COMMANDS["calibrate"].split(), "--out", "again.json")
    flags = [prss.Thresholds.load(name).flag for name in ("again.json", "thresholds.json")]
    assert_holds(*flags)


def test_generates_report(stored):
    assert "Nothing is left" in run(*COMMANDS["generate"].split(), "--resume").output


def test_an_interrupted_scan(stored):
    before = json_lines(Path("scan.jsonl"))
    Path("scan.jsonl").unlink()
    Path("scan.jsonl.partial/scanning/000001.json").unlink()
    run(*COMMANDS["scan"].split())
    assert_holds(json_lines(Path("scan.jsonl")), before)


def test_an_audit_and_its_index(stored):
    released.resume_audit(stored, lambda: run(*COMMANDS["audit"].split(), status=4))


@pytest.mark.long
def test_an_evaluation_is_redrawn_and_extended(stored, request):
    before = pd.read_parquet("run/results.parquet")
    assert "watch" in run("report", "run").output
    request.getfixturevalue("no_figures")
    run(*then.EVALUATE.split(), "--methods", "ss", "--false-alarms", "0.1")
    now = pd.read_parquet("run/results.parquet")
    pd.testing.assert_frame_equal(now[: len(before)], before, rtol=5e-3, atol=5e-3)
    assert list(now.false_alarms[len(before) :]) == [0.1] * 2


def test_fetched_links_are_not_fetched_again(stored):
    sources = json.loads(Path("fetched/links.json").read_text())["sources"]
    with mock.patch("socket.socket", side_effect=AssertionError):
        fetched = fetch(sources, Path("fetched"), None)
    assert fetched.links == {"tried": 2, "dead": 1}
    assert [(x.prompt, x.images[0].name) for x in fetched.items] == [("one", "0000.png")]


def test_the_paraphrase_cache(stored):
    with mock.patch.object(prss.LocalParaphraser, "ask", side_effect=AssertionError):
        found = list(prss.LocalParaphraser(**released.LLM, cache="paraphrases")(PLAIN))
    assert found == json.loads(Path("paraphrases.json").read_text()) != []


@pytest.mark.long
def test_the_servers_allowances_links_and_log(stored):
    (linked,) = Path("cache/links").iterdir()
    os.utime(linked)
    with launched(*then.SERVE.split()) as (_, address):
        link = requests.get(address + Path("link.txt").read_text(), timeout=60)
        body = {"prompt": PARTLY, "seed": 0}
        assert requests.post(f"{address}/v1/images/generations", json=body, timeout=60).ok
    assert link.content == linked.read_bytes()
    event, old, new = json_lines(Path("log.jsonl"))
    assert new["allowed"] in event.values()
    assert old.keys() <= new.keys()
    assert "2 images" in run("report", "log.jsonl").output
