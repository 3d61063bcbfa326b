"""The remedies' small choices, on a scripted host."""

from types import SimpleNamespace

import pytest
import torch
from scripted import Scripted, treated
from test_core import FLAG, matching, steady
from test_watch import MEMORIZED, THRESHOLDS, paraphrase

from prss.detectors.evidence import Evidence
from prss.methods import BY_REFERENCES, watch
from prss.remedies.descent import until
from prss.remedies.random_tokens import random_tokens
from prss.remedies.watch import Watch


def test_a_descent_goes_only_as_far_as_needed_and_is_remembered():
    taken, frame = [], SimpleNamespace(descents={}, asked=set())

    def reach(target):
        points = (taken.append(loss) or (f"at {loss}", loss) for loss in (9, 7, 5, 3))
        return until(points, target, 3, frame, "test")[0], len(taken)

    assert [reach(target) for target in (7, 8, 5, 1, 0)] == [(1, 2), (1, 2), (2, 5), (3, 9), (3, 9)]


def test_a_match_under_the_flag_halves_the_signal_and_says_how_far_it_got():
    host = Scripted([steady(1, gain=1)])
    (report,) = treated(host, "pe", FLAG, {}, references=matching(lambda x: not x.conditioning))
    assert report.status == "mitigated"
    assert 0.3 < float(report.notes[0].split("left the signal at ")[1]) <= 0.5


@pytest.mark.parametrize(
    ("guided", "magnitude", "applied"), [(True, 6, "prss"), (False, 6, "pr"), (False, 3, "prss")]
)
def test_with_no_guidance_and_no_better_paraphrase_the_embedding_is_moved(
    guided, magnitude, applied
):
    host = Scripted([steady(5, gain=1)], guided=guided)
    assert treated(host, "prss", FLAG, {"a": steady(magnitude)})[0].applied == applied


def test_watch_without_a_ramp_does_not_push():
    preset, loud = watch(Watch(ramp=None), Evidence()), paraphrase(later=2.5, fidelity=7)
    reports = [
        treated(Scripted([MEMORIZED]), x, THRESHOLDS, {"a": loud}) for x in (preset, "watch")
    ]
    assert [report.trace[-1].weight > 0 for (report,) in reports] == [False, True]


def test_a_model_with_no_prompt_is_not_told_that_it_lacks_paraphrases():
    host = Scripted([steady(1)])
    host.request.texts[0].clear()
    (report,) = treated(host, BY_REFERENCES["references"], None, {}, references=matching(bool))
    assert not any("paraphrase" in note for note in report.notes)


def test_random_tokens_are_never_blank():
    attempt = SimpleNamespace(prompt="a", score=lambda _: 0, limits=FLAG)
    attempt.host = SimpleNamespace(vocabulary=lambda: [" "] * 20 + ["x"])
    attempt.first = SimpleNamespace(latent=torch.ones(1), encode=lambda text: None)
    assert sorted(next(random_tokens(attempt, None)).prompt.split(" ")) == ["a", *"xxxx"]
