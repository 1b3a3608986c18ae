"""The pipeline's stacker, for predictions that any models have made."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import logit
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from ctr.dataset.order import learning_order
from ctr.dataset.rows import Array
from ctr.errors import DataError
from ctr.estimators.base import OnlineClassifier, Target
from ctr.estimators.inputs import checked_matrix
from ctr.model.stacker import Stacker


@dataclass(frozen=True)
class _BlendCore:
    """A fitted stacker, and the mean weight of the rows that it was fitted on."""

    stacker: Stacker
    weight_unit: float

    def learn(self, logits: Array, target: Target) -> None:
        # A row without a weight counts as one of the mean weight.
        weight = target.weights if target.weight is None else target.weight / self.weight_unit
        order = learning_order(target.label, 0)
        self.stacker.learn(logits[order], target.label[order], weight[order])

    def logits(self, logits: Array) -> Array:
        return self.stacker.predict(logits)


class Blender(OnlineClassifier):
    """Blends several models' probabilities into a calibrated one, by non-negative weights on their logits.

    `X` has a column for each model, with its probability of `classes_[1]`. A value that is missing, or is not
    from 0 to 1, raises a `DataError`. Fit the blender on out-of-fold predictions, or make it the
    `final_estimator` of a `StackingClassifier`. It has no parameters.

    Attributes:
        classes_: The two labels, sorted.
        n_features_in_: The number of models.
        feature_names_in_: The names of the columns, if `X` was a frame whose column names are all strings.
        weights_: The weight of each column's logit, of shape (models,).

    >>> random = np.random.default_rng(0)
    >>> truth, noise = random.beta(2, 8, (2, 20_000))
    >>> Blender().fit(np.c_[truth, noise], random.random(20_000) < truth).weights_.round(1).tolist()
    [1.0, 0.0]
    """

    @property
    def weights_(self) -> Array:
        """The weight of each column's logit."""
        check_is_fitted(self)
        return self.core_.stacker.weights.copy()

    def _read(self, X: Any, reset: bool) -> Array:
        X = checked_matrix(self, X, reset, dtype=[np.float64])
        X = X.toarray() if sparse.issparse(X) else X
        if len(wrong := np.argwhere(~((X >= 0) & (X <= 1)))):
            row, column = wrong[0]
            raise DataError(f"row {row + 1}, column {column + 1}: {X[row, column]} is not a probability")
        return np.ascontiguousarray(logit(X))

    def _fit_core(self, X: Array, target: Target, streaming: bool) -> _BlendCore:
        weight = target.weights / target.weight_unit
        return _BlendCore(Stacker.fit(X, target.label, weight, target.base_logit), target.weight_unit)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = False
        tags.input_tags.positive_only = True
        return tags
