"""Methods and signals of a user's own."""

from dataclasses import replace

import pytest
import torch
from commands import ORDINARY
from families import family
from tiny import NEVER, OTHER, PROMPT, counted_rows, guard, relative_error, rng

import prss
from prss.extend import Conditioning, Method, Plan, Ramp, Signal, register_method, register_signal
from prss.testbed import load_thresholds

SHORT = {"num_inference_steps": 4, "output_type": "latent"}


def treated(pipe, *plans, **arguments):
    register_method("ours", Method(lambda case: (plan(case) for plan in plans)))
    return guard(pipe, method="ours")(PROMPT, generator=rng(), **SHORT | arguments)


def test_a_plan_with_only_a_prompt_draws_that_prompt(pipe):
    result = treated(pipe, lambda case: Plan("reworded", prompt=OTHER))
    assert relative_error(result.images, pipe(OTHER, generator=rng(), **SHORT).images) < 1e-4
    assert (result.reports[0].status, result.reports[0].prompt_used) == ("mitigated", OTHER)


@pytest.mark.parametrize(
    "plan",
    [
        lambda case: Plan("idle"),
        lambda case: Plan("idle", prompt=PROMPT.upper()),
        lambda case: Plan("idle", case.probe.prompt),
        lambda case: Plan("idle", latent=case.probe.latent.clone()),
        lambda case: Plan("idle", rule=Ramp(1e6, 2e6)),
    ],
)
def test_a_plan_that_changes_nothing_is_never_mitigated(pipe, plan):
    (report,) = treated(pipe, plan).reports
    assert (report.status, report.notes) == ("unresolved", ["the plan idle changed nothing"])


@pytest.mark.parametrize(
    "plan",
    [
        lambda case: Plan("own", rule=lambda timestep, magnitudes: 0.5),
        lambda case: Plan("own", rule=lambda timestep, magnitudes: None),
        lambda case: Plan("own", latent=-case.probe.latent),
        lambda case: Plan("own", Conditioning(case.probe.prompt.tokens[:, :9])),
        lambda case: Plan("own", replace(case.probe.prompt, pooled=-case.probe.prompt.pooled)),
    ],
)
def test_any_real_change_counts(plan):
    pipe, arguments = family("sdxl")
    result = treated(pipe, plan, **arguments)
    assert result.reports[0].status == "mitigated"
    assert relative_error(result.images, pipe(PROMPT, generator=rng(), **arguments).images) > 1e-4


def test_a_signal_shares_the_runs_own_rows_and_has_a_gradient(pipe):
    def peak(probe, conditioning):
        return (probe.predict(conditioning) - probe.predict(probe.empty)).abs().max()

    register_signal("largest", Signal(peak))
    with counted_rows(pipe) as rows:
        plain = guard(pipe, NEVER, signal="largest")(PROMPT, generator=rng(), **SHORT).reports[0]
    assert rows == [2] * 4
    lower = prss.Thresholds(0.9 * plain.magnitude)
    report = guard(pipe, lower, method="pe", signal="largest")(PROMPT, generator=rng(), **SHORT)
    assert report.reports[0].status == "mitigated"


def test_judges_see_the_steps_that_the_manual_says(pipe):
    seen = []

    def judge(name, reason):
        def note(case, trace, finished):
            seen.append((name, len(trace), finished))
            return reason if finished else None

        return note

    plans = lambda case: [Plan("first", prompt=OTHER)]  # noqa: E731
    register_method("ours", Method(plans, judge("detect", "late"), judge("verify", "still")))
    (report,) = guard(pipe, method="ours")(PROMPT, **SHORT).reports
    verified = [("verify", step, step == 4) for step in range(1, 5)]
    assert seen == [("detect", 1, False), ("detect", 4, True), *verified]
    assert (report.status, report.notes) == ("unresolved", ["no remedy was left, and still"])


@pytest.mark.parametrize(("arguments", "steps"), [({}, 20), ({"negative_prompt": "a bag"}, 6)])
def test_a_method_that_needs_the_profile_sees_every_step_or_a_rehearsal(testbed, arguments, steps):
    seen = []

    def detect(case, trace, finished):
        seen.append((case.rehearsing, finished))
        case.evidence, case.evidence_limit = trace[-1].magnitude, 0.5

    register_method("ours", Method(lambda case: [], detect, needs=frozenset({"profile"})))
    guarded = guard(testbed, load_thresholds(), method="ours")
    (report,) = guarded(ORDINARY[0], num_inference_steps=20, **arguments).reports
    assert seen == [(steps < 20, step == steps) for step in range(1, steps + 1)]
    assert (report.status, report.evidence_limit, report.evidence > 0.5) == ("clean", 0.5, True)


@pytest.mark.parametrize(
    ("need", "name"), [("mask", "sd3"), ("noise", "sd-img2img"), ("padding", "sdxl")]
)
def test_what_a_method_needs_is_checked_beforehand(need, name):
    register_method("ours", Method(lambda case: [], needs=frozenset({need})))
    with pytest.raises(prss.UnsupportedError, match="ours needs"):
        guard(family(name)[0], method="ours")
    register_signal("ours", Signal(None, frozenset({need})))
    with pytest.raises(prss.UnsupportedError, match="signal ours needs"):
        guard(family(name)[0], signal="ours")
    assert guard(family("sd1")[0], method="ours").method == "ours"


def test_a_method_that_needs_text_refuses_embeddings(pipe):
    register_method("ours", Method(lambda case: [], needs=frozenset({"text"})))
    register_signal("ours", Signal(None, frozenset({"text"})))
    needy = [{"method": x} for x in ("ours", "random-tokens", "padding")]
    for settings in needy + [{"signal": x} for x in ("ours", "masked")]:
        with pytest.raises(prss.UnsupportedError, match="as text"):
            guard(pipe, NEVER, **settings)(prompt_embeds=torch.ones(1, 77, 16), **SHORT)
