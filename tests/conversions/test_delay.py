"""The delay's distribution and the weights of young rows, against known truths and the paper's likelihood."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from ctr.dataset.rows import KEY, NUMBER, Rows
from ctr.model.conversions.delay import ConversionDelay, label_weights
from ctr.schema import Column, Schema
from ctr.training.data.delay_fit import fit_delay

SCHEMA = Schema((Column("shop", "category"), Column("noise", "category"), Column("price", "number")), "sale")
SPAN = 1_000_000.0


def seen(draw_delay, size=40_000, seed=0):
    """The conversions that have come by the end of a log. `draw_delay` gets a generator, shops and prices."""
    random = np.random.default_rng(seed)
    keys = random.integers(1, 5, (size, 2)).astype(KEY)
    price = random.random((size, 1)).astype(NUMBER)
    time = np.sort(random.random(size)) * SPAN
    rows = Rows(keys, price, time=time, label_time=time + draw_delay(random, keys[:, 0], price[:, 0]))
    return rows.where(rows.label_time <= SPAN)


SHAPES = {
    "exponential": lambda random, shop, _: random.exponential(SPAN / 8, len(shop)),
    "seconds to days": lambda random, shop, _: (0.8 * SPAN) ** random.random(len(shop)),
    "now or on payday": lambda random, shop, _: np.where(
        random.random(len(shop)) < 0.4, 0, random.normal(SPAN / 2, SPAN / 50, len(shop))
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_any_shape_is_recovered_though_young_rows_hide_long_delays(shape):
    delay = fit_delay(seen(SHAPES[shape]), SPAN, SCHEMA, ())
    truth = SHAPES[shape](np.random.default_rng(1), np.ones(200_000), None)
    expected = (truth[:, None] <= delay.knots).mean(axis=0)
    assert delay.columns == ()
    assert delay.overall == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("column", ["shop", "price"])
def test_the_delay_differs_by_just_the_column_that_changes_it(column):
    def draw(random, shop, price):
        is_slow = shop == 1 if column == "shop" else price > 0.7
        return random.exponential(np.where(is_slow, SPAN / 8, SPAN / 100))

    rows = seen(draw)
    delay = fit_delay(rows, SPAN, SCHEMA, ())
    assert [levels.name(SCHEMA) for levels in delay.columns] == [column]
    is_slow = rows.keys[:, 0] == 1 if column == "shop" else rows.numbers[:, 0] > 0.85
    ripeness = delay.ripeness(delay.curve_of(rows), SPAN / 20)
    assert ripeness[is_slow].mean() == pytest.approx(1 - np.exp(-8 / 20), abs=0.05)
    assert np.median(ripeness[~is_slow]) > 0.95
    restored = ConversionDelay.from_state(delay.state(), SCHEMA)
    assert np.array_equal(restored.ripeness(restored.curve_of(rows), SPAN / 20), ripeness)


@given(st.floats(-6, 4), st.floats(0.001, 1), st.booleans())
def test_weights_give_the_gradient_of_chapelles_likelihood(logit, ripeness, has_converted):
    def likelihood(z):
        return np.log(expit(z) * ripeness if has_converted else 1 - expit(z) * ripeness)

    gradient = (likelihood(logit + 1e-5) - likelihood(logit - 1e-5)) / 2e-5
    weight = label_weights(np.array([has_converted]), np.array([ripeness]), expit([logit])).item()
    assert weight * (has_converted - expit(logit)) == pytest.approx(gradient, rel=1e-4, abs=1e-9)


@given(st.lists(st.floats(0, 1e5), min_size=1, max_size=60))
def test_any_few_conversions_give_a_rising_curve_that_ends_at_one(delays):
    time = np.linspace(0, 1e5, len(delays))
    keys, numbers = np.ones((len(time), 2), KEY), np.ones((len(time), 1), NUMBER)
    rows = Rows(keys, numbers, time=time, label_time=time + delays)
    delay = fit_delay(rows, rows.label_time.max(), SCHEMA, ())
    assert (np.diff(delay.overall, prepend=0) >= 0).all()
    assert delay.ripeness(np.zeros(1, int), delay.longest) == pytest.approx(1)
