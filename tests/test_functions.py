"""`prss.scan`, `prss.audit` and `prss.evaluate` give what their commands give."""

import inspect
import json
from pathlib import Path

import pandas as pd
import pytest
import typer
from commands import ORDINARY, PLANTS, json_lines, run
from released import write_inputs
from tiny import PROMPT, counted_rows

import prss
from prss.cli.app import app
from prss.options import DescriptorOptions, ParaphraseOptions
from prss.testbed import load_thresholds
from prss.workflows.model import Model


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs()


def test_scan(testbed):
    prompts = [ORDINARY[0], PLANTS[0].prompt, ORDINARY[1]]
    rows = prss.scan(testbed, iter(prompts), thresholds=load_thresholds(), batch_size=2)
    Path("three.txt").write_text("\n".join(prompts))
    run("scan", "three.txt", "--model", "testbed", "--batch-size", 2)
    assert [(x.prompt, x.score, x.flagged) for x in rows] == [
        (x["prompt"], x["score"], x["flagged"]) for x in json_lines(Path("scan.jsonl"))
    ]
    assert [row.flagged for row in rows] == [False, True, False]
    assert prss.scan("testbed", Path("three.txt"), batch_size=2) == rows


def test_scan_takes_the_calibrated_steps_and_size_and_any_sampler(pipe):
    settings = {"num_inference_steps": 3, "width": 8, "height": 24}
    thresholds = prss.calibrate(pipe, ORDINARY[:3], 0.5, **settings)
    assert (
        prss.scan(pipe, [PROMPT], thresholds)[0].score
        == prss.scan(pipe, [PROMPT], **settings)[0].score
    )
    assert prss.scan(pipe, []) == []
    assert (
        "ranked only"
        in run("scan", "prompts.txt", "--model", "testbed", "--scheduler", "dpm++").output
    )


@pytest.mark.long
def test_audit(testbed):
    result = prss.audit(testbed, "data", images=1)
    assert result.copied == sorted(Path("data").resolve().glob("*.png"))
    assert (result.report, sorted(x.name for x in Path().iterdir())) == (
        None,
        ["data", "prompts.txt"],
    )
    run("audit", "data", "--model", "testbed", "--images", 1, status=4)
    stored = json.loads(Path("prss-audit/audit.json").read_text())
    named = [copy | {"source": Path(copy["source"]).name} for copy in result.copies]
    assert stored["copies"] == json.loads(json.dumps(named))


@pytest.mark.slow
def test_evaluate(testbed):
    sweep = {"dataset": "data", "images": 1, "signals": "magnitude", "false_alarms": 0.05}
    summary = prss.evaluate(model=testbed, out="ours", methods=["ss"], **sweep)
    flags = [x for k, v in sweep.items() for x in (f"--{k.replace('_', '-')}", v)]
    run("evaluate", "--model", "testbed", "--out", "theirs", "--methods", "ss", *flags)
    assert list(summary.method) == ["none", "ss"]
    pd.testing.assert_frame_equal(
        *(pd.read_parquet(f"{x}/results.parquet") for x in ("ours", "theirs"))
    )


@pytest.mark.parametrize("function", [prss.evaluate, prss.audit])
def test_every_option_of_the_command_is_an_argument(function):
    options = {p.name for p in typer.main.get_command(app).commands[function.__name__].params}
    takers = function, Model, ParaphraseOptions, DescriptorOptions
    taken = {name for each in takers for name in inspect.signature(each).parameters}
    # The exit status is the command's own, and pipeline arguments are given as they are.
    assert options - taken <= {"max_copies", "argument", "more_loras"}


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda pipe: prss.scan(pipe, "one prompt"), "not one string"),
        (lambda pipe: prss.scan(pipe, [""]), "empty"),
        (lambda pipe: prss.scan(pipe, ["a"], noises=0), "at least 1"),
        (lambda pipe: prss.scan(pipe, ["a"], treshold=1), "no argument 'treshold'"),
        (lambda pipe: prss.audit(pipe, "absent"), "absent"),
        (lambda pipe: prss.audit(pipe, "data", scheduler="ddim"), "your own pipeline"),
        (lambda pipe: prss.evaluate(pipe, out="run"), "dataset"),
        (lambda pipe: prss.Guard(pipe, references="data"), r"prss.References\("),
        (lambda pipe: prss.Guard(pipe.unet), "not a diffusers pipeline"),
    ],
)
def test_bad_input_is_named_before_any_work(pipe, attempt, cause):
    with counted_rows(pipe) as rows, pytest.raises(prss.InputError, match=cause):
        attempt(pipe)
    assert rows == []
