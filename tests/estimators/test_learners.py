from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import sparse
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import OneHotEncoder

import ctr
from ctr import FFMClassifier, FMClassifier, FTRLClassifier, ProbitClassifier

every_learner = pytest.mark.parametrize(
    "kind", [FTRLClassifier, FMClassifier, FFMClassifier, ProbitClassifier]
)


def unscaled(rows=2000, seed=0):
    """A year, an income, a tiny rate and a flag; the labels; and the true probabilities."""
    random = np.random.default_rng(seed)
    year, income = random.normal(2020, 3, rows), random.lognormal(10, 0.5, rows)
    rate, flag = random.normal(0, 1e-4, rows), random.random(rows) < 0.2
    truth = expit((year - 2020) / 3 + income / 2e4 + rate * 1e4 + flag - 2)
    return np.c_[year, income, rate, flag], random.random(rows) < truth, truth


def paired_ids(rows=6000):
    """Three id columns, of which the first two matter only together."""
    random = np.random.default_rng(0)
    ids, (users, ads) = random.integers(20, size=(rows, 3)), random.normal(size=(2, 20, 2))
    truth = expit(2 * (users[ids[:, 0]] * ads[ids[:, 1]]).sum(1))
    return ids, random.random(rows) < truth, truth


@every_learner
def test_defaults_come_near_the_truth_on_unscaled_rows_sorted_by_label(kind):
    (X, y, _), (new_X, new_y, truth) = unscaled(), unscaled(seed=1)
    fitted = kind().fit(X[y.argsort()], np.sort(y))
    assert log_loss(new_y, fitted.predict_proba(new_X)) < 1.03 * log_loss(new_y, truth)


@pytest.mark.parametrize("kind", [FMClassifier, FFMClassifier])
def test_factors_find_pairs_in_one_hots(kind):
    ids, y, truth = paired_ids()
    X = OneHotEncoder().fit_transform(ids)
    found = kind().fit(X[:5000], y[:5000]).predict_proba(X[5000:])
    assert log_loss(y[5000:], found) < 1.1 * log_loss(y[5000:], truth[5000:])


def test_fields_of_a_one_hot_matrix_are_its_original_columns():
    ids, y, _ = paired_ids(1000)
    X = OneHotEncoder().fit_transform(ids)
    found, named, wrong = (
        FFMClassifier(fields=fields, epochs=1).fit(X, y).decision_function(X)
        for fields in (None, np.repeat(["a", "b", "c"], 20), np.arange(60) % 3)
    )
    np.testing.assert_array_equal(found, named)
    assert (found != wrong).any()


@every_learner
def test_frames_with_ids_or_text_are_the_pipelines_one_member(kind, log):
    ids, y, _ = paired_ids(500)
    member = kind.__name__.removesuffix("Classifier").lower()
    for X, labels in ((pd.DataFrame(ids).add_prefix("c"), y), (log[0][:500], log[1][:500])):
        model = ctr.train(X.assign(click=labels), {"members": [member], f"{member}.epochs": 1}, label="click")
        np.testing.assert_array_equal(kind(epochs=1).fit(X, labels).predict_proba(X)[:, 1], model.predict(X))


@every_learner
def test_every_spelling_of_a_matrix_gives_the_same_model(kind):
    X, y, _ = unscaled(300)
    half = sparse.csr_array(X / 2)
    doubled = sparse.csr_array((half.data.repeat(2), half.indices.repeat(2), 2 * half.indptr), X.shape)
    expected = kind().fit(X, y).decision_function(X)
    for spelt in (sparse.csc_matrix(X), sparse.coo_array(X), doubled, pd.DataFrame(X)):
        np.testing.assert_array_equal(kind().fit(spelt, y).decision_function(spelt), expected)
    assert doubled.nnz == 2 * half.nnz


@every_learner
@settings(max_examples=5)
@given(cuts=st.sets(st.integers(2, 199), max_size=6))
def test_later_pieces_of_any_size_give_the_same_model(kind, cuts):
    X, y, _ = unscaled(300)
    weight = np.arange(300) % 3
    pieces = kind().partial_fit(X[200:], y[200:])
    whole = deepcopy(pieces).partial_fit(X[:200], y[:200], sample_weight=weight[:200])
    for rows in np.split(np.arange(200), sorted({1, *cuts})):
        pieces.partial_fit(X[rows], y[rows], sample_weight=weight[rows])
    np.testing.assert_array_equal(pieces.decision_function(X), whole.decision_function(X))


@every_learner
def test_a_stream_may_start_with_one_class(kind):
    X, y = np.eye(2)[np.arange(2000) % 2], np.arange(2000) % 2
    with pytest.raises(ValueError, match="classes="):
        kind().partial_fit(X[:1], y[:1])
    assert kind().partial_fit(X[:1], y[:1], classes=[0, 1]).partial_fit(X, y).score(X, y) == 1


@every_learner
@settings(max_examples=15)
@given(X=arrays(float, (24, 3), elements=st.floats() | st.sampled_from([0, 1, 3e38])))
def test_any_numbers_give_probabilities(kind, X):
    fitted = kind().fit(X[:20], np.arange(20) % 2).partial_fit(X[::-1, ::-1], np.arange(24) % 2)
    assert (np.abs(fitted.predict_proba(X) - 0.5) < 0.5).all()


@every_learner
def test_outliers_and_gaps_barely_move_other_rows(kind):
    X, y, _ = unscaled()
    dirty = X.copy()
    dirty[:4, 0] = 1e30, np.inf, np.nan, 31835
    moved = kind().fit(dirty, y).predict_proba(X) - kind().fit(X, y).predict_proba(X)
    assert np.abs(moved).mean() < 0.02


@every_learner
def test_weights_set_the_rate_whatever_their_scale(kind):
    X, y = np.ones((2000, 1)), np.arange(2000) % 2
    weight = np.where(y, 1, 9)
    found = kind().fit(X, y, weight).predict_proba(X[:1])
    np.testing.assert_allclose(found, [[0.9, 0.1]], atol=0.02)
    np.testing.assert_allclose(kind().fit(X, y, 1024 * weight).predict_proba(X[:1]), found)


def test_coefficients_are_logistic_regressions_in_the_columns_units():
    X, y, _ = unscaled()
    fitted, peer = FTRLClassifier(alpha=0.2, epochs=20).fit(X, y), LogisticRegression(C=1e6)
    peer.fit((X - X.mean(0)) / X.std(0), y)
    np.testing.assert_allclose(fitted.coef_, peer.coef_ / X.std(0), rtol=0.1)
    usual = X[X[:, 1] < 6e4]
    np.testing.assert_allclose(
        usual @ fitted.coef_[0] + fitted.intercept_, fitted.decision_function(usual), atol=1e-3
    )


def test_l1_zeroes_a_useless_column_and_given_settings_stay():
    X, y, _ = unscaled()
    fitted = FTRLClassifier(alpha=0.05, l1=80, epochs=1).fit(np.c_[X[:, 0], np.arange(2000) % 2], y)
    assert fitted.coef_[0, 0] > 0 == fitted.coef_[0, 1]
    assert (fitted.settings_.alpha, fitted.settings_.epochs) == (0.05, 1)


def test_without_rescaling_the_first_step_is_the_papers():
    ftrl = FTRLClassifier(alpha=0.5, beta=1, l1=0, l2=0, rescale=False).partial_fit(
        [[40.0]], [1], classes=[0, 1]
    )
    gradient = (0.75 - 1) * 40  # half a row of each class makes the starting rate 1.5 / 2
    assert ftrl.coef_[0, 0] == pytest.approx(-0.5 * gradient / (1 + abs(gradient)))


def test_probit_doubts_rare_ids_more():
    X = pd.DataFrame({"ad": ["old"] * 2000 + ["new"] * 4})
    old, new = ProbitClassifier(variance=1).fit(X, np.arange(2004) % 2).uncertainty(X.iloc[[0, -1]])
    assert 0 < old < new < 0.5


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (FTRLClassifier(alpha=-1), "alpha must be"),
        (FTRLClassifier(rescale="yes"), "rescale"),
        (FMClassifier(factors=2.5), "whole number"),
        (FFMClassifier(fields=[0, 1]), "each of 100,000 columns"),
        (FFMClassifier(fields=np.arange(100_000)), "MB, and `memory_limit`"),
        (FMClassifier(factors=1000, memory_limit="100MB"), "MB, and `memory_limit`"),
    ],
)
def test_bad_settings_are_refused(estimator, message):
    with pytest.raises(ctr.SettingError, match=message):
        estimator.fit(sparse.eye_array(4, 100_000), [0, 1, 0, 1])


def test_a_handful_of_clicks_is_too_few_to_tune_on():
    X = np.random.default_rng(0).normal(size=(400, 5))
    assert ctr.FTRLClassifier().fit(X, np.arange(400) < 7).settings_.epochs == 1
