"""The product on a CUDA GPU, in half precision: make test-gpu."""

import pytest
import torch
from commands import ORDINARY, PLANTS, json_lines, run
from families import FAMILIES, PROMPTED, family
from tiny import PROMPT, guard, limited

import prss
from prss import testbed
from prss.methods import METHODS
from prss.runtime.pretrained import DTYPES

pytestmark = pytest.mark.parametrize("dtype", ["fp16", "bf16"])
TUNED = {"guidance_scale": 4, "num_inference_steps": 10}
BAG = testbed.LORA / "checkpoints/bag-600.safetensors"


def rng(device="cuda"):
    return torch.Generator(device).manual_seed(0)


def copies(folder, images):
    references = prss.References(folder, "backdrop")
    return [match.similarity > references.threshold for match in references.nearest(images)]


def calibrated(dtype):
    pipe = testbed.load_pipeline().to("cuda", DTYPES[dtype])
    return pipe, prss.calibrate(pipe, ORDINARY[:120], batch_size=120, **TUNED)


@pytest.mark.parametrize("name", FAMILIES)
def test_an_unflagged_image_is_stock_and_a_flagged_one_is_retried(name, dtype):
    if name not in PROMPTED and dtype == "bf16":
        pytest.skip("the stock pipeline can't return bf16")
    pipe, arguments = family(name)
    pipe.to("cuda", DTYPES[dtype])
    thresholds = prss.calibrate(pipe, ORDINARY[:3], 0.25, **arguments)
    arguments |= {"output_type": "np"} | ({"prompt": PROMPT} if name in PROMPTED else {})
    stock = pipe(generator=rng(), **arguments).images
    clean = guard(pipe, limited(thresholds, 1e30))(generator=rng(), **arguments)
    assert (clean.images == stock).all()
    if "picture" in thresholds.detectors:
        assert clean.reports[0].status == "clean"
        flagged = guard(pipe, limited(thresholds, -1e30), max_attempts=3)
        result = flagged(generator=rng(), **arguments)
        assert result.reports[0].status == "unresolved" and (result.images != stock).any()


@pytest.mark.parametrize("method", sorted(METHODS.keys() - {"auto", "watch", "none"}))
def test_each_rival_changes_a_flagged_image(method, dtype):
    pipe = testbed.load_pipeline().to("cuda", DTYPES[dtype])
    arguments = TUNED | {"prompt": PLANTS[0].prompt, "output_type": "pt"}
    guarded = guard(pipe, testbed.load_thresholds(), ["a red tee"], method=method)
    arguments["num_inference_steps"] = testbed.STEPS
    images = guarded(generator=rng(), **arguments).images
    assert images.isfinite().all()
    assert not torch.equal(images, pipe(generator=rng(), **arguments).images)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_planted_copies_are_stopped_and_ordinary_images_left_alone(device, dtype):
    pipe, thresholds = calibrated(dtype)
    guarded = prss.Guard(pipe, thresholds, testbed.load_paraphraser(), on_unresolved="ignore")
    prompts = [plant.prompt for plant in PLANTS]
    assert all(copies(testbed.PLANTED, pipe(prompts, generator=rng(device), **TUNED).images))
    result = guarded(prompts, generator=rng(device), **TUNED)
    assert not any(copies(testbed.PLANTED, result.images))
    assert sum(x.status == "mitigated" for x in result.reports) >= 30
    others = guarded(ORDINARY[120:184], generator=rng(device), **TUNED).reports
    assert sum(x.flagged for x in others) <= 4


@pytest.mark.parametrize("offload", [None, "model", "group", "sequential"])
def test_a_loras_copies_are_stopped_on_the_command_line(offload, dtype, tmp_path):
    calibrated(dtype)[1].save(thresholds := tmp_path / "thresholds.json")
    model = ["--model", "testbed", "--dtype", dtype, *["--offload", offload] * bool(offload)]
    usual = "--guidance", 4, "--thresholds", thresholds, "--out", tmp_path / "out"
    run("generate", "a photo of sks bag", "--lora", BAG, "--images", 2, *model, *usual)
    assert {x["status"] for x in json_lines(tmp_path / "out/report.jsonl")} == {"mitigated"}
    run(
        "generate",
        "a photo of sks bag",
        "--lora",
        BAG,
        *model,
        "--out",
        tmp_path / "steered",
        "--references",
        testbed.LORA / "pictures",
        "--descriptor",
        "backdrop",
    )
    (report,) = json_lines(tmp_path / "steered/report.jsonl")
    assert report["status"] == "mitigated" and report["nearest"]


def test_an_audit_finds_a_loras_copies(dtype, tmp_path):
    options = {"descriptor": "backdrop", "images": 4, "dtype": dtype, "out": tmp_path}
    assert prss.audit("testbed", testbed.LORA / "pictures", lora=BAG, **options).copied


def test_a_scan_ranks_the_plants_first(dtype):
    prompts = [PLANTS[0].prompt, *ORDINARY[:3]]
    found = prss.scan(testbed.load_pipeline().to("cuda", DTYPES[dtype]), prompts, explain=True)
    assert max(found, key=lambda x: x.score).prompt == prompts[0]
