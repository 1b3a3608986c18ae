"""What training works out about ids from no labels: frequencies and co-occurrence. The logs are synthetic."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit

import ctr
from ctr.dataset.rows import KEY, NUMBER, Rows
from ctr.errors import DataError, SettingError
from ctr.evaluation.metrics import log_loss
from ctr.training.data.co_occurrence import spectral_tables
from ctr.training.data.frequencies import count_frequencies
from tests.training.planned import train_under

TREES = {"members": ["gbdt"], "search": False}
QUICK = {"effort": "quick", "columns.group": ""}


def rows_of(*columns):
    keys = np.column_stack(columns).astype(KEY)
    return Rows(keys, np.empty((len(keys), 0), NUMBER))


def loss(model, rows):
    return log_loss(rows.click, model.predict(rows))


@given(st.lists(st.lists(st.integers(1, 30), min_size=1), min_size=1))
def test_frequencies_are_exact_however_the_rows_are_cut(chunks):
    (table,) = count_frequencies(map(rows_of, chunks), 1, most_ids=30)
    counts = Counter(key for chunk in chunks for key in chunk)
    assert table.of(rows_of(range(1, 33)))[:, 0].tolist() == [max(counts[key], 1) for key in range(1, 33)]


def test_only_the_commonest_ids_keep_their_frequencies_when_room_is_short():
    chunks = [np.append(np.repeat(np.arange(50) + 100 * chunk, 2), [7777] * 5) for chunk in range(40)]
    (table,) = count_frequencies(map(rows_of, chunks), 1, most_ids=10)
    assert len(table.keys) == 10
    assert table.of(rows_of([7777])).item() == 200


@pytest.fixture(scope="module")
def devices():
    """Busy devices click less. The training rows are few, so only the test rows show which are busy."""
    random = np.random.default_rng(0)
    visits = np.where(random.random(9000) < 0.1, 9, 1)
    device = random.permutation(np.repeat(np.arange(len(visits)), visits))
    click = random.random(len(device)) < np.where(visits[device] > 1, 0.05, 0.5)
    rows = pd.DataFrame(
        {"device": [f"d{each}" for each in device], "x": random.random(len(device)), "click": click}
    )
    return rows[:2500], rows[2500:]


SPEC = TREES | {"columns.categorical": ["device"], "columns.group": ""}


def test_unlabelled_rows_show_which_ids_are_common(devices, tmp_path):
    train, test = devices
    counted = ctr.train(train, SPEC, label="click", unlabelled=test.drop(columns="click"))
    assert loss(counted, test) < 0.92 * loss(ctr.train(train, SPEC, label="click"), test)
    ctr.save(counted, tmp_path / "model.ctr")
    np.testing.assert_array_equal(ctr.load(tmp_path / "model.ctr").predict(test), counted.predict(test))
    # The validation rows are counted as the test rows are, so they foretell the test loss.
    assert counted.summary.scores[-1].log_loss == pytest.approx(loss(counted, test), rel=0.1)


def test_no_label_of_the_unlabelled_rows_is_read(devices):
    train, test = devices
    variants = (test.drop(columns="click"), test, test.assign(click="not a label"))
    first, *others = (
        ctr.train(train, SPEC, label="click", unlabelled=each).predict(test) for each in variants
    )
    for scores in others:
        np.testing.assert_array_equal(scores, first)


def test_sampling_negatives_does_not_put_labels_into_the_frequencies(devices):
    train, test = devices
    models = (
        ctr.train(train, SPEC | {"negative_rate": rate}, label="click", unlabelled=test) for rate in (1, 0.3)
    )
    whole, sampled = (model.ensembles[0].encoder.blocks["id_tables"].tables[0] for model in models)
    np.testing.assert_array_equal(whole.values, sampled.values)


def test_folds_and_the_classifier_count_unlabelled_rows_too(devices):
    train, test = devices
    target = 1.03 * loss(ctr.train(train, SPEC, label="click", unlabelled=test), test)
    assert loss(ctr.train_folds(train, SPEC, label="click", folds=3, unlabelled=test).model, test) < target
    X, new = train.drop(columns="click"), test.drop(columns="click")
    classifier = ctr.CTRClassifier(SPEC).fit(X, train.click, unlabelled=new)
    assert log_loss(test.click, classifier.predict_proba(new)[:, 1]) < target


def test_unlabelled_rows_that_could_have_no_effect_are_refused(devices):
    train, test = devices
    with pytest.raises(SettingError, match="needs trees"):
        ctr.train(train, {"members": ["ftrl"]}, label="click", unlabelled=test)
    with pytest.raises(SettingError, match="no such column"):
        ctr.train(train[["x", "click"]], label="click", unlabelled=test)
    with pytest.raises(DataError, match="no rows to count"):
        ctr.train(train, SPEC, label="click", unlabelled=test[:0])


def test_copies_of_clicks_are_not_counted_as_busy_ids(devices):
    train, test = devices
    with pytest.raises(DataError, match="would give its label away"):
        ctr.train(pd.concat([train, train[train.click]]), SPEC, label="click", unlabelled=test)


def test_a_file_that_is_given_to_validate_and_to_count_is_counted_once(devices, tmp_path):
    train, test = devices
    test.to_csv(path := tmp_path / "test.csv", index=False)
    models = (ctr.train(train, SPEC, label="click", valid=valid, unlabelled=path) for valid in (None, path))
    once, also = (model.ensembles[0].encoder.blocks["id_tables"].tables[0] for model in models)
    np.testing.assert_array_equal(once.values, also.values)


def ratings(rows, seed):
    """A user mostly meets, and mostly likes, the films of their own taste."""
    random = np.random.default_rng(seed)
    user = random.integers(1000, size=rows)
    taste = np.where(random.random(rows) < 0.6, user % 4, random.integers(4, size=rows))
    film = 4 * random.integers(100, size=rows) + taste
    click = random.random(rows) < expit(np.where(user % 4 == film % 4, 1, -1.5))
    return pd.DataFrame(
        {"user": [f"u{each}" for each in user], "film": [f"f{each}" for each in film], "click": click}
    )


def test_the_embedding_is_that_of_a_dense_decomposition():
    meetings = ratings(8000, 0)[["user", "film"]].map(lambda text: 1 + int(text[1:]))
    counts = pd.crosstab(meetings.user, meetings.film).to_numpy()
    scales = [(counts.sum(axis=axis) + 10) ** -0.5 for axis in (1, 0)]
    exact = np.linalg.svd(counts * np.outer(*scales))[0][:, 1:4] * scales[0][:, None]
    users, _ = spectral_tables(meetings.to_numpy(KEY), [0, 1], factors=16)
    ours = users.values[:-1, :3]
    unexplained = exact - ours @ np.linalg.lstsq(ours, exact, rcond=None)[0]
    assert np.square(unexplained).sum() < 0.01 * np.square(exact).sum()
    assert not users.of(rows_of([10**6], [1])).any()


def test_a_dense_log_learns_from_who_meets_whom():
    train, test = ratings(15_000, 0), ratings(10_000, 1)
    described, plain = (
        train_under(train, QUICK | given, least_rows_for_dense_members=1000)
        for given in ({}, {"features.co_occurrence": []})
    )
    assert described.settings.features.co_occurrence == ("user", "film")
    assert loss(described, test) < 0.96 * loss(plain, test)
    parts = described.explain(test[:50])
    np.testing.assert_allclose(parts.iloc[:, 1:].sum(axis=1), logit(parts.probability), atol=1e-4)


def test_co_occurrence_is_not_chosen_where_it_could_carry_labels():
    train = ratings(15_000, 0)
    timed = train.assign(time=pd.date_range("2024-01-01", periods=len(train), freq="min"))
    for rows, given_settings in ((timed, {}), (train, {"negative_rate": 0.9})):
        model = train_under(rows, QUICK | given_settings, least_rows_for_dense_members=1000)
        assert model.summary.plan.added_members
        assert not model.settings.features.co_occurrence


@pytest.mark.parametrize("names", [["user"], ["user", "user"], ["user", "flim"]])
def test_co_occurrence_needs_two_columns_of_ids(names):
    with pytest.raises(SettingError, match="co_occurrence"):
        ctr.train(ratings(500, 0), TREES | {"features.co_occurrence": names}, label="click")
