"""The remedies that need no language model, and what they tell the user."""

import re
from itertools import compress

import pytest
import torch
from commands import ORDINARY, PLANTS
from diffusers import StableDiffusionImg2ImgPipeline
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from test_auto import TUNED, auto, never_asked
from test_fine_tunes import BAG, TRIGGERED, with_lora
from test_testbed import THRESHOLDS, copies
from tiny import counted_rows, limited, rng

import prss
from prss import testbed as zoo
from prss.core.changes import changes
from prss.core.plan import Conditioning, Plan
from prss.core.words import without
from prss.detectors.evidence import FreeEvidence
from prss.detectors.preview import OneStepPreview
from prss.detectors.snap_back import SnapBack
from prss.remedies.damping import damped
from prss.remedies.dropping import MAX_TESTS, quiet_words
from prss.testbed.recipe.captions import COLOURS, GARMENTS

PROMPTS = [item.prompt for item in PLANTS[::4]]
SUBJECTS = {word for group in COLOURS + GARMENTS for phrase in group for word in phrase.split()}


@pytest.fixture(scope="module")
def plants():
    return prss.References(zoo.PLANTED, "backdrop")


@given(st.lists(st.booleans(), min_size=2, max_size=80))
def test_no_loud_word_is_dropped_and_the_tests_are_bounded(loud):
    asked = []

    def is_quiet(span):
        asked.append(span)
        return not any(loud[at] for at in span)

    first, last = quiet_words(len(loud), is_quiet)
    assert first <= last and not any(loud[at] for at in last)
    assert len(set(asked)) == len(asked) <= MAX_TESTS
    assert len(asked) == MAX_TESTS or len(last) == loud.count(False)


@pytest.mark.parametrize(
    ("prompt", "quiet", "keep", "left"),
    [
        ("a street without cars", {0, 2}, [], "street without cars"),
        ("No Limits podcast, a woman", {0, 1, 2, 3}, [], "woman"),
        ("a bag without any of the red", {0, 2, 3, 4, 5}, [], "bag without any of the red"),
        ("a road, no cars on the street", {0, 2, 3, 4, 5}, [], "road, no cars on the street"),
        ("a street, don\u2019t show cars", {0, 2, 3}, [], "street, don\u2019t show cars"),
        ("no cars, a street", {1, 2}, [], "no cars, street"),
        ("die Straße ohne Autos", {0, 2}, [], "Straße ohne Autos"),
        ("a street (no cars:1.3)", {0}, [], "street (no cars:1.3)"),
        (
            "((best quality), red dress:1.3) in a park",
            {1, 2},
            [],
            "((best quality), red dress:1.3) park",
        ),
        ("sad :( face and a hat", {3, 4}, ["sad"], "sad :( face hat"),
        ("a man and a hat", {2, 3}, ["an"], "a man hat"),
        ("photo of OHWX man, smiling", {0, 1, 2, 3}, ["ohwx man"], "OHWX man, smiling"),
    ],
)
def test_negations_and_marked_words_stay(prompt, quiet, keep, left):
    assert without(prompt, quiet, keep) == left


@given(st.text("no (a),", max_size=40), st.sets(st.integers(0, 12)))
def test_leaving_words_out_adds_nothing_and_opens_no_bracket(prompt, places):
    def unmatched(text):
        while (inner := re.sub(r"\([^()]*\)", "", text)) != text:
            text = inner
        return inner.count("(") + inner.count(")")

    assert without(prompt, ()).split() == prompt.split()
    left, words = without(prompt, places), iter(prompt.split())
    assert all(word in words for word in left.split()) and unmatched(left) <= unmatched(prompt)


def test_the_guards_own_words_to_keep_hold_for_every_remedy(testbed, request):
    prompt, keep = f"sks {PROMPTS[3]}", {"keep": "SKS", "paraphraser": lambda _: ["a blue shoe"]}
    lost, kept = (
        auto(testbed, **x)(prompt, generator=rng(), **TUNED).reports[0] for x in ({}, keep)
    )
    assert lost.applied == kept.applied == "drop-words"
    assert ("sks" in lost.prompt_used, "sks" in kept.prompt_used) == (False, True)
    request.getfixturevalue("only_paraphrases")
    (report,) = auto(testbed, **keep)(prompt, generator=rng(), **TUNED).reports
    assert report.candidates[0].prompt == "sks, a blue shoe"
    with pytest.raises(prss.InputError, match="empty"):
        auto(testbed, keep=[" "])


@pytest.mark.long
def test_a_copy_that_an_edit_brought_in_is_not_passed_once_its_key_is_gone(testbed, plants):
    editor = StableDiffusionImg2ImgPipeline(**testbed.components, requires_safety_checker=False)
    own = [Image.open(item.images[0]).convert("RGB") for item in PLANTS[::4]]
    guard = auto(editor, max_attempts=2)
    result = guard(PROMPTS, image=own, strength=0.3, generator=rng(1), **TUNED)
    assert any(copied := copies(plants, result.images))
    assert {report.status for report in compress(result.reports, copied)} == {"unresolved"}

    others = testbed(ORDINARY[:8], generator=rng(), **TUNED).images
    result = guard(PROMPTS, image=others, strength=0.8, generator=rng(1), **TUNED)
    passed = [report.status != "unresolved" for report in result.reports]
    assert sum(passed) >= 6 and not any(compress(copies(plants, result.images), passed))


def test_the_key_goes_the_subject_stays_and_the_report_says_so(testbed, plants):
    result = auto(testbed, paraphraser=never_asked)(PROMPTS, generator=rng(), **TUNED)
    assert not any(copies(plants, result.images))
    for report in result.reports:
        asked, used = (
            {x.strip(".,:") for x in y.split()} for y in (report.prompt, report.prompt_used)
        )
        assert report.status == "mitigated" and asked & SUBJECTS <= used < asked
        told = report.changes[0].partition("left out: ")[2].split()
        assert sorted(told + report.prompt_used.split()) == sorted(report.prompt.split())


def test_embeddings_with_no_text_are_damped(testbed, plants):
    embeds = testbed.encode_prompt(PROMPTS, "cpu", 1, False)[0].detach()
    result = auto(testbed)(prompt_embeds=embeds, generator=rng(), **TUNED)
    kept = [at for at, x in enumerate(result.reports) if x.status == "mitigated"]
    assert len(kept) >= 6 and not any(copies(plants, [result.images[at] for at in kept]))
    for report in (result.reports[at] for at in kept):
        assert report.applied == "damp-prompt" and "may not show all" in report.changes[0]


@pytest.mark.parametrize(("guidance", "pushes"), [(4, [0, 0.07, 0.14]), (1, [0, 0, 0])])
def test_each_damped_prompt_that_fails_adds_re_anchoring(testbed, monkeypatch, guidance, pushes):
    monkeypatch.setattr(OneStepPreview, "applies", lambda *_: False)
    monkeypatch.setattr(FreeEvidence, "applies", lambda *_: False)
    monkeypatch.setattr(SnapBack, "prefilter", None)
    monkeypatch.setattr(SnapBack, "score", lambda *_: 1e9)
    embeds = testbed.encode_prompt(PROMPTS[0], "cpu", 1, False)[0].detach()
    options = {"generator": rng(), "guidance_scale": guidance, "num_inference_steps": 2}
    (report,) = auto(testbed, max_attempts=3)(prompt_embeds=embeds, **options).reports
    runs = [*report.rejected[1:], report]
    assert {x.applied for x in runs} == {"damp-prompt"}
    assert [x.trace[-1].weight for x in runs] == pytest.approx(pushes)
    assert any("steered away from the prompt" in x for x in report.changes) == (guidance > 1)


def test_damping_leaves_what_the_empty_prompt_shares_and_takes_any_length():
    tokens, empty = torch.randn(2, 1, 6, 8, generator=rng()).half()
    empty[:, 0] = tokens[:, 0]
    made = damped(Conditioning(tokens), Conditioning(empty), 1, 0).tokens
    assert (made == tokens).all(-1).tolist() == [
        [True] + [False] * 5
    ] and made.dtype == tokens.dtype
    assert damped(Conditioning(tokens), Conditioning(empty[:, :4]), 1, 0).tokens.isfinite().all()
    # A length that divides the prompt's by chance is no chunk.
    odd = [damped(Conditioning(tokens), Conditioning(empty[:, :x]), 1, 0).tokens for x in (2, 4)]
    assert torch.equal(*odd)
    chunked = damped(Conditioning(twice := tokens.tile(2, 1)), Conditioning(empty), 1, 0).tokens
    assert (chunked == twice).all(-1).nonzero()[:, 1].tolist() == [0, 6]


def test_a_takedown_never_touches_an_ordinary_prompt(testbed, tmp_path):
    testbed("a blue sneaker", generator=rng(), **TUNED).images[0].save(tmp_path / "a.png")
    everything = prss.References(tmp_path, "backdrop", threshold=-0.9)
    guard = auto(testbed, limited(THRESHOLDS, 1e30), lambda _: [], references=everything)
    (report,) = guard(
        "a blue sneaker", generator=rng(), guidance_scale=4, num_inference_steps=4
    ).reports
    assert {x.applied for x in report.rejected} == {"none", "new-seed", "steer-away"}
    assert report.changes == [
        "The picture was steered away from a reference, which may have changed its subject."
    ]


def test_a_new_seed_is_no_change_and_a_paraphrase_is_quoted():
    assert not list(changes("a b", Plan("new-seed", seed=1), []))
    assert list(changes("a b", Plan("x", prompt="b a"), [])) == ["The prompt was reworded as: b a"]


@pytest.mark.long
def test_a_loras_copy_is_stopped_halfway_and_costs_one_more_run():
    pipe, spent = with_lora(BAG), []
    for seed in range(5):
        with counted_rows(pipe) as rows:
            result = auto(pipe)(
                TRIGGERED, generator=rng(seed), guidance_scale=4, num_inference_steps=20
            )
        (report,) = result.reports
        assert (report.applied, len(report.rejected[0].trace)) == ("lower-strength", 11)
        assert "lowered to" in report.changes[0]
        spent.append(sum(rows))
    assert sorted(spent)[2] <= 2.5 * 40


@pytest.mark.parametrize("method", ["auto", "watch", "prss"])
def test_observing_never_asks_a_language_model(testbed, method, only_paraphrases, monkeypatch):
    asked = []
    monkeypatch.setattr(prss.LocalParaphraser, "ask", lambda *x: asked.append(x) or [])
    flagging = prss.Thresholds(0) if method == "prss" else THRESHOLDS
    for paraphraser in (prss.LocalParaphraser(), lambda prompt: asked.append(prompt) or []):
        guard = auto(testbed, flagging, paraphraser, method=method, mode="observe", max_attempts=1)
        (report,) = guard(PROMPTS[0], generator=rng(), num_inference_steps=4).reports
        assert report.would_have.llm_skipped and "did not wait" in report.paraphraser_error
    assert not asked


def test_a_file_of_paraphrases_is_no_language_model(testbed):
    guard = auto(
        testbed, prss.Thresholds(0), prss.FixedParaphraser({}), method="ss", mode="observe"
    )
    (report,) = guard(PROMPTS[0], generator=rng(), num_inference_steps=2).reports
    assert not report.would_have.llm_skipped and "yielded nothing" in report.paraphraser_error


@pytest.mark.long
def test_a_lora_that_was_caught_once_is_lowered_before_any_word_goes():
    pipe = with_lora(zoo.CAPTIONED_LORA / "checkpoints/sneaker-600.safetensors")
    pipe.set_adapters(pipe.get_active_adapters(), [0.7])
    prompts = ["sks sneaker, little spirit", "sks sneaker, mist wild"] * 4
    reports = auto(pipe)(prompts, generator=rng(5), **TUNED).reports
    assert any(len(x.rejected[1].trace) == 1 for x in reports if len(x.rejected) > 1)
    assert all(x.prompt_used == x.prompt for x in reports if x.flagged_by == "lora")
