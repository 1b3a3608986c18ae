"""A quick test of whether some features explain what a model leaves over.

A correction of the model's logit is fitted on earlier rows. Its gain is the loss that it saves on later ones.
"""

from dataclasses import dataclass, replace

import numpy as np

from ctr.dataset.rows import NUMBER, Array, Rows
from ctr.metrics.entropy import logit_losses
from ctr.model.stacker import sigmoid

_FITTED_SHARE = 0.6  # of the rows, the earliest
_PRIOR_PRECISION = 20.0  # of the prior that shrinks a bin's correction toward 0
_RIDGE = 0.5  # a linear correction's penalty, as a share of the curvature of one standardised feature
_LEAST_ERRORS = 3.0  # the standard errors that a gain must exceed


@dataclass(frozen=True)
class Residuals:
    """Rows in order of time, and the logits that a model gave them before it learned them."""

    rows: Rows
    logits: Array

    @property
    def _cut(self) -> int:
        return int(_FITTED_SHARE * len(self.rows))

    def corrected(self, bins: Array) -> "Residuals":
        """Correct the logits in each bin, a feature at a time. `bins` has shape (features, rows)."""
        logits = self.logits.astype(NUMBER)
        cut = self._cut
        label, weight = self.rows.labels[:cut], self.rows.weights[:cut]
        for feature in bins:
            p = sigmoid(logits[:cut])
            size = int(feature.max()) + 1
            residual = np.bincount(feature[:cut], weight * (label - p), size)
            hessian = np.bincount(feature[:cut], weight * p * (1 - p), size)
            logits += (residual / (hessian + _PRIOR_PRECISION)).astype(NUMBER)[feature]
        return replace(self, logits=logits)

    def linearly_corrected(self, features: Array) -> "Residuals":
        """Correct the logits by one Newton step of ridge regression on features of shape (rows, features)."""
        features = np.nan_to_num(features)
        inputs = (features - features.mean(axis=0)) / np.maximum(features.std(axis=0), 1e-9)
        cut = self._cut
        p = sigmoid(self.logits[:cut])
        weight = self.rows.weights[:cut]
        curvature = weight * p * (1 - p)
        hessian = (inputs[:cut].T * curvature) @ inputs[:cut]
        ridge = (_RIDGE * curvature.sum() + _PRIOR_PRECISION) * np.eye(len(hessian))
        step = np.linalg.solve(hessian + ridge, (weight * (self.rows.labels[:cut] - p)) @ inputs[:cut])
        return replace(self, logits=self.logits + inputs @ step)

    def gain_over(self, other: "Residuals") -> float:
        """Return the share of the other's loss that this saves on later rows, or 0 if it may be chance."""
        before, after = other._later_losses(), self._later_losses()
        saved = before - after
        is_clear = saved.sum() > _LEAST_ERRORS * saved.std() * len(saved) ** 0.5
        return float(saved.sum() / before.sum()) if is_clear else 0.0

    def _later_losses(self) -> Array:
        later = slice(self._cut, None)
        logits = self.logits[later]
        return self.rows.weights[later] * logit_losses(self.rows.labels[later], logits)
