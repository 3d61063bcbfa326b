"""Detectors, methods and signals of a user's own."""

from dataclasses import replace

import pytest
import torch
from commands import ORDINARY, PLANTS
from families import family
from PIL import ImageStat
from released import load_example_plugin
from tiny import NEVER, OTHER, PROMPT, counted_rows, guard, relative_error, rng

import prss
from prss import extend
from prss.core.randomness import seed_for, seeded
from prss.extend import (
    Conditioning,
    Detector,
    FirstStep,
    Method,
    Plan,
    Ramp,
    Reading,
    Signal,
    register_method,
    register_signal,
)

SHORT = {"num_inference_steps": 4, "output_type": "latent"}


def treated(pipe, *plans, **arguments):
    register_method(
        "ours", Method([FirstStep()], [lambda attempt, _: (plan(attempt) for plan in plans)])
    )
    return guard(pipe, method="ours")(PROMPT, generator=rng(), **SHORT | arguments)


def test_a_plan_with_only_a_prompt_draws_that_prompt(pipe):
    result = treated(pipe, lambda attempt: Plan("reworded", prompt=OTHER))
    assert relative_error(result.images, pipe(OTHER, generator=rng(), **SHORT).images) < 1e-4
    assert (result.reports[0].status, result.reports[0].prompt_used) == ("mitigated", OTHER)


@pytest.mark.parametrize(
    "plan",
    [
        lambda attempt: Plan("idle"),
        lambda attempt: Plan("idle", prompt=PROMPT.upper()),
        lambda attempt: Plan("idle", attempt.first.prompt),
        lambda attempt: Plan("idle", latent=attempt.first.latent.clone()),
        lambda attempt: Plan("idle", rule=Ramp(1e6, 2e6)),
    ],
)
def test_a_plan_that_changes_nothing_is_never_mitigated(pipe, plan):
    (report,) = treated(pipe, plan).reports
    assert (report.status, report.notes) == ("unresolved", ["the plan idle changed nothing"])


@pytest.mark.parametrize(
    "plan",
    [
        lambda attempt: Plan("own", rule=lambda timestep, magnitudes: 0.5),
        lambda attempt: Plan("own", rule=lambda timestep, magnitudes: None),
        lambda attempt: Plan("own", latent=-attempt.first.latent),
        lambda attempt: Plan("own", Conditioning(attempt.first.prompt.tokens[:, :9])),
        lambda attempt: Plan(
            "own", replace(attempt.first.prompt, pooled=-attempt.first.prompt.pooled)
        ),
    ],
)
def test_any_real_change_counts(plan):
    pipe, arguments = family("sdxl")
    result = treated(pipe, plan, **arguments)
    assert result.reports[0].status == "mitigated"
    assert relative_error(result.images, pipe(PROMPT, generator=rng(), **arguments).images) > 1e-4


def test_a_signal_shares_the_runs_own_rows_and_has_a_gradient(pipe):
    def peak(frame, prompt):
        return (frame.predict(prompt) - frame.predict("")).abs().max()

    register_signal(Signal("largest", peak))
    with counted_rows(pipe) as rows:
        plain = guard(pipe, NEVER, signal="largest")(PROMPT, generator=rng(), **SHORT).reports[0]
    assert rows == [2] * 4
    lower = prss.Thresholds(0.9 * plain.magnitude)
    report = guard(pipe, lower, method="pe", signal="largest")(PROMPT, generator=rng(), **SHORT)
    assert report.reports[0].status == "mitigated"


def test_a_detector_is_asked_at_every_step_and_of_the_picture_in_every_attempt(pipe):
    seen = []

    class Late(Detector):
        name, calibrated = "late", False

        def applies(self, attempt):
            return True

        def read(self, attempts):
            seen.extend((x.plan.applied, len(x.trace), bool(x.picture)) for x in attempts)
            return [Reading(bool(x.output), limit=0.5) for x in attempts]

    register_method("ours", Method([Late()], [lambda *_: [Plan("other", prompt=OTHER)]]))
    (report,) = guard(pipe, method="ours")(PROMPT, num_inference_steps=2).reports
    looks = [(1, False), (2, False), (2, True)]
    assert seen == [(applied, *look) for applied in ("none", "other") for look in looks]
    assert report.notes == [f"no remedy was left, and {report.failure}"]
    assert report.failure == "the detector late gave a score of 1, above the limit of 0.5"


def test_an_attempt_is_frozen(pipe):
    with pytest.raises(AttributeError, match="plan"):
        treated(pipe, lambda attempt: setattr(attempt, "plan", None))


class Redness(Detector):
    """With a first pass, whose setting it must get back."""

    name = "redness"

    def probe(self, attempts):
        return [torch.tensor(0.0)] * len(attempts)

    def choose(self, probed):
        return {"channel": int(probed[0])}

    def measure(self, attempt):
        return torch.tensor(ImageStat.Stat(attempt.picture).mean[self.settings(attempt)["channel"]])

    def fit(self, ordinary):
        return {"usual": torch.stack(ordinary).mean().item()}

    def score(self, measured, state):
        return measured.item() - state["usual"]


@pytest.mark.long
def test_a_detector_joins_the_default_guard_its_file_and_its_false_alarm_rate(testbed, tmp_path):
    prompts, few = ORDINARY[:19], {"num_inference_steps": 3}
    earlier = prss.testbed.load_thresholds()
    extend.register_detector(Redness())
    with pytest.raises(prss.ThresholdsError, match="prss calibrate"):
        guard(testbed, earlier)
    with pytest.raises(prss.InputError, match="already a detector"):
        extend.register_detector(Redness())

    prss.calibrate(testbed, prompts, 0.2, batch_size=19, **few).save(path := tmp_path / "own.json")
    thresholds, seeds = (
        prss.Thresholds.load(path),
        [seed_for("calibration", 0, x) for x in range(19)],
    )
    observed = guard(testbed, thresholds, mode="observe", max_attempts=1)
    result = observed(prompts, generator=seeded(seeds), **few)
    reds = torch.tensor([ImageStat.Stat(x).mean[0] for x in result.images])
    scores = [next(y for y in x.scores if y.detector == "redness") for x in result.reports]
    assert [x.score for x in scores] == pytest.approx((reds - reds.mean()).tolist(), abs=0.1)
    assert [x.score for x in scores] == pytest.approx(
        thresholds.detectors["redness"].scores, abs=0.1
    )
    # Of the calibration's own 19 runs, the limit is the 16th, so three lie above it.
    assert 1 <= sum(x.flagged for x in result.reports) <= 4


@pytest.mark.long
def test_the_example_detector_sees_a_picture_come_back(testbed):
    load_example_plugin()
    prompts, few = [PLANTS[0].prompt, *ORDINARY[:18]], {"num_inference_steps": 4}
    thresholds = prss.calibrate(testbed, prompts, 0.1, batch_size=19, **few)
    alone = Method(extend.method_named("auto-and-seen").detectors[-1:], [])
    register_method("seen", alone)
    asked = [PLANTS[0].prompt, PLANTS[1].prompt]
    reports = guard(testbed, thresholds, method="seen")(asked, generator=rng(), **few).reports
    assert [x.flagged_by for x in reports] == ["seen before", None]


def test_a_state_that_cannot_be_stored_is_refused(pipe):
    class Careless(Redness):
        def fit(self, ordinary):
            return torch.stack(ordinary)

    extend.register_detector(Careless())
    with pytest.raises(prss.ThresholdsError, match="plain data"):
        prss.calibrate(pipe, [PROMPT], 0.5, num_inference_steps=1)


def test_what_a_method_or_signal_lacks_is_checked_beforehand():
    def lacking(host):
        return None if host.reads_attention else "the mask"

    register_method("ours", Method([FirstStep()], [], lacking=lacking))
    register_signal(Signal("ours", None, lacking=lacking))
    for kind in ("method", "signal"):
        with pytest.raises(prss.UnsupportedError, match=f"{kind} ours needs the mask"):
            guard(family("sd3")[0], **{kind: "ours"})
    assert guard(family("sd1")[0], method="ours").method == "ours"


def test_a_method_that_needs_text_refuses_embeddings(pipe):
    register_method("ours", Method([FirstStep()], [], needs_text=True))
    register_signal(Signal("ours", None, needs_text=True))
    needy = [{"method": x} for x in ("ours", "random-tokens", "padding")]
    for settings in needy + [{"signal": x} for x in ("ours", "masked")]:
        with pytest.raises(prss.UnsupportedError, match="as text"):
            guard(pipe, NEVER, **settings)(prompt_embeds=torch.ones(1, 77, 16), **SHORT)
