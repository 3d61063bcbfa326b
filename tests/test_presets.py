"""The paper's experiment from a preset, against local stand-ins."""

import hashlib
import re
import shutil

import pandas as pd
import pytest
import torch
from commands import ORDINARY, PLANTS, refusal, run
from servers import file_server, hub_stub, use_hub
from test_metrics import Summary
from tiny import every_unets_rows

import prss
from prss import testbed as zoo
from prss.workflows.evaluate import fetching, report
from prss.workflows.evaluate.presets import preset_for


@pytest.fixture
def published(tmp_path, monkeypatch):
    """Small stand-ins for all that the preset fetches, on local servers. Gives the command."""
    (site := tmp_path / "site").mkdir()
    with (
        file_server(site) as (address, asked),
        hub_stub(
            {
                ("CompVis/stable-diffusion-v1-4", "main"): zoo.DATA / "pipeline",
                ("laion/CLIP-ViT-g-14-laion2B-s12B-b42K", "main"): zoo.DATA / "clip",
            }
        ) as hub,
    ):
        use_hub(monkeypatch, hub, tmp_path / "hub")
        chosen = [PLANTS[at] for at in (0, 1, 2, 3, 16, 17)]
        links = ["gone.png", "a page.png", "2.png", "3.png", "4.png", "5.png"]
        for plant, name in zip(chosen[2:], links[2:], strict=True):
            shutil.copy(plant.images[0], site / name)
        (site / "a page.png").write_text("<html>Domain for sale</html>")
        addresses = [f"{address}/{name}" for name in links]
        addresses[4] = chosen[4].images[0].as_uri()
        kinds = ["VM"] * 4 + ["TM"] * 2
        table = {"Caption": [x.prompt for x in chosen], "URL": addresses, "type": kinds}
        pd.DataFrame(table).to_csv(site / "memorized.csv", sep=";")
        pd.DataFrame({"Caption": ORDINARY[:3]}).to_csv(site / "ordinary.csv", sep=";")
        torch.jit.script(Summary()).save(site / "sscd.torchscript.pt")
        hashed = hashlib.sha256((site / "memorized.csv").read_bytes()).hexdigest()
        (preset := tmp_path / "preset.toml").write_text(
            f'extends = "sd14-quick"\nwidth = 32\nheight = 32\nsteps = 3\nlimit = 1\nflags = [1]\n'
            "seed = 7\n"
            f'descriptor_weights = "{address}/sscd.torchscript.pt"\n'
            f'paraphrases = "{zoo.DATA / "paraphrases.jsonl"}"\n'
            f'fetch.dataset = {{ url = "{address}/memorized.csv", sha256 = "{hashed}" }}\n'
            f'fetch.ordinary = {{ url = "{address}/ordinary.csv" }}\n'
        )
        yield ["evaluate", "--preset", preset, "--out", tmp_path / "run"], site, asked


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.slow
def test_the_preset_goes_from_nothing_to_the_papers_figure(published, tmp_path, browser):
    (command, site, asked), out = published, tmp_path / "run"
    assert re.search("up to .* images: .* GB", run(*command, "--dry-run").stderr)
    assert not asked and not out.exists()
    assert "3 of 6 links were dead" in run(*command).stdout
    rows = pd.read_parquet(out / "results.parquet")
    assert list(rows.prompt.unique()) == [PLANTS[2].prompt, PLANTS[17].prompt, ORDINARY[0]]
    assert set(rows.method) == {"none", "pe", "prss"} and rows.similarity.notna().all()
    assert rows.attrs["seed"] == 7

    # A link that has come back changes nothing, and nor does moving the run.
    shutil.copy(site / "2.png", site / "gone.png")
    asked.clear()
    with every_unets_rows() as made, pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "_figures", lambda *_: [])
        run(*command, "--out", shutil.copytree(out, tmp_path / "moved"))
    assert not asked and not made

    page = browser.new_page(viewport={"width": 1280, "height": 800})
    page.goto((out / "report.html").as_uri())
    text = page.text_content("body")
    assert "Fig. 6" in text and "published points" in text and "3 of 6 links" in text
    assert "Fig. 7" not in text and "unguarded" not in text.lower()
    page.evaluate("document.querySelectorAll('details').forEach(x => x.open = true)")
    boxes = page.locator(".table, html")
    assert not boxes.evaluate_all("all => all.some(x => x.scrollWidth > x.clientWidth)")

    page.set_viewport_size({"width": 390, "height": 800})
    page.reload()
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    # Labels are 9 points or more, drawn at 100 CSS pixels an inch.
    scales = page.evaluate(
        "[...document.querySelectorAll('picture img')].map(x => x.width / x.naturalWidth)"
    )
    assert scales and min(scales) > 0.8
    table = page.locator("details[open] .table").first
    table.evaluate("x => x.scrollLeft = 300")
    assert (
        table.evaluate("x => x.scrollLeft")
        and table.locator("tbody th").first.bounding_box()["x"] >= 0
    )


def test_a_changed_list_and_an_unreachable_one_are_named(published):
    command, site, _ = published
    (site / "memorized.csv").write_text("Caption\nsomething else")
    assert "hash differs" in refusal(*command)
    (site / "memorized.csv").unlink()
    assert "Can't fetch" in refusal(*command)


def test_a_fetch_counts_its_own_links_and_keeps_to_its_lists(published, tmp_path, monkeypatch):
    monkeypatch.setattr(fetching, "AT_ONCE", 1)
    sources = preset_for(str(tmp_path / "preset.toml"), None)["fetch"]
    counts = [fetching.fetch(sources, tmp_path / "data", limit).links for limit in (1, 9, 1)]
    assert [x["tried"] for x in counts] == [5, 6, 5]
    with pytest.raises(prss.InputError, match="fetched from other lists"):
        fetching.fetch(sources | {"dataset": sources["ordinary"]}, tmp_path / "data", 1)


def test_the_presets_name_what_the_paper_used(tmp_path):
    whole, quick = preset_for("sd14", None), preset_for("sd14-quick", None)
    assert (whole["images"], whole["steps"], whole["descriptor"]) == (16, 50, "sscd_disc_large")
    assert quick["fetch"] == whole["fetch"]
    said = run("evaluate", "--preset", "sd14-quick", "--out", tmp_path, "--dry-run").stderr
    assert "up to 280 images: 9 minutes" in said


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("imgaes = 3", "unknown key 'imgaes'"),
        ('images = "3"', "images is '3'"),
        ("steps = 2.5", "steps is 2.5"),
        ('methods = "pe"', "methods is 'pe'"),
        ('fetch.dataset.url = "http://localhost/a.csv"', "should be like .*'ordinary'"),
    ],
)
def test_a_presets_mistake_is_named(tmp_path, line, cause):
    (own := tmp_path / "own.toml").write_text(line)
    assert re.search(cause, refusal("evaluate", "--preset", own, "--out", tmp_path / "run"))
