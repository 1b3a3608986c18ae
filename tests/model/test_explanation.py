"""Explanations against known truths: planted effects, Shapley values by enumeration, and scikit-learn's
nodes."""

import math
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

import ctr
from ctr.dataset.rows import Batch
from ctr.members import Layout
from ctr.members.factors import FFM, FM, FactorSettings
from ctr.members.trees import flatten
from ctr.members.trees.paths import Paths


def planted(rows, seed):
    random = np.random.default_rng(seed)
    log = pd.DataFrame(
        {name: random.integers(size, size=rows) for name, size in (("site", 12), ("noise_id", 300))}
    )
    log = log.assign(price=random.random(rows), noise=random.random(rows))
    truth = {"site": np.linspace(-1, 1, 12)[log.site], "price": np.sin(2 * np.pi * log.price)}
    click = random.random(rows) < expit(truth["site"] + truth["price"] - 1)
    return log.assign(site="s" + log.site.astype(str), click=click.astype(int)), truth


@pytest.mark.parametrize(
    "members", ["gbdt ftrl fm ffm", "gbdt", "forest", "ftrl", "fm", "ffm", "probit", "net"]
)
def test_planted_effects_are_recovered_and_noise_gets_little(members):
    (train, _), (later, truth) = planted(20_000, 0), planted(2000, 1)
    model = ctr.train(train, {"members": members.split(), "search": False}, label="click", threads=1)
    parts = model.explain(later)
    np.testing.assert_allclose(parts.probability, model.predict(later), rtol=1e-6)
    np.testing.assert_allclose(
        parts.drop(columns="probability").sum(axis=1), logit(parts.probability), atol=1e-6
    )
    assert parts.base.std() < 1e-9
    for name, effect in truth.items():
        assert np.corrcoef(parts[name], effect)[0, 1] > 0.95
        assert 0.7 < parts[name].std() / effect.std() < 1.2
    assert parts.noise.abs().mean() < 0.1 * parts.price.abs().mean()
    importance = model.explanation().importance()
    assert set(list(importance)[:2]) == set(truth)
    assert importance["noise"] < 0.05


def test_parts_add_up_for_every_kind_of_model(stack_file, ads):
    model, later = ctr.load(stack_file), ads[1].head(300)
    model.ensembles[0].stacker.coefficients[:-1] = 0.2
    folds = ctr.train_folds(ads[0], {"search": False, "negative_rate": 0.5}, label="click", folds=2).model
    folds.calibration = np.array([[-8.0, -2, 3], [-6, -2.5, 1]])
    for each in (model, ctr.compact(model), folds):
        parts = each.explain(later)
        assert list(parts) == ["probability", "base", *each.schema.feature_names]
        np.testing.assert_allclose(parts.iloc[:, 1:].sum(axis=1), logit(each.predict(later)), atol=1e-6)


@pytest.mark.parametrize("kind", [FM, FFM])
def test_a_factor_models_parts_are_its_shapley_values(kind):
    """Three columns of two values each. A column that is left out takes each value with its own chance."""
    member = kind(FactorSettings(factors=3, spread=0.7), Layout(6, 3))
    member.slot_weights()[:] = [0.3, -0.2, 0.5, 0.1, -0.4, 0.6]
    field, chances = np.arange(3, dtype=np.int32), np.float32([0.2, 0.8, 0.5, 0.5, 0.9, 0.1])
    every = np.array(list(np.ndindex(2, 2, 2)), np.int32) + 2 * field
    batch = Batch(np.arange(9) * 3, np.tile(field, 8), every.ravel(), np.ones(24, np.float32))
    logits, usual = (
        member.predict(batch),
        Batch(np.arange(4) * 2, field.repeat(2), np.arange(6, dtype=np.int32), chances),
    )

    def mean_logit(row, known):
        fits = (every[:, known] == row[known]).all(axis=1)
        return np.average(logits[fits], weights=chances[every[fits]].prod(axis=1))

    expected = np.zeros((8, 3))
    for at, row in enumerate(every):
        for order in map(list, permutations(range(3))):
            expected[at, order] += np.diff(
                [mean_logit(row, order[:size]) for size in range(4)]
            ) / math.factorial(3)
    parts = member.explainer(usual)(batch, batch.field)
    np.testing.assert_allclose(parts.tokens, expected, atol=1e-5)
    assert parts.base == pytest.approx(mean_logit(every[0], []), abs=1e-5)


def test_paths_follow_the_means_of_scikit_learns_nodes():
    from sklearn.ensemble import RandomForestRegressor

    X = np.random.default_rng(0).random((300, 4), np.float32)
    fitted = RandomForestRegressor(3, max_depth=4, random_state=0).fit(X, X[:, 0] * X[:, 1] + X[:, 2])
    expected = np.zeros(X.shape)
    for tree in fitted.estimators_:
        for row, path in enumerate(tree.decision_path(X).tolil().rows):
            np.add.at(expected[row], tree.tree_.feature[path[:-1]], np.diff(tree.tree_.value[path, 0, 0]) / 3)
    forest = flatten(fitted)
    np.testing.assert_allclose(
        Paths.of(forest, forest.values[:, 0]).parts(forest.leaves(X)), expected, atol=1e-9
    )


def test_the_estimator_ranks_columns_by_their_explanations():
    log, _ = planted(5000, 0)
    X = log.drop(columns="click").assign(id=range(len(log)))
    shares = dict(zip(X, ctr.CTRClassifier(epochs=1).fit(X, log.click).feature_importances_, strict=True))
    assert shares["id"] == 0
    assert shares["site"] + shares["price"] > 0.75
    assert sum(shares.values()) == pytest.approx(1)


def test_an_explanation_is_kept_until_the_model_changes():
    (train, _), (later, _) = planted(3000, 0), planted(3000, 1)
    model = ctr.train(train, {"members": ["gbdt", "ftrl"], "search": False}, label="click", threads=1)
    assert model.explanation() is model.explanation()
    before = model.explain(later)
    model.learn(later.assign(click=1 - later.click))
    pd.testing.assert_frame_equal(model.explain(later), model.copy().explain(later))
    assert model.explain(later).base[0] != before.base[0]
