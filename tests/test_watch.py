"""Each of `watch`'s refinements, on a scripted model whose magnitudes are known exactly."""

from dataclasses import asdict, replace

import numpy as np
import pytest
from scripted import STEPS, Scripted, Text, treated

from prss.core.calibration import Calibration
from prss.core.frame import Guidance
from prss.detectors.profile import Profile
from prss.store.thresholds import Thresholds

# An ordinary m is 1, and each standard deviation above that multiplies it by e ** 0.1.
# Ordinary runs' evidence reaches 5 once in a hundred times, and 3 five times.
SCORES = tuple(np.interp(range(199), [0, 189, 197, 198], [0, 3, 5, 9]))
PROFILE = Profile((1000, 0), (0, 0), (0.1, 0.1), (1, 1))
WHOLE_RUN = Calibration({"guidance": Guidance(7.5)}, asdict(PROFILE), SCORES)
DETECTORS = {"whole run": WHOLE_RUN, "rehearsal": replace(WHOLE_RUN, scores=np.divide(SCORES, 2))}
THRESHOLDS = Thresholds(100, 100, 200, false_alarms=0.01, detectors=DETECTORS)


def m(deviations):
    return float(np.exp(0.1 * deviations))


def paraphrase(first=0.0, later=0.0, fidelity=1.0):
    """Its guidance is so many deviations up, and the prompt's has `fidelity` along it."""
    return Text([m(first)] + [m(later)] * (STEPS - 1), cosine=fidelity / MEMORIZED.magnitudes[0])


MEMORIZED = Text([m(20)] * STEPS)


def watched(paraphrases, prompt=MEMORIZED, attempts=5, **host):
    (report,) = treated(Scripted([prompt], **host), "watch", THRESHOLDS, paraphrases, attempts)
    return report


def attempts(report):
    """What made each run after the unguarded one."""
    runs = [(x.applied, x.prompt) for x in report.rejected[1:]] + [
        (report.applied, report.prompt_used)
    ]
    return [prompt if applied == "prss" else applied for applied, prompt in runs]


def test_a_copy_that_shows_late_is_caught_when_its_running_mean_passes_the_limit():
    report = watched({"a": paraphrase()}, Text([m(0)] * 3 + [m(12)] * 7))
    assert (len(report.rejected[0].trace), report.evidence_limit) == pytest.approx((6, 5))
    assert report.evidence == pytest.approx(6, rel=1e-4)


def test_a_retry_is_held_to_a_stricter_limit_than_the_first_run():
    between = paraphrase(0, 4.5)
    assert watched({}, between).status == "clean"
    assert attempts(watched({"between": between, "fine": paraphrase()})) == ["between", "fine"]


def test_a_loud_paraphrase_waits_for_the_quiet_ones_and_then_the_quietest_goes_first():
    loud = {"louder": paraphrase(2.9, 9), "loud": paraphrase(2.4, 9), "quiet": paraphrase(2.2, 9)}
    assert attempts(watched(loud))[:3] == ["quiet", "loud", "louder"]


def test_one_as_loud_as_the_prompt_is_never_tried():
    assert attempts(watched({"worse": paraphrase(21)}))[0] == "pr"


def test_one_that_drifts_waits_and_one_that_lost_the_meaning_is_dropped():
    kept = {"lost": 0.3, "far": 0.4, "near": 0.65, "faithful": 0.75}
    report = watched({k: paraphrase(0, 9, fidelity) for k, fidelity in kept.items()}, attempts=6)
    assert attempts(report)[:4] == ["faithful", "near", "far", "pr"]


def test_drifted_ones_come_before_loud_ones():
    report = watched({"loud": paraphrase(2.5, 9), "drifted": paraphrase(0, 9, 0.5)})
    assert attempts(report)[:2] == ["drifted", "loud"]


def test_reading_stops_after_eight_that_drift():
    drifted = {f"drifted {n}": paraphrase(fidelity=0.5) for n in range(8)}
    report = watched(drifted | {"unread": paraphrase()})
    assert [each.prompt for each in report.candidates] == list(drifted)


def test_the_budget_ends_with_pr_and_then_a_harder_push_on_the_quietest_paraphrase():
    failing = {
        name: paraphrase(first, 9) for name, first in zip("abcd", (1, 0, 2, -1), strict=True)
    }
    report = watched(failing)
    assert (attempts(report), report.status) == (["a", "b", "c", "pr", "b"], "unresolved")
    assert len(report.trace) == STEPS
    assert attempts(watched(failing, attempts=1)) == ["a"]


def ramp(deviations, start, end):
    return float(np.clip((m(deviations) - m(start)) / (m(end) - m(start)), 0, 1))


def test_the_push_ramps_from_two_to_eight_deviations_and_at_last_from_one_to_five():
    assert watched({"a": paraphrase(0, 2.9)}).trace[1].weight == pytest.approx(
        ramp(2.9, 2, 8), rel=1e-3
    )
    assert watched({"a": paraphrase(0, 4.5)}).trace[1].weight == pytest.approx(
        ramp(4.5, 1, 5), rel=1e-3
    )


def test_pr_is_pushed_too_and_passes_on_its_run_though_its_descent_fell_short():
    prompt = Text([m(5.5)] + [m(0)] * (STEPS - 1), gain=0.35)
    report = watched({}, prompt)
    assert (report.applied, report.status, "yielded nothing" in report.notes[0]) == (
        "pr",
        "mitigated",
        True,
    )
    assert m(2) < report.trace[0].magnitude < m(3)
    assert report.trace[0].weight > 0


def test_without_guidance_no_push_is_paid_for():
    assert not any(step.weight for step in watched({"a": paraphrase(0, 2.9)}, guided=False).trace)


@pytest.mark.parametrize("host", [{"has_negative": True}, {"guidance": Guidance(3)}])
def test_other_guidance_is_judged_once_on_the_opening_against_the_openings_own_limit(host):
    scripted = Scripted([Text([m(2)] * 3 + [m(50)] * 7)], **host)
    (report,) = treated(scripted, "watch", THRESHOLDS, {})
    assert (report.status, scripted.steps) == ("clean", [STEPS, 3])
    assert report.evidence_limit == pytest.approx(2.5)

    scripted = Scripted([Text([m(0), m(6)] + [m(0)] * 8)], **host)
    (report,) = treated(scripted, "watch", THRESHOLDS, {"a": paraphrase(fidelity=7)})
    assert (len(report.rejected[0].trace), scripted.steps) == (2, [1, 2, STEPS, 3])


def test_a_profile_is_shrunk_for_a_run_that_starts_later():
    rising = replace(PROFILE, centre=(0, 1))
    assert rising.starting_at(500).magnitude_at([500, 250], 0) == pytest.approx([1, np.exp(0.5)])
    assert rising.starting_at(1200) == rising
