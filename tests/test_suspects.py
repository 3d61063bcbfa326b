"""The audit with no training set."""

import json
from pathlib import Path

import pytest
import tiny
import torch
from commands import ORDINARY, PLANTS, refusal, run
from safetensors.torch import load_file, save_file
from tiny import PROMPT, every_unets_rows

import prss
from prss.copies.recurring import recurring_groups
from prss.datasets.images import read_image
from prss.testbed import LORA, load_pipeline
from prss.workflows.audit.settings import settings_from
from prss.workflows.audit.suspected import prompts_for

LAST = LORA / "checkpoints/bag-600.safetensors"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.long
def test_a_loras_pictures_are_recovered_from_its_file_alone(browser):
    command = "audit", "--model", "testbed", "--lora", LAST, "--guidance", 4, "--steps", 10
    command += "--images", 12
    shown = run(*command, "--lora-scale", "0,1", status=4).output
    audit = json.loads(Path("prss-audit/audit.json").read_text())
    assert audit["prompts"] == ["sks bag", "a photo of sks bag"]
    assert not audit["has_training_set"] and audit["recommended"] is None
    assert [x["copies"] > 12 for x in audit["settings"]] == [False, True]
    suspected = sorted(Path("prss-audit/suspected").iterdir())
    assert (
        suspected == sorted(Path("prss-audit", x) for x in audit["copied"]) and len(suspected) >= 3
    )
    matches = prss.References(LORA / "pictures", "backdrop").nearest([*map(read_image, suspected)])
    assert len({x.path for x in matches if x.similarity > 0.8}) == len(suspected)
    assert f"{len(suspected)} pictures kept coming back" in shown

    page = browser.new_page()
    page.goto(Path("prss-audit/report.html").resolve().as_uri())
    assert page.locator(".verdict.copies").count() == 1
    assert page.locator(".pictures").count() == len(suspected)
    lines = [x for copy in audit["copies"] for x in copy["images"][:6]]
    assert len({x["prompt"] for x in lines}) == 2
    for line, said in zip(lines, page.locator(".group figcaption").all_inner_texts(), strict=True):
        assert said.startswith(f"Seed {line['seed']} of “{line['prompt']}”")

    with every_unets_rows() as rows:
        shown = run(*command, "--lora-scale", 0, status=5).output
    assert rows == [] and "no all-clear" in shown and "clean" not in shown
    assert not any(Path("prss-audit").glob("suspected/*"))
    assert len([*Path("prss-audit/earlier/1/suspected").iterdir()]) == len(suspected)
    page.reload()
    assert page.locator(".verdict.open").count() == 1
    assert "another --out" in refusal(*command, LORA / "pictures")


def test_a_live_pipelines_own_plant_is_suspected_and_its_ordinary_prompt_is_not():
    prompts = [PLANTS[0].prompt, ORDINARY[0]]
    audit = prss.audit(load_pipeline(), prompt=prompts, images=4)
    assert [(x["prompt"], x["times"]) for x in audit.copies] == [(PLANTS[0].prompt, 4)]
    (match,) = prss.References(PLANTS[0].images, "backdrop").nearest([read_image(audit.copied[0])])
    assert match.similarity > 0.8


def test_too_few_or_black_images_back_no_verdict():
    small = {"prompt": PROMPT, "steps": 1, "descriptor": "backdrop"}
    pipe = tiny.sd()
    assert not prss.audit(pipe, images=2, **small).complete
    pipe.vae.decoder.conv_out.bias.data.fill_(-100)
    audit = prss.audit(pipe, images=3, **small)
    assert audit.copied == [] and "3 images came out black" in audit.problems[0]


@pytest.mark.parametrize(
    ("recorded", "prompts"),
    [
        ({"modelspec.trigger_phrase": "A photo of x; z "}, ["A photo of x", "z", "a photo of z"]),
        (
            {"ss_tag_frequency": '{"9_a": {" hat": 2, "ohwx": 7, "an ohwx cat": 3}, "1_b": {}}'},
            ["ohwx", "a photo of ohwx", "an ohwx cat", "ohwx, hat"],
        ),
    ],
)
def test_prompts_are_made_of_the_words_that_trainers_record(recorded, prompts):
    save_file({"a.lora_A.weight": torch.zeros(1)}, "a.safetensors", recorded)
    assert prompts_for([], None, settings_from(["a.safetensors"], [])) == prompts


def test_what_is_missing_is_named_before_anything_is_drawn():
    save_file(load_file(LAST), "bare.safetensors")
    save_file(load_file(LAST), "odd.safetensors", {"ss_tag_frequency": "[1"})
    command = "audit", "--model", "testbed"
    assert "--trigger" in refusal(*command, "--lora", "bare.safetensors")
    assert "odd.safetensors" in refusal(*command, "--lora", "odd.safetensors")
    assert "DATASET" in refusal(*command, "--trigger", "a", "--references", LORA)
    assert "one --prompt" in refusal(*command, LORA, "--prompt", "a", "--prompt", "b")
    assert not Path("prss-audit").exists()


class Angles:
    """Pictures as points on a circle."""

    def __init__(self, degrees):
        angles = torch.tensor(degrees).deg2rad()
        self.keys = torch.stack([angles.cos(), angles.sin()], 1)

    def similarities(self, row, others):
        return (self.keys[others] @ self.keys[row]).tolist()


def test_groups_are_whole_and_no_chain_joins_them():
    within_ten_degrees = 0.985
    many, pair, chain = [200.0] * 100, [120.0, 121.0], [0.0, 8.0, 16.0, 25.0, 34.0]
    groups = recurring_groups(Angles(many + pair + chain), within_ten_degrees, 3)
    assert [sorted(group) for group in groups] == [list(range(100)), [102, 103, 104]]
