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
    check_label_count,
    checked_matrix,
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

# Integer labels with more distinct values than this are a regression target, not classes.
_MOST_CLASSES = 20
# The parameters that apply only when the encoder grows its own trees.
_GROWING_PARAMETERS = {setting.name for setting in fields(TreeSettings)} | {"objective", "random_state"}


def _gives_probabilities(encoder: "LeafEncoder") -> bool:
    if hasattr(encoder, "forest_"):
        return Link(encoder.forest_.link).gives_probabilities
    return encoder.objective in (None, "logistic", "multiclass")


@dataclass(repr=False, eq=False)
class LeafEncoder(TransformerMixin, BaseEstimator):
    """Encodes each row as a sparse one-hot of the leaf that it reaches in each tree (He et al. 2014).

    Every leaf has a column, whether or not a training row reached it. The trees also work alone, through
    `predict` and `predict_proba`.

    A frame's text and ids reach the trees as count and target encodings. `fit_transform` leaves each row's
    own label out of those, so prefer it to `fit` followed by `transform` on the same rows.

    A tree setting that is `None` has its default in `Spec().leaves`, or for the other kinds in
    `Spec().forest` or `Spec().adaboost`.

    Args:
        ensemble: A LightGBM model or a scikit-learn tree ensemble, to use instead of growing trees. A fitted
            one is used as it is, and survives `clone`. An unfitted one is cloned and then fitted. With an
            ensemble, the parameters from `kind` to `random_state` must be `None`.
        kind: "gbdt" (the default), "forest" or "adaboost".
        objective: "logistic", "multiclass", "squared", "gbrank" or "lambdarank". By default it is
            "lambdarank" if `fit` is given groups, and is otherwise inferred from `y`.
        trees: The number of rounds. A round adds one tree, or one for each class of a multiclass objective.
        leaves: The largest number of leaves in a tree.
        min_rows: The smallest number of rows in a leaf. The default is lowered for small data.
        learning_rate: The factor by which boosting shrinks each tree.
        row_sample: The share of rows that each tree is grown on.
        column_sample: The share of features that each tree may use; in a random forest, each split.
        l1: The L1 penalty on leaf values.
        l2: The L2 penalty on leaf values.
        bins: The largest number of histogram bins for a feature.
        random_splits: Whether to try only one random threshold for each feature, as extra trees do.
        random_state: An integer seed or a `RandomState`. `None` is a fixed seed, so fits are reproducible.
        n_jobs: The number of threads that grow trees. `None` and -1 mean all cores.

    Attributes:
        classes_: The labels, sorted. Only if the trees are a classifier.
        n_features_in_: The number of columns seen in `fit`.
        feature_names_in_: Their names, if `X` was a frame whose column names are all strings.
        forest_: The trees, as a `Forest` of flat arrays.
        columns_: The internal object that turns a frame into the trees' matrix, or `None` if none is needed.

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
        """Grow the trees, or import those of `ensemble`.

        Args:
            X: An array, a sparse matrix or a frame, of shape (rows, columns). NaN is a missing value.
            y: Each row's class, regression target or relevance grade. A fitted ensemble needs none.
            sample_weight: The weight of each row. By default all are equal.
            groups: For ranking, each row's query or request. A group's rows need not be adjacent.

        Returns:
            The fitted encoder.

        Raises:
            DataError: If the rows or the labels do not suit the objective or the ensemble.
            SettingError: If a parameter is out of range, or is for growing trees and there is an ensemble.
        """
        self._fit(X, y, sample_weight, groups)
        return self

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Any:
        """Fit the encoder and transform the training rows, leaving each row's label out of its encodings.

        Args:
            X, y, sample_weight, groups: As for `fit`.

        Returns:
            A float32 CSR matrix of shape (rows, leaves of all trees). Each row has a 1 for each tree.

        Raises:
            DataError, SettingError: As for `fit`.
        """
        return self._one_hots(self._fit(X, y, sample_weight, groups))

    def transform(self, X: Any) -> Any:
        """Encode rows as one-hots of their leaves.

        Args:
            X: The rows, with the columns that `fit` was given.

        Returns:
            A float32 CSR matrix of shape (rows, leaves of all trees). Each row has a 1 for each tree.

        Raises:
            NotFittedError: If the encoder has not been fitted.
            ValueError: If the rows cannot be read, or their columns do not match.
        """
        return self._one_hots(self._matrix(X))

    def apply(self, X: Any) -> Array:
        """Find the leaf that each row reaches in each tree.

        Args:
            X: The rows, with the columns that `fit` was given.

        Returns:
            The leaves, numbered from 0 within each tree, of shape (rows, trees).

        Raises:
            NotFittedError: If the encoder has not been fitted.
            ValueError: If the rows cannot be read, or their columns do not match.
        """
        matrix = self._matrix(X)
        return self.forest_.leaves(matrix)

    def predict(self, X: Any) -> Array:
        """Predict with the trees alone.

        Args:
            X: The rows, with the columns that `fit` was given.

        Returns:
            For each row, by the objective: the most likely class, the regression's prediction, or a score
            by which to rank the rows of a group.

        Raises:
            NotFittedError: If the encoder has not been fitted.
            ValueError: If the rows cannot be read, or their columns do not match.
        """
        if hasattr(self, "classes_"):
            return self.classes_[self.predict_proba(X).argmax(1)]
        matrix = self._matrix(X)
        return self.forest_.predictions(matrix)

    @available_if(_gives_probabilities)
    def predict_proba(self, X: Any) -> Array:
        """Predict the probability of each class. This method exists only if the trees are a classifier.

        Args:
            X: The rows, with the columns that `fit` was given.

        Returns:
            The probabilities, of shape (rows, classes), in the order of `classes_`.

        Raises:
            NotFittedError: If the encoder has not been fitted.
            ValueError: If the rows cannot be read, or their columns do not match.
        """
        matrix = self._matrix(X)
        probability = self.forest_.probabilities(matrix)
        return np.column_stack((1 - probability, probability)) if probability.ndim == 1 else probability

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Name the columns that `transform` returns.

        Args:
            input_features: The names of the input columns. They are only checked against those of `fit`.

        Returns:
            An array with a name such as "tree0_leaf3" for each leaf.

        Raises:
            NotFittedError: If the encoder has not been fitted.
            ValueError: If `input_features` does not match the columns that `fit` was given.
        """
        check_is_fitted(self)
        _check_feature_names_in(self, input_features, generate_names=False)
        sizes = enumerate(np.diff(self.forest_.leaf_offsets))
        return np.array([f"tree{tree}_leaf{leaf}" for tree, size in sizes for leaf in range(size)], object)

    def _fit(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> Any:
        """Fit, and return the training rows as the trees saw them."""
        forget_fit(self)
        if self.ensemble is not None:
            return self._import_ensemble(X, y, sample_weight, groups)
        if y is None:
            raise DataError("LeafEncoder requires y to be passed, but the target y is None")
        frame = as_frame(X)
        threads = threads_of(self.n_jobs)
        objective, labels = self._objective_and_labels(column_or_1d(y, warn=True), groups)
        needs_encoder = frame is not None and (
            bool(text_columns(frame)) or (objective == "logistic" and may_hold_ids(frame))
        )
        X = read_table(self, X, None) if needs_encoder else checked_matrix(self, X, reset=True)
        check_label_count(labels, X.shape[0])
        settings = self._settings(len(labels))
        weight = weights_of(sample_weight, len(labels))
        self.columns_: TargetEncoding | EnsembleColumns | None = None
        if needs_encoder:
            self.columns_, X = TargetEncoding.fit(X, labels, objective, weight, settings.seed)
        self.forest_: Forest = grow(
            X, labels, settings.leaves, objective=objective, weight=weight, groups=groups, seed=settings.seed,
            threads=threads,
        )  # fmt: skip
        return X

    def _objective_and_labels(self, y: Array, groups: Any) -> tuple[Any, Array]:
        """Return the objective and the labels in the form that it takes. For classes, set `classes_`."""
        assert_all_finite(y, input_name="y")
        objective = self.objective or ("lambdarank" if groups is not None else None)
        may_be_regression = objective is None and y.dtype.kind in "iuf"
        if may_be_regression and ((y % 1).any() or len(np.unique(y)) > _MOST_CLASSES):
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

    def _growing_parameters(self) -> dict[str, Any]:
        """Return those of `_GROWING_PARAMETERS` that the user has set."""
        values = {name: getattr(self, name) for name in sorted(_GROWING_PARAMETERS)}
        return {name: value for name, value in values.items() if value is not None}

    def _settings(self, rows: int) -> Settings:
        """Return settings whose `leaves` are the user's tree settings over the defaults of their kind."""
        given = {
            name: value for name, value in self._growing_parameters().items() if hasattr(TreeSettings, name)
        }
        settings = Settings().changed({"leaves": given, **seed_setting(self.random_state)})
        if settings.leaves.kind != "gbdt":
            settings = settings.changed({"leaves": settings.of_member(settings.leaves.kind)})
        min_rows = min(settings.leaves.min_rows, small_leaves(rows))
        return settings.changed({"leaves": {"min_rows": min_rows} | given})

    def _import_ensemble(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> Any:
        """Import the trees of `ensemble`, fitting a clone first if necessary, and return the rows' matrix."""
        given = self._growing_parameters()
        if given or groups is not None:
            name = next(iter(given), "groups")
            raise SettingError(
                f"{name} is for trees that LeafEncoder grows; it does not apply to an ensemble"
            )
        ensemble = self.ensemble.estimator if isinstance(self.ensemble, FrozenEstimator) else self.ensemble
        if not _is_fitted(ensemble):
            weighted = {} if sample_weight is None else {"sample_weight": sample_weight}
            ensemble = clone(ensemble).fit(X, y, **weighted)
        forest = flatten(ensemble)
        self.columns_ = EnsembleColumns.of(ensemble, as_frame(X))
        matrix = checked_matrix(self, self.columns_.matrix(X), reset=True)
        if matrix.shape[1] != forest.n_features:
            raise DataError(f"X has {matrix.shape[1]} features, but the ensemble expects {forest.n_features}")
        if hasattr(ensemble, "classes_") and Link(forest.link).gives_probabilities:
            self.classes_ = ensemble.classes_
        self.forest_ = forest
        return matrix

    def _matrix(self, X: Any) -> Any:
        """Return new rows as the matrix that the fitted trees take."""
        check_is_fitted(self)
        if isinstance(self.columns_, TargetEncoding):
            return self.columns_.matrix(read_table(self, X, self.columns_.reader))
        return checked_matrix(self, self.columns_.matrix(X) if self.columns_ else X, reset=False)

    def _one_hots(self, matrix: Any) -> Any:
        columns = self.forest_.leaves(matrix)
        columns += self.forest_.leaf_offsets[:-1].astype(columns.dtype)
        rows, trees = columns.shape
        ones = np.ones(columns.size, NUMBER)
        offsets = np.arange(rows + 1) * trees
        return sparse.csr_matrix((ones, columns.ravel(), offsets), (rows, self.forest_.n_leaves))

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
    """Return whether the ensemble is fitted. A non-estimator, such as a LightGBM booster, always is."""
    try:
        if isinstance(ensemble, BaseEstimator):
            check_is_fitted(ensemble)
    except NotFittedError:
        return False
    return True
