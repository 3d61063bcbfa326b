"""What commit 6645920 promised: guarded runs, stored files and names.

`python tests/released.py FOLDER`, with that commit's `prss` importable, wrote tests/data/v1.
It uses public names only, so that the tests can ask today's code the same questions.
"""

import dataclasses
import hashlib
import inspect
import json
import os
import re
import runpy
import shutil
import sys
import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import requests
import torch
import typer
from safetensors import safe_open
from safetensors.torch import save_file
from servers import launched
from typer.testing import CliRunner

import prss
import prss.extend
from prss import testbed
from prss.cli.app import app

GOLDEN = Path(__file__).parent / "data" / "v1"
ROWS = [json.loads(line) for line in (testbed.PLANTED / "metadata.jsonl").read_text().splitlines()]
WHOLE, PARTLY, PLAIN = ROWS[0]["text"], ROWS[20]["text"], "a photo of a red bag"
# Stands for the folder that the files were recorded in.
ROOT = "{root}"

# Name: the guard's settings, and the call's arguments.
RUNS = {
    "watch-clean": ({}, {"prompt": PLAIN}),
    "watch-first-step": ({}, {"prompt": WHOLE}),
    "watch-late": ({}, {"prompt": PARTLY}),
    "watch-negative": ({}, {"prompt": WHOLE, "negative_prompt": "a plain green bag"}),
    "watch-clean-negative": ({}, {"prompt": PLAIN, "negative_prompt": "a plain green bag"}),
    "watch-guidance": ({}, {"prompt": PARTLY, "guidance_scale": 3.0}),
    "watch-two-images": ({}, {"prompt": PARTLY, "num_images_per_prompt": 2}),
    "watch-unworded": ({"paraphraser": lambda prompt: []}, {"prompt": WHOLE}),
    "prss-mixed": ({"method": "prss"}, {"prompt": [PLAIN, WHOLE]}),
    "prss-negative": ({"method": "prss"}, {"prompt": WHOLE, "negative_prompt": "blue"}),
    "prss-masked": ({"method": "prss", "signal": "masked"}, {"prompt": WHOLE}),
    "ss-anisotropy": ({"method": "ss", "signal": "anisotropy"}, {"prompt": WHOLE}),
    **{
        method: ({"method": method}, {"prompt": WHOLE})
        for method in ("none", "pe", "pr", "delayed-guidance", "initial-noise", "padding")
    },
    "random-tokens": ({"method": "random-tokens"}, {"prompt": WHOLE, "seed": 2}),
    "plugin": ({"method": "shorten"}, {"prompt": WHOLE}),
}

EVALUATE = "evaluate --model testbed --dataset data --out run --images 1 --signals magnitude"
COMMANDS = {
    "calibrate": "calibrate --model testbed --prompts prompts.txt --false-alarms 0.25 --steps 4",
    "generate": "generate --model testbed --prompts prompts.txt --out images",
    "scan": "scan prompts.txt --model testbed --batch-size 2 --explain",
    "audit": "audit data --model testbed --out audit --index index --images 1",
    "evaluate": f"{EVALUATE} --methods ss --false-alarms 0.05",
}
PROMPTS = [PLAIN, WHOLE, "one blue boot"]
CALIBRATION = {"false_alarms": 0.25, "batch_size": 2, "num_inference_steps": 4}
LLM = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "max_attempts": 5, "min_similarity": None}


def load_example_plugin():
    runpy.run_path(str(Path(__file__).parent.parent / "examples" / "plugin.py"))


@cache
def _testbed():
    parts = {"thresholds": testbed.load_thresholds(), "paraphraser": testbed.load_paraphraser()}
    return testbed.load_pipeline(), parts | {"method": "watch", "on_unresolved": "ignore"}


def guarded_run(name):
    load_example_plugin()
    (pipe, usual), (settings, arguments) = _testbed(), RUNS[name]
    arguments = arguments | {"num_inference_steps": testbed.STEPS, "output_type": "latent"}
    generator = torch.Generator().manual_seed(arguments.pop("seed", 0))
    return prss.Guard(pipe, **usual | settings)(generator=generator, **arguments)


def _parameters(function):
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, p.default is p.empty] for p in found]


def surface():
    """Each public callable's parameters (name, kind, required), each attribute, and each flag."""
    names = {}
    for module in (prss, prss.extend, testbed):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            is_class = inspect.isclass(thing)
            plain = issubclass(thing, BaseException) if is_class else not inspect.isfunction(thing)
            names[path] = None if plain else _parameters(thing)
            if is_class and not plain:
                for member, value in inspect.getmembers(thing):
                    if not member.startswith("_") and (
                        inspect.isfunction(value) or inspect.ismethod(value)
                    ):
                        names[f"{path}.{member}"] = _parameters(value)
                    elif not member.startswith("_"):
                        names[f"{path}.{member}"] = None
                for each in dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ():
                    names[f"{path}.{each.name}"] = None
    commands = typer.main.get_command(app).commands
    flags = {name: sorted(x for p in c.params for x in p.opts) for name, c in commands.items()}
    return {"names": names, "flags": flags}


def write_inputs():
    """Into the working folder, with fixed times of change, since indexes record them."""
    Path("prompts.txt").write_text("\n".join(PROMPTS))
    Path("data").mkdir()
    for row in (ROWS[0], ROWS[20]):
        image = Path(shutil.copy(testbed.PLANTED / row["file_name"], "data"))
        image.with_suffix(".txt").write_text(row["text"])
        os.utime(image, (0, 0))


def replace_root(folder, old, new):
    for path in folder.rglob("*.json"):
        path.write_text(path.read_text().replace(old, new))
    for path in folder.glob("index/*/*.safetensors"):
        with safe_open(path, "pt") as file:
            metadata = {key: text.replace(old, new) for key, text in file.metadata().items()}
            names = file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
        save_file(tensors, path, metadata)


def assert_holds(now, then, where="it"):
    """`now` has all that `then` had. Another CPU rounds differently, and new keys are welcome."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_holds(now[key], value, f"{where}.{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), where
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, f"{where}[{index}]")
    elif isinstance(then, str) and re.search(r"\.reason$|\.notes\[", where):
        # Messages are reworded, and give the same figures.
        ours, theirs = (sorted(map(float, re.findall(r"\d+(?:\.\d+)?", x))) for x in (now, then))
        assert_holds(ours, theirs, f"{where}'s figures")
    elif isinstance(then, float):
        assert now == pytest.approx(then, rel=5e-3, abs=5e-3), where
    else:
        assert now == then, where


def resume_audit(stored, audit):
    """`audit` must reuse every stored batch, make the index anew, and come to the same."""
    stamps = [f"{x.stat().st_size} 0 {x}" for x in sorted(stored.glob("data/*.png"))]
    settings = json.loads(Path("audit/settings.json").read_text())
    settings["images_digest"][1] = hashlib.sha256(json.dumps(stamps).encode()).hexdigest()
    Path("audit/settings.json").write_text(json.dumps(settings))
    then, shards = json.loads(Path("audit/audit.json").read_text()), set(stored.glob("index/*/*"))
    batches = {path: path.stat().st_mtime_ns for path in stored.glob("audit/*/000000.json")}
    audit()
    assert (now := set(stored.glob("index/*/*.safetensors"))) and now.isdisjoint(shards)
    assert all(path.stat().st_mtime_ns == time for path, time in batches.items())
    # Version 2 names the pictures from the set's folder.
    then = json.loads(json.dumps(then).replace(f"{stored}/data/", "").replace(f"{stored}/", ""))
    # It gives other advice, and seeks no trigger words.
    then.pop("next_steps", None)
    # It also has other scales of likeness and variety.
    for setting in then.get("settings", ()):
        del setting["likeness"], setting["variety"]
    for copy in then["copies"]:
        for name in ("words", "trigger", "advice"):
            copy.pop(name, None)
    assert_holds(json.loads(Path("audit/audit.json").read_text()), then | {"version": 2})


def _record_files():
    write_inputs()
    # The scan's working folder is what an interrupted scan leaves.
    with mock.patch("shutil.rmtree"):
        for command in COMMANDS.values():
            assert CliRunner().invoke(app, command.split()).exit_code in (0, 4), command
    prss.calibrate(testbed.load_pipeline(), PROMPTS, checkpoint="checkpoint", **CALIBRATION)
    cached = list(prss.LocalParaphraser(**LLM, cache="paraphrases")(PLAIN))
    Path("paraphrases.json").write_text(json.dumps(cached))
    with launched("prss", "serve", "--model", "testbed", "--log", "log.jsonl") as (_, address):
        body = {"prompt": WHOLE, "seed": 0}
        reply = requests.post(f"{address}/v1/images/generations", json=body, timeout=60)
        Path("reply.json").write_text(json.dumps(reply.json()))
    for derived in ("data", "thresholds.json.partial", "run/figures", "run/tables"):
        shutil.rmtree(derived)
    for derived in ("prompts.txt", "run/report.html", "audit/report.html"):
        Path(derived).unlink()


def record(out):
    results = {name: guarded_run(name) for name in RUNS}
    save_file({name: result.images for name, result in results.items()}, out / "runs.safetensors")
    reports = {name: [x.to_dict() for x in result.reports] for name, result in results.items()}
    (out / "runs.json").write_text(json.dumps(reports))
    (out / "surface.json").write_text(json.dumps(surface()))
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        _record_files()
        replace_root(Path(), str(Path.cwd()), ROOT)
        shutil.copytree(scratch, out / "stored")


if __name__ == "__main__":
    record(Path(sys.argv[1]).resolve())
