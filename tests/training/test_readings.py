"""Whole numbers that may be ids or amounts are read as a quick model prefers. All logs are synthetic."""

import io

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import ctr
from ctr.evaluation.metrics import log_loss
from ctr.training.folds import train_folds

QUICK = {"members": ["ffm"], "memory": "64MB"}
ROWS = 12_000


def with_clicks(columns, logits, random):
    return pd.DataFrame(columns).assign(click=(random.random(len(logits)) < expit(logits)).astype(int))


def amounts_that_matter_together(random):
    """Neither tells anything alone, so nothing in one column shows that it is an amount."""
    width, height = random.normal(size=(2, 2 * ROWS))
    columns = {"a": (500 + 60 * width).astype(int), "b": (500 + 60 * height).astype(int)}
    return with_clicks(columns, 1.2 * width * height, random)


def rounded_prices(random):
    """Most are multiples of ten, so they come in spikes, as ids do."""
    sizes = random.normal(size=(2, 2 * ROWS))
    prices = np.exp(sizes + 5.5)
    prices = np.where(random.random(prices.shape) < 0.5, prices.round(-1), prices.round()).astype(int)
    return with_clicks({"a": prices[0], "b": prices[1]}, 0.8 * sizes.sum(axis=0), random)


def ids_that_matter_together(random):
    user, item = random.integers(60, size=(2, 2 * ROWS))
    taste, style = (
        random.permutation(np.arange(60) % 2 * 2 - 1),
        random.permutation(np.arange(60) % 2 * 2 - 1),
    )
    return with_clicks({"a": user, "b": item}, 1.0 * taste[user] * style[item], random)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(
    ("make", "kind", "option"),
    [
        (amounts_that_matter_together, "number", "numeric"),
        (rounded_prices, "number", "numeric"),
        (ids_that_matter_together, "integer", "categorical"),
    ],
)
def test_the_default_is_as_good_as_declaring_the_true_kind(make, kind, option, seed):
    log = make(np.random.default_rng(seed))
    inferred, declared = (
        ctr.train(log[:ROWS], QUICK | given, label="click")
        for given in ({}, {f"columns.{option}": ["a", "b"]})
    )
    assert inferred.schema.names(kind) == ("a", "b")
    own, best = (log_loss(log.click[ROWS:], model.predict(log[ROWS:])) for model in (inferred, declared))
    assert own < 1.005 * best


def test_the_trial_is_saved_as_the_evidence_and_every_fold_follows_it():
    log = amounts_that_matter_together(np.random.default_rng(2))[:ROWS]
    for model in (
        ctr.train(log, QUICK, label="click"),
        train_folds(log, QUICK, label="click", folds=2).model,
    ):
        decisions = [each for each in model.schema.decisions if each.value == "a"]
        assert [(each.subject, "quick model" in each.evidence) for each in decisions] == [("number", True)]


def test_a_pipe_gives_the_model_that_a_file_does(monkeypatch):
    log = amounts_that_matter_together(np.random.default_rng(5))[:ROWS]
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(log.to_csv(index=False).encode())))
    piped, stored = (ctr.train(data, QUICK, label="click") for data in ("-", log))
    np.testing.assert_array_equal(piped.predict(log), stored.predict(log))


def test_a_column_with_stray_text_or_in_a_named_cross_keeps_its_ids():
    log = amounts_that_matter_together(np.random.default_rng(3))[:ROWS]
    log = log.assign(c=log.a.astype(str).mask(log.index % 50 == 0, "ask"), d=log.b, e=log.index % 3)
    model = ctr.train(log, QUICK | {"members": ["ftrl"], "features.crosses": [["d", "e"]]}, label="click")
    assert {"c", "d"} <= set(model.schema.names("integer"))


def test_a_timed_log_with_slates_is_tried_too():
    log = amounts_that_matter_together(np.random.default_rng(4))[:ROWS]
    log = log.assign(
        request=log.index // 4, ts=pd.Timestamp("2025-03-03") + pd.to_timedelta(log.index // 4, "min")
    )
    model = ctr.train(log, QUICK | {"members": ["gbdt"], "columns.slate": "request"}, label="click")
    assert model.schema.names("number") == ("a", "b")
