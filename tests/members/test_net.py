"""The network against a slow reference. `test_learners.py` has the contract of every learner."""

from dataclasses import replace

import numpy as np
import pytest

from ctr.dataset.rows import NUMBER
from ctr.errors import ModelFileError
from ctr.members import Layout
from ctr.members.net import Net, NetSettings, layers, numbers
from tests.members.test_learners import LAYOUT, batch_of, ragged


def reference_logit(row, settings, embeddings, linear, weights):
    """One row, in float64, as the module's formula has it."""
    first, *blocks, output = weights
    x, size = np.zeros(len(first) - 1), embeddings.shape[1]
    for field, slot, value in row:
        x[field * size : (field + 1) * size] += value * embeddings[slot]
    h = x @ first[:-1] + first[-1]
    for block in blocks:
        a, b = np.split(h @ block[:-1] + block[-1], 2)
        h = h + np.maximum(a, 0) * (1 + b)
    return h @ output[0] + sum(value * linear[slot] for _, slot, value in row)


@pytest.mark.parametrize("shape", [{}, {"factors": 20, "hidden": 32, "blocks": 3}])
@pytest.mark.parametrize("seed", range(2))
def test_gradients_equal_finite_differences_of_a_reference(shape, seed):
    settings, random = NetSettings(**shape), np.random.default_rng(seed)
    net, (rows, label, weight) = Net(settings, LAYOUT, seed), ragged(seed, 13)
    for array in (net.tables["factors"], net.tables["linear"], net.dense["weights"]):
        array += random.normal(0, 0.1, array.shape).astype(NUMBER)
    shapes = [layer.shape for layer in net._layers("weights")]
    flat, embeddings = net.dense["weights"].astype(float), net.tables["factors"].astype(float)

    def loss(flat, embeddings):
        parts = embeddings, net.slot_weights(), layers.views(flat, shapes)
        z = LAYOUT.base_logit + np.array([reference_logit(row, settings, *parts) for row in rows])
        return (weight * (np.logaddexp(0, z) - label * z)).sum()

    _, by_inputs, by_weights = net.gradients(batch_of(rows, label, weight))
    by_embeddings, size = np.zeros_like(embeddings), embeddings.shape[1]
    for row, own in zip(rows, by_inputs, strict=True):
        for field, slot, value in row:
            by_embeddings[slot] += value * own[field * size : (field + 1) * size]
    for at in range(len(shapes)):  # a random direction within each layer
        move = np.zeros_like(flat)
        layers.views(move, shapes)[at][:] = 1e-7 * random.normal(size=shapes[at])
        slope = (loss(flat + move, embeddings) - loss(flat - move, embeddings)) / 2
        assert slope == pytest.approx(by_weights @ move, rel=2e-3)
    move = 1e-7 * random.normal(size=embeddings.shape)
    slope = (loss(flat, embeddings + move) - loss(flat, embeddings - move)) / 2
    assert slope == pytest.approx((by_embeddings * move).sum(), rel=2e-3)


def test_adam_follows_the_paper_but_for_the_warm_up_of_its_mean():
    random = np.random.default_rng(0)
    weights, moments = np.zeros(50, NUMBER), np.zeros((2, 50), NUMBER)
    expected = mean = square = 0
    for step in range(1, 30):
        gradient = random.normal(size=50).astype(NUMBER)
        layers.adam(weights, moments, gradient, 0.01, step)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        expected -= 0.01 * mean / np.sqrt(square / (1 - 0.999**step))
    np.testing.assert_allclose(weights, expected, atol=1e-5)


def test_a_row_scores_the_same_in_any_batch():
    net, batch = Net(NetSettings(), LAYOUT), batch_of(*ragged(1, 600))
    net.update(batch)
    alone = [net.predict(batch.span(row, row + 1))[0] for row in range(len(batch))]
    np.testing.assert_array_equal(net.predict(batch), alone)


def test_it_learns_an_interaction_of_three_fields():
    bits = np.random.default_rng(0).integers(2, size=(20_000, 3))
    rows, label = (
        [[(f, 10 * f + bit, 1.0) for f, bit in enumerate(row)] for row in bits],
        bits.sum(axis=1) % 2,
    )
    logits = Net(NetSettings(), LAYOUT).learn(batch_of(rows, label))
    assert np.array_equal(logits[-500:] > 0, label[-500:] > 0)


def test_it_learns_from_numbers_of_any_size_with_gaps():
    random = np.random.default_rng(0)
    price = 1e6 * random.lognormal(size=20_000)
    values = np.column_stack((price, random.choice([np.nan, np.inf, -1e38, 0], len(price)))).astype(NUMBER)
    batch = replace(batch_of([[(0, 0, 1.0)]] * len(price), price > 1e6), numbers=values)
    net = Net(NetSettings(numbers=True), Layout(1, numbers=2))
    assert np.mean((net.learn(batch) > 0)[-2000:] == batch.label[-2000:]) > 0.95
    assert all(np.isfinite(array).all() for array in net.state().values())


def test_running_moments_equal_numpys():
    values = np.random.default_rng(0).normal(50, 20, (300, 2))
    values[::3, 1], moments = np.nan, np.zeros((3, 2))
    for piece in np.split(values, [1, 2, 100]):
        numbers.add_to_moments(numbers.squashed(piece), moments)
    scaled = np.arcsinh(values)
    np.testing.assert_allclose(moments, [[300, 200], np.nanmean(scaled, 0), np.nanvar(scaled, 0)], rtol=1e-5)


@pytest.mark.parametrize(("name", "value"), [("slot", 40), ("field", 5), ("field", -1), ("offsets", -1)])
def test_waiting_rows_outside_the_tables_are_refused(name, value):
    net = Net(NetSettings(), LAYOUT)
    net.update(batch_of([[(0, 1, 1.0)]] * 8, [0, 1] * 4))
    net.state()[f"waiting/{name}"][1] = value
    with pytest.raises(ModelFileError, match="waiting"):
        Net.from_state(net.settings, LAYOUT, 0, net.state())
