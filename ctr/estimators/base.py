"""scikit-learn's protocol for a classifier of two classes that can go on learning."""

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
from ctr.estimators.inputs import forget_fit, weights_of
from ctr.model.stacker import sigmoid


@dataclass(frozen=True)
class Target:
    """The labels and weights of some rows, and the name that `y` had."""

    label: Array  # (rows,) NUMBER, 0 or 1
    weight: Array | None
    name: str | None = None

    @property
    def weights(self) -> Array:
        return np.ones(len(self.label), NUMBER) if self.weight is None else self.weight

    @property
    def weight_unit(self) -> float:
        """The mean weight of the rows that count. Weights are divided by it, so only their ratios matter."""
        return 1.0 if self.weight is None else float(self.weight[self.weight > 0].mean(dtype=np.float64))

    @property
    def base_logit(self) -> float:
        """The logit of the click rate, kept finite by half a row of each class."""
        others, clicks = np.bincount(self.label > 0, self.weights, 2) / self.weight_unit + 0.5
        return float(np.log(clicks / others))


class OnlineClassifier(ClassifierMixin, BaseEstimator, ABC):
    """Turns any two labels into 0 and 1 for a fitted `core_`, which has `learn` and `logits`."""

    core_: Any

    @abstractmethod
    def _read(self, X: Any, reset: bool) -> Any:
        """`X`, checked, in the form that the core takes."""

    @abstractmethod
    def _start(self, X: Any, target: Target, streaming: bool) -> Any:
        """A core that has learned from these rows."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn afresh, and return the estimator.

        Args:
            X: An array, a sparse matrix or a frame. NaN is a missing value.
            y: The labels, which may be any two values.
            sample_weight: Each row's weight. Only the ratios matter.

        Raises:
            DataError: If the rows cannot be read, or the labels are not of two classes.
            SettingError: If a parameter is out of range or inapplicable.
        """
        return self._fit(X, y, None, sample_weight, streaming=False)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learn from more rows, in order unless they are sorted by label, and return the estimator.

        After the first call, pieces of any size give the same model. The errors are those of `fit`.

        Args:
            X, y, sample_weight: As for `fit`.
            classes: Both labels, if the first call's rows have only one.
        """
        if not self.__sklearn_is_fitted__():
            return self._fit(X, y, classes, sample_weight, streaming=True)
        if classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise DataError(f"classes={classes!r} is not the same as in the first fit, {self.classes_!r}")
        X = self._read(X, reset=False)
        self.core_.learn(X, self._target(y, self._labels(y), sample_weight, X.shape[0]))
        return self

    def decision_function(self, X: Any) -> Array:
        """Return the logit of `classes_[1]` for each row of `X`."""
        X = self._fitted_input(X)
        return self._logits(X) * (1 if self._click else -1)

    def predict_proba(self, X: Any) -> Array:
        """Return the probabilities of `classes_` for the rows of `X`, of shape (rows, 2). None is 0 or 1."""
        logits = self.decision_function(X)
        return np.column_stack((sigmoid(-logits), sigmoid(logits)))

    def predict(self, X: Any) -> Array:
        """Return the likelier class of each row of `X`."""
        second = self.decision_function(X) > 0
        return self.classes_[second.astype(int)]

    def _fit(self, X: Any, y: Any, classes: Any, sample_weight: Any, streaming: bool) -> Self:
        self.core_ = self._start(*self._first_rows(X, y, classes, sample_weight, streaming), streaming)
        return self

    def _first_rows(
        self, X: Any, y: Any, classes: Any, sample_weight: Any, streaming: bool
    ) -> tuple[Any, Target]:
        """Forget any earlier fit, and take the classes and the columns from these rows."""
        forget_fit(self)
        labels = self._labels(y)
        X = self._read(X, reset=True)
        self.classes_ = _two_classes(labels if classes is None else np.asarray(classes), streaming)
        self._click = self._click_class()
        target = self._target(y, labels, sample_weight, X.shape[0])
        if not target.weights.any():
            raise DataError("every sample_weight is zero")
        if not streaming and np.ptp(target.label[target.weights > 0]) == 0:
            raise DataError("only one class has any sample_weight; training needs both")
        return X, target

    def _click_class(self) -> int:
        """Which of `classes_` the core knows as 1."""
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
        if len(labels) != rows:
            raise DataError(f"X and y have inconsistent numbers of samples: {rows:,} and {len(labels):,}")
        clicked = labels == self.classes_[self._click]
        if len(wrong := np.flatnonzero(~clicked & (labels != self.classes_[1 - self._click]))):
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

    # The core travels as bytes: joblib would otherwise map its tables read-only, and kernels write to them.
    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        return state | {"core_": pickle.dumps(self.core_, protocol=4)} if "core_" in state else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"core_": pickle.loads(state["core_"])} if "core_" in state else state)


def _two_classes(labels: Array, streaming: bool) -> Array:
    if labels.dtype == object and len(gaps := np.flatnonzero(np.equal(labels, np.array(None)))):
        raise DataError(f"row {gaps[0] + 1}: the label is missing")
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
