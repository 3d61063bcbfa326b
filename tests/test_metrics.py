import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from tiny import picture

import prss
from prss import testbed
from prss.copies.descriptors import Descriptor
from prss.workflows.audit.rates import Stratum, copy_rate
from prss.workflows.evaluate import comparisons, intervals, metrics, tables


@given(
    st.lists(st.integers(0, 12), min_size=1, max_size=20),
    st.lists(st.integers(0, 9), min_size=1, max_size=150),
)
def test_detection_against_counting(positives, negatives):
    p, n = np.array(positives), np.array(negatives)
    cuts = range(14)
    expected = {
        "auc": np.mean((p[:, None] > n) + 0.5 * (p[:, None] == n)),
        "f1": max(2 * sum(p >= c) / (sum(p >= c) + sum(n >= c) + len(p)) for c in cuts),
        "tpr_at_1": max(np.mean(p >= c) for c in cuts if np.mean(n >= c) <= 0.01),
    }
    labels = [True] * len(p) + [False] * len(n)
    assert metrics.detection(labels, positives + negatives) == pytest.approx(expected)


def test_masked_distance_and_ls_by_hand():
    white, grey = Image.new("RGB", (4, 2), "white"), Image.new("RGB", (9, 9), (51, 51, 51))
    distance = metrics.masked_distance(white, grey, torch.full((1, 1, 1, 2), 0.5))
    assert distance == pytest.approx((4 * 2 * 3 * (0.8 * 0.5) ** 2) ** 0.5)
    printed, reversed_ = metrics.localized_similarity(np.array([0.9, 0.1]), np.array([2, 7]), 0.5)
    assert (printed.tolist(), reversed_.tolist()) == ([-2, 0], [0, -7])


def test_intervals_count_prompts_not_images():
    prompts = np.random.default_rng(0).normal(size=(100, 1))
    rows = np.vstack([prompts.repeat(16, 1), np.full((5, 16), np.nan)])
    expected = stats.ttest_1samp(prompts.ravel(), 0).confidence_interval()
    assert intervals.mean(rows) == pytest.approx((prompts.mean(), *expected))
    assert intervals.percentile_95(np.arange(101.0)[:, None])[0] == 95


def test_a_share_of_nothing_or_of_all_is_still_uncertain():
    assert intervals.share(np.zeros((8, 1))) == pytest.approx((0, 0, 1 - 0.025 ** (1 / 8)))
    assert intervals.share(np.ones((4, 2))) == pytest.approx((1, 0.025 ** (1 / 4), 1))
    assert intervals.share_difference(np.zeros((8, 1))) == pytest.approx((0, -0.37, 0.37), abs=0.01)


@pytest.mark.parametrize(("prompts", "images"), [(4, 2), (16, 1), (60, 8)])
@pytest.mark.parametrize("agreement", [0.01, 0.5, 0.99])
def test_intervals_cover_the_truth_in_simulation(prompts, images, agreement):
    """Each prompt has its own rate, and `agreement` is the correlation between its images."""
    rng, spread = np.random.default_rng(0), 1 / agreement - 1

    def draw(rate):
        own = rng.beta(rate * spread, (1 - rate) * spread, (prompts, 1))
        return (rng.random((prompts, images)) < own).astype(float)

    for rate, other in [(0.01, 0.02), (0.2, 0.9), (0.5, 0.5), (0.97, 0.1)]:
        covered = []
        for _ in range(120):
            ours = draw(rate)
            share, change = intervals.share(ours), intervals.share_difference(ours - draw(other))
            covered.append([share[1] <= rate <= share[2], change[1] <= rate - other <= change[2]])
        # Two standard errors below 95%.
        assert np.mean(covered, 0).min() >= 0.91


def test_clip_score_is_the_models_own_logit():
    score = metrics.ClipScore("testbed", torch.device("cpu"))
    model, tokenizer, _ = score.parts
    pixels = torch.tensor(np.array(picture())).permute(2, 0, 1)[None] / 127.5 - 1
    logit = model(
        **tokenizer("a red dress", return_tensors="pt"), pixel_values=pixels
    ).logits_per_image
    scores = score([picture(), picture(1)], ["a red dress", "a long prompt " * 50])
    assert scores[0] == pytest.approx(100 * (logit / model.logit_scale.exp()).item(), abs=0.01)


class Summary(torch.nn.Module):
    """Stands in for SSCD, and tells what it was shown."""

    def forward(self, pixels):
        size = torch.tensor([pixels.shape[2], pixels.shape[3]]).expand(len(pixels), 2) / 100
        return torch.cat([pixels.mean((2, 3)), size], 1)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("name", "seen"),
    [
        ("sscd_disc_large", [1, -1, -1, 2.24, 2.24]),
        ("sscd_disc_mixup", [0.515 / 0.229, -0.456 / 0.224, -0.406 / 0.225, 2.88, 5.76]),
    ],
)
def test_sscd_presets_from_a_local_file(tmp_path, name, seen):
    torch.jit.script(Summary()).save(path := tmp_path / "sscd.torchscript.pt")
    embeddings = Descriptor(name, str(path)).embed([Image.new("RGB", (100, 50), "red"), picture()])
    assert embeddings[0].tolist() == pytest.approx(np.array(seen) / np.linalg.norm(seen), abs=1e-4)


def test_dinov2_has_no_threshold_of_its_own_and_finds_an_edited_copy():
    with pytest.raises(prss.InputError, match="--copy-threshold"):
        Descriptor("dinov2")
    references = prss.References(
        sorted(testbed.PLANTED.glob("0[0-3]*.png")), "dinov2", threshold=0.9
    )
    edited = Image.open(references.paths[2]).resize((90, 90), Image.Resampling.BICUBIC)
    assert references.nearest([edited])[0].path == str(references.paths[2])


def test_the_index_embeds_only_what_has_changed(tmp_path, monkeypatch):
    for number in range(3):
        picture(number).save(tmp_path / f"{number}.png")
    prss.References(tmp_path, "backdrop")
    picture(7).save(tmp_path / "1.png")
    (tmp_path / "2.png").unlink()
    (tmp_path / "bad.jpg").write_text("junk")
    prepared, prepare = [], Descriptor.prepare
    monkeypatch.setattr(Descriptor, "prepare", lambda *args: prepared.append(1) or prepare(*args))

    references = prss.References(tmp_path, "backdrop", lenient=True)
    assert (len(prepared), [path.name for path in references.paths]) == (1, ["0.png", "1.png"])
    assert "bad.jpg" in references.unreadable[0]
    match = references.nearest([picture(7)])[0]
    assert (match.path, match.similarity) == (str(tmp_path / "1.png"), pytest.approx(1))


def test_copy_rate_by_hand():
    rate, low, high = copy_rate([Stratum(10, 40, 40), Stratum(90, 50, 0)])
    # With all or no successes, an exact bound is the n-th root of the tail's 1.25%.
    assert (rate, low) == pytest.approx((0.1, 0.1 * 0.0125 ** (1 / 40)))
    assert high == pytest.approx(0.1 + 0.9 * (1 - 0.0125 ** (1 / 50)))


def test_references_take_paths_as_text_and_a_threshold_beside_a_descriptor():
    files, descriptor = sorted(testbed.PLANTED.glob("*.png")), Descriptor("backdrop")
    assert prss.References(files, descriptor, threshold=0.3).threshold == 0.3
    assert descriptor.threshold == 0.8
    assert prss.References(list(map(str, files)), "backdrop").paths == files


def test_the_ranking_takes_each_method_at_its_best_place_of_enough_utility():
    def point(method, flag, copies, clip, cost, changed):
        shared = {"method": method, "signal": "magnitude", "ramp": "", "flag": flag, "image": 0}
        shared |= {"false_alarms": np.nan, "clip": clip, "cost": cost, "status": "mitigated"}
        shared["flagged"] = method != "none"
        memorized = [{"kind": "global", "item": x, "copies": x < copies} for x in range(4)]
        others = [{"kind": "ordinary", "item": 9 + x, "changed": x < changed} for x in range(4)]
        return [shared | row for row in memorized + others]

    points = [point("none", np.nan, 4, 30, 1, 0), point("blunt", 1, 0, 20, 3, 4)]
    points += [point("eager", 1, 0, 30, 1.5, 2), point("eager", 2, 2, 30, 1.1, 0)]
    points += [point("dear", 1, 0, 30, 9, 1), point("cheap", 1, 0, 30, 2, 1)]
    found = comparisons.ranking(pd.DataFrame([row for x in points for row in x]), [25])
    assert list(found.method) == ["cheap", "dear", "eager", "blunt", "none"]
    # Half of the way from no guard to its one threshold.
    assert tuple(found.iloc[3][["copies", "clip", "cost", "changed"]]) == (0.5, 25, 2, 0.5)
    said = tables.conclusion(found)
    assert said.startswith("cheap ranks first") and "changes 25% of ordinary images" in said
    assert "2.00 times" in said and said.endswith("no guard.")
    assert "nan" not in tables.conclusion(found.assign(cost=np.nan))
    found = comparisons.ranking(pd.DataFrame([row for x in points for row in x]), [35])
    assert tables.conclusion(found) == "No method reaches a CLIP score of 35.0 or more."
