"""Point metrics on 0/1 labels and probabilities. Each is a float, and NaN where it is undefined.

These trust their input and need only numpy. `evaluate` checks its input and adds intervals.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from ctr.metrics.entropy import entropy, row_losses


def log_loss(label: ArrayLike, probability: ArrayLike, weight: ArrayLike | None = None) -> float:
    """The mean negative log likelihood, in nats.

    >>> round(log_loss([0, 1], [0.5, 0.5]), 4)
    0.6931
    """
    return _mean(row_losses(label, probability), weight)


def normalized_entropy(label: ArrayLike, probability: ArrayLike, weight: ArrayLike | None = None) -> float:
    """Log loss over that of always predicting these rows' own click rate. Below 1 is better than that."""
    return _ratio(log_loss(label, probability, weight), entropy(_mean(label, weight)))


def auc(label: ArrayLike, probability: ArrayLike, weight: ArrayLike | None = None) -> float:
    """The chance that a positive row outscores a negative one; a tie counts half.

    >>> auc([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    0.75
    """
    score = np.asarray(probability)
    positive = np.asarray(label) > 0
    mass = np.ones(len(score)) if weight is None else np.asarray(weight, np.float64)
    negatives, positives = _ascending(score, mass, ~positive), _ascending(score, mass, positive)
    below = np.concatenate([[0.0], np.cumsum(negatives[1])])
    beaten = sum(below[np.searchsorted(negatives[0], positives[0], side)] for side in ("left", "right")) / 2
    return _ratio(float(np.sum(beaten * positives[1])), float(below[-1] * positives[1].sum()))


def calibration(label: ArrayLike, probability: ArrayLike, weight: ArrayLike | None = None) -> float:
    """Predicted clicks over observed clicks. Above 1, the model predicts too many."""
    return _ratio(_mean(probability, weight), _mean(label, weight))


def _ascending(score: np.ndarray, mass: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    score = score[chosen]
    order = np.argsort(score)
    return score[order], mass[chosen][order]


def _mean(values: ArrayLike, weight: ArrayLike | None) -> float:
    values = np.asarray(values)
    if weight is None:
        return _ratio(float(values.sum(dtype=np.float64)), len(values))
    weight = np.asarray(weight, np.float64)
    return _ratio(float((values * weight).sum()), float(weight.sum()))


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator > 0 else math.nan
