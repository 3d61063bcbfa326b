"""Which setting an audit recommends, and how few images it takes to find it."""

import random
from dataclasses import replace

import pytest
import torch
from commands import run
from hypothesis import given
from hypothesis import strategies as st
from photos import PHOTOS
from PIL import Image

import prss
from prss.datasets.training_sets import Dataset, Item
from prss.testbed import CAPTIONED_LORA, LORA, PLANTED
from prss.workflows.audit.following import PromptJudge, subject_of
from prss.workflows.audit.likeness import LikenessMetrics, surround_of, variety_of
from prss.workflows.audit.recommending import recommend
from prss.workflows.audit.result import Outcome, Quality
from prss.workflows.audit.search import Depth, search

QUICK = {"guidance": 4, "steps": 6, "images": 24}


def outcome(order, scale, copies, likeness=1, variety=1, following=1):
    quality = Quality(likeness, variety, following, [])
    counts = 64, copies, [], (0, 0, 0), None, None, None, None, 0
    return Outcome("", "", scale, order, *counts, quality=quality, first_look=quality)


@pytest.mark.parametrize(
    ("tried", "best"),
    [
        ([(0, 0.5, 0), (0, 0.75, 0), (0, 1, 3)], (0, 0.75)),
        ([(0, 0.5, 0), (0, 0.75, 1), (0, 1, 0)], (0, 0.5)),
        ([(0, 1, 0), (1, 1, 0), (2, 1, 2)], (1, 1)),
        ([(0, -1, 0), (0, 0, 0), (0, 1, 2)], None),
        ([(0, -2, 1), (0, -1, 0), (0, -0.5, 0)], (0, -1)),
        ([(0, 1, 0, 0.7), (1, 0.5, 0, 0.6), (1, 1, 2, 0.9)], (0, 1)),
        ([(0, 0.5, 0, 0.9), (0, 1, 0, 1, 0.6)], (0, 0.5)),
        ([(0, 0.1, 0, 0.4), (0, 1, 0, 1, 0.4), (0, 2, 0, 1, 1, 0.4)], None),
    ],
)
def test_the_best_usable_setting_with_no_copy_is_recommended(tried, best):
    chosen = recommend([outcome(*each) for each in tried])
    assert (chosen and (chosen.order, chosen.scale)) == best


@given(st.integers(0, 2**31))
def test_the_search_recommends_what_a_sweep_does(seed):
    chance, depths = random.Random(seed), {}
    limit = chance.uniform(0, 12)
    swept = [
        outcome(order, scale, (order + 1) * scale > limit, *(chance.uniform(0.4, 1) for _ in "abc"))
        for order in range(10)
        for scale in (0.5, 0.75, 1)
    ]

    def seen(at):
        """A first look misses the copies of every other setting that has any."""
        quality = swept[at].quality
        quality = quality if depths[at] else replace(quality, following=None)
        whole = depths[at] >= Depth.UNTIL_A_COPY
        copies = swept[at].copies * (whole or at % 2)
        return replace(
            swept[at], copies=copies, quality=quality, first_look=quality, is_whole=whole
        )

    def examine(at, depth):
        depths[at] = depth
        return seen(at)

    search(30, examine, "best")
    assert recommend([seen(at) for at in range(30)]) == recommend(swept)
    assert depths[29] == Depth.UNTIL_A_COPY


def test_likeness_leaves_out_the_nearest_picture_and_variety_the_middle():
    training = sorted(PLANTED.glob("0[012]*.png"))
    looks = LikenessMetrics(lambda pictures: torch.eye(3)[: len(pictures)], training)
    copy, blend = ({"look": x} for x in ([1.0, 0, 0], [0.6, 0.8, 0]))
    assert (looks.likeness([copy]), looks.likeness([blend])) == pytest.approx((0, 0.3))
    grey, black, framed = (Image.new("RGB", (64, 64), (x, x, x)) for x in (51, 0, 0))
    framed.paste("red", (8, 8, 56, 56))
    made = [("a", grey), ("a", black), ("b", black), ("b", framed), ("c", grey)]
    lines = [{"prompt": text, "surround": surround_of(x)} for text, x in made]
    assert variety_of(lines) == pytest.approx((0.2 + 0) / 2)


@pytest.mark.parametrize(
    ("captions", "subject"),
    [
        (["A photo of a sks dog."], "sks dog"),
        (["ohwx woman, smiling", "ohwx woman, in a park", "a park"], "ohwx woman"),
        (["a long caption that tells of one picture alone", "and another one"], "trigger"),
    ],
)
def test_the_subject_of_the_test_prompt(captions, subject):
    items = [Item(text, "memorized", (at,)) for at, text in enumerate(captions)]
    assert subject_of(Dataset(items), "trigger") == subject


@pytest.mark.slow
def test_blobs_a_generic_bag_and_another_subject_are_never_recommended():
    loras = [LORA / "checkpoints/bag-100.safetensors", *CAPTIONED_LORA.glob("checkpoints/*")]
    found = prss.audit("testbed", LORA / "pictures", lora=loras, lora_scale=[0.1, 3], **QUICK)
    assert (found.recommended, found.copied) == (None, [])
    found = prss.audit("testbed", LORA / "pictures", lora=loras[0], lora_scale=[0.4, 3], **QUICK)
    assert (found.recommended.scale, found.recommended.images) == (0.4, 24)


@pytest.mark.long
def test_a_prompt_that_stops_working_is_named_and_a_setting_that_copies_is_stopped(tmp_path):
    last, given = LORA / "checkpoints/bag-600.safetensors", ["a red sks bag", "a yellow sks bag"]
    found = prss.audit("testbed", LORA / "pictures", lora=last, test_prompt=given, **QUICK)
    assert "a red sks bag" in found.settings[0].quality.ignored
    assert any("never followed “a red sks bag”" in step for step in found.next_steps)
    flags = [x for name, value in QUICK.items() for x in (f"--{name}", value)]
    flags += ["--lora", last, "--lora-scale", "0.3,1", "--out", tmp_path]
    shown = run("audit", LORA / "pictures", "--model", "testbed", *flags, status=4).output
    assert shown.index("48 at most") < shown.index("a first look")
    assert "0 of 24" in shown and " of 8 " in shown and "prss repair" in shown


def test_the_help_leads_with_what_a_trainer_needs():
    shown = run("audit", "--help").output
    panel = shown[shown.index("─ Options") : shown.index("╰", shown.index("─ Options"))]
    options = [line.split()[1] for line in panel.splitlines() if line.startswith("│ --")]
    assert options == [
        "--model",
        "--lora",
        "--lora-scale",
        "--trigger",
        "--prompt",
        "--out",
        "--help",
    ]


@pytest.mark.slow
def test_siglip_tells_which_prompt_a_photograph_follows():
    judge = PromptJudge("google/siglip-base-patch16-224", torch.device("cpu"))
    scores = judge.scores(
        [*PHOTOS.values()], ["a pagoda", "an orange flower", "a woman in uniform"]
    )
    assert scores.argmax(1).tolist() == [0, 1, 2]
