"""Observing, other false-alarm rates, and what `prss report` makes of the logs."""

import gzip
import json
import shutil

import numpy as np
import pytest
import torch
from commands import ORDINARY, PLANTS, json_lines, refusal, run
from hypothesis import given
from hypothesis import strategies as st
from released import GOLDEN
from served import PLANT, post, serving
from tiny import rng

import prss
from prss.core.equations import conformal_limit, rarity
from prss.store.decisions import DecisionLog
from prss.testbed import PLANTED, load_paraphraser, load_thresholds
from prss.workflows.report.decisions import summarise

STEPS = {"num_inference_steps": 10}


@given(
    st.lists(st.integers(0, 30), min_size=19, max_size=60), st.integers(-1, 31), st.integers(5, 60)
)
def test_a_score_is_flagged_from_its_rarity_on(scores, score, percent):
    flagged = score > conformal_limit(scores, percent / 100)
    assert flagged == (round(rarity(score, scores), 9) <= percent / 100)


@pytest.mark.parametrize("method", ["auto", "watch"])
def test_observing_gives_stock_and_what_enforcing_does(testbed, method):
    prompts, settings = (
        [PLANT, ORDINARY[0]],
        (testbed, load_thresholds(), load_paraphraser(), method),
    )
    generators = rng(), rng(), rng()
    observer = prss.Guard(*settings, on_unresolved="raise", mode="observe")
    seen, stock, enforced = (
        call(prompts, generator=own, **STEPS)
        for call, own in zip((observer, testbed, prss.Guard(*settings)), generators, strict=True)
    )
    assert np.array_equal(seen.images, stock.images)
    assert torch.equal(generators[0].get_state(), generators[1].get_state())
    (copy, plain), treated = seen.reports, enforced.reports[0]
    assert (copy.status, copy.applied, plain.status, plain.would_have) == (
        "unresolved",
        "none",
        "clean",
        None,
    )
    outcome = copy.would_have
    assert (outcome.status, outcome.applied, outcome.prompt_used) == (
        "mitigated",
        treated.applied,
        treated.prompt_used,
    )
    assert copy.evidence > treated.evidence
    assert len(copy.trace) == 10


def test_observing_by_references_names_the_match(testbed):
    guard = prss.Guard(
        testbed,
        references=prss.References(PLANTED, "backdrop"),
        paraphraser=load_paraphraser(),
        mode="observe",
    )
    (report,) = guard(PLANT, generator=rng(), **STEPS).reports
    assert (report.flagged_by, report.matched.path) == ("references", str(PLANTS[0].images[0]))
    with pytest.raises(prss.InputError, match="enforce or observe"):
        prss.Guard(testbed, load_thresholds(), mode="watch")


def test_generate_observes_and_takes_a_rate(tmp_path):
    common = "--model", "testbed", "--steps", 6, "--out", tmp_path
    assert "would have been" in run("generate", PLANT, *common, "--observe").output
    run("generate", PLANT, *common, "--resume")
    run("generate", PLANT, *common, "--resume", "--false-alarms", 0.2)
    seen, usual, eager = (json_lines(tmp_path / f"report{x}.jsonl")[0] for x in ("", "-2", "-3"))
    assert (seen["observed"], usual["status"]) == (True, "mitigated")
    assert eager["flag"] == load_thresholds().at(0.2).flag < usual["flag"]
    assert "needs at least" in refusal("generate", PLANT, *common, "--false-alarms", 1e-5)
    assert "--observe" in refusal(
        "generate", PLANT, *common, "--observe", "--on-unresolved", "error"
    )


@pytest.mark.long
def test_a_replay_agrees_with_a_guard_at_that_rate(model, tmp_path):
    log, prompts = tmp_path / "log.jsonl", [PLANT, *ORDINARY[:5]]
    with serving(model, method="watch", mode="observe", log=DecisionLog(log)) as address:
        for prompt in prompts:
            assert post(address, prompt, seed=0, steps=10).ok
    replays = summarise([log], [0.0001, 0.01, 0.5]).replays
    assert replays[0.0001] == {"unknown": 6}
    for rate in (0.01, 0.5):
        guard = prss.Guard(
            model.pipe,
            load_thresholds().at(rate),
            lambda _: [],
            "watch",
            "magnitude",
            "ignore",
            max_attempts=1,
        )
        reports = guard(prompts, generator=[rng(0) for _ in prompts], **STEPS).reports
        flagged = sum(report.flagged for report in reports)
        assert replays[rate] == {"flagged": flagged, "passed": 6 - flagged}
    assert replays[0.01]["flagged"] < replays[0.5]["flagged"]


def test_report_reads_rotated_old_and_torn_logs(tmp_path):
    log, old = tmp_path / "log.jsonl", (GOLDEN / "stored/log.jsonl").read_bytes()
    (tmp_path / "log.jsonl.2.gz").write_bytes(gzip.compress(old))
    (tmp_path / "log.jsonl.bak").write_bytes(old)
    clean = json.loads(old) | {"status": "clean", "flagged": False, "applied": "none"}
    (tmp_path / "log.jsonl.1").write_text(json.dumps(clean | {"time": 1e9}) + "\n\n")
    log.write_bytes(old[:40])
    DecisionLog(log).append([clean, {"event": "takedown"}])
    summary = summarise([log, tmp_path / "log.jsonl.1"])
    assert {k: (x["images"], x["flagged"]) for k, x in summary.periods.items()} == {
        "2001-09-09 01:00": (1, 0),
        "2026-12-26 07:00": (2, 1),
    }
    shown = run("report", log).output
    assert all(x in shown for x in ("1 (33.3%)", "prss", "1 takedown", "1 damaged"))


def test_report_refuses_what_is_no_log(tmp_path):
    assert "no run or decision log" in refusal("report", tmp_path / "none.jsonl")
    assert "is no decision" in refusal("report", shutil.copy(PLANTS[0].images[0], tmp_path))
    (newer := tmp_path / "newer.jsonl").write_text('{"version": 9, "time": 0}')
    assert "Upgrade" in refusal("report", newer)
