import gc

import pandas as pd
import pytest
import torch
from commands import ORDINARY, PLANTS, json_lines, refusal, run
from tiny import NEVER, counted_rows, guard, rng

from prss.core.plan import Conditioning
from prss.core.randomness import seed_for
from prss.testbed import load_thresholds
from prss.workflows.model import Model
from prss.workflows.scan.scanner import Scanner

PROMPTS = [PLANTS[0].prompt, ORDINARY[0], "=1+1 a red bag"]


@pytest.fixture(scope="module")
def model():
    return Model("testbed")


@pytest.mark.parametrize("signal", ["magnitude", "anisotropy"])
def test_a_scan_keeps_nothing_of_earlier_prompts(model, signal):
    scanner = Scanner(model, None, signal)

    def embeddings_after(prompts):
        scanner.score(prompts), scanner.explain(prompts)
        gc.collect()
        return sum(type(each) is Conditioning for each in gc.get_objects())

    assert embeddings_after(ORDINARY[:2]) == embeddings_after(ORDINARY[2:4])


def test_the_first_step_scan_takes_one_row_a_prompt_and_noise(model):
    scanner = Scanner(model, load_thresholds(), noises=2)
    with counted_rows(model.pipe) as rows:
        lines = scanner.score(PROMPTS) + scanner.score(ORDINARY[:5])
    assert sum(rows) == 2 * (8 + 1)
    assert [line["flagged"] for line in lines[:2]] == [True, False]


@pytest.mark.parametrize(
    ("signal", "steps"), [("magnitude", 1), ("magnitude", 3), ("masked", 1), ("anisotropy", 1)]
)
def test_scores_are_what_the_guard_measures(model, signal, steps):
    scores = [line["score"] for line in Scanner(model, None, signal, 1, steps).score(PROMPTS)]
    generators = [rng(seed_for("scan", 0, 0)) for _ in PROMPTS]
    reports = guard(model.pipe, NEVER, signal=signal)(
        PROMPTS, generator=generators, **model.arguments
    ).reports
    expected = [(r.magnitude + sum(s.magnitude for s in r.trace[1:steps])) / steps for r in reports]
    assert scores == pytest.approx(expected, rel=1e-3)


def test_explain_is_the_gradient_norm_of_each_word(model):
    pipe, latent = model.pipe, torch.randn(1, 4, 8, 8, generator=rng(seed_for("scan", 0, 0)))
    embeds, empty = (x.detach() for x in pipe.encode_prompt("A red bag, new", "cpu", 1, True))
    difference = (
        pipe.unet(latent, 951, embeds.requires_grad_()).sample
        - pipe.unet(latent, 951, empty).sample
    )
    norms = torch.autograd.grad(difference.norm(), embeds)[0][0].norm(dim=1)
    expected = torch.stack([norms[1], norms[2], norms[3] + norms[4], norms[5]]) / norms[1:6].sum()
    words, shares = zip(*Scanner(model, None).explain(["A red bag, new"])[0], strict=True)
    assert words == ("A", "red", "bag,", "new")
    assert shares == pytest.approx(expected.tolist(), abs=1e-3)


def test_scan_writes_a_line_a_prompt_and_scores_labels(tmp_path):
    pd.DataFrame({"Text": PROMPTS, "label": [1, 0, 0]}).to_csv(file := tmp_path / "in.csv", sep=";")
    command = "scan", file, "--model", "testbed", "--batch-size", 2, "--explain", "--out"
    assert "AUC 1.000" in run(*command, tmp_path / "out.jsonl").output
    assert [line["prompt"] for line in json_lines(tmp_path / "out.jsonl")] == PROMPTS
    run(*command, tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv").prompt[2] == "'=1+1 a red bag"
    assert "exists" in refusal(*command, tmp_path / "out.csv")


def test_an_interrupted_scan_resumes(tmp_path, monkeypatch):
    (file := tmp_path / "in.txt").write_text("\n".join(PROMPTS))
    command = "scan", file, "--model", "testbed", "--batch-size", 1, "--out", tmp_path / "out.jsonl"
    scored, score = [], Scanner.score

    def interrupted_once(scanner, prompts):
        scored.extend(prompts)
        if len(scored) == 2:
            raise KeyboardInterrupt
        return score(scanner, prompts)

    monkeypatch.setattr(Scanner, "score", interrupted_once)
    run(*command, status=130)
    run(*command)
    assert scored == [PROMPTS[0], PROMPTS[1], PROMPTS[1], PROMPTS[2]]
    assert [line["prompt"] for line in json_lines(tmp_path / "out.jsonl")] == PROMPTS
