"""`Forest` gives the same scores for any batch or layout, and refuses damaged state."""

import pickle
import subprocess
import sys

import lightgbm
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from ctr.errors import DataError, ModelFileError, SettingError
from ctr.members.trees import Forest, flatten, grow
from ctr.members.trees.settings import TreeSettings

RANDOM = np.random.default_rng(0)
X = (RANDOM.integers(0, 9, (700, 6)) * (RANDOM.random((700, 6)) < 0.7)).astype(np.float32)
Y = X[:, 0] % 2 + (X[:, 2] > 3) + RANDOM.random(700) > 1.2
X[RANDOM.random(X.shape) < 0.1] = np.nan


@pytest.fixture(scope="module", params=["gbdt", "forest", "adaboost"])
def forest(request):
    return grow(X, Y, TreeSettings(request.param, trees=20))


@pytest.fixture(scope="module")
def state():
    """Three trees of four leaves, with numeric and categorical splits."""
    options = {
        "objective": "binary",
        "num_leaves": 4,
        "min_data_per_group": 5,
        "verbosity": -1,
        "num_threads": 1,
    }
    return flatten(lightgbm.train(options, lightgbm.Dataset(X, Y, categorical_feature=[0]), 3)).state()


def test_a_row_scores_the_same_alone_and_in_any_batch(forest, monkeypatch):
    whole = forest.score(X)
    for size in (1, 15, 16, 17, 129, 257):
        pieces = [forest.score(X[first : first + size]) for first in range(0, len(X), size)]
        np.testing.assert_array_equal(np.concatenate(pieces), whole)
    monkeypatch.setattr("ctr.members.trees.forest._BLOCK_CELLS", 1000)
    np.testing.assert_array_equal(forest.score(X), whole)


@pytest.mark.parametrize(
    "convert",
    [np.asfortranarray, np.ndarray.tolist, sparse.csr_matrix, sparse.coo_array, lambda X: X.astype(">f4")],
)
def test_any_layout_gives_the_same_result(forest, convert):
    np.testing.assert_array_equal(forest.leaves(convert(X)), forest.leaves(X))
    np.testing.assert_array_equal(forest.score(convert(X)), forest.score(X))


@pytest.mark.parametrize("rows", [X[:0], sparse.csr_array(X[:0])])
def test_no_rows(forest, rows):
    assert forest.leaves(rows).shape == (0, 20)
    assert forest.score(rows).shape == (0,)


@pytest.mark.parametrize("rows", [X[:, :5], X[0], [["a"] * 6]])
def test_wrong_rows_are_refused(forest, rows):
    with pytest.raises(DataError):
        forest.leaves(rows)


def test_amounts_have_no_probabilities():
    with pytest.raises(SettingError, match="score"):
        grow(X, Y, TreeSettings(trees=1), objective="squared").probabilities(X)


def test_survives_saving(forest, tmp_path):
    np.savez(tmp_path / "trees.npz", allow_pickle=False, **forest.state())
    with np.load(tmp_path / "trees.npz") as arrays:
        for copy in (Forest.from_state(arrays), pickle.loads(pickle.dumps(forest))):
            np.testing.assert_array_equal(copy.score(X), forest.score(X))


@pytest.mark.parametrize(
    ("name", "at", "value"),
    [
        ("n_features", (), 1),
        ("link", (), 9),
        ("start", 0, np.inf),
        ("values", 0, np.nan),
        ("leaf_offsets", 0, 1),
        ("leaf_offsets", 1, 0),
        ("leaf_offsets", 1, 9),
        ("leaf_offsets", 1, -(2**63)),
        ("leaf_offsets", -1, 13),
        ("feature", 0, -1),
        ("feature", 0, 6),
        ("rule", 0, 16),
        ("threshold", 0, np.nan),
        ("threshold", ..., 99),
        ("threshold", ..., 0.5),
        ("set_offsets", 1, 10**6),
        ("children", (0, 0), 0),
        ("children", (2, 0), 1),
        ("children", (0, 0), 3),
        ("children", (0, 0), ~4),
        ("children", 0, 1),
    ],
)
def test_damaged_values_are_refused(state, name, at, value):
    damaged = state[name].copy()
    damaged[at] = value
    with pytest.raises(ModelFileError):
        Forest.from_state(state | {name: damaged})


def test_damaged_arrays_are_refused(state):
    for name, array in state.items():
        faults = [None, array.astype(np.float16), array[None], *([array[:-1]] if array.ndim else [])]
        for damaged in faults:
            with pytest.raises(ModelFileError):
                Forest.from_state(state | {name: damaged})


@settings(max_examples=300)
@given(st.data())
def test_any_accepted_state_keeps_rows_within_its_leaves(state, data):
    name = data.draw(
        st.sampled_from(["leaf_offsets", "feature", "rule", "children", "threshold", "set_offsets"])
    )
    damaged = state[name].copy()
    value = np.array(data.draw(st.integers(-6, 16) | st.integers(-(2**31), 2**31 - 1)))
    damaged.flat[data.draw(st.integers(0, damaged.size - 1))] = value.astype(damaged.dtype)
    try:
        forest = Forest.from_state(state | {name: damaged})
    except ModelFileError:
        return
    leaves = forest.leaves(X)
    assert ((leaves >= 0) & (leaves < np.diff(forest.leaf_offsets))).all()


def test_importing_loads_no_heavy_library():
    heavy = "{'lightgbm', 'sklearn', 'pandas', 'scipy.sparse'}"
    code = f"import sys, ctr.members.trees; print(*{heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
