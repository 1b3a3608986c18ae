import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression

from ctr.errors import DataError, SettingError
from ctr.evaluation import apply_recalibration, fit_recalibration
from ctr.evaluation.metrics import auc, calibration, log_loss

METHODS = ["platt", "isotonic"]


def bent(seed, rows=40_000):
    """Labels, scores that are wrong in a way that no line corrects, and the truth."""
    rng = np.random.default_rng(seed)
    true = rng.normal(-3, 1.3, rows)
    return rng.random(rows) < expit(true), expit(np.where(true > -2.5, 4 * true + 7.5, true)), expit(true)


def test_platt_is_logistic_regression_on_logits(log):
    peer = LogisticRegression(C=1e9, tol=1e-8).fit(logit(log[["stale"]].to_numpy()), log.click, log.weight)
    knots = fit_recalibration(log.click, log.stale, weight=log.weight)
    probe = np.linspace(-6, 2, 9)
    # Platt's softened labels account for the tolerance.
    np.testing.assert_allclose(np.interp(probe, *knots), peer.decision_function(probe[:, None]), atol=0.01)


def test_isotonic_follows_a_bend_on_fresh_rows():
    (label, score, _), (fresh_label, fresh, truth) = bent(0), bent(1)
    platt, isotonic = (apply_recalibration(fresh, fit_recalibration(label, score, m)) for m in METHODS)
    steps = IsotonicRegression(out_of_bounds="clip").fit(score, label).predict(fresh)
    assert log_loss(fresh_label, isotonic) < min(log_loss(fresh_label, steps), log_loss(fresh_label, platt))
    assert log_loss(fresh_label, isotonic) < 1.003 * log_loss(fresh_label, truth)
    assert auc(fresh_label, isotonic) == pytest.approx(auc(fresh_label, fresh), abs=1e-9)


@pytest.mark.parametrize("method", METHODS)
def test_weights_undo_down_sampling(method):
    label, score, _ = bent(0)
    kept = label | (np.arange(len(label)) % 5 == 0)
    knots = fit_recalibration(label[kept], score[kept], method, weight=np.where(label, 1, 5)[kept])
    assert calibration(label, apply_recalibration(score, knots)) == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize("method", METHODS)
@given(*[st.lists(st.sampled_from([0, 0.5, 1]) | st.floats(0, 1), min_size=10, max_size=60)] * 2)
def test_knots_are_finite_and_strictly_increasing(method, positives, negatives):
    x, y = fit_recalibration([1] * len(positives) + [0] * len(negatives), positives + negatives, method)
    assert x.dtype == y.dtype == np.float64
    assert (x[0], x[-1]) == (-40, 40)
    assert np.isfinite(y).all()
    assert (np.diff(x) > 0).all()
    assert (np.diff(y) > 0).all()


@pytest.mark.parametrize("method", METHODS)
def test_separated_classes_promise_no_certainty(method):
    score = np.linspace(0.1, 0.9, 100)
    corrected = apply_recalibration(score, fit_recalibration(score > 0.5, score, method))
    assert 1e-5 < corrected.min() < corrected.max() < 1 - 1e-5


def test_mistakes():
    with pytest.raises(DataError, match="3 positives in 103 rows"):
        fit_recalibration([1] * 3 + [0] * 100, [0.1] * 103)
    with pytest.raises(SettingError, match="did you mean 'platt'"):
        fit_recalibration([0, 1], [0.1, 0.2], "plat")
