"""The loop and the search, on a scripted host."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from scripted import STEPS, Scripted, Text, treated
from test_watch import THRESHOLDS, m, paraphrase

import prss
from prss.core.calibration import Calibration
from prss.core.conditions import Conditions, Lora, Reach
from prss.core.detector import Detector, Method
from prss.core.fingerprint import changed_parts, pack
from prss.core.reports import Match
from prss.detectors.first_step import FirstStep
from prss.methods import BY_REFERENCES, METHODS

FLAG = prss.Thresholds(2, 10, 20)


def steady(magnitude, **settings):
    return Text([magnitude] * STEPS, **settings)


def matching(is_copy):
    """References that hold the pictures of some plans."""

    def nearest(plans):
        return [
            Match("x", 0.9, "copy") if is_copy(plan) else Match("x", 0.3, "new") for plan in plans
        ]

    return SimpleNamespace(nearest=nearest, threshold=0.5, close_threshold=0.5, paths=["x"])


def test_a_flag_at_the_first_step_starts_the_batch_again_in_one_run():
    host = Scripted([steady(1), steady(3)])
    reports = treated(host, "ss", FLAG, {"a": steady(1)})
    assert (host.runs, host.steps) == ([[0, 1], [0, 1]], [1, STEPS])
    assert [(x.status, x.flagged, x.reason) for x in reports] == [
        ("clean", False, None),
        (
            "mitigated",
            True,
            "the first-step signal was too high, with a score of 3, above the limit of 2",
        ),
    ]


def test_a_later_flag_lets_the_others_finish():
    host = Scripted([steady(1), Text([1] + [m(30)] * 9)])
    treated(host, "watch", THRESHOLDS, {"a": paraphrase(fidelity=7)})
    assert (host.runs, host.steps) == ([[0, 1], [1]], [STEPS, STEPS])


def test_with_no_remedy_left_the_run_goes_on_unjudged():
    host = Scripted([Text([m(6)] + [m(30)] * 9)])
    method = Method(METHODS["watch"].detectors, [])
    (report,) = treated(host, method, THRESHOLDS, {}, references=matching(lambda plan: True))
    assert (host.steps, report.status, len(report.notes)) == ([STEPS], "unresolved", 1)
    assert (report.evidence, report.nearest.similarity) == pytest.approx((6, 0.9), rel=1e-4)


def test_what_no_detector_looked_at_is_never_clean():
    (report,) = treated(Scripted([steady(1)]), Method([], []), FLAG, {})
    assert (report.status, report.flagged, report.scores) == ("unresolved", False, [])


@pytest.mark.parametrize(
    ("glance", "status"), [(None, "unresolved"), (98, "unresolved"), (9, "clean")]
)
def test_a_needed_detector_that_could_not_look_leaves_no_image_clean(glance, status):
    class Glance(Detector):
        name = "glance"

        def measure(self, attempt):
            return glance

    class Blind(Detector):
        name, prefilter = "blind", Glance()

        def measure(self, attempt):
            return None

    thresholds = replace(
        THRESHOLDS, detectors=dict.fromkeys(["blind", "glance"], Calibration(scores=range(99)))
    )
    (report,) = treated(Scripted([steady(1)]), Method([FirstStep(), Blind()], []), thresholds, {})
    assert (report.status, "blind could not judge it" in report.notes) == (status, glance != 9)


def test_the_search_takes_the_first_under_the_flag_or_else_the_lowest():
    def search(**magnitudes):
        paraphrases = {text: steady(value) for text, value in magnitudes.items()}
        (report,) = treated(Scripted([steady(5)]), "ss", FLAG, paraphrases)
        return report.prompt_used, report.status, len(report.notes)

    assert search(a=3, b=2, c=1) == ("b", "mitigated", 0)
    assert search(a=4, b=3, c=3.5) == ("b", "unresolved", 1)
    assert search(a=6) == ("prompt0", "unresolved", 1)


def test_after_a_paraphrase_that_passed_a_match_is_not_answered_with_one_that_failed():
    paraphrases = {"loud": steady(3), "quiet": steady(1)}
    (report,) = treated(
        Scripted([steady(5)]), "ss", FLAG, paraphrases, references=matching(lambda _: True)
    )
    assert (report.prompt_used, report.status, len(report.rejected)) == ("quiet", "unresolved", 1)


def test_references_alone_try_two_seeds_then_paraphrases_then_steering():
    def tried(paraphrases):
        host, always = Scripted([steady(1)]), matching(lambda plan: True)
        (report,) = treated(host, BY_REFERENCES["references"], None, paraphrases, references=always)
        assert (report.status, len(report.rejected[0].trace)) == ("unresolved", STEPS)
        return [x.applied for x in report.rejected[1:]] + [report.applied], report.notes[:-1]

    seeds = ["new-seed"] * 2
    assert tried({"a": steady(1)}) == ([*seeds, "paraphrase", "steer-away", "steer-away"], [])
    assert tried({}) == (
        [*seeds, "new-seed", "steer-away", "steer-away"],
        ["went on without paraphrases: the paraphraser yielded nothing"],
    )


def test_each_retry_of_each_image_has_a_seed_of_its_own():
    seeds = []
    spy = matching(lambda plan: seeds.append(plan.seed) or True)
    treated(Scripted([steady(1), steady(1)]), BY_REFERENCES["references"], None, {}, references=spy)
    assert len(set(seeds) - {None}) == 10


BASE = Conditions("m", (1.0, 2.0), "img2img", 8, 8, 500.0, 10, (Lora("a", 1.0, (1.0,)),))


@pytest.mark.parametrize(
    ("then", "now", "by_first_step", "by_profile"),
    [
        ({}, {"model": "moved", "weights": (1.005, 2.0)}, None, None),
        ({}, {"weights": (1.02, 2.0)}, "weights", "weights"),
        ({}, {"weights": (1.0,)}, "weights", "weights"),
        ({}, {"weights": ()}, None, None),
        ({"weights": ()}, {"model": "other"}, "not other", "not other"),
        (
            {},
            {"fingerprint": pack({"denoiser": {"w": [1.0] * 8}}), "weights": (3.0, 2.0)},
            "weights",
            "weights",
        ),
        (
            {"fingerprint": pack({"denoiser": {"w": [1.0] * 8}})},
            {"weights": (3.0, 2.0)},
            "weights",
            "weights",
        ),
        ({}, {"task": "inpainting"}, "not inpainting", "not inpainting"),
        ({}, {"loras": (*BASE.loras, Lora("b", 1.0, (2.0,)))}, "LoRA b", "LoRA b"),
        ({}, {"first_timestep": 501.0}, "not 501", None),
        ({}, {"first_timestep": 601.0}, "not 601", "not 601"),
        (
            {"task": "text-to-image"},
            {"task": "text-to-image", "first_timestep": 999.0},
            "999",
            None,
        ),
        ({}, {"embedded_guidance": 3.0}, "guidance", None),
    ],
)
def test_which_changes_thresholds_hold_for(then, now, by_first_step, by_profile):
    for reach, named in ((Reach.EXACT, by_first_step), (Reach.ANY_SCHEDULE, by_profile)):
        found = replace(BASE, **then).differences(replace(BASE, **now), reach)
        assert [named in each for each in found] == [True] if named else not found


def test_a_fingerprint_compares_the_parts_and_tensors_that_both_have():
    def changed(**parts):
        return changed_parts(pack({"a": {"w": [0.3] * 8}, "b": {"w": [0.3] * 8}}), pack(parts))

    assert changed(a={"w": [0.3] * 8, "added": [1.0] * 8}, b={}) == []
    assert changed(a={"renamed": [0.3] * 8}, b={"w": [0.3] * 7 + [0.30001]}) == ["a", "b"]
