"""The stacker, against known blends and against scipy's optimum."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from ctr.model import stacker as stack
from ctr.model.stacker import Stacker, sigmoid


def simulate_members(seed, weights, rows=40_000, base=-1.0):
    """Return correlated logits, labels drawn from their blend by `weights`, and row weights of 1."""
    random = np.random.default_rng(seed)
    logits = base + random.normal(size=(rows, len(weights))) + random.normal(size=(rows, 1))
    label = (random.random(rows) < sigmoid(base + (logits - base) @ weights)).astype(float)
    return logits, label, np.ones(rows)


def test_recovers_the_true_blend_and_drops_a_harmful_member():
    fitted = Stacker.fit(*simulate_members(0, [0.7, 0.4, 0.0]), -1.0)
    np.testing.assert_allclose(fitted.coefficients, [0.7, 0.4, 0, 0], atol=0.04)
    assert Stacker.fit(*simulate_members(0, [0.7, 0.4, -0.5]), -1.0).weights[2] == pytest.approx(0, abs=1e-12)


@given(st.integers(0, 2**31 - 1), st.lists(st.floats(-1, 1.5), min_size=1, max_size=4))
def test_finds_the_optimum_that_scipy_finds(seed, weights):
    logits, label, weight = simulate_members(seed, weights, rows=300)

    def loss(coefficients):
        w, intercept = coefficients[:-1], coefficients[-1]
        z = -1 + intercept + (logits + 1) @ w
        prior = (
            stack._EQUAL * w.var() * len(w)
            + stack._SUM * (w.sum() - 1) ** 2
            + stack._INTERCEPT * intercept**2
        )
        return (np.logaddexp(0, z) - label * z).sum() + prior / 2

    bounds = [(0, None)] * len(weights) + [(None, None)]
    expected = minimize(loss, np.zeros(len(weights) + 1), bounds=bounds)
    fitted = Stacker.fit(logits, label, weight, -1.0)
    assert loss(fitted.coefficients) <= expected.fun + 1e-4
    assert fitted.weights.min() >= -1e-12


def test_confident_noise_is_shrunk_to_the_base_rate():
    logits, label, weight = simulate_members(0, [0.0, 0.0])
    assert np.abs(Stacker.fit(logits, label, weight, -1.0).predict(logits) + 1).mean() < 0.03


def test_follows_a_change_in_a_stream():
    stacker = Stacker.fit(*simulate_members(0, [1.0, 0.0], rows=5000), -1.0)
    stacker.learn(*simulate_members(1, [0.0, 1.0], rows=200_000))
    np.testing.assert_allclose(stacker.weights, [0, 1], atol=0.05)


def test_probabilities_are_never_0_or_1():
    probabilities = sigmoid(np.array([-np.inf, -800, 800, np.inf]))
    assert ((probabilities > 0) & (probabilities < 1)).all()
