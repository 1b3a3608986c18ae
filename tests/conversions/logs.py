"""Synthetic logs of clicks whose conversions come late, with their true chances."""

from functools import cache

import pandas as pd

from ctr.simulate import Simulation, frame

DAY = 86_400
TRUTH = "true_conversion_probability"
QUICK = {"search": False, "members": ["gbdt", "ftrl"], "gbdt.trees": 30, "leaves.trees": 8, "memory": "64MB"}
TIMED = QUICK | {"columns.converted_at": "converted_at"}


@cache
def _clicks(rows, start, mean_days):
    simulation = Simulation(
        rows=2 * rows, start=2 * start, click_rate=0.5, conversion_rate=0.15, truth=True,
        rows_per_day=10_000, conversion_delay=mean_days * DAY, longest_conversion_delay=3 * DAY,
    )  # fmt: skip
    log = frame(simulation).query("click == 1").drop(columns=["click", "true_probability"])
    times = {name: pd.to_datetime(log[name]) for name in ("timestamp", "converted_at")}
    return log.assign(**times).reset_index(drop=True)


def clicks(rows=20_000, start=0, mean_days=1.0, truth=False):
    """About so many clicks, 5,000 a day, with every conversion that they will ever have."""
    log = _clicks(rows, start, mean_days)
    return log.copy() if truth else log.drop(columns=TRUTH)


def censored(log):
    """The log as it stood at the time of its last row."""
    return log.assign(converted_at=log.converted_at.where(log.converted_at <= log.timestamp.max()))


def labelled(log):
    """The log with a plain label in place of the times of conversions."""
    return log.assign(sale=log.converted_at.notna().astype(int)).drop(columns="converted_at")


def calibration(model, later):
    """The model's mean score over the true mean chance, on rows that have the truth."""
    return model.predict(later).mean() / later[TRUTH].mean()
