"""The recipes in SQL, each on a small synthetic input."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import ctr
from ctr.evaluation.metrics import auc
from ctr.simulate import Simulation, frame
from tests.pipelines.test_kaggle_recipes import QUICK, RECIPES, run

duckdb = pytest.importorskip("duckdb")
RANDOM = np.random.default_rng(0)


def times(rows, days):
    return pd.Timestamp("2024-03-01") + pd.to_timedelta(
        np.sort(RANDOM.integers(days * 86_400, size=rows)), "s"
    )


def test_joins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shown = pd.DataFrame({"impression_id": range(4000), "time": times(4000, 4), "site": "a"})
    shown = shown.assign(user_id=RANDOM.integers(50, size=4000), ad_id=RANDOM.integers(2000, size=4000))
    clicks = shown[RANDOM.random(4000) < np.where(shown.ad_id % 2, 0.4, 0.05)]
    shown.to_csv("impressions.csv", index=False)
    late = clicks.assign(time=clicks.time + pd.Timedelta("5min"))
    pd.concat([late, late, shown[::7].assign(time=shown.time + pd.Timedelta("2h"))]).to_csv(
        "clicks.csv", index=False
    )
    ads = pd.DataFrame({"ad_id": range(2000), "category": "c", "price": 1.5})
    ads.assign(advertiser=ads.ad_id % 2).to_csv("ads.csv", index=False)
    since = np.repeat(["2024-01-01 00:00:00", "2025-01-01 00:00:00"], 50)
    users = {"user_id": np.tile(range(50), 2), "since": since, "segment": np.repeat(["then", "later"], 50)}
    pd.DataFrame(users).to_csv("users.csv", index=False)

    query = RECIPES / "joins/clicks.sql"
    run("ctr", "train", query, "--label", "click", "-o", "model.ctr", *QUICK)
    joined = duckdb.sql(query.read_text()).df()
    assert joined.click.tolist() == shown.index.isin(clicks.index)[: len(joined)].tolist()
    assert set(joined.segment) == {"then"}
    assert auc(joined.click, ctr.load("model.ctr").predict(joined)) > 0.7


def test_talkingdata(tmp_path):
    log = pd.DataFrame({"ip": RANDOM.integers(100, size=6000), "app": 3, "device": 1, "os": 2, "channel": 5})
    log["click_time"] = times(6000, 4)
    gap = -log.groupby("ip").click_time.diff(-1).dt.total_seconds()
    label = (RANDOM.random(6000) < np.where(gap > 6000, 0.4, 0.02)).astype(int)
    log[:4500].assign(attributed_time=None, is_attributed=label[:4500]).to_csv(
        tmp_path / "a.csv", index=False
    )
    log[4500:].assign(click_id=range(1500)).to_csv(tmp_path / "b.csv", index=False)
    run(RECIPES / "talkingdata/run.sh", tmp_path / "a.csv", tmp_path / "b.csv", tmp_path / "out.csv", *QUICK)
    submission = pd.read_csv(tmp_path / "out.csv")
    assert submission.click_id.tolist() == list(range(1500))
    assert auc(label[4500:], submission.is_attributed) > 0.7


def test_conversions(tmp_path):
    simulation = Simulation(
        rows=40_000, rows_per_day=10_000, click_rate=0.4, conversion_rate=0.2, censored=True, truth=True,
        longest_conversion_delay=3 * 86_400,
    )  # fmt: skip
    log = frame(simulation).rename(columns={"id": "impression_id", "timestamp": "time"})
    truths = ["true_probability", "true_conversion_probability"]
    log.drop(columns=["click", "converted_at", *truths]).to_csv(tmp_path / "impressions.csv", index=False)
    log[log.click == 1][["impression_id", "time"]].to_csv(tmp_path / "clicks.csv", index=False)
    sales = log.assign(time=log.converted_at)[["impression_id", "time"]].dropna()
    pd.concat([sales, sales]).to_csv(tmp_path / "sales.csv", index=False)

    run(RECIPES / "conversions/run.sh", tmp_path, "3d", *QUICK)
    later = frame(replace(simulation, start=40_000, rows=10_000)).rename(columns={"timestamp": "time"})
    click, sale = (ctr.load(tmp_path / f"{name}.ctr").predict(later) for name in ("click", "conversion"))
    assert click.mean() == pytest.approx(later.true_probability.mean(), rel=0.05)
    assert (click * sale).mean() == pytest.approx(later[truths].prod(axis=1).mean(), rel=0.1)
    assert len(sales) < 0.85 * log[truths].prod(axis=1).sum()  # so a naive model would fail
