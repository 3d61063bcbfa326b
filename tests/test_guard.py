import json
import warnings
from dataclasses import replace

import numpy as np
import oracle
import pytest
import torch
from tiny import ALWAYS, NEVER, OTHER, PROMPT, counted_rows, guard, relative_error, rng

import prss

SHORT = {"num_inference_steps": 4, "output_type": "latent"}
LOW = "an oil painting of a coastal lighthouse at sundown"


def first_magnitudes(pipe, prompts, seeds):
    result = guard(pipe, NEVER)(prompts, generator=[rng(seed) for seed in seeds], **SHORT)
    return [report.magnitude for report in result.reports]


def forbidden(prompt):
    pytest.fail("the paraphraser was called")


@pytest.mark.parametrize("signal", ["magnitude", "masked"])
def test_unflagged_is_stock_with_no_extra_call(pipe, signal):
    with counted_rows(pipe) as rows:
        guarded = prss.Guard(pipe, NEVER, forbidden, "prss", signal=signal)
        result = guarded(PROMPT, generator=rng(), num_images_per_prompt=2, **SHORT)
    stock = pipe(PROMPT, generator=rng(), num_images_per_prompt=2, **SHORT).images
    assert torch.equal(result.images, stock)
    assert rows == [4] * 4
    assert [(r.status, r.flagged, r.prompt_used) for r in result.reports] == [
        ("clean", False, PROMPT)
    ] * 2


def test_report_holds_what_a_plain_loop_measures(pipe):
    result = guard(pipe)(PROMPT, generator=rng(), **SHORT)
    report = result.reports[0]
    expected, trace = oracle.prss_loop(pipe, PROMPT, OTHER, ALWAYS, 4, rng())
    assert report.prompt_used == OTHER
    assert relative_error(result.images, expected) < 1e-4
    assert np.array([(s.magnitude, s.scale) for s in report.trace]) == pytest.approx(
        np.array(trace), rel=1e-3
    )
    assert [step.timestep for step in report.trace] == [751, 501, 251, 1]
    assert json.loads(json.dumps(report.to_dict()))["candidates"][0]["prompt"] == OTHER


@pytest.mark.parametrize("signal", ["magnitude", "masked"])
def test_each_image_of_a_batch_is_decided_alone(pipe, signal):
    prompts = [PROMPT, LOW]

    def run(thresholds, texts, seeds):
        guarded = guard(pipe, thresholds, [LOW], signal=signal)
        return guarded(texts, generator=[rng(seed) for seed in seeds], **SHORT)

    high, low = (report.magnitude for report in run(NEVER, prompts, [1, 2]).reports)
    thresholds = replace(ALWAYS, flag=(high + low) / 2)
    result = run(thresholds, prompts, [1, 2])
    stock = pipe(prompts, generator=[rng(1), rng(2)], **SHORT).images

    assert [report.flagged for report in result.reports] == [True, False]
    assert torch.equal(result.images[1], stock[1])
    assert relative_error(result.images[0], run(thresholds, [PROMPT], [1]).images[0]) < 1e-4
    assert relative_error(result.images[0], stock[0]) > 1e-2


def test_search_is_lazy_and_shared_between_images(pipe):
    read = []

    def paraphraser(prompt):
        for text in [PROMPT, LOW, "never reached"]:
            read.append(text)
            yield text

    high, low = first_magnitudes(pipe, [PROMPT, LOW], [0, 0])
    guarded = prss.Guard(pipe, replace(ALWAYS, flag=(high + low) / 2), paraphraser, "prss")
    result = guarded(PROMPT, num_images_per_prompt=2, generator=[rng(), rng()], **SHORT)
    assert read == [PROMPT, LOW]
    assert [(r.status, r.prompt_used) for r in result.reports] == [("mitigated", LOW)] * 2


def test_an_endless_paraphraser_is_cut_off(pipe):
    result = guard(pipe, paraphrases=iter(lambda: OTHER, None))(PROMPT, **SHORT)
    assert len(result.reports[0].candidates) == 25


@pytest.mark.parametrize("ramp", [(100, 200), (0, 30), (3.3, 9)])
@pytest.mark.parametrize("negative", [None, "blurry"])
def test_flagged_cost_in_rows(pipe, ramp, negative):
    steps, candidates = 8, [OTHER, LOW, "a lighthouse at dusk"]
    with counted_rows(pipe) as rows:
        guarded = guard(pipe, prss.Thresholds(0, *ramp), candidates)
        result = guarded(
            PROMPT, negative_prompt=negative, generator=rng(), num_inference_steps=steps
        )
    # The first step's p is the row that raised the flag.
    pushes = sum(step.weight > 0 for step in result.reports[0].trace[1:])
    assert sum(rows) == 2 * steps + len(candidates) + pushes + (steps if negative else 0)


def test_negative_prompt_leaves_the_signal_alone_for_one_row(pipe):
    with counted_rows(pipe) as rows:
        result = guard(pipe, NEVER)(PROMPT, negative_prompt=PROMPT, generator=rng(), **SHORT)
    stock = pipe(PROMPT, negative_prompt=PROMPT, generator=rng(), **SHORT).images
    assert result.reports[0].magnitude == pytest.approx(
        first_magnitudes(pipe, [PROMPT], [0])[0], rel=1e-4
    )
    assert torch.equal(result.images, stock)
    assert sum(rows) == 2 * 4 + 1


@pytest.mark.parametrize("signal", ["magnitude", "masked"])
def test_negative_prompt_stays_in_the_guidance(pipe, signal):
    guarded = guard(pipe, paraphrases=[LOW], signal=signal)
    result = guarded(PROMPT, negative_prompt="blurry", generator=rng(), **SHORT)
    expected, _ = oracle.prss_loop(pipe, PROMPT, LOW, ALWAYS, 4, rng(), negative="blurry")
    assert relative_error(result.images, expected) < 1e-4


def test_none_measures_changes_nothing_and_says_so(pipe):
    with pytest.warns(prss.UnresolvedWarning):
        result = prss.Guard(pipe, ALWAYS, forbidden, "none", on_unresolved="warn")(
            PROMPT, generator=rng(), **SHORT
        )
    assert torch.equal(result.images, pipe(PROMPT, generator=rng(), **SHORT).images)
    assert (result.reports[0].status, result.reports[0].applied) == ("unresolved", "none")


def test_unresolved_warns_every_time(pipe):
    guarded = guard(pipe, on_unresolved="warn")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(2):
            guarded(PROMPT, generator=rng(), **SHORT)
    assert [w.category for w in caught].count(prss.UnresolvedWarning) == 2


def test_unresolved_can_be_an_error_that_keeps_the_result(pipe):
    with pytest.raises(prss.UnresolvedError) as caught:
        guard(pipe, on_unresolved="raise")(PROMPT, **SHORT)
    assert caught.value.result.reports[0].status == "unresolved"


def broken(prompt):
    raise ConnectionError("no route")


@pytest.mark.parametrize(
    ("paraphraser", "cause"),
    [(broken, "no route"), (lambda p: [], "nothing"), (lambda p: "one string", "iterable")],
)
def test_without_paraphrases_it_falls_back_to_pr(pipe, paraphraser, cause):
    guarded = prss.Guard(pipe, ALWAYS, paraphraser, "prss", on_unresolved="ignore")
    result = guarded(PROMPT, generator=rng(), **SHORT)
    expected = guard(pipe, method="pr")(PROMPT, generator=rng(), **SHORT)
    assert torch.equal(result.images, expected.images)
    assert result.reports[0].applied == "pr"
    assert cause in result.reports[0].notes[0]


def test_embeddings_without_text_are_treated_by_pr(pipe):
    embeds = pipe.encode_prompt(PROMPT, "cpu", 1, False)[0]
    with torch.inference_mode():
        result = guard(pipe)(prompt_embeds=embeds, generator=rng(), **SHORT)
    expected = guard(pipe, method="pr")(PROMPT, generator=rng(), **SHORT)
    assert torch.equal(result.images, expected.images)
    assert (result.reports[0].prompt, result.reports[0].applied) == (None, "pr")
    assert all(parameter.grad is None for parameter in pipe.unet.parameters())


@pytest.mark.parametrize("size", [(32, 48), (40, 24)])
def test_masked_signal_at_any_aspect_ratio(pipe, size):
    arguments = SHORT | {"height": size[0], "width": size[1]}
    plain = guard(pipe, NEVER)(PROMPT, generator=rng(), **arguments).reports[0].magnitude
    for layer in pipe.unet.down_blocks[0].attentions:
        layer.transformer_blocks[0].attn2.to_q.weight.data.zero_()
    # With attention now uniform the mask is constant, and m' must be m.
    m, masked = (
        guard(pipe, NEVER, signal=signal)(PROMPT, generator=rng(), **arguments).reports[0].magnitude
        for signal in ("magnitude", "masked")
    )
    assert masked == pytest.approx(m, rel=1e-4)
    assert m != plain


@pytest.mark.parametrize("output_type", ["pil", "np", "pt"])
def test_images_come_as_stock_returns_them(pipe, output_type):
    arguments = {"num_inference_steps": 2, "output_type": output_type, "return_dict": False}
    images, flags = guard(pipe, NEVER)(PROMPT, generator=rng(), **arguments)
    stock, stock_flags = pipe(PROMPT, generator=rng(), **arguments)
    assert type(images) is type(stock)
    assert np.array_equal(np.asarray(images[0]), np.asarray(stock[0]))
    assert flags is stock_flags


@pytest.mark.parametrize("prompt", ["", "  ", [], [PROMPT, ""], None])
def test_an_empty_prompt_is_refused(pipe, prompt):
    with pytest.raises(prss.InputError, match="empty"):
        guard(pipe)(prompt)


def test_nan_is_an_error_and_never_clean(pipe):
    pipe.unet.conv_out.bias.data.fill_(float("nan"))
    with pytest.raises(prss.ModelError, match="NaN"):
        guard(pipe, NEVER)(PROMPT, **SHORT)


def test_a_model_without_thresholds_gets_the_command(pipe):
    with pytest.raises(prss.ThresholdsError, match=r"prss calibrate --model \S+pipeline --out"):
        prss.Guard(pipe)


def test_sd1_at_512_px_uses_published_figures_with_a_notice(pipe):
    pipe.unet.register_to_config(cross_attention_dim=768)
    pipe.vae_scale_factor = 32
    with pytest.warns(prss.UncalibratedWarning, match=r"SD 1.4.*four seeds.*prss calibrate"):
        guarded = guard(pipe, None, method="prss")
    report = guarded(PROMPT, generator=rng(), **SHORT).reports[0]
    assert (report.flag, report.method) == (1.84, "prss")
    assert [s.weight for s in report.trace] == pytest.approx(
        [np.clip((s.magnitude - 3) / 2, 0, 1) for s in report.trace]
    )
    with pytest.raises(prss.ThresholdsError, match="--width 256 --height 256"):
        guarded(PROMPT, height=256, width=256, **SHORT)
    with pytest.raises(prss.ThresholdsError, match=r"method auto.*prss calibrate"):
        prss.Guard(pipe)


def test_thresholds_made_by_hand_serve_only_a_method_that_is_named(pipe):
    with pytest.raises(prss.ThresholdsError, match=r"if you name it.*prss calibrate"):
        prss.Guard(pipe, NEVER)


@pytest.mark.parametrize(
    ("argument", "hint"),
    [
        ({"method": "pe"}, r"prss.Guard\(pipe, method="),
        ({"thresholds": NEVER}, r"prss.Guard\(pipe, thresholds="),
        ({"num_inference_step": 2}, "Did you mean 'num_inference_steps'"),
        ({"scale": 3}, "no argument 'scale'"),
    ],
)
def test_what_the_pipeline_does_not_take_is_refused(pipe, argument, hint):
    with counted_rows(pipe) as rows:
        with pytest.raises(prss.InputError, match=hint):
            guard(pipe, NEVER)(PROMPT, output_type="latent", **argument)
        with pytest.raises(prss.InputError, match="no argument"):
            prss.calibrate(pipe, [PROMPT], 0.5, **argument)
    assert rows == []


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_what_it_reads_from_its_kwargs_or_by_position_is_passed_on(pipe):
    steps = []
    old_style = {"callback": lambda step, *_: steps.append(step), "callback_steps": 1}
    result = guard(pipe, NEVER)(PROMPT, 8, 24, 2, **old_style)
    assert (steps, result.images[0].size) == ([0, 1], (24, 8))
    with pytest.raises(prss.InputError, match="twice"):
        guard(pipe, NEVER)(PROMPT, prompt=PROMPT)


def test_a_blank_paraphrase_never_wins(pipe):
    report = guard(pipe, paraphrases=["", " ", OTHER])(PROMPT, generator=rng(), **SHORT).reports[0]
    assert [candidate.prompt for candidate in report.candidates] == [OTHER]
