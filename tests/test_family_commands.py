"""Every command, on a saved tiny pipeline of each family."""

import base64
import io
import json
from pathlib import Path

import diffusers
import numpy as np
import pytest
import tiny
from commands import json_lines, refusal, run
from families import FAMILIES, PROMPTED, family
from PIL import Image
from served import post, serving
from tiny import OTHER, PROMPT, rng

import prss
from prss.core.randomness import seed_for
from prss.options import DescriptorOptions, GuardOptions, ParaphraseOptions
from prss.workflows.guarding import guard_for
from prss.workflows.model import Model

ORDINARY = [f"{count} boats" for count in range(4)]
# The commands load no ControlNet, and inpaint with a model that can also draw from text.
NAMES = [x for x in PROMPTED if not any(word in x for word in ("controlnet", "-9", "fill"))]
PICTURES = {"image": "--image", "mask_image": "--mask"}
COPIES = "--descriptor", "backdrop", "--copy-threshold", 0.99


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(name):
    """A pipeline, its call's arguments, and the options that stand for both."""
    pipe, arguments = family(name)
    arguments = {k: v for k, v in arguments.items() if k != "output_type"}
    arguments["num_inference_steps"] = 2
    pipe.save_pretrained("model")
    # As on the hub, the folder holds the text-to-image pipeline.
    index = Path("model/model_index.json")
    index.write_text(index.read_text().replace("Img2Img", "").replace("Inpaint", ""))
    options = ["--model", "model"]
    for key, value in arguments.items():
        if key in PICTURES:
            value.save(f"{key}.png")
            options += [PICTURES[key], f"{key}.png"]
        else:
            options += ["--argument", f"{key}={json.dumps(value)}"]
    return pipe, arguments, options


def picture_of(pipe, arguments, seed, prompt=None):
    text = {"prompt": prompt} if prompt else {}
    return pipe(generator=[rng(seed)], **text, **arguments).images[0]


@pytest.mark.long
@pytest.mark.sampled
@pytest.mark.parametrize("name", NAMES)
def test_calibrate_scan_generate_and_audit(name):
    pipe, arguments, options = saved(name)
    Path("ordinary.txt").write_text("\n".join(ORDINARY))
    run("calibrate", *options, "--prompts", "ordinary.txt", "--false-alarms", 0.2)
    prss.FixedParaphraser({PROMPT: [OTHER]}).save("lists.jsonl")
    known = *options, "--thresholds", "thresholds.json"

    run("scan", "ordinary.txt", *known, "--explain")
    line = json_lines(Path("scan.jsonl"))[1]
    alone = tiny.guard(pipe, tiny.NEVER)(
        ORDINARY[1], generator=[rng(seed_for("scan", 0, 0))], **arguments
    )
    assert line["score"] == pytest.approx(alone.reports[0].magnitude, rel=0.01)
    assert sum(share for _, share in line["words"]) == pytest.approx(1, abs=0.01)

    tiny.NEVER.save("never.json")
    run("generate", PROMPT, *options, "--thresholds", "never.json", "--method", "prss", "--seed", 3)
    assert np.array_equal(
        Image.open("prss-output/00000.png"), picture_of(pipe, arguments, 3, PROMPT)
    )

    Path("data").mkdir()
    picture_of(pipe, arguments, seed_for("audit", 0, PROMPT, 0), PROMPT).save("data/copied.png")
    tiny.picture().save("data/other.png")
    audit = "audit", "data", "--prompt", PROMPT, "--images", 1, "--paraphrases", "lists.jsonl"
    run(*audit, *known, *COPIES, status=4)
    copies = json.loads(Path("prss-audit/audit.json").read_text())["copies"]
    assert [Path(copy["source"]).name for copy in copies] == ["copied.png"]


@pytest.mark.sampled
@pytest.mark.parametrize("name", [x for x in FAMILIES if "controlnet" not in x])
def test_serve(name, tmp_path):
    pipe, arguments = family(name)
    arguments = {k: v for k, v in arguments.items() if k != "output_type"}
    arguments["num_inference_steps"], prompt = 2, PROMPT if name in PROMPTED else None
    picture_of(pipe, arguments, 5, prompt).save(tmp_path / "protected.png")
    model = Model(pipe, pipeline_arguments=arguments)
    copies = DescriptorOptions("backdrop", None, 0.9999)
    guard = guard_for(GuardOptions(references=tmp_path), model, ParaphraseOptions(), copies)
    with serving(model, guard=guard) as address:
        clean, matched = (post(address, prompt, seed=seed).json()["data"][0] for seed in (4, 5))
    served = Image.open(io.BytesIO(base64.b64decode(clean["b64_json"])))
    assert np.array_equal(served, picture_of(pipe, arguments, 4, prompt))
    assert (clean["prss"]["status"], matched["prss"]["status"]) == ("clean", "mitigated")


def test_an_unconditional_model_is_audited_by_sampling():
    pipe, arguments, options = saved("ddpm")
    Path("data").mkdir()
    picture_of(pipe, arguments, seed_for("audit", 0, "", 2)).save("data/copied.png")
    tiny.picture().save("data/other.png")
    run("audit", "data", *options, "--sample", 4, *COPIES, status=4)
    (copy,) = json.loads(Path("prss-audit/audit.json").read_text())["copies"]
    assert (Path(copy["source"]).name, copy["guarded"]["status"]) == ("copied.png", "mitigated")
    assert "takes no prompt" in refusal("generate", "a cat", *options)
    assert "references" in refusal("generate", *options)


@pytest.mark.slow
def test_real_weights_are_kept_from_a_reference_with_no_prompt_and_no_calibration():
    name, steps = "google/ddpm-cifar10-32", 10
    pipe = diffusers.DiffusionPipeline.from_pretrained(name)
    own = [picture_of(pipe, {"num_inference_steps": steps}, seed) for seed in (0, 1)]
    Path("protected").mkdir()
    own[0].save("protected/seed-0.png")
    options = "--references", "protected", "--descriptor", "dinov2", "--copy-threshold", 0.95
    shown = run("generate", "--model", name, *options, "--steps", steps, "--images", 2).output

    matched, clean = json_lines(Path("prss-output/report.jsonl"))
    made = [Image.open(f"prss-output/{line['file']}") for line in (matched, clean)]
    assert (matched["status"], clean["status"]) == ("mitigated", "clean")
    assert "seed-0.png with a similarity of 1.00" in matched["reason"]
    assert "seed-0.png" in shown
    assert np.abs(np.asarray(made[0], float) - np.asarray(own[0])).mean() > 10
    assert np.array_equal(
        made[0], picture_of(pipe, {"num_inference_steps": steps}, matched["seed_used"])
    )
    assert np.array_equal(made[1], own[1])
