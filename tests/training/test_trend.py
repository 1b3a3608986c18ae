"""The click rate that a model expects after a timed log. The logs are synthetic, so the truth is known."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import ctr
from ctr.evaluation.metrics import log_loss

QUICK = {"members": ["gbdt", "ftrl"], "bags": 1, "features.activity": []}
MONDAY = pd.Timestamp("2025-03-03")


def make_log(days, level, rows=40_000, seed=0):
    """Rows at these `days` from a Monday's start, whose logits are raised by `level(days)`."""
    random = np.random.default_rng(seed)
    day = np.sort(random.uniform(*days, rows))
    ad = random.integers(100, size=rows)
    truth = expit(np.random.default_rng(9).normal(-1.8, 0.7, 100)[ad] + level(day))
    log = pd.DataFrame(
        {"ts": MONDAY + pd.to_timedelta(day, unit="D").floor("s"), "ad": [f"a{n}" for n in ad]}
    )
    return log.assign(click=random.random(rows) < truth), truth


def train(log, **settings):
    return ctr.train(log, QUICK | settings, label="click", threads=1)


def calibration(model, days, level):
    later, truth = make_log(days, level, seed=1)
    return model.predict(later).sum() / truth.sum()


def decided(model, subject):
    return [decision for decision in model.schema.decisions if decision.subject == subject]


def weekend(day):
    return 0.7 * (day % 7 >= 5)


def flat(day):
    return 0 * day


@pytest.mark.parametrize(
    ("days", "later_days", "level"),
    [
        pytest.param((0, 7), 7, weekend, id="a week that ends on a weekend"),
        pytest.param((5, 12), 7, weekend, id="a week that starts on one"),
        pytest.param((0, 7), 7, lambda day: 0.6 * (day % 7 > 5.7), id="a weekend in another zone"),
        pytest.param((0, 1), 1, lambda day: 0.6 * (day % 1 > 0.8), id="a day that ends in the evening"),
        pytest.param((0, 14), 1, lambda day: 0.06 * day, id="a rise"),
        pytest.param((0, 7), 0.5, lambda day: 0.5 - 0.1 * day, id="a fall"),
        pytest.param((0, 14), 1, lambda day: 0.06 * day + weekend(day), id="a rise with weekends"),
        pytest.param((0, 14), 3, lambda day: 0.7 * (day > 10), id="a lasting step up"),
        pytest.param((0, 14), 3, lambda day: -0.6 * (day > 10), id="a lasting step down"),
    ],
)
def test_later_rows_are_calibrated(days, later_days, level):
    model = train(make_log(days, level)[0])
    assert calibration(model, (days[1], days[1] + later_days), level) == pytest.approx(1, abs=0.12)
    assert not decided(model, "labels")


def test_a_stray_time_and_unequal_weights_leave_the_forecast_alone():
    log, _ = make_log((0, 7), weekend)
    log.loc[0, "ts"] = pd.Timestamp("2099-01-01")
    log["weight"] = np.random.default_rng(0).lognormal(0, 0.7, len(log))
    assert calibration(train(log, columns={"weight": "weight"}), (7, 14), weekend) == pytest.approx(
        1, abs=0.12
    )


def test_a_steady_log_is_left_alone():
    log, _ = make_log((0, 7), flat, 6000)
    np.testing.assert_array_equal(
        train(log).predict(log), train(log, trend=False, late_labels=False).predict(log)
    )


@pytest.mark.parametrize("delay", [12, 44, "exponential"])
def test_clicks_that_have_not_arrived_are_no_fall(delay):
    log, _ = make_log((0, 4), flat)
    complete = log.copy()
    hours = delay if delay != "exponential" else np.random.default_rng(0).exponential(4, len(log))
    log["click"] &= log.ts + pd.to_timedelta(hours, unit="h") < log.ts.max()
    model = train(log)
    assert calibration(model, (4, 6), flat) == pytest.approx(1, abs=0.12)
    assert "not arrived yet" in decided(model, "labels")[0].evidence
    model.learn(complete[-1000:])
    assert model.ensembles[0].rows_learned == 1000
    assert not decided(train(log, late_labels=False, search=False), "labels")


@pytest.fixture(scope="module")
def visits():
    """The only time is that of each row's last visit, and recent visitors click more."""
    log, _ = make_log((0, 1), flat, 15_000)
    random = np.random.default_rng(0)
    ago = random.exponential(20, len(log))
    log["click"] = random.logistic(size=len(log)) < 0.5 - 0.8 * np.log1p(ago)
    log["ts"] = MONDAY - pd.to_timedelta(ago, unit="D").floor("s")
    return train(log[:10_000]), log[10_000:], expit(0.5 - 0.8 * np.log1p(ago[10_000:]))


def test_a_row_within_the_logs_time_gets_the_rate_of_its_own_period(visits):
    model, rows, truth = visits
    assert log_loss(rows.click, model.predict(rows)) < 1.015 * log_loss(rows.click, truth)


def test_every_way_of_scoring_adds_the_period(visits, tmp_path):
    model, rows, _ = visits
    rows = rows[:50]
    scores = model.predict(rows)
    ctr.save(model, tmp_path / "model.ctr")
    np.testing.assert_array_equal(ctr.load(tmp_path / "model.ctr").predict(rows), scores)
    np.testing.assert_allclose(ctr.compact(model).predict(rows), scores, rtol=0.02)
    np.testing.assert_allclose(model.rank({}, rows.to_dict("records")), scores, rtol=1e-5)
    assert model.copy().learn(rows[:1])[0] == pytest.approx(scores[0], rel=1e-5)
    parts = model.explain(rows)
    np.testing.assert_allclose(expit(parts.drop(columns="probability").sum(axis=1)), scores, rtol=1e-5)
    assert parts.ts.std() > 3 * parts.ad.std()
