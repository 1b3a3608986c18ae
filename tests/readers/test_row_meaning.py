"""Synthetic logs whose rows are not one impression each, and the recipes that make them so."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ctr.errors import DataError
from ctr.readers import open_source
from ctr.schema import Roles
from tests.readers.reading import infer, read

RECIPES = Path(__file__).parents[2] / "pipelines/joins"


def views(rows=4000, rate=0.1):
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "impression_id": [f"i{n:06}" for n in range(rows)],
            "ts": pd.Timestamp("2024-03-01") + pd.to_timedelta(np.arange(rows), "min"),
            "ad": [f"a{n}" for n in random.integers(50, size=rows)],
            "click": (random.random(rows) < rate).astype(int),
        }
    )


def events(frame, **changes):
    clicks = frame[frame.click == 1].assign(ts=lambda rows: rows.ts + pd.Timedelta("20s"), **changes)
    return pd.concat([frame.assign(click=0), clicks], ignore_index=True)


@pytest.mark.parametrize(
    "log",
    [
        events(views()).sort_values("ts"),
        events(views(rate=0.005)),
        events(views(), ad=None),
        events(views().assign(impression_id=range(4000))).assign(event_id=lambda rows: rows.index * 7),
        events(views(300_000, 0.02)).sample(frac=1, random_state=0),
        pd.concat([events(views()), events(views())[::50]]),
        events(views().assign(impression_id=np.arange(4000) // 5, ad=list("abcde") * 800)),
    ],
    ids=["by time", "rare", "bare clicks", "numbered", "sampled", "retries", "request and ad"],
)
def test_a_click_that_is_a_second_row_stops_training(log):
    for roles in ({}, {"ignore": ("impression_id",)}, {"group": "impression_id"}):
        with pytest.raises(DataError, match=r"Join them on 'impression_id'.*events\.sql"):
            infer(log, **roles)
    assert "impression_id" in infer(log, categorical=("impression_id",)).names("category")


def test_labels_that_are_given_apart_get_a_warning():
    log = events(views())
    with pytest.warns(UserWarning, match="Join them on 'impression_id'"):
        open_source(log.drop(columns="click")).infer(Roles(), log.click)


@pytest.mark.parametrize(
    "changes",
    [
        {"impression_id": np.arange(4000) // 2},
        {"impression_id": np.arange(4000) // 2, "click": [0, 1] * 2000},
        {"impression_id": np.arange(4000) // 4, "click": [0, 1, 0, 0] * 1000},
        {"impression_id": np.random.default_rng(1).integers(3000, size=4000)},
        {"impression_id": np.random.default_rng(1).integers(50_000, size=4000)},
    ],
    ids=["two slots", "one sampled negative", "three sampled negatives", "users", "rare users"],
)
def test_ids_that_impressions_share_are_no_second_rows(changes):
    assert len(read(views().assign(**changes))) == 4000


def test_the_recipe_joins_clicks_to_their_views(tmp_path, monkeypatch):
    pytest.importorskip("duckdb")
    monkeypatch.chdir(tmp_path)
    log = events(views()).sort_values("ts")
    log.assign(event=np.where(log.click, "click", "view")).drop(columns="click").to_csv(
        "events.csv", index=False
    )
    assert read(RECIPES / "events.sql").labels.tolist() == views().click.tolist()


def requests():
    random = np.random.default_rng(0)
    shown = [(random.permutation(90)[:4] + 100).tolist() for _ in range(200)]
    clicked = [items[n % 4 :][:1] if n % 9 else [] for n, items in enumerate(shown)]
    return pd.DataFrame({"impression_id": range(200), "site": "a", "shown": shown, "clicked": clicked})


@pytest.mark.parametrize("spelling", ["lists", "brackets", "spaces", "labelled"])
def test_a_row_of_candidates_is_pointed_to_the_recipe(spelling, write):
    log = requests()
    spaced = {
        name: [" ".join(f"N{n}" for n in items) for items in log[name]] for name in ("shown", "clicked")
    }
    data = {
        "lists": log,
        "brackets": write(log.to_csv(index=False)),
        "spaces": log.assign(**spaced),
        "labelled": log.assign(clicked="N12-0 N7-1 N3-0"),
    }
    with pytest.raises(DataError, match=r"'clicked' lists candidates.*pipelines/joins/candidates\.sql"):
        infer(data[spelling], label="clicked")


def test_the_recipe_unnests_candidates(tmp_path, monkeypatch):
    pytest.importorskip("duckdb")
    monkeypatch.chdir(tmp_path)
    log = requests()
    log.to_parquet("requests.parquet")
    rows = read(RECIPES / "candidates.sql", keep=["item"])
    expected = [(str(item), item in row.clicked) for row in log.itertuples() for item in row.shown]
    assert list(zip(rows.text["item"], rows.labels, strict=True)) == expected
