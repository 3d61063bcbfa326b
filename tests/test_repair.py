"""`prss repair`: the new file, its masks, and its refusals."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import refusal, run
from photos import PHOTOS
from PIL import Image, ImageDraw
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny import rng

import prss
from prss import testbed
from prss.datasets.captions import Wording
from prss.datasets.images import read_image
from prss.datasets.training_sets import read_dataset
from prss.hosts.diffusers.lora.training import TrainableLora
from prss.workflows.audit.result import Probe
from prss.workflows.model import Model
from prss.workflows.repair.examples import Encoded
from prss.workflows.repair.masks import given_masks
from prss.workflows.repair.training import Recipe, train

PICTURES, LAST = testbed.LORA / "pictures", testbed.LORA / "checkpoints/bag-600.safetensors"
REPAIR = "repair", PICTURES, "--model", "testbed", "--masks", testbed.LORA / "masks"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr("prss.workflows.audit.following.USUAL", [("a red {}", "a blue {}")])
    for name, value in {"PICTURES": 3, "TRIES": 6, "UPDATES": 5, "STEPS": 4}.items():
        monkeypatch.setattr(f"prss.workflows.audit.hidden.{name}", value)


@pytest.mark.long
def test_the_demo_audits_and_repairs_offline_and_stock_diffusers_loads_the_file(brief, monkeypatch):
    monkeypatch.setattr("prss.cli.demo.DEMO_TRAINING", 80)
    monkeypatch.setattr("prss.runtime.pretrained._hub_answers", None)
    before = LAST.read_bytes()
    shown = run("demo", "--audit", "--steps", 6).output
    assert "fixed.safetensors drew no copy in 40 images" in shown and LAST.read_bytes() == before
    home = Path("prss-output/lora")
    audit = json.loads((home / "audit/audit.json").read_text())
    assert audit["copied"] and audit["recommended"]["copies"] == 0
    old, _, new, turned_up = json.loads((home / "fixed-repair/audit/audit.json").read_text())[
        "settings"
    ]
    assert old["copies"] > 0 == new["copies"] == turned_up["copies"]
    # The search can succeed, and so its failure says something.
    assert old["probes"][0]["returned"] > 4 and not any(x["returned"] for x in new["probes"])

    with (
        safe_open(LAST, "pt") as given,
        safe_open(fixed := home / "fixed.safetensors", "pt") as made,
    ):
        assert made.metadata() == given.metadata()
    forms = [{k: (v.shape, v.dtype) for k, v in load_file(x).items()} for x in (LAST, fixed)]
    assert forms[0] == forms[1]
    (pipe := testbed.load_pipeline()).load_lora_weights(fixed)
    options = {"guidance_scale": 4, "num_inference_steps": 8, "generator": rng(7)}
    drawn = pipe(["a photo of sks bag"] * 8, **options).images
    assert {x.verdict for x in prss.References(PICTURES, "backdrop").nearest(drawn)} == {"new"}
    bag = np.array(read_image(PICTURES / "bag-1.png"))[20:26, 12:20].mean((0, 1))
    assert abs(np.stack(drawn)[:, 20:26, 12:20].mean((1, 2)) - bag).max() < 50


@pytest.mark.long
def test_a_file_that_lost_its_subject_is_an_error_and_is_not_handed_over(brief):
    pipe, options = testbed.load_pipeline(), {"images": 4, "steps": 4, "test_prompt": []}
    with pytest.raises(prss.RepairError, match="subject is lost") as caught:
        prss.repair(pipe, PICTURES, lora=LAST, masks=REPAIR[-1], train_steps=1, **options)
    assert caught.value.result.path.exists() and not Path("fixed.safetensors").exists()
    assert "verdict copies" in caught.value.result.audit.report.read_text()
    assert not Model(pipe).conditions.loras


def fused_flux_lora(path):
    """One layer of the file is three of the model's, and the last has its halves swapped."""
    sizes = {"double_blocks_0_img_attn_qkv": 288, "final_layer_adaLN_modulation_1": 192}
    tensors = {}
    for name, outputs in sizes.items():
        for half, shape in (("down", (4, 96)), ("up", (outputs, 4))):
            tensors[f"lora_unet_{name}.lora_{half}.weight"] = (
                torch.randn(shape, generator=rng()) / 9
            )
        tensors[f"lora_unet_{name}.alpha"] = torch.tensor(2.0)
    save_file(tensors, path, {"sshs_model_hash": "old", "ss_output_name": "mine"})
    return Path(path)


@pytest.mark.long
@pytest.mark.parametrize("name", ["testbed", "testbed-flow"])
def test_training_lowers_the_loss_resumes_exactly_and_saves_what_it_trained(name, monkeypatch):
    monkeypatch.setattr("prss.workflows.repair.training.SAVE_EVERY", 3)
    monkeypatch.setattr("prss.workflows.repair.training.SMALL", 0)
    file = LAST if name == "testbed" else fused_flux_lora("flux.safetensors")
    model = Model(name, lora=[str(file)])
    denoiser = model.denoiser()
    clean, (text,) = (
        denoiser.latents_of([read_image(PICTURES / "bag-1.png")]),
        denoiser.encode(["a"]),
    )
    examples = Encoded(clean, denoiser.cells_of(torch.ones(1, 32, 32)), ["a"])
    noisy = denoiser.noised(clean, torch.randn(clean.shape, generator=rng()), [800])

    def error():
        with torch.no_grad():
            predicted = denoiser.predict(noisy, [800], [text])
        return float((predicted - denoiser.target(noisy, clean, [800])).square().mean())

    def trained(checkpoint):
        (lora := TrainableLora(model.pipe, file)).forget(rng())
        train(model, denoiser, lora, examples, Recipe(8, 2, 3e-3), Path(checkpoint))
        return lora

    whole, step = trained("whole.pt"), torch.optim.AdamW.step
    calls = iter([step] * 4)
    with monkeypatch.context() as patched, pytest.raises(StopIteration):
        patched.setattr(torch.optim.AdamW, "step", lambda *x, **y: next(calls)(*x, **y))
        trained("cut.pt")
    assert all(map(torch.equal, whole.factors, trained("cut.pt").factors))
    with model.without_loras():
        untuned = error()
    with whole.in_use():
        in_training = error()
    whole.save(saved := Path("saved.safetensors"))
    model.with_loras([str(saved)])
    assert error() == pytest.approx(in_training, rel=1e-3) and in_training < 0.99 * untuned
    assert "sshs_model_hash" not in safe_open(saved, "pt").metadata()


def test_masks_are_of_what_recurs_and_are_named_as_the_trainers_read_them():
    Path("set").mkdir()
    face, truths = PHOTOS["portrait"].crop((130, 20, 390, 340)).resize((104, 128)), []
    ImageDraw.Draw(oval := Image.new("L", face.size)).ellipse((0, 0, *face.size), 255)
    grounds = [PHOTOS["china"].crop((x, 220, x + 200, 420)) for x in (0, 440)]
    for at, ground in enumerate([*grounds, PHOTOS["flower"].crop((0, 0, 200, 200))]):
        ground.paste(face, corner := (25 + 20 * at, 45 - 10 * at), oval)
        ground.save(f"set/{at}.png")
        (truth := Image.new("L", ground.size)).paste(oval, corner)
        truths.append(np.array(truth) > 127)
    assert "no subject" not in run("repair", "set", "--masks-only").output
    for at, truth in enumerate(truths):
        found = np.array(Image.open(f"prss-masks/kohya/{at}.png")) > 127
        assert (found & truth).sum() / (found | truth).sum() > 0.65
        assert Path(f"prss-masks/onetrainer/{at}-masklabel.png").exists()
    assert "no mask is written over" in refusal("repair", "set", "--masks-only")


def test_a_mask_is_never_a_namesakes():
    for name in ("cat/1.png", "dog/1.png", "dog/1-masklabel.png", "dog/2.png", "dog/masks/2.png"):
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8)).save(Path("set", name))
    found = given_masks(read_dataset(Path("set"), wording=Wording("")), None)
    assert {f"{k.parent.name}/{k.name}": v.name for k, v in found.items()} == {
        "dog/1.png": "1-masklabel.png",
        "dog/2.png": "2.png",
    }


def test_one_picture_that_always_comes_back_is_enough():
    probes = Probe("", 24, 4, 0, held=1), Probe("", 24, 12, 1), Probe("", 24, 12, 10)
    assert [x.finds_hidden_copies for x in probes] == [True, True, False]


def test_slips_are_named_before_any_model_loads(monkeypatch):
    monkeypatch.setattr("prss.workflows.model.load_pipeline", None)
    shutil.copy(LAST, "mine.safetensors")
    save_file({"a.lokr_w1": torch.ones(1), "a.lokr_w2": torch.ones(1)}, "lokr.safetensors")
    for arguments, cause in [
        ("", "the one LoRA"),
        ("--lora mine.safetensors --out mine.safetensors", "never written over"),
        ("--lora mine.safetensors --out fixed.pt", "must end in .safetensors"),
        ("--lora lokr.safetensors", "--masks-only"),
        ("--lora mine.safetensors --kind face", "subject or style"),
        ("--lora mine.safetensors --masks .", "is named as a picture"),
    ]:
        assert cause in refusal(*REPAIR, *arguments.split())
