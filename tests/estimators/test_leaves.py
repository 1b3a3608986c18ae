from functools import partial

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.datasets import load_iris, make_classification
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.pipeline import make_pipeline

import ctr
from ctr import LeafEncoder

QUIET = {"verbosity": -1, "n_jobs": 1}


@pytest.fixture(scope="module")
def numbers():
    X, y = make_classification(400, 6, random_state=0)
    return pd.DataFrame(X).add_prefix("x "), y


@pytest.fixture(scope="module")
def cities():
    """Categories whose order is neither alphabetical nor their values."""
    random = np.random.default_rng(0)
    city, size = random.choice(["Rome", "Oslo", "Lima", "Bern"], 800), random.choice([30, 10, 20], 800)
    X = pd.DataFrame(
        {"x": random.normal(size=800), "home city": pd.Categorical(city, ["Rome", "Bern", "Oslo", "Lima"])}
    )
    return X.assign(size=pd.Categorical(size)), (city == "Oslo") ^ (size == 20)


def test_has_a_named_column_for_every_leaf_reached_or_not(numbers):
    X, y = numbers
    encoder = LeafEncoder(trees=4, leaves=3).fit(X, y)
    one_hot, names = encoder.transform(X[:1]), encoder.get_feature_names_out()
    assert one_hot.shape == (1, len(names)) == (1, 12)
    assert names[one_hot.indices].tolist() == [f"tree{t}_leaf{n}" for t, n in enumerate(encoder.apply(X)[0])]
    assert (clone(encoder).fit_transform(X, y) != encoder.transform(X)).nnz == 0


@pytest.mark.parametrize("kind", ["gbdt", "forest", "adaboost"])
def test_every_kind_classifies_alone(kind):
    X, y = load_iris(return_X_y=True)
    for labels in (np.array(["a", "b", "c"])[y], y == 1):
        encoder = LeafEncoder(kind=kind, column_sample=1, l1=0, l2=1, n_jobs=1).fit(X[::2], labels[::2])
        assert (encoder.predict(X[1::2]) == labels[1::2]).mean() > 0.85


def test_grows_the_textbooks_boosting_tree():
    X, y = np.arange(1, 11)[:, None], [5.56, 5.70, 5.91, 6.40, 6.80, 7.05, 8.90, 8.70, 9.00, 9.05]
    for trees, error in ((1, 1.93), (2, 0.80), (6, 0.17)):
        encoder = LeafEncoder(trees=trees, leaves=2, learning_rate=1, l2=0).fit(X, y)
        assert ((encoder.predict(X) - y) ** 2).sum() == pytest.approx(error, abs=0.005)
        assert not hasattr(encoder, "predict_proba")


@pytest.mark.parametrize("objective", [None, "gbrank"])
def test_ranks_within_groups(objective):
    """Across groups a higher x goes with a higher grade; within each, with a lower one."""
    level, better, groups = np.tile(np.arange(200) % 4, 2), np.repeat([0, 1], 200), np.tile(np.arange(200), 2)
    X, grades = (2 * level - better)[:, None], 2 * level + better
    scores = LeafEncoder(objective=objective).fit(X, grades, groups=groups).predict(X)
    assert ctr.ndcg(grades, scores, groups) == pytest.approx(1)


def test_learns_amounts_from_text(cities):
    X = cities[0].astype({"home city": str})
    dwell = np.where(X["home city"] == "Lima", 90.5, 10) + X["x"]
    assert r2_score(dwell, LeafEncoder(column_sample=1).fit(X, dwell).predict(X)) > 0.95


def test_a_rows_own_label_does_not_reach_its_leaves_through_its_id():
    random = np.random.default_rng(0)
    X = pd.DataFrame({"user": [f"u{n}" for n in random.integers(1000, size=3000)]})
    y = random.random(3000) < 0.3
    leaves = LeafEncoder(trees=5, column_sample=1).fit_transform(X, y)
    assert roc_auc_score(y, ctr.FTRLClassifier().fit(leaves, y).decision_function(leaves)) < 0.62


def test_integer_ids_are_categories():
    random = np.random.default_rng(0)
    X = pd.DataFrame({"ad": random.integers(100, 300, 3000)})
    y = random.random(3000) < np.where(X["ad"] % 2, 0.8, 0.2)
    stump = LeafEncoder(trees=1, leaves=2, column_sample=1).fit(X[:2000], y[:2000])
    assert roc_auc_score(y[2000:], stump.predict_proba(X[2000:])[:, 1]) > 0.7


def test_leaves_of_a_raw_log_feed_a_learner(log):
    X, y = log
    scores = []
    for seed in range(4):  # one seed's AUC is anywhere from 0.54 to 0.61
        pipeline = make_pipeline(LeafEncoder(n_jobs=1, random_state=seed), ctr.FTRLClassifier())
        scores.append(roc_auc_score(y[2000:], pipeline.fit(X[:2000], y[:2000]).decision_function(X[2000:])))
    assert np.mean(scores) > 0.56


@pytest.mark.parametrize(
    "ensemble",
    [
        RandomForestClassifier(5, random_state=0),
        HistGradientBoostingClassifier(max_iter=5),
        lightgbm.LGBMClassifier(n_estimators=5, **QUIET),
    ],
)
def test_a_fitted_ensemble_survives_clone_and_an_unfitted_one_is_fitted(ensemble, numbers):
    X, y = numbers
    fitted, shuffled = clone(ensemble).fit(X, y), X[X.columns[::-1]]
    encoders = [
        clone(LeafEncoder(fitted)).fit(shuffled[:20], 1 - y[:20]),
        clone(LeafEncoder(FrozenEstimator(fitted))).fit(X),
        LeafEncoder(ensemble).fit(X, y),
    ]
    for encoder in encoders:
        np.testing.assert_allclose(encoder.predict_proba(shuffled), fitted.predict_proba(X), atol=1e-12)


def test_lightgbms_pandas_categories_reach_its_own_leaves(cities):
    X, y = cities
    fitted = lightgbm.LGBMClassifier(n_estimators=5, **QUIET).fit(X, y)
    new = X[:100].assign(**{"home city": ["Oslo", "Kyiv", None, "Rome"] * 25})
    recoded = new.astype({"home city": "category"})
    for ensemble in (fitted, lightgbm.Booster(model_str=fitted.booster_.model_to_string())):
        encoder = clone(LeafEncoder(ensemble)).fit(X)
        for rows in (new, recoded, new.astype({"size": int}), pl.from_pandas(new.astype({"size": int}))):
            np.testing.assert_array_equal(encoder.apply(rows), fitted.predict(recoded, pred_leaf=True))
    with pytest.raises(ctr.DataError, match="2 columns of pandas categories"):
        LeafEncoder(fitted).fit(X.astype({"size": int}))


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        (LeafEncoder(kind="gbm"), "kind cannot be"),
        (LeafEncoder(objective="logit"), "did you mean 'logistic'"),
        (LeafEncoder(objective="gbrank"), "needs groups"),
        (LeafEncoder(trees=0), "trees must be"),
        (LeafEncoder(RandomForestClassifier(), trees=5), "does not apply"),
        (LeafEncoder("forest"), "cannot be flattened"),
    ],
)
def test_bad_settings_are_refused(encoder, message, numbers):
    with pytest.raises(ValueError, match=message):
        encoder.fit(*numbers)


@pytest.mark.parametrize(
    "settings",
    [{"objective": name} for name in ("poisson", "gamma", "tweedie", "cross_entropy", "cross_entropy_lambda")]
    + [{"reg_sqrt": True}, {"loss": "poisson"}, {"loss": "gamma"}],
    ids=str,
)
def test_an_amount_is_the_librarys_own_prediction(settings):
    from lightgbm import LGBMRegressor
    from sklearn.ensemble import HistGradientBoostingRegressor

    X = np.random.default_rng(0).random((200, 2))
    regressor = HistGradientBoostingRegressor if "loss" in settings else partial(LGBMRegressor, verbose=-1)
    fitted = regressor(**settings).fit(X, 0.1 + 0.8 * X[:, 0])
    np.testing.assert_allclose(LeafEncoder(fitted).fit(X).predict(X), fitted.predict(X), rtol=1e-9)
