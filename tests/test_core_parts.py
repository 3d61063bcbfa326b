"""The core's small parts, where no run of a model on a CPU would show a break."""

import math
import pickle
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scripted import STEPS, Scripted, treated
from test_core import FLAG, matching, steady
from test_watch import MEMORIZED, PROFILE, THRESHOLDS, paraphrase

import prss
from prss.core.attempt import Reading
from prss.core.calibration import Budget
from prss.core.conditions import Conditions
from prss.core.equations import finite
from prss.core.errors import ParaphraseError, UncalibratedError, first_line
from prss.core.randomness import first_seed, seeded, snapshot
from prss.core.reports import Result, Step
from prss.core.rewording import paraphrases_of
from prss.detectors.evidence import profile_of


def test_a_reading_with_no_limit_only_informs():
    assert [Reading(9, limit=x).objects for x in (None, 9, 1)] == [False, False, True]


def test_errors_say_what_happened():
    for value, word in ((math.nan, "NaN"), (-math.inf, "infinite")):
        with pytest.raises(prss.ModelError, match=word):
            finite(value)
    assert (first_line(OSError("a\nb")), first_line(TimeoutError())) == ("a", "TimeoutError")
    assert str(prss.UnresolvedError("why", Result([], []))) == "why"


def test_errors_survive_a_trip_to_another_process():
    unresolved = pickle.loads(pickle.dumps(prss.UnresolvedError("why", Result(["picture"], []))))
    assert (str(unresolved), unresolved.result.images) == ("why", ["picture"])
    uncalibrated = UncalibratedError("None fit.", "prss calibrate")
    assert str(pickle.loads(pickle.dumps(uncalibrated))) == str(uncalibrated)


def test_a_result_is_indexed_as_the_stock_output_is():
    result = Result(["picture"], [], [False])
    assert (result["images"], result[1]) == (["picture"], [False])


def test_a_frames_trace_has_its_magnitude_once_that_is_free():
    (frame,) = Scripted([steady(3)]).request.first
    assert frame.trace == [Step(1000, None, 0, 1, True)]
    frame.predict("")
    assert frame.trace[0].magnitude == pytest.approx(3)


def test_a_rejected_runs_last_step_shows_steering_only_if_it_was_taken():
    steered = replace(THRESHOLDS, ramp_start=0, ramp_end=0.1, flag=2)
    always = matching(lambda plan: True)
    (report,) = treated(Scripted([steady(5)]), "prss", steered, {"a": steady(1)}, references=always)
    stopped, *finished = report.rejected
    assert [x.weight for x in stopped.trace] == [0] and report.trace[-1].weight == 1
    assert all(len(x.trace) == STEPS and x.trace[-1].weight == 1 for x in finished)

    paraphrases = {"a": paraphrase(later=30, fidelity=7), "b": paraphrase(fidelity=6)}
    (report,) = treated(Scripted([MEMORIZED]), "watch", THRESHOLDS, paraphrases)
    assert (report.rejected[1].prompt, report.rejected[1].trace[-1].weight) == ("a", 0)


@pytest.mark.parametrize(
    "change",
    [
        {"centre": (0,)},
        dict.fromkeys(["timesteps", "centre", "spread", "running_spread"], ()),
        {"centre": (0, math.nan)},
        {"running_spread": (1, 0)},
    ],
)
def test_a_profile_that_would_pass_everything_is_refused(change):
    with pytest.raises(prss.ThresholdsError, match="profile"):
        replace(PROFILE, **change)


def test_thresholds_made_by_hand_say_what_they_cannot_do():
    with pytest.raises(prss.ThresholdsError, match="Only calibrated"):
        FLAG.at(0.05)
    with pytest.raises(prss.ThresholdsError, match="Only calibrated"):
        FLAG.merge(FLAG)


def test_an_accelerators_own_generator_is_put_back_unless_the_call_has_one(monkeypatch):
    states = []
    backend = SimpleNamespace(
        get_rng_state=lambda device: "then", set_rng_state=lambda x, device: states.append(x)
    )
    monkeypatch.setattr(torch, "get_device_module", lambda device: backend)
    snapshot(torch.Generator(), torch.device("cuda"))()
    assert states == []
    snapshot(None, torch.device("cuda"))()
    assert states == ["then"]


def test_the_first_seed_of_one_generator_or_several():
    assert (first_seed(seeded([7, 8])), first_seed(seeded([9])[0])) == (7, 9)


def read(paraphraser, device="cpu", texts=None):
    host = Scripted([steady(1)])
    host.encode, host.request.first[0].latent = lambda *_: None, torch.zeros(1, device=device)
    request = replace(host.request, texts=[texts]) if texts is not None else host.request
    return [[text for text, _ in x] for x in paraphrases_of(host, request, paraphraser)[0]]


def test_25_paraphrases_are_read_and_four_at_a_time_on_an_accelerator():
    def endless(prompt):
        return map(str, count())

    assert list(map(len, read(endless))) == [1] * 25
    assert list(map(len, read(endless, "meta"))) == [4] * 6 + [1]


def test_why_there_is_no_paraphrase_is_told(caplog):
    for arguments in ((None,), (lambda prompt: ["a"], "cpu", {})):
        with pytest.raises(ParaphraseError, match="no text"):
            read(*arguments)
    with pytest.raises(ParaphraseError, match="must yield strings"):
        read(lambda prompt: [b"bytes"])
    assert "The paraphraser failed" in caplog.text


def calibrated(signal="magnitude", flag=1.0, timestep=1000.0):
    conditions = Conditions("model", (), "text-to-image", 32, 32, timestep, STEPS)
    return prss.Thresholds(flag, 1, 2, signal, 0.5, conditions, (1, 2, 3))


def test_a_merge_replaces_only_what_covers_the_same_and_leaves_flat_entries():
    merged = calibrated().merge(calibrated("masked")).merge(calibrated(flag=2))
    entries = [(x.signal, x.flag, x.others) for x in merged.entries()]
    assert entries == [("masked", 1, ()), ("magnitude", 2, ())]
    for old, new in ((calibrated(), FLAG), (FLAG, calibrated())):
        with pytest.raises(prss.ThresholdsError, match="Only calibrated"):
            old.merge(new)


def test_a_ramp_is_of_magnitudes_and_a_flag_may_be_below_zero():
    assert prss.Thresholds(-1).ramp_start == 0
    with pytest.raises(prss.ThresholdsError, match="can't be -1"):
        prss.Thresholds(1, -1, 2)


def test_a_profile_is_squeezed_only_for_a_schedule_that_it_was_not_made_for():
    assert [profile_of(THRESHOLDS, x).timesteps[0] for x in (1000, 500)] == [1000, 500]


def test_one_rate_holds_for_detectors_of_any_scale_and_tail():
    draw, rates = np.random.default_rng(0), []

    def scores(count):
        usual = draw.normal(size=count)
        return {
            "a": usual,
            "b": 1e3 * (usual + draw.normal(size=count)),
            "c": draw.pareto(3, count),
        }

    for _ in range(40):
        budget, fresh = Budget(scores(199)), scores(1000)
        rates.append(np.any([x > budget.limit(name, 0.05) for name, x in fresh.items()], 0).mean())
    assert np.mean(rates) == pytest.approx(0.05, abs=0.008)
