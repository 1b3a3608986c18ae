"""Trees as a transformer: each row becomes a one-hot of the leaf that it reaches in each tree."""

from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.utils import ClassifierTags, Tags, assert_all_finite
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_feature_names_in, check_is_fitted, column_or_1d

from ctr.dataset.rows import NUMBER, Array
from ctr.errors import DataError, SettingError
from ctr.estimators.inputs import (
    as_frame,
    checked,
    forget_fit,
    may_hold_ids,
    seed_setting,
    text_columns,
    threads_of,
    weights_of,
)
from ctr.estimators.tables import read_table
from ctr.estimators.tree_inputs import EnsembleColumns, TargetEncoding
from ctr.members.trees import Forest, flatten, grow
from ctr.members.trees.forest import Link
from ctr.members.trees.settings import TreeSettings
from ctr.members.trees.tuning import small_leaves
from ctr.model.settings import Settings

# Whole numbers with more values than this are taken for amounts.
_MOST_CLASSES = 20
_GROWING = {setting.name for setting in fields(TreeSettings)} | {"objective", "random_state"}


def _gives_probabilities(encoder: "LeafEncoder") -> bool:
    if hasattr(encoder, "forest_"):
        return Link(encoder.forest_.link).gives_probabilities
    return encoder.objective in (None, "logistic", "multiclass")


@dataclass(repr=False, eq=False)
class LeafEncoder(TransformerMixin, BaseEstimator):
    """Sparse leaf one-hots (He et al. 2014), with a column for every leaf, reached in training or not.

    The trees also work alone, through `predict` and `predict_proba`. A frame's text and ids reach them as
    count and target encodings; `fit_transform` leaves each row's own label out of those, so prefer it to
    `fit` and then `transform` on the same rows.

    Args:
        ensemble: A LightGBM model or a scikit-learn tree ensemble, to use instead of growing trees. A
            fitted one is taken as it is, also by `clone`; of an unfitted one, a copy is fitted.
        kind: "gbdt" (the default), "forest" or "adaboost".
        objective: "logistic", "multiclass", "squared", "gbrank" or "lambdarank". By default it follows
            from `y`, and is "lambdarank" where there are groups.
        trees, leaves, min_rows: The rounds, the most leaves of a tree, and the fewest rows of a leaf.
        learning_rate, row_sample, column_sample, l1, l2, bins, random_splits: As in `TreeSettings`.
            `None` is the default in `Spec`: that of `leaves` for gbdt, and otherwise that of the member.
        random_state: The seed. `None` is a fixed one.
        n_jobs: Threads for growing; all cores by default.

    Attributes:
        classes_, n_features_in_, feature_names_in_: As in scikit-learn; `classes_` only if `y` has classes.
        forest_: The trees, as flat arrays.

    >>> encoder = LeafEncoder(trees=2, leaves=2).fit([[1], [2], [3], [4]], ["no", "no", "yes", "yes"])
    >>> encoder.transform([[0], [9]]).toarray().astype(int).tolist()
    [[1, 0, 1, 0], [0, 1, 0, 1]]
    >>> encoder.get_feature_names_out().tolist()
    ['tree0_leaf0', 'tree0_leaf1', 'tree1_leaf0', 'tree1_leaf1']
    """

    ensemble: Any = None
    _: KW_ONLY
    kind: str | None = None
    objective: str | None = None
    trees: int | None = None
    leaves: int | None = None
    min_rows: int | None = None
    learning_rate: float | None = None
    row_sample: float | None = None
    column_sample: float | None = None
    l1: float | None = None
    l2: float | None = None
    bins: int | None = None
    random_splits: bool | None = None
    random_state: Any = None
    n_jobs: int | None = None

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Self:
        """Grow the trees, or take over the ensemble's, and return the encoder.

        Args:
            X: An array, a sparse matrix or a frame.
            y: Each row's class, amount or grade. A fitted ensemble needs none.
            sample_weight: Each row's weight.
            groups: For ranking, each row's query or request, in any order.

        Raises:
            DataError: If the rows or the labels do not suit the objective or the ensemble.
            SettingError: If a parameter is out of range, or is for growing trees and there is an ensemble.
        """
        self._fit(X, y, sample_weight, groups)
        return self

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Any:
        """`fit` on `X`, `y`, `sample_weight` and `groups`, and return one-hots that leak no row's label."""
        return self._one_hots(self._fit(X, y, sample_weight, groups))

    def transform(self, X: Any) -> Any:
        """Return a CSR matrix of shape (rows of `X`, leaves), with a 1 for each tree."""
        return self._one_hots(self._matrix(X))

    def apply(self, X: Any) -> Array:
        """Return the leaf that each row of `X` reaches, numbered within its tree; shape (rows, trees)."""
        matrix = self._matrix(X)
        return self.forest_.leaves(matrix)

    def predict(self, X: Any) -> Array:
        """Return, for each row of `X`, the likeliest class, the amount, or a score to rank a group by."""
        if hasattr(self, "classes_"):
            return self.classes_[self.predict_proba(X).argmax(1)]
        matrix = self._matrix(X)
        return self.forest_.predictions(matrix)

    @available_if(_gives_probabilities)
    def predict_proba(self, X: Any) -> Array:
        """Return each class's probability for each row of `X`, of shape (rows, classes)."""
        matrix = self._matrix(X)
        shares = self.forest_.probabilities(matrix)
        return np.column_stack((1 - shares, shares)) if shares.ndim == 1 else shares

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Return the name of each leaf's column. `input_features` is only checked against the fit."""
        check_is_fitted(self)
        _check_feature_names_in(self, input_features, generate_names=False)
        sizes = enumerate(np.diff(self.forest_.leaf_offsets))
        return np.array([f"tree{tree}_leaf{leaf}" for tree, size in sizes for leaf in range(size)], object)

    def _fit(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> Any:
        """Fit, and return the training rows as the trees saw them."""
        forget_fit(self)
        if self.ensemble is not None:
            return self._adopt(X, y, sample_weight, groups)
        if y is None:
            raise DataError("LeafEncoder requires y to be passed, but the target y is None")
        frame = as_frame(X)
        threads = threads_of(self.n_jobs)
        objective, labels = self._labels(column_or_1d(y, warn=True), groups)
        is_raw = frame is not None and (
            bool(text_columns(frame)) or (objective == "logistic" and may_hold_ids(frame))
        )
        X = read_table(self, X, None) if is_raw else checked(self, X, reset=True)
        if len(labels) != X.shape[0]:
            raise DataError(f"X and y have inconsistent numbers of samples: {X.shape[0]:,} and {len(y):,}")
        settings = self._settings(len(labels))
        weight = weights_of(sample_weight, len(labels))
        self.columns_: TargetEncoding | EnsembleColumns | None = None
        if is_raw:
            self.columns_, X = TargetEncoding.fit(X, labels, objective, weight, settings.seed)
        self.forest_: Forest = grow(
            X, labels, settings.leaves, objective=objective, weight=weight, groups=groups, seed=settings.seed,
            threads=threads,
        )  # fmt: skip
        return X

    def _labels(self, y: Array, groups: Any) -> tuple[Any, Array]:
        """The objective, and the labels as it wants them."""
        assert_all_finite(y, input_name="y")
        objective = self.objective or ("lambdarank" if groups is not None else None)
        may_be_amounts = objective is None and y.dtype.kind in "iuf"
        if may_be_amounts and ((y % 1).any() or len(np.unique(y)) > _MOST_CLASSES):
            objective = "squared"
        if objective not in (None, "logistic", "multiclass"):
            return objective, y
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) == 1:
            raise DataError(f"y has one class, {self.classes_.tolist()}, and trees need at least two")
        if len(self.classes_) > 2 and objective == "logistic":
            raise DataError(f"y has {len(self.classes_):,} classes; use the objective multiclass")
        return objective or ("logistic" if len(self.classes_) == 2 else "multiclass"), labels

    def _given(self) -> dict[str, Any]:
        return {name: value for name in sorted(_GROWING) if (value := getattr(self, name, None)) is not None}

    def _settings(self, rows: int) -> Settings:
        given = {name: value for name, value in self._given().items() if hasattr(TreeSettings, name)}
        settings = Settings().changed({"leaves": given, **seed_setting(self.random_state)})
        if settings.leaves.kind != "gbdt":
            settings = settings.changed({"leaves": settings.of_member(settings.leaves.kind)})
        return settings.changed(
            {"leaves": {"min_rows": min(settings.leaves.min_rows, small_leaves(rows))} | given}
        )

    def _adopt(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> Any:
        if self._given() or groups is not None:
            name = next(iter(self._given()), "groups")
            raise SettingError(
                f"{name} is for trees that LeafEncoder grows; it does not apply to an ensemble"
            )
        ensemble = self.ensemble.estimator if isinstance(self.ensemble, FrozenEstimator) else self.ensemble
        if not _is_fitted(ensemble):
            weighted = {} if sample_weight is None else {"sample_weight": sample_weight}
            ensemble = clone(ensemble).fit(X, y, **weighted)
        forest = flatten(ensemble)
        self.columns_ = EnsembleColumns.of(ensemble, as_frame(X))
        matrix = checked(self, self.columns_.matrix(X), reset=True)
        if matrix.shape[1] != forest.n_features:
            raise DataError(f"X has {matrix.shape[1]} features, but the ensemble expects {forest.n_features}")
        if hasattr(ensemble, "classes_") and Link(forest.link).gives_probabilities:
            self.classes_ = ensemble.classes_
        self.forest_ = forest
        return matrix

    def _matrix(self, X: Any) -> Any:
        check_is_fitted(self)
        if isinstance(self.columns_, TargetEncoding):
            return self.columns_.matrix(read_table(self, X, self.columns_.table))
        return checked(self, self.columns_.matrix(X) if self.columns_ else X, reset=False)

    def _one_hots(self, matrix: Any) -> Any:
        columns = self.forest_.leaves(matrix)
        columns += self.forest_.leaf_offsets[:-1].astype(columns.dtype)
        parts = np.ones(columns.size, NUMBER), columns.ravel(), np.arange(len(columns) + 1) * columns.shape[1]
        return sparse.csr_matrix(parts, (len(columns), self.forest_.n_leaves))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "forest_")

    def __sklearn_clone__(self) -> Self:
        copy = super().__sklearn_clone__()
        if self.ensemble is not None and _is_fitted(self.ensemble):
            copy.ensemble = self.ensemble
        return copy

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        tags.classifier_tags = ClassifierTags()  # scikit-learn reads these wherever there is predict_proba
        tags.target_tags.required = self.ensemble is None
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


def _is_fitted(ensemble: Any) -> bool:
    """What has no `fit`, such as a LightGBM booster, counts as fitted."""
    try:
        if isinstance(ensemble, BaseEstimator):
            check_is_fitted(ensemble)
    except NotFittedError:
        return False
    return True
