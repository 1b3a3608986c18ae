"""Growing trees, against textbook examples, reference implementations and known probabilities."""

import builtins
import subprocess
import sys
from dataclasses import replace

import lightgbm
import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit, softmax
from sklearn.datasets import load_svmlight_file
from sklearn.metrics import log_loss, ndcg_score

from ctr.errors import CTRError, DataError, SettingError
from ctr.members.trees import grow, objectives
from ctr.members.trees.settings import TreeSettings

TASKS = [
    *[
        (kind, objective)
        for kind in ("gbdt", "forest", "adaboost")
        for objective in ("logistic", "multiclass")
    ],
    *[("gbdt", objective) for objective in ("squared", "gbrank", "lambdarank")],
    ("forest", "squared"),
]


def clicks(rows, seed=0):
    """Rows in which missing and infinite values carry signal, their labels, and the true probabilities."""
    random = np.random.default_rng(seed)
    X = random.standard_normal((rows, 5), np.float32)
    X[:, 2] = random.choice([np.nan, np.inf, -np.inf, 0], rows)
    truth = expit(X[:, 0] + (X[:, 1] > 0) + np.isnan(X[:, 2]) - np.isposinf(X[:, 2]) - 2)
    return X, random.random(rows) < truth, truth


def grow_for(objective, X, y, settings, **options):
    groups = np.arange(len(y)) % 50 if "rank" in objective else None
    return grow(X, y, settings, objective=objective, groups=groups, **options)


def test_the_textbook_boosting_tree():
    """Li Hang, Statistical Learning Methods: stumps, squared error and no shrinkage."""
    X = np.arange(1, 11)[:, None]
    y = np.array([5.56, 5.70, 5.91, 6.40, 6.80, 7.05, 8.90, 8.70, 9.00, 9.05])
    stumps = TreeSettings(leaves=2, learning_rate=1, min_rows=1)
    forests = [grow(X, y, replace(stumps, trees=trees), objective="squared") for trees in (1, 2, 6)]
    assert forests[1].threshold == pytest.approx([6.5, 3.5])
    assert forests[0].score([[6], [7]]) == pytest.approx([6.24, 8.91], abs=0.005)
    errors = [((forest.score(X) - y) ** 2).sum() for forest in forests]
    assert errors == pytest.approx([1.93, 0.80, 0.17], abs=0.005)


@pytest.mark.parametrize("kind", ["gbdt", "forest", "adaboost"])
def test_every_kind_comes_near_the_true_probabilities(kind):
    X, y, _ = clicks(8000)
    forest = grow(X, y, TreeSettings(kind, trees=80, leaves=32 if kind == "forest" else 8))
    X, y, truth = clicks(8000, seed=1)
    predicted = expit(forest.score(X))
    assert log_loss(y, predicted) < 1.03 * log_loss(y, truth)
    assert predicted.mean() == pytest.approx(truth.mean(), rel=0.05)


@pytest.mark.parametrize("kind", ["gbdt", "forest", "adaboost"])
def test_several_classes(kind):
    random = np.random.default_rng(0)
    X = random.integers(0, 2, (6000, 2))
    logits = np.column_stack([X[:, 0], -X[:, 1], X[:, 0] * X[:, 1] - 1])
    y = (logits + random.gumbel(size=logits.shape)).argmax(1)
    forest = grow(X, y, TreeSettings(kind, trees=30, learning_rate=0.3), objective="multiclass")
    np.testing.assert_allclose(forest.probabilities(X), softmax(logits, 1), atol=0.03)
    np.testing.assert_allclose(softmax(forest.score(X), 1), forest.probabilities(X))


@pytest.mark.parametrize("kind", ["gbdt", "forest", "adaboost"])
@pytest.mark.parametrize("scale", [1, 1e-7])
def test_weights_count_as_rows(kind, scale):
    X, y = np.repeat([[0], [1]], 500, axis=0), np.arange(1000) % 2
    weight = scale * np.where(X[:, 0] * y, 3, 1)
    forest = grow(X, y, TreeSettings(kind, trees=60, learning_rate=0.3), weight=weight)
    assert forest.probabilities([[0], [1]]) == pytest.approx([0.5, 0.75], abs=0.01)


def test_adaboost_is_the_gentle_adaboost_of_the_paper():
    random = np.random.default_rng(0)
    X = random.integers(0, 2, (400, 4))
    y = random.random(400) < expit(X @ [2, -1, 1, 0.5] - 2)
    signs = 2 * y - 1
    half_logit = np.full(400, np.log(y.mean() / (1 - y.mean())) / 2)
    for _ in range(6):
        weight = np.exp(-signs * half_logit)
        stumps = [(np.bincount(side, weight * signs) / np.bincount(side, weight))[side] for side in X.T]
        half_logit += min(stumps, key=lambda stump, weight=weight: weight @ (signs - stump) ** 2)
    forest = grow(X, y, TreeSettings("adaboost", trees=6, leaves=2, learning_rate=1))
    np.testing.assert_allclose(forest.score(X), 2 * half_logit, atol=1e-5)


def test_gbrank_follows_the_slope_of_the_pairwise_loss():
    random = np.random.default_rng(0)
    grades = random.integers(0, 4, 12).astype(float)
    scores = random.normal(size=12)
    weight = random.random(12)
    query = np.repeat([0, 1, 2], [5, 1, 6])
    pairs = [(i, j) for i in range(12) for j in range(12) if query[i] == query[j] and grades[i] > grades[j]]

    def loss(h):
        return sum(
            np.sqrt(weight[i] * weight[j]) * max(0, h[j] - h[i] + grades[i] - grades[j]) ** 2 / 2
            for i, j in pairs
        )

    gradient, _ = objectives.gbrank(grades, weight, np.bincount(query)).derivatives(scores[:, None])
    slopes = [(loss(scores + step) - loss(scores - step)) / 2e-6 for step in 1e-6 * np.eye(12)]
    np.testing.assert_allclose(gradient[:, 0], slopes, atol=1e-6)


@pytest.mark.parametrize("objective", ["gbrank", "lambdarank"])
def test_ranks_real_queries(datasets, objective):
    def read(name):
        X, grades = load_svmlight_file(datasets / "ranking" / name, n_features=301, zero_based=True)
        sizes = np.loadtxt(datasets / "ranking" / f"{name}.query", int)
        return X, grades, np.repeat(np.arange(len(sizes)), sizes)

    X, grades, query = read("rank.train")
    forest = grow(X, grades, TreeSettings(), objective=objective, groups=query)
    X, grades, query = read("rank.test")
    gains = 2**grades - 1
    scores = forest.score(X)
    assert np.mean([ndcg_score([gains[query == q]], [scores[query == q]], k=10) for q in set(query)]) >= 0.73


@pytest.mark.parametrize("objective", ["gbrank", "lambdarank"])
def test_ranking_compares_rows_of_one_group_wherever_they_stand(objective):
    """Across groups a higher x goes with a higher grade; within each, with a lower one."""
    level = np.tile(np.arange(200) % 4, 2)
    better = np.repeat([0, 1], 200)
    X = (2 * level - better)[:, None]
    grades = 2 * level + better
    groups = [f"q{n % 200}" for n in range(400)]
    forest = grow(X, grades, TreeSettings(trees=10), objective=objective, groups=groups)
    assert (forest.score(X[200:]) > forest.score(X[:200])).all()


@pytest.mark.parametrize("their_objective", ["binary", "cross_entropy"])
def test_log_loss_grows_the_trees_of_lightgbms_own(their_objective):
    X, clicked, rate = clicks(3000)
    y = clicked if their_objective == "binary" else rate
    weight = np.linspace(0.1, 3, len(y))
    ours = grow(X, y, TreeSettings(trees=20, leaves=8, min_rows=20, l2=1, bins=63), weight=weight)
    settings = {"num_leaves": 8, "lambda_l2": 1, "max_bin": 63, "verbosity": -1, "num_threads": 1}
    settings |= {"objective": their_objective, "learning_rate": TreeSettings.learning_rate}
    theirs = lightgbm.train(settings, lightgbm.Dataset(X, y, weight=weight), 20)
    # LightGBM keeps labels and weights as float32.
    assert ours.score(X) == pytest.approx(theirs.predict(X, raw_score=True), abs=1e-5)


@pytest.mark.usefixtures("threads_for_small_trees")
def test_threads_change_nothing_though_weights_differ_by_many_powers_of_ten():
    X, y, _ = clicks(20_000)
    weight = 10 ** np.random.default_rng(0).uniform(-9, 3, len(y))
    one, three = (grow(X, y, TreeSettings(trees=10), weight=weight, threads=n).state() for n in (1, 3))
    np.testing.assert_equal(one, three)


def test_stops_early_at_the_best_number_of_trees():
    (X, y, _), (held_X, held_y, _) = clicks(1000), clicks(1000, seed=1)
    settings = TreeSettings(trees=80, learning_rate=0.1)
    weight = np.linspace(0, 2, 1000)
    whole, stopped = grow(X, y, settings), grow(X, y, settings, valid=(held_X, held_y, weight))
    staged = whole.staged_scores(held_X, np.arange(1, 81))
    best = np.argmin(weight @ (np.logaddexp(0, staged) - held_y[:, None] * staged))
    assert len(stopped) == best + 1 < 80
    np.testing.assert_allclose(stopped.score(held_X), staged[:, best])


@pytest.mark.parametrize(("kind", "objective"), TASKS)
@pytest.mark.usefixtures("threads_for_small_trees")
def test_the_seed_matters_and_the_thread_count_does_not(kind, objective):
    X, y, weight = clicks(5000)
    settings = TreeSettings(kind, trees=3, leaves=6, row_sample=0.8, column_sample=0.7, random_splits=True)
    one, two, other = (
        grow_for(objective, X, y, settings, weight=weight, seed=seed, threads=threads).state()
        for seed, threads in ((1, 1), (1, 2), (2, 1))
    )
    np.testing.assert_equal(one, two)
    assert not np.array_equal(one["values"], other["values"])


@pytest.mark.parametrize(
    "change",
    [{"l1": 5}, {"l2": 5}, {"bins": 4}, {"min_rows": 200}, {"row_sample": 0.5}, {"column_sample": 0.4}],
    ids=str,
)
@pytest.mark.parametrize("kind", ["gbdt", "forest", "adaboost"])
def test_settings_take_effect(kind, change):
    X, y, _ = clicks(1000)
    usual, changed = (grow(X, y, TreeSettings(kind, trees=3, **options)) for options in ({}, change))
    assert not np.allclose(usual.score(X), changed.score(X))


def test_sparse_rows_grow_the_same_trees():
    X, y, _ = clicks(1000)
    X[np.abs(X) < 0.5] = 0
    dense, thin = (grow(rows, y, TreeSettings(trees=5)) for rows in (X, sparse.csc_array(X)))
    np.testing.assert_allclose(thin.score(X), dense.score(X))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("kind", "objective"), TASKS)
def test_tiny_and_constant_data_work_in_silence(kind, objective, capfd):
    halves = np.arange(100) % 2
    for X, y in [
        (np.ones((1, 1)), [1]),
        (np.eye(2), [0, 1]),
        (np.zeros((100, 2)), halves),
        (sparse.csr_array((100, 2)), halves),
        (np.full((100, 2), np.nan), halves),
        (np.arange(100.0)[:, None], 0 * halves),
    ]:
        for row_sample in (1, 0.001):
            forest = grow_for(objective, X, y, TreeSettings(kind, trees=3, row_sample=row_sample))
            assert np.isfinite(type(forest).from_state(forest.state()).score(X)).all()
        if objective == "logistic":
            assert forest.probabilities(X) == pytest.approx(np.mean(y), abs=1e-6)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"y": [0, 1, 2]}, DataError, "row 3 has 2"),
        ({"y": [0, 1]}, DataError, "each of 3 rows"),
        ({"y": ["a", "b", "a"]}, DataError, "must be numbers"),
        ({"y": [0, np.nan, 1], "objective": "squared"}, DataError, "finite"),
        ({"y": [0, 0.5, 1], "objective": "multiclass"}, DataError, "numbered"),
        ({"y": [0, 1, 10**6], "objective": "multiclass"}, DataError, "gaps"),
        ({"y": [0, 0.5, 1], "objective": "lambdarank", "groups": [0, 0, 0]}, DataError, "whole grades"),
        ({"X": np.zeros((3, 0))}, DataError, "one feature"),
        ({"weight": [1, -1, 1]}, DataError, "negative"),
        ({"weight": [0, 0, 0]}, DataError, "zero"),
        ({"valid": (np.eye(2), [0, 1], None)}, DataError, "2 features"),
        ({"objective": "gbrank"}, DataError, "needs groups"),
        ({"objective": "gbrank", "groups": [3]}, DataError, "needs groups"),
        ({"objective": "logistc"}, SettingError, "logistic"),
        ({"groups": [0, 0, 1]}, SettingError, "groups are for"),
        ({"settings": TreeSettings("adaboost"), "objective": "squared"}, SettingError, "gbdt"),
        ({"settings": TreeSettings("forest"), "valid": (np.eye(3), [0, 1, 0], None)}, SettingError, "early"),
        ({"objective": "squared", "valid": (np.eye(3), [0, 1, 0], None)}, SettingError, "early"),
    ],
)
def test_mistakes_are_named(options, error, words):
    with pytest.raises(error, match=words):
        grow(**{"X": np.eye(3), "y": [0, 1, 0], "settings": TreeSettings()} | options)


def test_a_missing_openmp_runtime_names_the_fix(monkeypatch):
    usual = builtins.__import__

    def without_openmp(name, *arguments):
        if name == "lightgbm":
            raise OSError("libgomp.so.1: cannot open shared object file")
        return usual(name, *arguments)

    monkeypatch.setattr(builtins, "__import__", without_openmp)
    with pytest.raises(CTRError, match=r"install lib(g?)omp"):
        grow(np.eye(2), [0, 1], TreeSettings())


FORKING = """
import multiprocessing, sys
import lightgbm, numpy as np

X = np.random.default_rng(0).random((3000, 8))
y = X[:, 0] > X[:, 1]

def leaves():
    from ctr.members.trees import growing
    from ctr.members.trees.settings import TreeSettings
    growing._CELLS_PER_THREAD = 1
    return growing.grow(X, y, TreeSettings(trees=3), threads=2).values.tolist()

def theirs():
    return lightgbm.train({"num_threads": 2, "verbosity": -1}, lightgbm.Dataset(X, y), 3).num_trees()

before, after = (globals()[name] for name in sys.argv[1:])
before()
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(after).get(60) == after()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.parametrize("steps", [("leaves", "leaves"), ("theirs", "leaves"), ("leaves", "theirs")])
def test_trees_grow_in_a_process_forked_after_openmp_was_used(steps):
    done = subprocess.run([sys.executable, "-c", FORKING, *steps], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
