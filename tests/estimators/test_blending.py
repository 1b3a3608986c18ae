import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss

from ctr import Blender, DataError


@pytest.fixture(scope="module")
def halves():
    """Two models that each know half of the truth, and one that has it backwards."""
    random = np.random.default_rng(0)
    first, second = random.normal(size=(2, 20_000))
    truth = expit(first + second - 2)
    X = pd.DataFrame(expit(np.c_[first, second, -first - second] - 2), columns=["a", "b", "backwards"])
    return X, random.random(len(X)) < truth, truth


def test_finds_the_true_blend(halves):
    X, y, truth = halves
    blender = Blender().fit(X, y)
    np.testing.assert_allclose(blender.weights_, [1, 1, 0], atol=0.1)
    assert log_loss(y, blender.predict_proba(X[X.columns[::-1]])) < 1.01 * log_loss(y, truth)


def test_follows_a_stream(halves):
    X, y, _ = halves
    blender = Blender().fit(X[:100], y[:100])
    before = log_loss(y, blender.predict_proba(X))
    assert log_loss(y, blender.partial_fit(X, y).predict_proba(X)) < 0.97 * before


def test_certain_members_give_probabilities_short_of_certain():
    X = np.array([[0, 1], [1, 1], [0, 0], [1, 0]])
    assert (np.abs(Blender().fit(X, [0, 1, 0, 1]).predict_proba(X) - 0.5) < 0.5).all()


@pytest.mark.parametrize("value", [np.nan, -0.1, 2])
def test_refuses_what_is_no_probability(value):
    with pytest.raises(DataError, match="row 2, column 1"):
        Blender().fit([[0.5], [value]], [0, 1])
