"""Time features, and clocks of any fineness."""

import numpy as np
import pandas as pd
import pytest

import ctr
from ctr.errors import SettingError
from ctr.evaluation.metrics import log_loss

QUICK = {"members": ["gbdt", "ftrl"], "search": False, "gbdt.trees": 40, "features.auto_crosses": 4}
MONDAY = pd.Timestamp("2025-01-06")


def log(days, logit, size=9000):
    random = np.random.default_rng(0)
    time = MONDAY + pd.to_timedelta(np.sort(random.integers(int(days * 86400), size=size)), unit="s")
    rows = pd.DataFrame({"time": time, "app_id": random.integers(30, size=size)})
    return rows.assign(click=random.logistic(size=size) < np.sin(rows.app_id) - 1.5 + logit(rows.time.dt))


def train(rows, **settings):
    return ctr.train(rows, QUICK | settings, label="click", threads=1)


def mean_at(model, rows, time):
    return model.predict(rows[:500].assign(time=time)).mean()


def test_two_days_say_nothing_about_weekdays():
    rows = log(2, lambda time: 0.8 * (time.day_of_week == 0))
    model = train(rows)
    assert len({mean_at(model, rows, MONDAY + pd.Timedelta(days=day)) for day in range(7, 14)}) == 1


def test_half_a_day_says_nothing_about_hours():
    rows = log(0.5, lambda time: time.hour / 10)
    model = train(rows)
    assert len({mean_at(model, rows, MONDAY + pd.Timedelta(days=1, hours=hour)) for hour in range(24)}) == 1


def test_cycles_that_the_log_covers_are_learned():
    rows = log(21, lambda time: 1.0 * (time.day_of_week == 5) + 1.0 * (time.hour == 20))
    model, later = train(rows), MONDAY + pd.Timedelta(days=35)
    assert mean_at(model, rows, later + pd.Timedelta(days=5)) > 1.4 * mean_at(model, rows, later)
    assert mean_at(model, rows, later + pd.Timedelta(hours=20)) > 1.3 * mean_at(model, rows, later)


@pytest.mark.parametrize("days", [1, 2, 3, 6])
def test_a_log_that_has_only_dates_still_learns_its_ids(days):
    rows = log(days, lambda time: 0)
    dated, later = rows.assign(time=rows.time.dt.floor("D")), rows.assign(time=MONDAY + pd.Timedelta(days=9))
    with_dates, without = (train(each).predict(later) for each in (dated, rows.drop(columns="time")))
    assert log_loss(rows.click, with_dates) < 1.015 * log_loss(rows.click, without)


def test_a_lag_needs_a_time(ads):
    with pytest.raises(SettingError, match="needs a time column"):
        train(ads[0].drop(columns="timestamp"), **{"features.lag": 60})
