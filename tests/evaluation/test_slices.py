from datetime import timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.special import expit

from ctr.evaluation import evaluate
from ctr.evaluation.slices import MAX_SLICES


def test_a_slice_is_measured_like_its_rows_alone(log):
    options = {"weight": "weight", "unit": "user", "against": "stale"}
    slices = evaluate("click", "good", data=log, by="device", **options).slices["device"]
    assert {one.value: one.bias for one in slices} == {
        "phone": "none",
        "desktop": "none",
        "tablet": "under",
        "tv": "too few",
    }
    for one in slices[:3]:
        alone = evaluate("click", "good", data=log[log.device == one.value], **options)
        assert (one.rows, one.positives) == (alone.rows, alone.positives)
        assert vars(one.metrics["auc"]) == pytest.approx(vars(alone.metrics["auc"]))
        assert vars(one.log_loss_difference) == pytest.approx(vars(alone.comparison.differences["log_loss"]))


def test_slices_without_clicks_claim_nothing():
    # With no clicks, the lower score wins on every row, and a plain interval would be sure of it.
    rng = np.random.default_rng(0)
    score = rng.uniform(0.001, 0.003, 30_000)
    result = evaluate(rng.random(30_000) < score, score, against=score * 1.1, by=np.arange(30_000) % 150)
    for one in result.slices["by"]:
        assert (one.too_few, one.verdict, one.bias) == (True, "too few", "too few")
        assert not any(metric.has_interval for metric in one.metrics.values())


def test_many_slices_seldom_give_a_false_finding():
    rng, rows, trials, false = np.random.default_rng(0), 12_000, 60, np.zeros(2)
    for _ in range(trials):
        logit = rng.normal(-3, 0.7, rows)
        first, second = expit(logit - 0.02 + rng.normal(0, 0.2, (2, rows)))
        result = evaluate(rng.random(rows) < expit(logit), first, against=second, by=np.arange(rows) % 40)
        slices = result.slices["by"]
        false += (
            any(s.bias in ("over", "under") for s in slices),
            any(s.verdict in ("better", "worse") for s in slices),
        )
    assert (false / trials <= 0.12).all()  # uncorrected, 40 slices would give 87%


def test_rare_values_are_pooled_and_gaps_are_a_slice(log):
    slices = evaluate(log.click, log.good, by=log.user.where(log.user > 0)).slices["user"]
    assert len(slices) == MAX_SLICES + 2
    assert slices[0].value.isdigit()
    assert [one.value for one in slices[-2:]] == ["(1,799 rarer values)", "(missing)"]
    assert sum(one.rows for one in slices) == len(log)


def test_long_ids_with_gaps_stay_distinct():
    ids = [2**60, 2**60 + 1, None]
    for column in (ids, pl.Series("by", ids), pd.Series(ids, dtype="Int64")):
        slices = evaluate([0, 1, 0], [0.1] * 3, by=column).slices["by"]
        assert [one.value for one in slices] == [str(ids[0]), str(ids[1]), "(missing)"]


def test_windows_from_every_spelling_of_time(log):
    expected = log.groupby(log.time.dt.strftime("%Y-%m-%d")).click.sum().to_dict()
    zoned = log.time.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    epoch = (log.time - pd.Timestamp(0)).dt.total_seconds()
    for time, window in (
        (log.time, "1d"),
        (zoned, "24H"),
        (zoned.dt.floor("s").astype(str), timedelta(1)),
        (epoch, 86400),
        ((epoch * 1000).astype(int), "1d"),
        (log.time.dt.strftime("%y%m%d%H").astype(int), "1d"),
        (log.time.dt.date, "1d"),
    ):
        windows = evaluate(log.click, log.good, time=time, every=window).windows
        assert {one.value: one.positives for one in windows} == expected


def test_windows_show_a_model_going_stale(log):
    time = log.time.where(log.index > 5)
    *windows, untimed = evaluate("click", "stale", data=log, against="good", time=time, every="1d").windows
    assert windows[-1].verdict == "worse"
    assert windows[-1].log_loss_difference.low > windows[0].log_loss_difference.high
    assert (untimed.value, untimed.rows) == ("(missing)", 6)
