"""No result hangs on a column's name, a number's unit or the file's order. The logs are synthetic."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import ctr
from ctr.dataset.order import shuffled
from ctr.dataset.rows import Rows
from ctr.evaluation.metrics import log_loss

QUICK = {"members": ["gbdt", "ftrl"], "bags": 1}
TRAINING_ROWS = 12_000
MISLEADING = [
    "sid",
    "session",
    "request_id",
    "user_id",
    "zip",
    "row_number",
    "price",
    "ts",
    "title",
    "version",
]


@cache
def make_log(seed, timed):
    """Keywords within campaigns, ads with numbers for ids, places in a list, and two amounts."""
    random = np.random.default_rng(seed)
    size = 3 * TRAINING_ROWS
    keyword, ad = random.integers(400, size=size), random.integers(150, size=size)
    log = pd.DataFrame(
        {
            "campaign": [f"c{key // 50}" for key in keyword],
            "keyword": [f"k{key}" for key in keyword],
            "ad": ad,
            "place": np.arange(size) % 25 + 1,
            "visits": random.integers(3000, size=size),
            "budget": random.lognormal(7, 1, size).round().astype(int),
        }
    )
    if timed:
        log["shown"] = pd.Timestamp("2025-03-03") + pd.to_timedelta(60 * np.arange(size), unit="s")
    logits = random.normal(0, 0.8, 400)[keyword] + random.normal(0, 0.5, 150)[ad] - 0.7 * np.log(log.place)
    logits += log.visits / 2000 + 0.5 * np.log(log.budget) - 4
    return log.assign(click=random.logistic(size=size) < logits)


def scores_of(log, sort_by=(), settings=QUICK):
    train, test = log[:TRAINING_ROWS], log[TRAINING_ROWS:]
    return ctr.train(train.sort_values(list(sort_by)), settings, label="click", threads=1).predict(test)


def loss_of(log, settings=QUICK):
    return log_loss(log.click[TRAINING_ROWS:], scores_of(log, settings=settings))


@cache
def usual_scores(seed, timed):
    return scores_of(make_log(seed, timed))


def usual_loss(seed, timed):
    return log_loss(make_log(seed, timed).click[TRAINING_ROWS:], usual_scores(seed, timed))


LOGS = pytest.mark.parametrize(("seed", "timed"), [(0, False), (1, False), (2, True)])


@LOGS
def test_names_make_no_difference(seed, timed):
    log = make_log(seed, timed)
    names = np.random.default_rng(seed).permutation(MISLEADING)
    renamed = log.rename(columns=dict(zip(log.columns[:6], names, strict=False)) | {"shown": "signup_date"})
    assert np.array_equal(scores_of(renamed), usual_scores(seed, timed))


@LOGS
def test_the_files_order_makes_no_difference(seed, timed):
    sort_by = [["campaign", "keyword"], ["ad"], ["place", "visits"]][seed]
    assert np.array_equal(scores_of(make_log(seed, timed), sort_by), usual_scores(seed, timed))


def test_identical_rows_are_shuffled_apart_whatever_their_order():
    random = np.random.default_rng(0)
    keys = random.integers(3, size=(3000, 1), dtype=np.uint32)
    rows = Rows(keys, np.empty((3000, 0), np.float32), label=(random.random(3000) < 0.3).astype(np.float32))
    first, second = (
        Rows.in_rank_order([shuffled(each, 0)]) for each in (rows, rows.take(keys[:, 0].argsort()))
    )
    assert np.array_equal(first.keys, second.keys)
    assert np.array_equal(first.labels, second.labels)
    assert np.mean(first.keys[1:] == first.keys[:-1]) == pytest.approx(1 / 3, abs=0.03)


@LOGS
def test_units_make_no_difference(seed, timed):
    log = make_log(seed, timed)
    first, second = np.random.default_rng(seed).permutation([1_000_000_000, 0.01])
    rescaled = log.assign(budget=log.budget * first, visits=log.visits * second, place=log.place * 1000)
    assert loss_of(rescaled) == pytest.approx(usual_loss(seed, timed), rel=0.005)


def test_inference_does_as_well_as_declaring_every_kind():
    declared = {
        "columns.numeric": ["place", "visits", "budget"],
        "columns.categorical": ["ad"],
        "columns.group": "",
    }
    assert usual_loss(0, False) < 1.005 * loss_of(make_log(0, False), settings=QUICK | declared)
