import json
import os
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tiny
from commands import ORDINARY, PLANTS, json_lines, refusal, run
from PIL import Image
from servers import BIN, chat_stub, free_port, reply
from test_stock_features import add_lora

import prss

ROOT = Path(__file__).parent.parent
TINY = tiny.folder()
GENERATE = "generate", "--model", "testbed"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def reports(name="report.jsonl"):
    return json_lines(Path("prss-output", name))


def test_help_imports_nothing_heavy():
    trace = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "prss", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in trace.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "diffusers", "pandas", "openai"}


@pytest.mark.long
def test_the_built_wheel_runs_the_demo_offline(tmp_path):
    subprocess.run(
        [BIN / "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall("site")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "HF_HUB_OFFLINE": "1"}
    program = "import prss, runpy; print(prss.__file__); runpy.run_module('prss')"
    done = subprocess.run(
        [sys.executable, "-c", program, "demo"],
        env=environment,
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stdout.startswith(str(tmp_path / "site"))
    assert done.stdout.count("mitigated") == 4
    assert Image.open("prss-output/demo.png").width > 500


def test_generate_never_overwrites_and_can_resume(testbed):
    Path("prompts.txt").write_text(f"{ORDINARY[0]}\n{PLANTS[0].prompt}\n")
    assert "1 clean, 1 mitigated" in run(*GENERATE, "--prompts", "prompts.txt", "--seed", 5).output
    before = {file: file.read_bytes() for file in Path("prss-output").iterdir()}
    stock = testbed(ORDINARY[0], generator=tiny.rng(5), num_inference_steps=20).images[0]
    assert np.array_equal(Image.open("prss-output/00000.png"), stock)

    run(*GENERATE, "[bold]x[/oops]")
    Path("prompts.txt").write_text(f"{ORDINARY[0]}\n{PLANTS[0].prompt}\na bag")
    run(*GENERATE, "--prompts", "prompts.txt", "--seed", 5, "--resume")
    assert all(file.read_bytes() == content for file, content in before.items())
    assert [(x["file"], x["prompt"], x["seed"]) for x in reports("report-3.jsonl")] == [
        ("00003.png", "a bag", 7)
    ]


def test_unresolved_images_can_be_withheld():
    command = *GENERATE, PLANTS[0].prompt, "--method", "none", "--on-unresolved", "error"
    run(*command, status=3)
    run(*command, "--resume", status=3)
    assert (reports()[0]["file"], list(Path().rglob("*.png"))) == (None, [])


def test_a_server_is_used_only_when_named():
    reworded = "the lemon dress"
    with chat_stub(reply(reworded)) as (address, log):
        run(*GENERATE, PLANTS[0].prompt, "--method", "ss", "--llm", "m", "--llm-url", address)
    assert log[0][0]["messages"][1]["content"] == PLANTS[0].prompt
    assert reports()[0]["prompt_used"] == reworded


@pytest.mark.slow
def test_the_suggested_command_calibrates_for_the_same_options(pipe):
    from peft import get_peft_model_state_dict

    add_lora(pipe)
    pipe.save_lora_weights(
        ".", get_peft_model_state_dict(pipe.unet), weight_name="style.safetensors"
    )
    options = (
        "--model",
        TINY,
        "--lora",
        "style.safetensors:0.5",
        "--scheduler",
        "euler",
        "--steps",
        2,
    )
    options += "--width", 16, "--height", 8, "--guidance", 4
    command = shlex.split(refusal("generate", "a boat", *options).partition("with: prss ")[2])
    run(*command, "--batch-size", 150)
    Path("lists.jsonl").write_text('{"prompt": "a boat", "paraphrases": ["a ship"]}')
    guarded = (
        "generate",
        "a boat",
        "--thresholds",
        "thresholds.json",
        "--paraphrases",
        "lists.jsonl",
    )
    run(*guarded, *options, "--negative-prompt", "blurry")

    assert Image.open("prss-output/00000.png").size == (16, 8)
    assert "LoRA" in refusal(*guarded, *options, "--method", "watch")
    assert "--add" in refusal(*command)
    Path("few.txt").write_text("\n".join(ORDINARY[:4]))
    run(*command, "--add", "--width", 8, "--prompts", "few.txt", "--false-alarms", 0.2)
    assert [x.conditions.width for x in prss.Thresholds.load("thresholds.json").entries()] == [
        16,
        8,
    ]


def test_a_single_file_checkpoint(whole_pipe):
    from checkpoints import save_single_file

    save_single_file(whole_pipe, "model.safetensors")
    tiny.NEVER.save("never.json")
    options = (
        "--model-config",
        tiny.WHOLE,
        "--thresholds",
        "never.json",
        "--method",
        "prss",
        "--steps",
        2,
    )
    run("generate", "a boat", "--model", "model.safetensors", *options)
    expected = whole_pipe("a boat", generator=tiny.rng(), num_inference_steps=2).images[0]
    assert np.allclose(Image.open("prss-output/00000.png"), expected, atol=1)


def test_a_method_and_a_signal_from_the_users_own_file():
    tiny.ALWAYS.save("always.json")
    options = "--plugin", ROOT / "examples/plugin.py", "--method", "shorten", "--signal", "peak"
    run(
        *GENERATE,
        "one red dress",
        "--thresholds",
        "always.json",
        *options,
        "--on-unresolved",
        "warn",
    )
    (report,) = reports()
    assert (report["applied"], report["prompt_used"]) == ("shorten", "red dress")
    assert report["magnitude"] < report["rejected"][0]["trace"][0]["magnitude"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((*GENERATE, " "), "empty"),
        ((*GENERATE, "--prompts", "absent.txt"), "absent.txt"),
        ((*GENERATE, "a", "--method", "nope"), "watch"),
        ((*GENERATE, "a", "--guidance", "nan"), "--guidance"),
        ((*GENERATE, "a", "--thresholds", "inverted.json"), "must be below"),
        ((*GENERATE, "a", "--method", "prss", "--steps", 10), "first timestep"),
        ((*GENERATE, "a", "--device", "cuda:99"), "not available"),
        (("generate", "a", "--model", "./absent"), "no file or folder"),
        (("generate", "a", "--model", "aura"), "register_family('AuraFlowTransformer2DModel'"),
        (("calibrate", "--model", "absent/model", "--false-alarms", 0.001), "at least 999"),
        (
            ("evaluate", "--model", "testbed", "--out", "x", "--flags", "1", "--methods", "watch"),
            "--false-alarms",
        ),
        (("serve", "--model", "testbed", "--host", "0.0.0.0"), "PRSS_API_KEY"),
        (("report", "."), "results.parquet"),
    ],
)
def test_bad_input_gets_one_clear_message(arguments, cause):
    tiny.NEVER.save("inverted.json")
    Path("inverted.json").write_text(Path("inverted.json").read_text().replace("2.0", "0.5"))
    index = {"_class_name": "AuraFlowPipeline", "transformer": ["", "AuraFlowTransformer2DModel"]}
    Path("aura").mkdir()
    Path("aura/model_index.json").write_text(json.dumps(index))
    assert cause in refusal(*arguments)
    assert not Path("prss-output").exists()


@pytest.mark.long
def test_no_network_is_one_line():
    environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    done = subprocess.run(
        [BIN / "prss", "generate", "a", "--model", "absent/model"],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert "can't be reached. Check the network" in done.stderr
