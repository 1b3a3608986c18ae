"""Metrics of 0/1 labels and probabilities as single numbers, which are NaN where they are undefined.

These functions do not check their input, and importing them loads only numpy. `evaluate` checks its input
and adds confidence intervals.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from ctr.metrics.entropy import row_losses
from ctr.metrics.outcomes import Outcomes


def log_loss(label: ArrayLike, probability: ArrayLike, weight: ArrayLike | None = None) -> float:
    """Return the mean negative log likelihood, in nats.

    >>> round(log_loss([0, 1], [0.5, 0.5]), 4)
    0.6931
    """
    return _mean(row_losses(label, probability), weight)


def auc(label: ArrayLike, probability: ArrayLike, weight: ArrayLike | None = None) -> float:
    """Return the chance that a positive row outscores a negative one. A tie counts half.

    >>> auc([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    0.75
    """
    from ctr.metrics.ranking import Ranking  # imports scipy

    outcomes = Outcomes(np.asarray(label) > 0, None if weight is None else np.asarray(weight, np.float64))
    if not len(outcomes):
        return math.nan
    return Ranking(outcomes, np.asarray(probability)).auc().value


def calibration(label: ArrayLike, probability: ArrayLike, weight: ArrayLike | None = None) -> float:
    """Return predicted clicks divided by observed clicks. Above 1, the model predicts too many."""
    return _ratio(_mean(probability, weight), _mean(label, weight))


def _mean(values: ArrayLike, weight: ArrayLike | None) -> float:
    values = np.asarray(values)
    if weight is None:
        return _ratio(float(values.sum(dtype=np.float64)), len(values))
    weight = np.asarray(weight, np.float64)
    return _ratio(float((values * weight).sum()), float(weight.sum()))


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator > 0 else math.nan
