import copy
import hashlib
import json
import runpy
import shutil
from pathlib import Path

import pandas as pd
import pytest
import tiny
import torch
from commands import ORDINARY, PLANTS, json_lines, refusal, run
from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker
from peft import LoraConfig, get_peft_model_state_dict
from released import write_inputs
from safetensors.torch import load_file, save_file
from served import post, serving
from tiny import PROMPT, every_unets_rows, picture, rng
from transformers import CLIPConfig, CLIPImageProcessorPil

import prss
from prss.copies.descriptors import Descriptor
from prss.core.randomness import seed_for
from prss.datasets.images import read_image
from prss.testbed import LORA, load_pipeline
from prss.workflows.audit.settings import settings_from
from prss.workflows.model import Model

TINY = tiny.WHOLE


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.long
def test_the_report_gives_a_verdict_and_the_pictures(browser):
    (data := Path("data").resolve()).mkdir()
    for name, plant in {"p0": PLANTS[0], "p0-again": PLANTS[0], "p20": PLANTS[20]}.items():
        shutil.copy(plant.images[0], data / f"{name}.png")
        (data / f"{name}.txt").write_text(plant.prompt)
    for number, caption in enumerate(ORDINARY[:8]):
        picture(number).save(data / f"<b>{number}.png")
        (data / f"<b>{number}.txt").write_text(caption)
    (data / "<b>7.png").write_text("junk")
    command = (
        "audit",
        data,
        "--model",
        "testbed",
        "--suspects",
        2,
        "--images",
        2,
        "--out",
        data / "out",
    )

    run(*command, status=4)
    audit = json.loads((data / "out/audit.json").read_text())
    repeats = {x["prompt"]: x["repeats"] for x in audit["copies"]}
    assert repeats == {PLANTS[0].prompt: 2, PLANTS[20].prompt: 1}
    assert sorted(Path(path).stem for path in audit["copied"]) == ["p0", "p0-again", "p20"]
    assert all(x["guarded"]["similarity"] < 0.8 < x["similarity"] for x in audit["copies"])
    assert audit["copy_rate"]["low"] < audit["copy_rate"]["estimate"] == pytest.approx(0.2)
    assert (data / "out/duplicates.txt").read_text() in ["p0.png\n", "p0-again.png\n"]
    run(*command, "--max-copies", 2, "--batch-size", 1, status=5)
    assert "paraphrases" in refusal(*command, "--keep", "lemon")

    page = browser.new_page(viewport={"width": 390, "height": 800})
    page.goto((data / "out/report.html").as_uri())
    text = page.inner_text("body")
    assert page.inner_text("h2 >> nth=0").startswith("Don't publish this yet: 2 of your")
    assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert (page.locator(".group img").count(), "<b>7.png" in text) == (2, True)
    assert not any(word in text for word in ("cosine", "magnitude"))
    assert "in the set 2 times. Keep one." in text and "caption it" not in text


def save_lora(path, seed):
    torch.manual_seed(seed)
    (pipe := copy.deepcopy(tiny.parity())).unet.add_adapter(
        LoraConfig(r=2, lora_alpha=2, target_modules=["to_v", "to_out.0"], init_lora_weights=False)
    )
    pipe.save_lora_weights(path.parent, get_peft_model_state_dict(pipe.unet), weight_name=path.name)
    return pipe


@pytest.fixture
def checkpoints():
    """Three of them. The training picture is what the last draws at full strength."""
    for seed, name in enumerate(["dog-90", "dog-100", "dog"]):
        pipe = save_lora(Path("output", f"{name}.safetensors"), seed)
    Path("data").mkdir()
    generator = rng(seed_for("audit", 0, PROMPT, 1))
    pipe(PROMPT, generator=generator, num_inference_steps=2).images[0].save("data/copied.png")
    picture().save("data/other.png")
    return pipe


SMALL = {"images": 2, "steps": 2, "descriptor": "backdrop", "copy_threshold": 0.999}
SWEEP = "audit", "data", "--model", TINY, "--prompt", PROMPT
SWEEP += tuple(x for k, v in SMALL.items() for x in (f"--{k.replace('_', '-')}", v))


@pytest.mark.long
def test_checkpoints_and_strengths_are_compared_in_one_report(checkpoints, browser):
    shown = run(
        *SWEEP, "--lora", "output", "--lora-scale", "-1,0.5", "--lora-scale", 1, status=4
    ).output
    audit = json.loads(Path("prss-audit/audit.json").read_text())
    names = [f"{name}.safetensors" for name in ("dog-90", "dog-100", "dog")]
    found = [(x["checkpoint"], x["scale"], x["copies"], x["images"]) for x in audit["settings"]]
    assert found == [(n, s, (n, s) == (names[2], 1), 2) for n in names for s in (-1, 0.5, 1)]
    assert (audit["recommended"]["copies"], audit["recommended"]["scale"] > 0) == (0, True)
    assert f"Use {audit['recommended']['name']}: no copy in 2 images" in shown
    assert len({x["likeness"] for x in audit["settings"]}) == 9

    page = browser.new_page()
    page.goto(Path("prss-audit/report.html").resolve().as_uri())
    assert page.locator("tr.recommended").count() == page.locator("img[alt^=Copies]").count() == 1
    assert (page.locator(".cell").count(), page.locator(".tiles figure").count()) == (9, 18)
    assert "copy of copied.png" in page.inner_text(".cell:last-child figure.copy")
    for name in names:
        sha256 = hashlib.sha256(Path("output", name).read_bytes()).hexdigest()
        assert f"{name}\nSHA-256 {sha256}" in page.inner_text("dl")
    facts = dict(zip(*(page.locator(x).all_inner_texts() for x in ("dt", "dd")), strict=True))
    drawn = [facts[x] for x in ("Steps", "Guidance", "Sampler", "Size")]
    assert drawn == [
        "2",
        "7.5",
        "DDIMScheduler",
        "{} x {}".format(*read_image(Path("data/copied.png")).size),
    ]

    # However often the settings that copy are left out, the folder gives no all-clear.
    for _ in range(2):
        with every_unets_rows() as rows:
            run(*SWEEP, "--lora", *Path("output").glob("dog-*"), "--lora-scale", 1, status=5)
        page.reload()
        assert rows == [] and "earlier/1/report.html" in page.inner_text(".verdict.open")
    assert "came back" in Path("prss-audit/earlier/1/report.html").read_text()


def test_a_weak_strength_is_shown_as_it_is_and_is_never_green(checkpoints):
    run(*SWEEP, "--lora", "output/dog.safetensors:0.5")
    (setting,) = json.loads(Path("prss-audit/audit.json").read_text())["settings"]
    assert (setting["checkpoint"], setting["scale"]) == ("dog.safetensors", 0.5)
    assert 'class="verdict open"' in Path("prss-audit/report.html").read_text()
    checkpoints.unet.set_adapters("default", 0.25)
    assert prss.audit(checkpoints, "data", PROMPT, **SMALL).settings[0].scale == 0.25


@pytest.mark.long
def test_a_picture_is_counted_at_every_setting_and_no_file_names_a_folder_above_the_set(tmp_path):
    shutil.copytree(LORA, home := tmp_path / "Anna Client")
    shutil.copytree(Model("testbed").bundle.pipeline, home / "model")
    shutil.copy(home / "pictures/bag-1.png", home / "pictures/again.png")
    (home / "pictures/broken.png").write_text("junk")
    (home / "checkpoints/stray.pt").touch()
    options = {"steps": 8, "guidance": 4, "images": 8, "descriptor": "backdrop", "out": "out"}
    options |= {"lora": home / "checkpoints", "lora_scale": [0.9, 1], "test_prompt": ["a red bag"]}
    result = prss.audit("Anna Client/model", home / "pictures", "a photo of sks bag", **options)
    assert sum(x.copies > 0 for x in result.settings) > 1
    assert sum(x["times"] for x in result.copies) == sum(x.copies for x in result.settings)
    for file in filter(Path.is_file, Path("out").rglob("*")):
        assert b"Anna" not in file.read_bytes() and bytes(tmp_path) not in file.read_bytes(), file


def test_a_close_image_rules_out_an_all_clear_and_its_setting(checkpoints, monkeypatch):
    def verdict(descriptor, similarity):
        return "close" if similarity > descriptor.threshold else "new"

    monkeypatch.setattr(Descriptor, "verdict", verdict)
    result = prss.audit(checkpoints, "data", PROMPT, lora_scale=[0.5, 1], out="out", **SMALL)
    assert ([x.close for x in result.settings], result.recommended.scale) == ([0, 1], 0.5)
    assert (result.copied, [x.name for x in result.close]) == ([], ["copied.png"])
    assert not result.complete and result.verdict.startswith("No all-clear: 1 of 4 images")
    page = result.report.read_text()
    assert 'class="verdict open"' in page and page.count('alt="training picture"') == 1
    prss.audit(
        checkpoints, "data", PROMPT, lora_scale=[0.5, 1], out="out", hide_pictures=True, **SMALL
    )
    assert 'alt="training picture"' not in result.report.read_text()


def test_a_live_pipeline_is_audited_at_each_strength_and_left_as_it_was(checkpoints):
    pipe = checkpoints
    for module in pipe.unet.train().modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.5
    state = torch.get_rng_state()
    result = prss.audit(pipe, "data", PROMPT, lora_scale=[0.5, 1], **SMALL)
    assert [(x.scale, x.copies) for x in result.settings] == [(0.5, 0), (1, 1)]
    assert ([path.name for path in result.copied], result.recommended.scale) == (
        ["copied.png"],
        0.5,
    )
    assert all(module.training for module in pipe.unet.modules())
    assert torch.equal(state, torch.get_rng_state())
    assert all(parameter.grad is None for parameter in pipe.unet.parameters())
    with pytest.raises(prss.InputError, match="a pipeline with a LoRA"):
        prss.audit(copy.deepcopy(tiny.parity()), "data", PROMPT, lora_scale=0.5, **SMALL)


def test_a_lora_that_changed_in_its_last_layer_alone_is_not_resumed(checkpoints):
    run(*SWEEP, "--lora", path := "output/dog-90.safetensors")
    weights = {name: each.clone() for name, each in load_file(path).items()}
    weights[max(weights)] *= 2
    save_file(weights, path)
    assert "loras_digest" in refusal(*SWEEP, "--lora", path)


def test_which_settings_the_options_stand_for(checkpoints):
    def loaded(loras, scales=()):
        return [setting.loras for setting in settings_from(loras, scales)]

    a, b = "output/dog-90.safetensors", "output/dog.safetensors"
    assert loaded([a]) == [(a,)]
    assert loaded([f"{a}:0.5", f"{b}:-1"]) == [(f"{a}:0.5", f"{b}:-1")]
    assert loaded([a, b]) == [(f"{a}:1.0",), (f"{b}:1.0",), (a, b)]
    assert loaded([f"{a}:1", b], [0.5]) == [(f"{a}:1", f"{b}:0.5")]
    for folder in ("run/checkpoint-1000", "run/checkpoint-500", "run"):
        save_lora(Path(folder, "pytorch_lora_weights.safetensors"), 0)
    shutil.copy(TINY / "text_encoder/model.safetensors", "run/embedding.safetensors")
    order = [Path(x[0]).parent.name for x in loaded(["run"])]
    assert order == ["checkpoint-500", "checkpoint-1000", "run"]
    assert loaded(["output/dog-100.safetensors", a], [1.0])[0] == (f"{a}:1.0",)
    save_lora(only := Path("one/save/2025-save-600.safetensors"), 0)
    assert loaded(["one"]) == [(str(only),)]
    Path("one/optimizer.pt").touch(), Path("one/dog-700.pt").touch()
    shown = run(*SWEEP, "--lora", "one", "--lora-scale", 0.3, status=5).output
    assert "1 file beside the checkpoints went unaudited, such as dog-700.pt" in shown
    assert "Most people will use strength 1" in shown
    Path("run/cut.safetensors").write_text("junk")
    assert "cut.safetensors" in refusal(*SWEEP, "--lora", "run")
    assert "needs a --lora" in refusal(*SWEEP, "--lora-scale", 1)
    assert "list of numbers" in refusal(*SWEEP, "--lora", a, "--lora-scale", "half")


def test_the_example_audits_as_it_trains(capsys):
    example = runpy.run_path(str(Path(__file__).parent.parent / "examples/audit_while_training.py"))
    example["train"](steps=2, every=1, images=2, sampling_steps=2)
    assert capsys.readouterr().out.count("of 2 images") == 2
    assert len(list(Path("checkpoints").glob("*.safetensors"))) == 2


@pytest.fixture
def censored():
    """The testbed, saved with a stock safety checker that objects to everything."""
    tower = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    checker = StableDiffusionSafetyChecker(CLIPConfig(vision_config=tower, text_config=tower))
    checker.concept_embeds_weights.data.fill_(-2)
    (pipe := load_pipeline()).register_modules(
        safety_checker=checker, feature_extractor=CLIPImageProcessorPil()
    )
    pipe.save_pretrained("censored")
    write_inputs()
    return pipe


CENSORED = "--model", "censored", "--steps", 20, "--descriptor", "backdrop"


def test_an_audit_sees_past_a_safety_checker(censored):
    assert len(prss.audit(censored, "data", images=1, steps=5, guidance=2).copied) == 2
    assert censored.safety_checker is not None
    run("audit", "data", *CENSORED, "--images", 1, status=4)


def test_black_images_back_no_all_clear():
    write_inputs()
    (pipe := load_pipeline()).vae.decoder.conv_out.bias.data.fill_(-99)
    result = prss.audit(pipe, "data", images=1)
    assert (result.complete, result.settings[0].images, result.copy_rate[2]) == (False, 0, 1)
    assert "2 images came out black" in result.next_steps[0]


def test_generate_serve_and_evaluate_say_that_an_image_was_blacked_out(censored):
    shown = run(
        "generate", ORDINARY[0], *CENSORED, "--references", "data", "--on-unresolved", "error"
    ).output
    (line,) = json_lines(Path("prss-output/report.jsonl"))
    assert (line["blacked_out"], line["status"], line["nearest"]) == (True, "unresolved", None)
    assert "0 clean, 0 mitigated, 0 unresolved, 1 blacked out" in shown

    with serving(Model(censored), brief=True) as address:
        report = post(address, ORDINARY[0], seed=0, steps=4).json()["data"][0]["prss"]
    assert (report["blacked_out"], report["status"]) == (True, "unresolved")

    sweep = "--methods", "none", "--flags", 1, "--images", 1, "--clip", "testbed"
    assert (
        "2 images were blacked out"
        in run("evaluate", *CENSORED, *sweep, "--dataset", "data", "--out", "run").output
    )
    rows = pd.read_parquet("run/results.parquet")
    assert (rows.blacked_out.all(), rows.similarity.isna().all()) == (True, True)
    assert "2 in all were blacked out" in Path("run/report.html").read_text()
