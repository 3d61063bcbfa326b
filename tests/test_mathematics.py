import math
from fractions import Fraction

import numpy as np
import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import rng

import prss
from prss.core import equations
from prss.detectors.profile import fit_profile

seeds = st.integers(0, 2**32 - 1)


@given(seeds, st.floats(1.1, 20), st.floats(0, 15), st.floats(0.1, 15))
def test_plain_guidance_from_the_anchor_is_eq_15(seed, s, start, width):
    u, p, x = torch.randn(3, 1, 4, 4, 4, generator=rng(seed))
    weight = equations.ramp(equations.magnitude(x, u).item(), start, start + width)
    anchor = equations.anchor(u, p, weight)
    expected = oracle.eq15(u, p, x, s, start, start + width)[0]
    assert torch.allclose(anchor + s * (x - anchor), expected, atol=1e-3)


@given(seeds)
def test_masked_magnitude_is_its_definition(seed):
    p, u = torch.randn(2, 2, 4, 3, 5, generator=rng(seed))
    mask = torch.rand(2, 1, 3, 5, generator=rng(seed))
    expected = [np.linalg.norm((p[i] - u[i]) * mask[i]) / mask[i].mean().item() for i in range(2)]
    assert equations.masked_magnitude(p, u, mask).tolist() == pytest.approx(expected, rel=1e-4)


def test_magnitude_does_not_overflow_in_fp16():
    p = torch.full((1, 4, 64, 64), 600, dtype=torch.float16)
    assert equations.magnitude(p, torch.zeros_like(p)).item() == pytest.approx(600 * 128)


@given(st.integers(1, 400), st.integers(1, 99))
def test_conformal_limit_is_the_lowest_that_keeps_the_rate(count, percent):
    # A new score is equally likely to fall in each of the count + 1 gaps.
    allowed = math.floor(Fraction(percent, 100) * (count + 1))
    scores = list(range(count, 0, -1))
    if allowed == 0:
        with pytest.raises(prss.InputError, match="at least"):
            equations.conformal_limit(scores, percent / 100)
    else:
        assert equations.conformal_limit(scores, percent / 100) == count + 1 - allowed


def simulated_runs(generator, count, trend, lift=0.0):
    """Log magnitudes that wander, as a run's do."""
    wander = generator.normal(size=(count, 1)) + 0.3 * generator.normal(size=(count, 20)).cumsum(1)
    return np.exp(trend * np.linspace(0, 2, 20) + 0.2 * wander + lift)


@pytest.mark.parametrize("trend", [1, -1], ids=["rising-like-sd", "falling"])
def test_whole_run_false_alarms_hold_for_the_image(trend):
    generator, timesteps = np.random.default_rng(0), list(range(951, 0, -50))
    rates, caught = [], []
    for _ in range(30):
        runs = simulated_runs(generator, 300, trend)
        profile = fit_profile(timesteps, runs)
        limit = equations.conformal_limit(profile.evidence(timesteps, runs)[:, -1].tolist(), 0.05)
        for lift, found in ((0, rates), (np.linspace(0, 3, 20), caught)):
            fresh = simulated_runs(generator, 1000, trend, lift)
            found.append((profile.evidence(timesteps, fresh)[:, -1] > limit).mean())
    assert np.mean(rates) == pytest.approx(0.05, abs=0.01)
    assert np.mean(caught) > 0.99


@given(seeds, st.floats(0.01, 100))
def test_evidence_does_not_depend_on_the_models_scale(seed, scale):
    timesteps, runs = list(range(951, 0, -50)), simulated_runs(np.random.default_rng(seed), 30, 1)
    plain, scaled = (fit_profile(timesteps, r).evidence(timesteps, r) for r in (runs, runs * scale))
    assert plain == pytest.approx(scaled, abs=1e-6)
