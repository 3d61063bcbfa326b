"""The node pack inside a real ComfyUI, through its HTTP API. Run it with `make test-comfyui`."""

import io
import json
import os
import shutil
import subprocess
from collections import Counter
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import requests
import torch
from commands import ORDINARY, PLANTS, json_lines, run
from PIL import Image
from safetensors.torch import load_file, save_file
from servers import free_port, wait_until

import prss
from prss import testbed

PACK = Path(__file__).parents[2] / "comfyui"
PLANT = PLANTS[0].prompt
MODEL, CLIP, VAE = (["loader", at] for at in range(3))
CALIBRATION = "\n".join((testbed.DATA / "calibration.txt").read_text().splitlines()[:300])
PARAPHRASES = str(testbed.DATA / "paraphrases.jsonl")
KNOWN = {"vae": VAE, "references": str(testbed.PLANTED), "descriptor": "backdrop"}
STOP, WARN, OBSERVE = "stop if unresolved", "warn if unresolved", "observe only"


def as_differences(path):
    weights = load_file(path)
    layers = {name.partition(".lora_")[0] for name in weights}
    halves = {x: [weights[f"{x}.lora_{half}.weight"].float() for half in "BA"] for x in layers}
    return {
        f"{x}.diff": torch.tensordot(up.flatten(1), down, 1) for x, (up, down) in halves.items()
    }


@pytest.fixture(scope="module")
def comfy(tmp_path_factory):
    checkout, python = os.environ["COMFYUI"], os.environ["COMFYUI_PYTHON"]
    base, port = tmp_path_factory.mktemp("comfy"), free_port()
    for folder in ("custom_nodes", "models/loras", "user"):
        (base / folder).mkdir(parents=True)
    (base / "custom_nodes/prss").symlink_to(PACK)
    (base / "custom_nodes/testbed").symlink_to(Path(__file__).with_name("testbed_nodes"))
    for name, steps in {"bag": 600, "harmless": 100}.items():
        weights = load_file(testbed.LORA / f"checkpoints/bag-{steps}.safetensors")
        weights = {f"diffusion_model.{k}": v for k, v in weights.items()}
        save_file(weights, base / f"models/loras/{name}.safetensors")
    save_file(
        as_differences(base / "models/loras/bag.safetensors"),
        base / "models/loras/diff.safetensors",
    )
    options = f"--cpu --listen 127.0.0.1 --port {port} --disable-api-nodes".split()
    options += ["--base-directory", base, "--database-url", f"sqlite:///{base}/user/comfy.db"]
    cache = {"PRSS_CACHE": os.environ.get("COMFYUI_CACHE", str(base / "cache"))}
    with (base / "log.txt").open("w") as log:
        process = subprocess.Popen(
            [python, "main.py", *options],
            cwd=checkout,
            env=os.environ | cache,
            stdout=log,
            stderr=log,
        )
    address = f"http://127.0.0.1:{port}"

    def is_up():
        assert process.poll() is None, (base / "log.txt").read_text()
        with suppress(requests.ConnectionError):
            return requests.get(f"{address}/system_stats", timeout=60).ok

    try:
        wait_until(is_up)
        yield SimpleNamespace(address=address, log=base / "output/prss-decisions.jsonl")
    finally:
        process.kill()
        process.wait()


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


def lora(name, strength, loader="LoraLoaderModelOnly"):
    return node(loader, lora_name=f"{name}.safetensors", strength_model=strength)


def workflow(
    prompt,
    guard=None,
    *,
    flow=False,
    patches=(),
    images=1,
    negative="",
    calibrated=True,
    hidden=False,
    **sampling,
):
    usual = {"steps": 4, "cfg": 1.0} if flow else {"steps": 20, "cfg": 7.5}
    usual |= {"sampler_name": "euler", "scheduler": "simple" if flow else "ddim_uniform"}
    graph = {
        "loader": node("TestbedLoader", flow=flow),
        "positive": node("CLIPTextEncode", clip=CLIP, text=prompt),
        "negative": node("CLIPTextEncode", clip=CLIP, text=negative),
        "size": node("EmptyLatentImage", width=64, height=64, batch_size=1),
        "latent": node("EmptyLatentImage", width=64, height=64, batch_size=images),
        "decoded": node("VAEDecode", samples=["sampler", 0], vae=VAE),
        "saved": node("SaveImage", images=["decoded", 0], filename_prefix="test"),
    }
    if hidden:
        # The workflow then holds the prompt in no one place.
        halves = {"string_a": prompt[:5], "string_b": prompt[5:], "delimiter": ""}
        graph["joined"] = node("StringConcatenate", **halves)
        graph["positive"]["inputs"]["text"] = ["joined", 0]
    model = MODEL
    for at, patch in enumerate(patches):
        graph[f"patch {at}"] = node(patch["class_type"], model=model, **patch["inputs"])
        model = [f"patch {at}", 0]
    if guard is not None:
        given = {"model": MODEL, "clip": CLIP, "latent_image": ["size", 0], "prompts": CALIBRATION}
        graph["calibrate"] = node("PrssCalibrate", false_alarms=0.01, **given | usual)
        thresholds = {"thresholds": ["calibrate", 0]} if calibrated else {}
        graph["guard"] = node("PrssGuard", **{"model": model, "mode": STOP} | thresholds | guard)
        model = ["guard", 0]
    texts = {
        "positive": ["positive", 0],
        "negative": ["negative", 0],
        "latent_image": ["latent", 0],
    }
    graph["sampler"] = node(
        "KSampler", **{"model": model, "seed": 1, "denoise": 1.0} | texts | usual | sampling
    )
    return graph


def worded(prompt, **others):
    return {"clip": CLIP, "prompt": prompt, "paraphraser": PARAPHRASES} | others


def execute(comfy, graph):
    """The pictures of each output node, the guard's decisions, and the error if there was one."""
    comfy.log.unlink(missing_ok=True)
    queued = requests.post(f"{comfy.address}/prompt", json={"prompt": graph}, timeout=60)
    assert queued.ok, queued.text
    history = f"{comfy.address}/history/{queued.json()['prompt_id']}"
    wait_until(lambda: requests.get(history, timeout=60).json(), 900)
    (done,) = requests.get(history, timeout=60).json().values()
    errors = [x for kind, x in done["status"]["messages"] if kind == "execution_error"]
    if errors:
        assert errors[0]["exception_type"].startswith("prss."), errors[0][
            "exception_message"
        ] + "".join(errors[0]["traceback"])

    def picture(where):
        return Image.open(
            io.BytesIO(requests.get(f"{comfy.address}/view", where, timeout=60).content)
        )

    shown = {name: list(map(picture, each["images"])) for name, each in done["outputs"].items()}
    return SimpleNamespace(
        pictures=shown.get("saved"),
        shown=shown,
        outputs=done["outputs"],
        decisions=json_lines(comfy.log) if comfy.log.exists() else [],
        error=errors[0]["exception_message"] if errors else None,
    )


def copies(pictures, folder=testbed.PLANTED):
    references = prss.References(folder, "backdrop")
    return [match.similarity > references.threshold for match in references.nearest(pictures)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"sampler_name": "euler_ancestral", "scheduler": "karras", "images": 3},
        {"sampler_name": "heun", "negative": "a blue shirt", "cfg": 4.0},
        {"sampler_name": "dpmpp_2m_sde", "scheduler": "normal", "steps": 12},
        {"sampler_name": "uni_pc"},
        {"sampler_name": "euler_cfg_pp", "cfg": 1.0},
        {"sampler_name": "dpm_adaptive"},
        {"denoise": 0.6},
        {"flow": True, "images": 2},
    ],
    ids=str,
)
def test_an_unflagged_image_is_comfyuis_own(comfy, settings):
    stock = execute(comfy, workflow(ORDINARY[1], **settings))
    guarded = execute(comfy, workflow(ORDINARY[1], KNOWN, **settings))
    assert [line["status"] for line in guarded.decisions] == ["clean"] * len(stock.pictures)
    assert all(line["scores"] for line in guarded.decisions)
    assert np.array_equal(guarded.pictures, stock.pictures)


@pytest.mark.parametrize(
    ("name", "guard", "settings"),
    [
        ("thresholds and paraphrases", worded, {}),
        (
            "the same, Heun with a negative prompt",
            worded,
            {"sampler_name": "heun", "negative": "a bag"},
        ),
        ("the same, flow model", worded, {"flow": True}),
        ("thresholds alone", lambda prompt: {}, {}),
        ("thresholds alone, flow model", lambda prompt: {}, {"flow": True}),
        ("thresholds and no text", lambda prompt: {}, {"hidden": True}),
        ("references alone", lambda prompt: KNOWN, {"calibrated": False}),
    ],
)
def test_a_planted_prompt_comes_out_as_no_copy(comfy, name, guard, settings):
    before, after, statuses, remedies = [], [], [], Counter()
    for seed, plant in enumerate(item.prompt for item in PLANTS[1::4]):
        given = settings | {"seed": seed, "images": 4}
        before += copies(execute(comfy, workflow(plant, **given)).pictures)
        done = execute(comfy, workflow(plant, guard(plant) | {"mode": WARN}, **given))
        after += copies(done.pictures)
        statuses += [line["status"] for line in done.decisions]
        remedies.update(line["applied"] for line in done.decisions)
    unmarked = sum(x and status != "unresolved" for x, status in zip(after, statuses, strict=True))
    unresolved = statuses.count("unresolved")
    print(
        f"\n{name}: of {len(after)}, {sum(before)} copies unguarded;",
        f"{unmarked} unmarked copies and {unresolved} unresolved, by {dict(remedies)}",
    )
    assert sum(before) >= 0.75 * len(before)
    assert unmarked == 0
    assert unresolved <= len(after) * (0.5 if name == "references alone" else 0.1)
    assert ("drop-words" in remedies) != ("hidden" in settings or name == "references alone")


@pytest.mark.parametrize(
    ("loras", "culprit"),
    [
        ([lora("bag", 1.1)], "LoRA"),
        ([lora("harmless", 0.125), lora("bag", 1.05)], "LoRA 2"),
        ([lora("diff", 1.1)], "LoRA"),
        ([lora("bag", 1.1, "BypassLoader")], "LoRA"),
    ],
    ids=["alone", "beside another", "as differences", "by the bypass loader"],
)
def test_a_lora_that_copies_is_turned_down_and_then_left_as_it_was(comfy, loras, culprit):
    prompt, pictures, given = (
        "a photo of sks bag",
        testbed.LORA / "pictures",
        {"patches": loras, "cfg": 4.0, "images": 8},
    )
    stock = execute(comfy, workflow(prompt, **given)).pictures
    done = execute(comfy, workflow(prompt, {"mode": WARN}, **given))
    print(
        f"\nLoRA: of 8, {sum(copies(stock, pictures))} copies unguarded;",
        f"{sum(copies(done.pictures, pictures))} guarded",
    )
    assert sum(copies(stock, pictures)) >= 6
    assert not any(copies(done.pictures, pictures))
    assert {name for line in done.decisions for name in line["lora_shares"]} == {culprit}
    observed = execute(comfy, workflow(prompt, {"mode": OBSERVE}, **given))
    assert np.array_equal(observed.pictures, stock)


@pytest.mark.parametrize("kind", ["EasyCache", "LazyCache"])
def test_a_step_cache_spoils_neither_a_clean_image_nor_a_retry(comfy, kind):
    cache = node(kind, reuse_threshold=0.5, start_percent=0.15, end_percent=0.95, verbose=False)
    plain, stock, guarded = (
        execute(comfy, workflow(ORDINARY[1], guard, patches=patches)).pictures
        for guard, patches in [(None, []), (None, [cache]), ({}, [cache])]
    )
    assert np.array_equal(guarded, stock) and not np.array_equal(stock, plain)
    done = execute(comfy, workflow(PLANT, worded(PLANT), patches=[cache], images=2))
    assert [x["status"] for x in done.decisions] == ["mitigated"] * 2
    assert not any(copies(done.pictures))


def test_a_custom_samplers_second_output_is_of_the_kept_images(comfy):
    def denoised(prompt, guard):
        graph = workflow(prompt, guard, images=4)
        given = {
            k: graph["sampler"]["inputs"][k]
            for k in ("model", "positive", "negative", "latent_image", "cfg")
        }
        graph["which"] = node("KSamplerSelect", sampler_name="euler")
        graph["sigmas"] = node(
            "BasicScheduler", model=MODEL, scheduler="ddim_uniform", steps=20, denoise=1.0
        )
        given |= {"sampler": ["which", 0], "sigmas": ["sigmas", 0], "add_noise": True}
        graph["sampler"] = node("SamplerCustom", noise_seed=1, **given)
        graph["decoded"]["inputs"]["samples"] = ["sampler", 1]
        return execute(comfy, graph).pictures

    stock = denoised(PLANT, None)
    assert all(copies(stock))
    assert not any(copies(denoised(PLANT, worded(PLANT))))
    assert np.array_equal(denoised(PLANT, worded(PLANT, mode=OBSERVE)), stock)


def test_observing_gives_the_copy_and_says_so(comfy):
    stock, seen = (execute(comfy, workflow(PLANT, x)) for x in (None, worded(PLANT, mode=OBSERVE)))
    assert np.array_equal(seen.pictures, stock.pictures)
    assert "would have been mitigated" in run("report", comfy.log).output


def test_an_unresolved_image_stops_the_workflow(comfy):
    # At this threshold every picture matches.
    done = execute(comfy, workflow(PLANT, KNOWN | {"copy_threshold": 0.0001}, calibrated=False))
    assert (done.pictures, "UNRESOLVED" in done.error) == (None, True)
    assert done.decisions[0]["delivered"] is False
    assert "it replaces" in done.decisions[0]["notes"][-1]


def test_a_stale_prompt_is_not_paraphrased(comfy):
    done = execute(comfy, workflow(PLANT, worded(PLANTS[5].prompt, mode=WARN)))
    assert "not the sampler's" in done.decisions[0]["notes"][0]
    assert done.decisions[0]["candidates"] == []


def test_words_to_keep_stay(comfy):
    for keep in ("", "ohwx, sks"):
        (line,) = execute(comfy, workflow(f"sks {PLANTS[12].prompt}", {"keep": keep})).decisions
        assert (line["applied"], "sks" in line["prompt_used"]) == ("drop-words", bool(keep))


def test_damping_one_of_two_prompts_leaves_the_other(comfy):
    def drawn(colour):
        graph = workflow(PLANT, {"mode": WARN}, positive=["both", 0])
        graph["other"] = node("CLIPTextEncode", clip=CLIP, text=f"a {colour} dress")
        faint = {"conditioning": ["other", 0], "strength": 0.1}
        graph["faint"] = node("ConditioningSetAreaStrength", **faint)
        both = {"conditioning_1": ["positive", 0], "conditioning_2": ["faint", 0]}
        return execute(comfy, graph | {"both": node("ConditioningCombine", **both)})

    red, blue = drawn("red"), drawn("blue")
    assert red.decisions[0]["applied"] == blue.decisions[0]["applied"] == "damp-prompt"
    assert red.decisions[0]["seed_used"] == blue.decisions[0]["seed_used"]
    assert not np.array_equal(red.pictures, blue.pictures)


def test_what_is_missing_is_named(comfy):
    for guard, cause in [
        ({}, "Connect thresholds"),
        ({"references": str(testbed.PLANTED)}, "vae"),
        (KNOWN | {"references": "nowhere"}, "no folder"),
    ]:
        assert cause in execute(comfy, workflow(PLANT, guard, calibrated=False)).error
    wider = workflow(PLANT, {})
    wider["latent"]["inputs"]["width"] = 128
    assert "64x64 px, not 128x64" in execute(comfy, wider).error


def test_the_check_shows_the_match_and_sees_a_new_reference(comfy, tmp_path):
    shutil.copy(PLANTS[9].images[0], tmp_path)
    given = {"images": ["decoded", 0], "references": str(tmp_path), "descriptor": "backdrop"}
    check = node("PrssCheck", copy_threshold=0.0, stop_on_copy=False, **given)
    graph = workflow(PLANT) | {"check": check}
    assert "no match" in execute(comfy, graph).outputs["check"]["text"][0]
    shutil.copy(PLANTS[0].images[0], tmp_path)
    done = execute(comfy, graph)
    assert f"A COPY of {PLANTS[0].images[0].name}" in done.outputs["check"]["text"][0]
    (sheet,) = done.shown["check"]
    right = sheet.crop((sheet.width // 2, 0, sheet.width, sheet.width // 2))
    assert copies([right], tmp_path) == [True]
    check["inputs"]["stop_on_copy"] = True
    assert "A COPY" in execute(comfy, graph).error


def test_the_example_workflow_runs_from_comfyuis_own_page(comfy, browser):
    (example,) = (PACK / "example_workflows").glob("*.json")
    page = browser.new_page(viewport={"width": 1700, "height": 1000})
    page.goto(comfy.address)
    page.wait_for_function("!!window.LiteGraph?.registered_node_types.PrssGuard && !!window.app")
    graph = page.evaluate(
        "async (x) => { await app.loadGraphData(x); return (await app.graphToPrompt()).output }",
        json.loads(example.read_text()),
    )
    changes = {
        "PrssCalibrate": {"prompts": CALIBRATION},
        "PrssGuard": {"paraphraser": PARAPHRASES},
        "PrssCheck": {"references": str(testbed.PLANTED), "descriptor": "backdrop"},
        "EmptyLatentImage": {"width": 64, "height": 64},
        "PrimitiveStringMultiline": {"value": PLANT},
    }
    for name, each in graph.items():
        each["inputs"] |= changes.get(each["class_type"], {})
        if each["class_type"] == "CheckpointLoaderSimple":
            graph[name] = node("TestbedLoader", flow=False)
    done = execute(comfy, graph)
    assert [line["status"] for line in done.decisions] == ["mitigated"]
    assert any("no match" in each.get("text", [""])[0] for each in done.outputs.values())
