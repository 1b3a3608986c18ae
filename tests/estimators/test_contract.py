"""What scikit-learn and its users expect of every estimator."""

import ast
import pickle
from pathlib import Path

import joblib
import numpy as np
import polars as pl
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_classification
from sklearn.ensemble import StackingClassifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import ctr

CLASSIFIERS = [
    ctr.CTRClassifier({"gbdt.trees": 10, "leaves.trees": 3}, epochs=2, n_jobs=1),
    ctr.FTRLClassifier(),
    ctr.FMClassifier(),
    ctr.FFMClassifier(),
    ctr.NetClassifier(epochs=3, step=1.0, l2=1e-3),
    ctr.ProbitClassifier(),
]
ALL = [*CLASSIFIERS, ctr.LeafEncoder(trees=5, n_jobs=1)]
EXCUSED = {
    f"check_sample_weight_equivalence_on_{form}_data": "order and row counts matter, so a weight is no repeat"
    for form in ("dense", "sparse")
}


def name(estimator):
    return type(estimator).__name__


@pytest.fixture(scope="module")
def numbers():
    return make_classification(400, 8, class_sep=2, random_state=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("estimator", ALL, ids=name)
def test_passes_scikit_learns_checks(estimator):
    check_estimator(estimator, expected_failed_checks=EXCUSED)


@pytest.mark.parametrize("raw", [False, True], ids=["matrix", "log"])
@pytest.mark.parametrize("estimator", ALL, ids=name)
def test_goes_on_as_before_after_pickling_and_read_only_mapping(estimator, raw, log, numbers, tmp_path):
    X, y = (log[0][:400], log[1][:400]) if raw else numbers
    fitted = clone(estimator).fit(X[:300], y[:300])
    joblib.dump(fitted, tmp_path / "dump")
    copies = [pickle.loads(pickle.dumps(fitted)), joblib.load(tmp_path / "dump", mmap_mode="r")]
    if hasattr(fitted, "partial_fit"):
        for each in (fitted, *copies):
            each.partial_fit(X[300:], y[300:])
    for copy in copies:
        np.testing.assert_array_equal(copy.predict_proba(X), fitted.predict_proba(X))


@pytest.mark.parametrize("estimator", ALL, ids=name)
def test_numeric_frames_match_by_name(estimator, numbers):
    X, y = numbers
    frame = pl.DataFrame(X, schema=list("abcdefgh"))
    fitted = clone(estimator).fit(frame, pl.Series("sold", y))
    shuffled = frame.to_pandas()[list("hgfedcba")].assign(note="text")
    np.testing.assert_array_equal(fitted.predict_proba(shuffled), fitted.predict_proba(frame))
    assert fitted.feature_names_in_.tolist() == frame.columns
    with pytest.raises(ValueError, match="no column 'c'"):
        fitted.predict(frame.drop("c"))


@pytest.mark.parametrize("index", [-1, 8, 10**9])
@pytest.mark.parametrize("estimator", ALL, ids=name)
def test_a_sparse_index_out_of_range_is_refused(estimator, index, numbers):
    X, y = numbers
    broken = sparse.csr_array(X)
    broken.indices[-1] = index
    with pytest.raises(ValueError, match="not a valid sparse matrix"):
        clone(estimator).fit(broken, y)


@pytest.mark.parametrize("estimator", ALL, ids=name)
def test_a_failed_refit_leaves_no_model_of_the_old_width(estimator, numbers):
    X, y = numbers
    fitted = clone(estimator).fit(X[:, :2], y)
    with pytest.raises(ValueError, match="inconsistent numbers"):
        fitted.fit(X, y[:50])
    with pytest.raises(NotFittedError):
        fitted.predict(X)


def test_a_pipeline_is_searched_in_two_processes(numbers):
    pipeline = make_pipeline(ctr.LeafEncoder(n_jobs=1), ctr.FTRLClassifier(epochs=2))
    grid = {"leafencoder__trees": [10], "ftrlclassifier__alpha": [1e-6, 0.1]}
    with joblib.parallel_config("loky", idle_worker_timeout=1):
        search = GridSearchCV(pipeline, grid, scoring="neg_log_loss", cv=2, n_jobs=2).fit(*numbers)
    assert search.best_params_["ftrlclassifier__alpha"] == 0.1


def test_classifiers_stack_and_calibrate(numbers):
    X, y = numbers[0], np.array(["kept", "left"])[numbers[1]]
    stack = StackingClassifier([(name(each), each) for each in CLASSIFIERS], ctr.Blender(), cv=2)
    for model in (stack, *(CalibratedClassifierCV(each, cv=2) for each in CLASSIFIERS)):
        assert model.fit(X[:300], y[:300]).score(X[300:], y[300:]) > 0.9


def test_type_checkers_see_the_exports_that_exist():
    stub = ast.parse(Path(ctr.__file__).with_suffix(".pyi").read_text())
    typed = [alias.asname for node in stub.body if isinstance(node, ast.ImportFrom) for alias in node.names]
    assert sorted(typed) == sorted(getattr(ctr, export).__name__ for export in ctr.__all__)
