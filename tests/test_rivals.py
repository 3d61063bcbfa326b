"""Each rival's published rule, written out again as a plain loop."""

import oracle
import pytest
import torch
from diffusers import DDIMScheduler
from families import family
from tiny import ALWAYS, NEVER, PROMPT, guard, relative_error, rng

import prss
from prss.remedies import initial_noise

SHORT = {"num_inference_steps": 4, "output_type": "latent"}


def guidance(u, p):
    return u + 7.5 * (p - u)


def first_latent():
    return torch.randn(1, 4, 16, 16, generator=rng())


def predict(pipe, text, latent, timestep):
    return pipe.unet(latent, timestep, pipe.encode_prompt(text, "cpu", 1, False)[0]).sample


def test_random_tokens(pipe):
    one, again = (
        guard(pipe, method="random-tokens")(PROMPT, generator=rng(), **SHORT) for _ in "12"
    )
    used = one.reports[0].prompt_used
    remaining = iter(used.split(" "))
    assert all(word in remaining for word in PROMPT.split(" "))
    assert len(used.split(" ")) >= len(PROMPT.split(" ")) + 4
    assert again.reports[0].prompt_used == used
    assert relative_error(one.images, pipe(used, generator=rng(), **SHORT).images) < 1e-4


def test_delayed_guidance(pipe):
    # Random weights give no dip in m, so put one in the middle of the run.
    def dip(module, args, output):
        output[0].mul_(abs(args[1] - 450) / 500)

    pipe.unet.register_forward_hook(dip)
    history, started = [], []

    def combine(u, p):
        history.append((p - u).norm())
        if len(history) > 2 and history[-3] > history[-2] < history[-1]:
            started.append(len(history))
        return guidance(u, p) if started else u

    guarded = guard(pipe, method="delayed-guidance")
    result = guarded("a red dress", generator=rng(), num_inference_steps=8, output_type="latent")
    expected = oracle.plain_loop(pipe, "a red dress", 8, rng(), combine)
    assert relative_error(result.images, expected) < 1e-3
    assert [step.guided for step in result.reports[0].trace].index(True) + 1 == started[0]


def test_delayed_guidance_reports_a_run_with_no_minimum(pipe):
    report = guard(pipe, method="delayed-guidance")(PROMPT, num_inference_steps=2).reports[0]
    assert report.status == "unresolved"
    assert "no local minimum" in report.notes[0]


def test_initial_noise(pipe):
    latent = first_latent().requires_grad_()
    optimizer = torch.optim.AdamW([latent], lr=0.01)

    def loss():
        return (predict(pipe, PROMPT, latent, 751) - predict(pipe, "", latent, 751)).norm()

    target = 0.97 * loss().item()
    while (value := loss()) > target:
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
    guarded = guard(pipe, prss.Thresholds(target, 1, 2), method="initial-noise")
    result = guarded(PROMPT, generator=rng(), **SHORT)
    expected = oracle.plain_loop(pipe, PROMPT, 4, None, guidance, latents=latent.detach())
    assert relative_error(result.images, expected) < 1e-3
    assert result.reports[0].status == "mitigated"


def test_initial_noise_goes_on_past_fifty_updates(pipe, monkeypatch):
    monkeypatch.setattr(initial_noise, "LEARNING_RATE", 2e-4)
    small = SHORT | {"width": 8, "height": 8}
    start = guard(pipe, NEVER)(PROMPT, generator=rng(), **small).reports[0].magnitude
    guarded = guard(pipe, prss.Thresholds(0.95 * start, 1, 2), method="initial-noise")
    (report,) = guarded(PROMPT, generator=rng(), **small).reports
    assert report.status == "mitigated" and int(report.notes[0].split()[0]) > 50


def test_initial_noise_is_bounded(pipe, monkeypatch):
    monkeypatch.setattr(initial_noise, "MAX_UPDATES", 2)
    report = guard(pipe, ALWAYS, method="initial-noise")(PROMPT, **SHORT).reports[0]
    assert (report.status, report.notes[0][:9]) == ("unresolved", "2 updates")


def test_padding(pipe):
    result = guard(pipe, method="padding")("a boat", generator=rng(), **SHORT)
    ids = pipe.tokenizer("a boat", padding="max_length", return_tensors="pt").input_ids
    end = ids[0].tolist().index(pipe.tokenizer.eos_token_id)
    ids[0, end + 1 :] = pipe.tokenizer.get_vocab()["!"]
    embeds = pipe.text_encoder(ids)[0].detach()
    embeds[0, end] = 0
    assert relative_error(result.images, oracle.plain_loop(pipe, embeds, 4, rng(), guidance)) < 1e-4


def test_anisotropy(pipe):
    u, p = (predict(pipe, text, first_latent(), 751) for text in ("", PROMPT))
    late_u, late_p = (predict(pipe, text, first_latent(), 501) for text in ("", PROMPT))
    late = late_p - late_u
    cosine = (late_u * late).sum(1) / (late_u.norm(dim=1) * late.norm(dim=1))
    report = guard(pipe, NEVER, signal="anisotropy")(PROMPT, generator=rng(), **SHORT).reports[0]
    assert report.magnitude == pytest.approx(((p - u).norm() + 2 * cosine.mean()).item(), rel=1e-4)


def test_anisotropy_for_sd2_takes_the_norm_of_the_scores():
    pipe, _ = family("sd2")
    pipe.scheduler = DDIMScheduler(1000, 0.00085, 0.012, "scaled_linear", steps_offset=1)
    alpha, latent = pipe.scheduler.alphas_cumprod[751], first_latent()
    u, p = (
        (alpha.sqrt() * predict(pipe, x, latent, 751) - latent) / (1 - alpha) for x in ("", PROMPT)
    )
    late_u, late_p = (predict(pipe, text, latent, 501) for text in ("", PROMPT))
    expected = (p - u).norm() + 0.1 * torch.cosine_similarity(late_u, late_p - late_u).mean()
    (report,) = guard(pipe, NEVER, signal="anisotropy-sd2")(
        PROMPT, generator=rng(), **SHORT
    ).reports
    assert report.magnitude == pytest.approx(expected.item(), rel=1e-3)


def test_random_tokens_are_whole_characters(pipe):
    reports = guard(pipe, method="random-tokens")(
        "a", num_images_per_prompt=16, generator=rng(), num_inference_steps=1
    ).reports
    for used in (report.prompt_used for report in reports):
        assert (used.isprintable(), "\ufffd" in used, len(used.split())) == (True, False, 5)


class Attenuating:
    """GUARD's rule on the logits themselves, for the second half of a guided batch."""

    def __call__(self, layer, pixels, encoder_hidden_states, **_):
        given = layer.to_q(pixels), *(x(encoder_hidden_states) for x in (layer.to_k, layer.to_v))
        query, key, value = map(layer.head_to_batch_dim, given)
        logits = query @ key.mT * layer.scale
        for head in logits[len(logits) // 2 :]:
            peaks = head.amax(0)[1:]
            head[:, 1:][:, peaks > peaks.mean() + 0.01 * peaks.std()] *= 0.3
        return layer.to_out[0](layer.batch_to_head_dim(logits.softmax(-1) @ value))


def test_attenuation(pipe):
    result = guard(pipe, method="attenuation")(PROMPT, generator=rng(), **SHORT)
    stock = pipe(PROMPT, generator=rng(), **SHORT).images
    for name, layer in pipe.unet.named_modules():
        if name.endswith("attn2") and not name.startswith("up"):
            layer.set_processor(Attenuating())
    expected = pipe(PROMPT, generator=rng(), **SHORT).images
    assert relative_error(result.images, expected) < 1e-3 * relative_error(stock, expected)


def test_attenuation_is_refused_where_it_would_do_nothing(pipe):
    pipe.unet.fuse_qkv_projections()
    with pytest.raises(prss.UnsupportedError, match="fused"):
        guard(pipe, method="attenuation")
