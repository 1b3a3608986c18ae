"""The source library is the oracle: the same leaves, scores and probabilities, on awkward values."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn import ensemble
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier

from ctr.errors import SettingError
from ctr.members.trees import Forest, flatten
from ctr.members.trees.traversal import CATEGORICAL, ZERO

SEEDS = st.integers(0, 2**31 - 1)
DTYPES = st.sampled_from([np.float32, np.float64])
CODES = 2  # the column that may be taken as categories


def table(random, classes, missing):
    """Return rows and their labels, which are amounts if `classes` is 0.

    The columns are a number, a number that is often 0, codes, and a number whose absence matters.
    """
    X = random.normal(size=(300, 4))
    X[:, 1] *= random.random(300) < 0.5
    X[:, CODES] = random.integers(0, 40, 300)
    absent = random.random(300) < 0.2
    y = X[:, 0] + np.sign(X[:, 1]) + random.normal(size=40)[X[:, CODES].astype(int)] + 2 * absent
    if missing:
        X[absent, 3] = np.nan
        X[random.random(X.shape) < 0.05] = np.nan
    return X, np.digitize(y, np.quantile(y, np.arange(1, classes) / classes)) if classes else y


def probes(random, X, thresholds, dtype, extremes):
    """Return training rows with some cells replaced by thresholds, their nearest floats, and extremes."""
    edges = np.array([*thresholds[np.abs(thresholds) < 1e30], 0, ZERO, -ZERO])
    single = edges.astype(np.float32)
    around = [single, np.nextafter(single, np.float32(np.inf)), np.nextafter(single, np.float32(-np.inf))]
    ties = [(single.astype(float) + side) / 2 for side in around[1:]]
    near = [np.nextafter(values, way) for values in (edges, *ties) for way in (-np.inf, np.inf)]
    rows = X[random.integers(0, len(X), 1500)]
    odd = [0.0, -0.0, ZERO, -ZERO, 1e-36, -1e-36, -0.5, -1, 3.5, 40, 1e10, *extremes]
    for pool, share in ((np.concatenate([edges, *around, *ties, *near]), 0.5), (odd, 0.2)):
        rows = np.where(random.random(rows.shape) < share, random.choice(pool, rows.shape), rows)
    with np.errstate(over="ignore"):
        return rows.astype(dtype)


def restored(fitted):
    return Forest.from_state(flatten(fitted).state())


def walked(forest, rows):
    """Return the leaves found in batches too small for `LeafMasks`, so that the trees are walked."""
    return np.concatenate([forest.leaves(batch) for batch in rows.reshape(-1, 5, rows.shape[1])])


@pytest.mark.parametrize(
    ("classes", "options"),
    [
        (2, {}),
        (2, {"zero_as_missing": True}),
        (2, {"use_missing": False}),
        (2, {"extra_trees": True, "sigmoid": 0.7}),
        (2, {"boosting": "rf", "bagging_fraction": 0.6, "bagging_freq": 1}),
        (2, {"boosting": "dart"}),
        (2, {"objective": "cross_entropy"}),
        (3, {}),
        (3, {"objective": "multiclassova"}),
        (3, {"boosting": "rf", "feature_fraction": 0.6}),
        (0, {}),
    ],
    ids=str,
)
@settings(max_examples=12)
@given(SEEDS, DTYPES, st.sampled_from([2, 7, 32, 33]), st.booleans(), st.booleans())
def test_lightgbm(classes, options, seed, dtype, leaves, missing, categorical):
    random = np.random.default_rng(seed)
    X, y = table(random, classes, missing)
    task = {0: {}, 2: {"objective": "binary"}, 3: {"objective": "multiclass", "num_class": 3}}[classes]
    small = {
        "min_data_in_leaf": 2,
        "min_data_per_group": 2,
        "cat_smooth": 1,
        "num_threads": 1,
        "verbosity": -1,
    }
    dataset = lightgbm.Dataset(X, y, categorical_feature=[CODES] if categorical else [])
    booster = lightgbm.train(task | small | options | {"num_leaves": leaves}, dataset, 4)
    forest = restored(booster)
    rows = probes(random, X, forest.threshold, dtype, [np.nan, np.inf, -np.inf, 1e305])

    expected = booster.predict(rows, pred_leaf=True, num_threads=1)
    np.testing.assert_array_equal(forest.leaves(rows), expected)
    np.testing.assert_array_equal(walked(forest, rows), expected)
    if classes:
        np.testing.assert_allclose(forest.probabilities(rows), booster.predict(rows, num_threads=1), 1e-12)
    if options.get("boosting") != "rf" and "sigmoid" not in options:  # their raw scores are not logits
        np.testing.assert_array_equal(
            forest.score(rows), booster.predict(rows, raw_score=True, num_threads=1)
        )


SMALL = {"n_estimators": 4, "max_leaf_nodes": 12}
HISTOGRAM = {"max_iter": 4, "min_samples_leaf": 3}
DEEPER = DecisionTreeClassifier(max_depth=3)
MISSING = [np.nan]
ANYTHING = [np.nan, np.inf, -np.inf]


@pytest.mark.parametrize(
    ("kind", "options", "extremes"),
    [
        (ensemble.RandomForestClassifier, SMALL, MISSING),
        (ensemble.RandomForestClassifier, {"n_estimators": 3, "class_weight": {0: 3}}, MISSING),
        (ensemble.RandomForestRegressor, SMALL, MISSING),
        (ensemble.ExtraTreesClassifier, SMALL, MISSING),
        (ensemble.ExtraTreesRegressor, {"n_estimators": 3}, MISSING),
        (ensemble.GradientBoostingClassifier, SMALL, []),
        (ensemble.GradientBoostingClassifier, SMALL | {"loss": "exponential"}, []),
        (ensemble.GradientBoostingRegressor, SMALL | {"init": "zero"}, []),
        (ensemble.GradientBoostingRegressor, SMALL | {"loss": "huber"}, []),
        (ensemble.HistGradientBoostingClassifier, HISTOGRAM, ANYTHING),
        (ensemble.HistGradientBoostingClassifier, HISTOGRAM | {"categorical_features": [CODES]}, MISSING),
        (ensemble.HistGradientBoostingRegressor, HISTOGRAM, ANYTHING),
        (ensemble.AdaBoostClassifier, {"n_estimators": 5}, []),
        (ensemble.AdaBoostClassifier, {"n_estimators": 5, "estimator": DEEPER, "learning_rate": 0.5}, []),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
@settings(max_examples=10)
@given(SEEDS, DTYPES, st.sampled_from([2, 3]), st.booleans())
def test_scikit_learn(kind, options, extremes, seed, dtype, classes, missing):
    random = np.random.default_rng(seed)
    if "Regressor" in kind.__name__:
        classes = 0
    elif "loss" in options:  # the exponential loss is only for two classes
        classes = 2
    X, y = table(random, classes, missing and extremes)
    X[:, CODES] = 1.5 * X[:, CODES] - 3  # categories need not be whole or positive here
    fitted = kind(**options, random_state=seed).fit(X, y)
    forest = restored(fitted)
    rows = probes(random, X, forest.threshold, dtype, extremes)

    leaves = forest.leaves(rows)
    np.testing.assert_array_equal(walked(forest, rows), leaves)
    if hasattr(fitted, "estimators_"):
        trees = np.asarray(fitted.estimators_, object).ravel()
        nodes = np.column_stack([tree.apply(rows) for tree in trees])
        np.testing.assert_array_equal(forest.node_ids[forest.leaf_offsets[:-1] + leaves], nodes)
    if not classes:
        np.testing.assert_allclose(forest.score(rows), fitted.predict(rows), atol=1e-12)
        return
    expected = fitted.predict_proba(rows)[:, 1 if classes == 2 else slice(None)]
    np.testing.assert_allclose(forest.probabilities(rows), expected, atol=1e-12)
    logits = forest.score(rows)
    assert np.isfinite(logits).all()
    np.testing.assert_allclose(expit(logits) if classes == 2 else softmax(logits, 1), expected, atol=1e-5)


def test_lightgbm_estimator_keeps_its_best_iteration_and_categories():
    X, y = table(np.random.default_rng(0), 2, True)
    fitted = lightgbm.LGBMClassifier(
        learning_rate=0.5, min_data_per_group=2, cat_smooth=1, n_jobs=1, verbose=-1
    )
    fitted.fit(X, y, categorical_feature=[CODES])
    fitted.booster_.best_iteration = 7
    forest = flatten(fitted)
    assert len(forest) == 7
    assert (forest.rule & CATEGORICAL).any()
    np.testing.assert_allclose(forest.probabilities(X), fitted.predict_proba(X)[:, 1])


def test_adaboost_that_stopped_at_a_perfect_tree():
    X, y = [[0.0], [1.0], [2.0], [3.0]], ["no", "no", "yes", "yes"]
    fitted = ensemble.AdaBoostClassifier().fit(X, y)
    np.testing.assert_allclose(flatten(fitted).probabilities(X), fitted.predict_proba(X)[:, 1])


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lightgbm.LGBMRegressor(n_estimators=2, linear_tree=True, n_jobs=1, verbose=-1), "linear_tree"),
        (LogisticRegression(), "LogisticRegression cannot"),
        (ensemble.AdaBoostRegressor(n_estimators=2), "AdaBoostRegressor cannot"),
        (ensemble.AdaBoostClassifier(LogisticRegression(), n_estimators=2), "no trees"),
        (ensemble.GradientBoostingClassifier(init=LogisticRegression(), n_estimators=2), "init"),
    ],
)
def test_refuses_what_it_cannot_reproduce(model, words):
    with pytest.raises(SettingError, match=words):
        flatten(model.fit(*table(np.random.default_rng(0), 2, False)))


def test_refuses_text_categories():
    X = pd.DataFrame({"site": pd.Categorical(["a", "b"] * 30)})
    with pytest.raises(SettingError, match="text categories"):
        flatten(ensemble.HistGradientBoostingClassifier(max_iter=1).fit(X, [0, 1] * 30))


@pytest.mark.parametrize("model", [ensemble.RandomForestClassifier(), lightgbm.LGBMClassifier()])
def test_unfitted_models_raise_the_usual_error(model):
    with pytest.raises(NotFittedError):
        flatten(model)
