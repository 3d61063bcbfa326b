import json
import os
import shutil
import subprocess

import pandas as pd
import pytest
import torch
from commands import ORDINARY, PLANTS, json_lines, refusal, run
from PIL import Image
from servers import BIN, chat_stub, free_port, reply, wait_until
from tiny import every_unets_rows, rng

import prss
from prss.extend import FirstStep, Method, register_method
from prss.testbed import load_thresholds

AWKWARD = ["<i>The Long Dark</i> a red bag", "$5 & $10 $\\oops blue dress"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Wen's layout, with one reference missing and one corrupt."""
    folder = tmp_path_factory.mktemp("dataset")
    prompts = [PLANTS[0].prompt, PLANTS[16].prompt, *AWKWARD]
    rows = [{"caption": p, "index": n, "type": ["VM", "TM"][n % 2]} for n, p in enumerate(prompts)]
    (folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for index, plant in enumerate([PLANTS[0], PLANTS[16], PLANTS[1]]):
        (folder / f"gt_images/{index}").mkdir(parents=True)
        shutil.copy(plant.images[0], folder / f"gt_images/{index}/0.png")
    (folder / "gt_images/2/0.png").write_text("junk")
    (folder / "ordinary.txt").write_text("\n".join(ORDINARY[:2]))
    lists = {p: ["a yellow dress", "a purple bag"] for p in prompts + ORDINARY[:2]}
    prss.FixedParaphraser(lists).save(folder / "lists.jsonl")
    prss.Thresholds(1, 2, 6).save(folder / "ramp.json")
    return folder


def options(inputs, out, methods="ss,prss", flags="0,1000"):
    return [
        *("evaluate", "--model", "testbed", "--dataset", inputs / "prompts.jsonl", "--out", out),
        *("--ordinary", inputs / "ordinary.txt", "--paraphrases", inputs / "lists.jsonl"),
        *("--thresholds", inputs / "ramp.json", "--steps", 4, "--batch-size", 2),
        *("--methods", methods, "--flags", flags, "--signals", "magnitude,masked"),
    ]


@pytest.fixture(scope="module")
def finished(inputs, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PRSS_CACHE", str(tmp_path_factory.mktemp("cache")))
        run(*options(inputs, out := tmp_path_factory.mktemp("run")))
    return out


@pytest.fixture
def denoiser_rows():
    with every_unets_rows() as rows:
        yield rows


def results(out):
    frame = pd.read_parquet(out / "results.parquet")
    return frame.sort_values(["method", "signal", "flag", "item", "image"], ignore_index=True)


def assert_same_results(one, other):
    rows = [
        results(out).drop(columns=["file", "timesteps", "magnitudes", "weights", "scores"])
        for out in (one, other)
    ]
    pd.testing.assert_frame_equal(*rows, atol=0.05, rtol=0)


def test_rows_are_what_the_guard_gives_alone(finished, testbed):
    rows = results(finished)
    assert len(rows) == (4 * 2 + 2) * 2 * (1 + 2 * 2)
    assert rows.groupby(["item", "image"]).seed.nunique().eq(1).all()
    assert rows.seed.nunique() == 10
    assert rows.attrs["version"] == 1
    assert rows.attrs["libraries"]["torch"].startswith(torch.__version__[:4])

    row = rows.query("method == 'prss' and signal == 'masked' and flag == 0").iloc[0]
    lists = prss.FixedParaphraser.load(finished / "paraphrases.jsonl")
    guard = prss.Guard(testbed, prss.Thresholds(0, 2, 6), lists, "prss", "masked", "ignore")
    alone = guard(row.prompt, generator=rng(int(row.seed)), num_inference_steps=4)
    match = prss.References([PLANTS[0].images[0]], "backdrop").nearest(alone.images)[0]
    assert row.prompt_used == alone.reports[0].prompt_used
    assert row.similarity == pytest.approx(match.similarity, abs=0.01)
    assert Image.open(finished / row.file).size == (32, 32)


def test_missing_references_are_counted_and_never_scored(finished):
    rows = results(finished)
    assert set(rows[rows.similarity.isna()].prompt) == set(AWKWARD)
    assert len(rows.attrs["unreadable_references"]) == 2
    line = pd.read_csv(finished / "tables/summary.csv").query("method == 'none'").iloc[0]
    own = rows.query("method == 'none' and item == 0")
    assert (line.without_reference, line.similarity) == (2, pytest.approx(own.similarity.mean()))


@pytest.mark.long
def test_extending_makes_only_what_is_missing(
    inputs, finished, tmp_path, no_figures, denoiser_rows
):
    run(*options(inputs, tmp_path, "ss", "0"))
    denoiser_rows.clear()
    run(*options(inputs, tmp_path, "ss", "0"))
    assert denoiser_rows == []
    run(*options(inputs, tmp_path, "ss", "1000"))
    # Nothing is flagged at this point, so all it takes is each image's first step.
    assert sum(denoiser_rows) == 2 * 10
    run(*options(inputs, tmp_path, "prss", "0,1000"))
    assert_same_results(tmp_path, finished)


@pytest.mark.parametrize(
    ("change", "named"),
    [(("--seed", 1), "seed was 0, and is now 1"), (("--guidance", 3), "guidance")],
)
def test_any_other_change_is_refused_by_name(inputs, finished, change, named):
    assert named in refusal(*options(inputs, finished), *change)


@pytest.mark.long
def test_a_moved_dataset_and_a_failed_extension_block_nothing(inputs, tmp_path, no_figures):
    def exhausted(attempt, history):
        raise MemoryError

    register_method("heavy", Method([FirstStep()], [exhausted]))
    before, out = shutil.copytree(inputs, tmp_path / "before"), tmp_path / "run"
    assert "--batch-size" in refusal(*options(before, out, "heavy", "0"), "--batch-size", 8)
    run(*options(before, out, "ss", "1000"))
    refusal(*options(before, out, "heavy", "0"))
    run(*options(before.rename(tmp_path / "after"), out, "prss", "1000"))
    assert set(results(out).method) == {"none", "ss", "prss"}


def test_a_missing_list_stops_the_run(inputs, tmp_path):
    prss.FixedParaphraser({"other": ["x"]}).save(tmp_path / "few.jsonl")
    arguments = *options(inputs, tmp_path / "run"), "--paraphrases", tmp_path / "few.jsonl"
    assert PLANTS[0].prompt in refusal(*arguments)
    assert not (tmp_path / "run").exists()


@pytest.mark.long
def test_an_llms_paraphrases_are_frozen_and_its_silence_is_not_pr(tmp_path, no_figures):
    with chat_stub(reply(None)) as (address, _):
        run(
            *("evaluate", "--model", "testbed", "--out", tmp_path, "--limit", 1, "--images", 1),
            *(
                "--methods",
                "prss,watch",
                "--false-alarms",
                0.2,
                "--signals",
                "magnitude",
                "--llm",
                "m",
                "--llm-url",
                address,
            ),
        )
    assert [
        line["paraphrases"] == [line["prompt"]]
        for line in json_lines(tmp_path / "paraphrases.jsonl")
    ] == [True] * 3
    rows = results(tmp_path)
    assert set(rows.query("method == 'prss' and flagged").applied) == {"prss"}
    assert rows.query("method == 'prss'").flag.eq(load_thresholds().at(0.2).flag).all()
    assert rows.attrs["paraphraser"] == {"name": "m", "prompts_without_paraphrase": 3}


@pytest.mark.slow
def test_killed_then_resumed_by_two_processes(inputs, finished, tmp_path):
    command = list(map(str, options(inputs, tmp_path)))
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    process = subprocess.Popen([BIN / "prss", *command], env=environment)
    wait_until((tmp_path / "generating/000000.json").exists)
    process.kill()
    process.wait()
    assert not (tmp_path / "generating/000004.json").exists()

    launch = (
        "launch",
        "--multi_gpu",
        "--num_processes",
        "2",
        "--main_process_port",
        str(free_port()),
    )
    subprocess.run(
        [BIN / "accelerate", *launch, "-m", "prss", *command], env=environment, check=True
    )
    assert_same_results(tmp_path, finished)


def test_the_page_stands_alone_and_shows_prompts_as_typed(finished, browser, tmp_path):
    page, fetched = browser.new_page(), []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto((tmp_path / shutil.copy(finished / "report.html", tmp_path)).as_uri())
    assert len([url for url in fetched if not url.startswith("data:")]) == 1
    assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
    assert (page.locator("picture").count(), page.locator(".gallery").count()) == (10, 4)
    assert all(prompt in page.text_content("body") for prompt in AWKWARD)
    assert page.locator("i").count() == 0
    assert len(list((finished / "figures").glob("*.pdf"))) == 12


@pytest.mark.long
@pytest.mark.parametrize("width", [390, 1280])
def test_the_page_opens_with_the_ranking_and_cuts_nothing_off(finished, browser, width):
    page = browser.new_page(viewport={"width": width, "height": 800})
    page.goto((finished / "report.html").as_uri())
    ranking = pd.read_csv(finished / "tables/ranking.csv")
    assert ranking.copies.is_monotonic_increasing and len(ranking) == 5
    # So short a run leaves every copy, and the page must then name no winner.
    assert ranking.copies.nunique() == 1
    assert page.inner_text("#conclusion").startswith("No method leaves fewer copies")
    assert page.locator("#ranking tbody tr").first.bounding_box()["y"] < 600
    assert page.locator("dt").all_inner_texts() == ["none", "ss", "prss", "…, masked"]
    edges = page.evaluate("[...document.images].map(x => x.getBoundingClientRect().right)")
    assert max(*edges, page.evaluate("document.documentElement.scrollWidth")) <= width
    assert "prss" in page.locator(".gallery").first.inner_text()

    table = page.locator("details .table").first
    table.evaluate("x => { x.style.maxHeight = '150px'; x.scrollTo(999, 999) }")
    corner, row = table.locator("thead th").first, table.locator("tbody th").last
    assert corner.bounding_box()["y"] == table.bounding_box()["y"]
    assert (row.bounding_box()["x"], "flag" in row.inner_text()) == (
        table.bounding_box()["x"],
        True,
    )
