"""Copies count once; separate impressions that look the same all count."""

import os
from threading import Thread

import numpy as np
import pandas as pd
import pytest

import ctr
from ctr.simulate import Simulation, frame
from tests.training.planned import train_under

LINEAR = {"members": ["ftrl"], "search": False}


@pytest.fixture(scope="module")
def rows():
    return frame(Simulation(rows=8000)).drop(columns=["id", "timestamp"])


def train(rows, **settings):
    return ctr.train(rows, LINEAR | settings, label="click", threads=1)


@pytest.mark.parametrize(
    "extra",
    [
        lambda rows: rows[:0],
        lambda rows: rows,
        lambda rows: rows.sample(frac=0.1, random_state=0),
        lambda rows: rows[rows.click == 1].sample(5000, replace=True, random_state=0),
    ],
    ids=["none", "loaded twice", "a tenth", "clicks oversampled"],
)
@pytest.mark.parametrize("negative_rate", [1.0, 0.3])
def test_copies_are_counted_and_leave_the_click_rate_alone(rows, extra, negative_rate):
    # With short steps, the last rows that are learned hardly move the click rate.
    model = train(pd.concat([rows, extra(rows)]), negative_rate=negative_rate, ftrl={"alpha": 0.01})
    assert model.summary.copies == len(extra(rows))
    assert model.predict(rows).mean() == pytest.approx(rows.click.mean(), rel=0.08)


@pytest.mark.parametrize("values", [3, 12, 40, 150])
@pytest.mark.parametrize("spread", [0.5, 3])
def test_identical_rows_of_coarse_columns_all_count(values, spread):
    random = np.random.default_rng(values)
    ids = random.integers(values, size=(8000, 2))
    logits = spread * random.normal(size=(values, values))[ids[:, 0], ids[:, 1]] - 2
    log = pd.DataFrame(ids, columns=["site_id", "ad_id"]).assign(click=random.logistic(size=8000) < logits)
    assert train(log).summary.copies == 0


def test_a_rule_over_coarse_columns_is_not_copies():
    ids = np.random.default_rng(0).integers(15, size=(5000, 2))
    log = pd.DataFrame(ids, columns=["site_id", "ad_id"]).assign(click=ids.sum(axis=1) % 2)
    assert train(log).summary.copies == 0


def test_an_ad_shown_again_to_the_same_user_counts_again(rows):
    again = rows.sample(frac=0.5, random_state=0)
    redrawn = np.random.default_rng(0).random(len(again)) < np.where(again.click, 0.5, 0.12)
    assert train(pd.concat([rows, again.assign(click=redrawn * 1)])).summary.copies == 0


def test_folds_keep_copies_together(rows):
    result = ctr.train_folds(pd.concat([rows[:2000]] * 2), LINEAR, label="click", folds=3, threads=1)
    np.testing.assert_array_equal(result.fold[:2000], result.fold[2000:])


@pytest.mark.parametrize("name", ["criteo", "avazu", "amazon", "open-bandit"])
def test_real_logs_have_none_until_a_tenth_is_repeated(datasets, name):
    log = pd.read_csv(datasets / name / "train.csv", dtype=str).rename(columns={"ACTION": "click"})
    assert train(log).summary.copies == 0
    extra = log.sample(frac=0.1, random_state=0)
    assert train(pd.concat([log, extra])).summary.copies >= 0.9 * len(extra)


@pytest.mark.parametrize("click_rate", [0.04, 0.5, 0.9])
def test_copies_are_found_at_any_click_rate_and_far_beyond_the_sample(click_rate):
    rows = frame(Simulation(rows=20_000, click_rate=click_rate)).drop(columns=["id", "timestamp"])
    assert train_under(pd.concat([rows, rows[::10]]), LINEAR, most_rows_in_memory=2000).summary.copies == 2000


def test_the_folds_table_counts_copies_once(rows):
    clicks = rows[rows.click == 1]
    plain, oversampled = (
        ctr.train_folds(log, LINEAR, label="click", folds=3, threads=1).model.summary
        for log in (rows, pd.concat([rows, clicks, clicks]))
    )
    assert (oversampled.copies, oversampled.held_out_rows) == (2 * len(clicks), len(rows))
    assert oversampled.scores[-1].log_loss == pytest.approx(plain.scores[-1].log_loss, rel=0.01)


def test_a_pipe_is_down_sampled_after_its_copies_are_gone(rows, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = Thread(target=lambda: pipe.write_text(pd.concat([rows, rows]).to_csv(index=False)))
    writer.start()
    model = train(pipe, negative_rate=0.3)
    writer.join()
    assert model.summary.copies == len(rows)
    assert model.predict(rows).mean() == pytest.approx(rows.click.mean(), rel=0.08)


@pytest.mark.parametrize("size", [4000, 30_000])
@pytest.mark.parametrize("timed", [False, True])
def test_learning_counts_no_row_twice(size, timed, caplog):
    log = frame(Simulation(rows=size + 3000)).drop(columns=["id"] if timed else ["id", "timestamp"])
    past, new = log[:size], log[size:]
    trained = train(past)
    once = trained.copy()
    once.learn(new)
    for batches in ([past, new], [log], [new, new], [pd.concat([new, new])]):
        model = trained.copy()
        first_scores = model.learn(batches[0])
        for batch in batches[1:]:
            model.learn(batch)
        assert model.ensembles[0].rows_learned == pytest.approx(len(new), abs=10)
        assert len(first_scores) == len(batches[0])
        np.testing.assert_allclose(model.predict(past), once.predict(past), rtol=0.05)
    assert "only scored" in caplog.text
    np.testing.assert_array_equal(trained.copy().learn(past), trained.predict(past))


def test_the_same_rows_with_other_labels_are_learned(rows):
    model = train(rows)
    model.learn(rows.assign(click=np.random.default_rng(0).permutation(rows.click)))
    assert model.ensembles[0].rows_learned == len(rows)
