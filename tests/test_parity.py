"""Results of the PRSS authors' code on a tiny pipeline. See data/parity/README.md."""

import json

import pytest
from safetensors.torch import load_file
from tiny import PARITY, guard, parity, relative_error

import prss
from prss.hosts.diffusers.host import DiffusersHost
from prss.workflows.survey import survey

SPEC = json.loads((PARITY / "cases.json").read_text())
EXPECTED = load_file(PARITY / "expected.safetensors")
ARGUMENTS = {
    "latents": EXPECTED["initial_latents"],
    "num_inference_steps": SPEC["num_inference_steps"],
    "guidance_scale": SPEC["guidance_scale"],
    "output_type": "latent",
}


@pytest.mark.parametrize("case", SPEC["cases"], ids=lambda case: case["name"])
def test_case_matches_the_authors_code(pipe, case):
    thresholds = prss.Thresholds(case["flag"], case.get("ramp_start", 1), case.get("ramp_end", 2))
    paraphrases = case.get("paraphrases", [])
    guarded = guard(pipe, thresholds, paraphrases, method=case["method"], signal=case["signal"])
    result = guarded(case["prompt"], **ARGUMENTS)
    report = result.reports[0]

    assert relative_error(result.images, EXPECTED[case["name"]]) < 1e-4
    assert report.flagged == case["flagged"]
    assert report.prompt_used == case.get("prompt_used", case["prompt"])
    scores = SPEC["magnitude" if case["signal"] == "magnitude" else "masked_magnitude"]
    assert report.magnitude == pytest.approx(scores[case["prompt"]], rel=1e-4)
    for candidate in report.candidates:
        assert candidate.score == pytest.approx(scores[candidate.prompt], rel=1e-4)


def test_mask_matches_the_authors_code(pipe):
    with (host := DiffusersHost(pipe)).holding():
        survey(host, request := host.request(ARGUMENTS | {"prompt": SPEC["mask_prompt"]}, True))
    assert relative_error(request.first[0].mask.flatten(), EXPECTED["mask"].flatten()) < 1e-4


@pytest.fixture
def pipe():
    return parity()
