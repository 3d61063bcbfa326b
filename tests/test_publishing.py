"""Results that a researcher can publish, from their own plug-in too."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import ORDINARY, PLANTS, refusal, run
from tiny import counted_rows, every_unets_rows, rng

import prss
from prss import testbed as zoo
from prss.methods import METHODS
from prss.store.sources import source_digest
from prss.workflows.evaluate import comparisons, tables
from prss.workflows.evaluate.figures import Plotter
from prss.workflows.evaluate.origins import digest_of

PLUGIN = """
from prss.extend import FirstStep, Method, Plan, register_method

def text(attempt):
    return {text}

def plans(attempt, history):
    yield Plan("own", prompt=text(attempt), identity="the same name")

register_method("{name}", Method([FirstStep()], [plans]))
"""


def sweep(out, *options):
    prss.Thresholds(0, 2, 6).save(limits := out.with_name("limits.json"))
    usual = (
        "--model testbed --limit 1 --images 1 --steps 6 --guidance 3 --signals magnitude --flags 0"
    )
    for name in {"mine", "other_1"} & METHODS.keys():
        del METHODS[name]
    with every_unets_rows() as rows:
        run(
            "evaluate",
            *usual.split(),
            "--thresholds",
            limits,
            "--out",
            out,
            "--batch-size",
            2,
            *options,
        )
    lines = pd.read_csv(out / "tables/summary.csv").query("kind != 'ordinary'")
    return lines.groupby("method").copies.mean().to_dict(), sum(rows)


@pytest.mark.long
def test_an_edited_plugin_is_redone_alone_and_an_absent_one_is_kept(tmp_path, no_figures):
    def plugin(name, text):
        (path := tmp_path / f"{name}.py").write_text(PLUGIN.format(name=name, text=text))
        return "--plugin", path

    out, same = tmp_path / "run", 'attempt.prompt + " ,"'
    both = *plugin("mine", same), *plugin("other_1", same), "--methods", "mine,other_1"
    copies, rows = sweep(out, *both)
    assert copies == {"none": 1, "mine": 1, "other_1": 1}
    assert sweep(out, *both) == (copies, 0)

    before = pd.read_parquet(out / "results.parquet").attrs["sources"]
    plugin("mine", '"a red dress"')
    copies, redone = sweep(out, *both)
    assert copies == {"none": 1, "mine": 0, "other_1": 1} and redone < 0.6 * rows

    assert sweep(out, "--methods", "ss", "--baseline", "mine")[0].items() >= copies.items()
    after = pd.read_parquet(out / "results.parquet").attrs["sources"]
    assert after["method mine"]["origin"] == "mine.py"
    assert [name for name in before if before[name] != after[name]] == ["method mine"]
    paired = pd.read_csv(out / "tables/differences.csv").query("kind == 'global'")
    assert paired.set_index("method").copies["other_1"] == 1
    assert r"other\_1" in (out / "tables/differences.tex").read_text()
    assert "It has: none, mine" in refusal("report", out, "--baseline", "absent")

    # An interrupted command leaves some batches from each version.
    batch = json.loads((path := out / "generating/000001.json").read_text())
    next(sources for key, sources in batch["digests"].items() if "mine" in key)[0] = "older"
    path.write_text(json.dumps(batch))
    with pytest.raises(AssertionError, match="two versions of the method mine"):
        sweep(out, "--methods", "ss")


def test_code_with_no_file_is_never_taken_for_unchanged():
    exec("def plans(attempt, history): ...", names := {})
    assert source_digest([names["plans"]]) != source_digest([names["plans"]])


def test_version_1s_rows_are_redone_only_for_the_method_that_was_corrected(tmp_path, no_figures):
    options = tmp_path / "run", "--methods", "initial-noise,random-tokens"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("prss.remedies.initial_noise.MAX_UPDATES", 1)
        sweep(*options)
        for path in tmp_path.glob("run/generating/*.json"):
            del (batch := json.loads(path.read_text()))["digests"]
            for row in (row for rows in batch["rows"].values() for row in rows):
                row["clip"] = -1
            path.write_text(json.dumps(batch))
        sweep(*options)
    rows = pd.read_parquet(tmp_path / "run/results.parquet")
    assert set(rows.method[rows["clip"] != -1]) == {"initial-noise"}


def test_our_methods_digest_is_the_same_in_a_copy_until_the_core_changes(tmp_path):
    weights = shutil.ignore_patterns("*.safetensors")
    shutil.copytree(Path(prss.__file__).parent, tmp_path / "prss", ignore=weights)
    code = "from prss.store.sources import source_digest as digest; print(digest([]), end='')"

    def theirs():
        return subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)

    assert theirs() == digest_of("method", "prss")
    with (tmp_path / "prss/core/equations.py").open("a") as file:
        file.write("EDITED = True\n")
    assert theirs() != digest_of("method", "prss")


@pytest.mark.parametrize("arguments", [{}, {"negative_prompt": "blue"}])
@pytest.mark.slow
def test_the_cost_is_what_the_guard_takes_alone(testbed, tmp_path, no_figures, arguments):
    methods = "prss,pe,pr,watch,auto,delayed-guidance"
    settings = {"limit": 1, "images": 1, "signals": "magnitude", "false_alarms": 0.05, "steps": 8}
    thresholds = prss.calibrate(testbed, ORDINARY[:19], 0.05, batch_size=19, num_inference_steps=8)
    prss.evaluate(
        "testbed", out=tmp_path, methods=methods, thresholds=thresholds, **settings, **arguments
    )
    rows = pd.read_parquet(tmp_path / "results.parquet").query(
        "method != 'none' and kind != 'local'"
    )
    alone = []
    for row in rows.itertuples():
        guard = prss.Guard(
            testbed, thresholds, zoo.load_paraphraser(), row.method, on_unresolved="ignore"
        )
        with counted_rows(testbed) as counts:
            guard(row.prompt, generator=rng(row.seed), num_inference_steps=8, **arguments)
        alone.append(sum(counts))
    assert list(16 * rows.cost) == pytest.approx(alone, abs=2)
    assert max(alone) > 24


def test_copies_at_matched_utility_by_hand():
    points = [("none", np.nan, 30, 1, 0), ("m", 3, 28, 0.5, 0.5), ("m", 1, 24, 0, 1)]
    rows = pd.DataFrame(
        {"kind": "global", "method": method, "signal": "magnitude", "ramp": "", "flag": flag}
        | {"false_alarms": np.nan, "item": item, "image": 0, "clip": clip, "flagged": flagged}
        | {"copies": float(item < 4 * copies), "status": "clean", "cost": 1, "changed": False}
        for method, flag, clip, copies, flagged in points
        for item in range(4)
    )
    found = comparisons.matched(rows, [31, 29, 27, 20])
    assert list(found.copies) == pytest.approx([np.nan, 0.75, 0.375, 0], nan_ok=True)
    assert found.copies_high.iloc[-1] > 0.5


def test_a_name_stays_text_in_latex():
    table = tables.Table("100%", ["a"], [[(r"[x] \input{y} & $_#~^", "-1 to 2")]], 1)
    text = tables.latex(table, "")
    assert r"{[}x] \textbackslash{}input\{y\} \& \$\_\#\textasciitilde{}\textasciicircum{}" in text
    assert r"100\%" in text and "$-$1 to 2" in text


def test_a_long_latex_table_is_split_and_loses_no_row():
    text = tables.latex(tables.Table("t", ["a"], [[(f"r{n}", "")] for n in range(70)], 1), "")
    assert text.count(r"\begin{table}") == 3
    assert re.findall(r"^r(\d+)", text, re.M) == [str(n) for n in range(70)]


def test_each_curve_has_its_own_look_whatever_is_loaded():
    names = [x for x in METHODS if x != "none"] + ["mine", "_yours"]
    curves = [(name, signal, "") for name in names for signal in ("magnitude", "masked")]
    numbers = {f"{x}{end}": 1.0 for x in ("clip", "copies") for end in ("", "_low", "_high")}
    lines = pd.DataFrame(curves, columns=["method", "signal", "ramp"])
    lines = lines.assign(kind="global", flag=1, flagged=1, **numbers)

    def drawn(shown):
        figure = Plotter(curves).tradeoff(shown, ("copies", ""))
        assert len(figure.legends[0].texts) == len(shown)
        return {x.get_label(): x for x in figure.axes[0].lines}

    every, few = drawn(lines), drawn(lines[-3:])
    assert len({(x.get_marker(), x.get_fillstyle()) for x in every.values()}) == len(curves)
    assert all(x.get_color() == every[name].get_color() for name, x in few.items())
    # They all lie on one spot, so each must be smaller than the one below it.
    sizes = [x.get_markersize() for x in every.values()]
    assert sizes == sorted(set(sizes), reverse=True)


def test_a_sweep_warns_of_another_dtypes_thresholds(tmp_path, no_figures):
    small = {"methods": "ss", "signals": "magnitude", "false_alarms": 0.01, "limit": 1, "images": 1}
    with pytest.warns(prss.UncalibratedWarning, match="made in float32"):
        prss.evaluate("testbed-flow", out=tmp_path, dtype="bf16", **small)


def test_a_stored_run_holds_no_absolute_path(tmp_path, no_figures):
    def evaluated(home, out):
        return prss.evaluate(
            home / "pipeline",
            **{"dataset": home / "planted", "clip": str(home / "clip"), "descriptor": "backdrop"},
            **{"methods": "delayed-guidance", "flags": 1, "steps": 2, "limit": 2, "images": 1},
            out=out,
        )

    for part in ("pipeline", "planted", "clip"):
        shutil.copytree(zoo.DATA / part, tmp_path / "here" / part)
    (tmp_path / "here/planted" / PLANTS[1].images[0].name).write_text("junk")
    first = evaluated(tmp_path / "here", out := tmp_path / "run")
    rows = pd.read_parquet(out / "results.parquet")
    texts = [
        x.read_text() for x in out.rglob("*") if x.suffix in (".json", ".html", ".csv", ".tex")
    ]
    assert not any(str(tmp_path) in x for x in [*texts, rows.to_csv(), json.dumps(rows.attrs)])
    assert rows.reference.iloc[0] == PLANTS[0].images[0].name

    moved = (tmp_path / "here").rename(tmp_path / "there")
    pd.testing.assert_frame_equal(evaluated(moved, out), first)
    (moved / "clip/config.json").write_text((moved / "clip/config.json").read_text() + " ")
    with pytest.raises(prss.InputError, match="clip_digest has changed"):
        evaluated(moved, out)
