"""The base class of our classifiers: scikit-learn's interface for binary labels, with `partial_fit`."""

import pickle
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, assert_all_finite
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from ctr.dataset.rows import NUMBER, Array
from ctr.errors import DataError
from ctr.estimators.inputs import check_label_count, forget_fit, weights_of
from ctr.model.stacker import sigmoid


@dataclass(frozen=True)
class Target:
    """The labels and weights of some rows, and the name of `y` if it had one."""

    label: Array  # (rows,) NUMBER, 0 or 1
    weight: Array | None
    name: str | None = None

    @property
    def weights(self) -> Array:
        """The weights, which are all 1 if none were given."""
        return np.ones(len(self.label), NUMBER) if self.weight is None else self.weight

    @property
    def weight_unit(self) -> float:
        """The mean of the positive weights. Weights are divided by it, so that only their ratios matter."""
        return 1.0 if self.weight is None else float(self.weight[self.weight > 0].mean(dtype=np.float64))

    @property
    def base_logit(self) -> float:
        """The logit of the click rate. Half a row is added to each class, to keep it finite."""
        others, clicks = np.bincount(self.label > 0, self.weights, 2) / self.weight_unit + 0.5
        return float(np.log(clicks / others))


class OnlineClassifier(ClassifierMixin, BaseEstimator, ABC):
    """A binary classifier that can go on learning after it is fitted.

    It maps any two labels to 0 and 1, and leaves the rest to a *core*, which `_fit_core` builds.

    Attributes:
        classes_: The two labels, sorted.
        core_: The fitted core, an internal object with the methods `learn(X, target)` and `logits(X)`.
    """

    core_: Any

    @abstractmethod
    def _read(self, X: Any, reset: bool) -> Any:
        """Check `X` and return it in the form that the core takes. With `reset`, record its columns."""

    @abstractmethod
    def _fit_core(self, X: Any, target: Target, streaming: bool) -> Any:
        """Return a new core that has learned from these rows. `streaming` is true in `partial_fit`."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the classifier, discarding any earlier fit.

        Args:
            X: An array, a sparse matrix or a frame, of shape (rows, columns). NaN is a missing value.
            y: The label of each row. The labels may be any two values.
            sample_weight: The weight of each row. Only the ratios matter. By default all are equal.

        Returns:
            The fitted classifier.

        Raises:
            DataError: If the rows cannot be read, or the labels are not of two classes.
            SettingError: If a parameter is out of range or inapplicable.
        """
        return self._fit(X, y, None, sample_weight, streaming=False)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learn from more rows, or start a new fit if there is none.

        The rows are learned in the order given, unless they are sorted by label. After the first call, the
        model does not depend on how the rows are divided among calls, except for that reordering.

        Args:
            X: An array, a sparse matrix or a frame, with the same columns in every call.
            y: The label of each row.
            classes: Both labels. It is needed only if the rows of the first call are all of one class.
            sample_weight: The weight of each row, on the same scale in every call.

        Returns:
            The updated classifier.

        Raises:
            DataError: If the rows cannot be read, or the labels or `classes` differ from the first call's.
            SettingError: If a parameter is out of range or inapplicable.
        """
        if not self.__sklearn_is_fitted__():
            return self._fit(X, y, classes, sample_weight, streaming=True)
        if classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise DataError(f"classes={classes!r} is not the same as in the first fit, {self.classes_!r}")
        X = self._read(X, reset=False)
        self.core_.learn(X, self._target(y, self._labels(y), sample_weight, X.shape[0]))
        return self

    def decision_function(self, X: Any) -> Array:
        """Predict the logit of `classes_[1]`.

        Args:
            X: The rows to score, with the columns that `fit` was given.

        Returns:
            The logits, of shape (rows,).

        Raises:
            NotFittedError: If the classifier has not been fitted.
            ValueError: If the rows cannot be read, or their columns do not match.
        """
        logits = self._logits(self._fitted_input(X))
        return logits if self._click_index == 1 else -logits

    def predict_proba(self, X: Any) -> Array:
        """Predict the probability of each class.

        Args:
            X: The rows to score, with the columns that `fit` was given.

        Returns:
            Probabilities strictly between 0 and 1, of shape (rows, 2), in the order of `classes_`.

        Raises:
            NotFittedError: If the classifier has not been fitted.
            ValueError: If the rows cannot be read, or their columns do not match.
        """
        logits = self.decision_function(X)
        return np.column_stack((sigmoid(-logits), sigmoid(logits)))

    def predict(self, X: Any) -> Array:
        """Predict the more likely class.

        Args:
            X: The rows to classify, with the columns that `fit` was given.

        Returns:
            One of `classes_` for each row, of shape (rows,).

        Raises:
            NotFittedError: If the classifier has not been fitted.
            ValueError: If the rows cannot be read, or their columns do not match.
        """
        is_second_class = self.decision_function(X) > 0
        return self.classes_[is_second_class.astype(int)]

    def _fit(self, X: Any, y: Any, classes: Any, sample_weight: Any, streaming: bool) -> Self:
        X, target = self._begin_fit(X, y, classes, sample_weight, streaming)
        self.core_ = self._fit_core(X, target, streaming)
        return self

    def _begin_fit(
        self, X: Any, y: Any, classes: Any, sample_weight: Any, streaming: bool
    ) -> tuple[Any, Target]:
        """Forget any earlier fit, record the classes and columns, and return the checked rows and target."""
        forget_fit(self)
        labels = self._labels(y)
        X = self._read(X, reset=True)
        self.classes_ = _two_classes(labels if classes is None else np.asarray(classes), streaming)
        self._click_index = self._find_click_index()
        target = self._target(y, labels, sample_weight, X.shape[0])
        if not target.weights.any():
            raise DataError("every sample_weight is zero")
        if not streaming and np.ptp(target.label[target.weights > 0]) == 0:
            raise DataError("only one class has any sample_weight; training needs both")
        return X, target

    def _find_click_index(self) -> int:
        """Return the index in `classes_` of the label that the core learns as 1."""
        return 1

    def _logits(self, X: Any) -> Array:
        return self.core_.logits(X)

    def _fitted_input(self, X: Any) -> Any:
        check_is_fitted(self)
        return self._read(X, reset=False)

    def _labels(self, y: Any) -> Array:
        if y is None:
            raise DataError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        labels = column_or_1d(y, warn=True)
        assert_all_finite(labels, input_name="y")
        return labels

    def _target(self, y: Any, labels: Array, sample_weight: Any, rows: int) -> Target:
        """Convert `labels`, the checked form of `y`, to 0 and 1, and attach the weights and `y`'s name."""
        check_label_count(labels, rows)
        clicked = labels == self.classes_[self._click_index]
        wrong = np.flatnonzero(~clicked & (labels != self.classes_[1 - self._click_index]))
        if len(wrong):
            label = labels[wrong].tolist()[0]
            raise DataError(f"row {wrong[0] + 1}: the label {label!r} is not one of {self.classes_.tolist()}")
        name = getattr(y, "name", None)
        name = name.strip() if isinstance(name, str) else None
        return Target(clicked.astype(NUMBER), weights_of(sample_weight, rows), name)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "core_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags

    # Pickle the core as bytes, or joblib may memory-map its tables read-only, though kernels write to them.
    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        return state | {"core_": pickle.dumps(self.core_, protocol=4)} if "core_" in state else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"core_": pickle.loads(state["core_"])} if "core_" in state else state)


def _two_classes(labels: Array, streaming: bool) -> Array:
    """Return the sorted distinct labels, or raise a `DataError` unless there are exactly two."""
    if labels.dtype == object and len(missing := np.flatnonzero(np.equal(labels, np.array(None)))):
        raise DataError(f"row {missing[0] + 1}: the label is missing")
    check_classification_targets(labels)
    classes = np.unique(labels)
    if len(classes) > 2:
        raise DataError(
            f"Only binary classification is supported. y has {len(classes):,} classes, "
            f"starting with {classes[:5].tolist()}"
        )
    if len(classes) < 2:
        advice = "; name both with classes=" if streaming else ""
        raise DataError(f"y has one class, {classes.tolist()}, and training needs both{advice}")
    return classes
