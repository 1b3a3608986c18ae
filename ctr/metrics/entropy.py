"""The log loss of single rows, and the logit and entropy of a click rate. This module imports only numpy."""

import math

import numpy as np
from numpy.typing import ArrayLike

# Probabilities are clipped to this distance from 0 and 1, as in scikit-learn, to keep the loss finite.
EPSILON = float(np.finfo(np.float64).eps)


def row_losses(label: ArrayLike, probability: ArrayLike) -> np.ndarray:
    """Return each row's log loss.

    A label strictly between 0 and 1 is a click rate, and gives the mean loss of the row's impressions.
    """
    likelihood = np.array(probability, np.float64)  # a copy, because it is overwritten below
    label = np.asarray(label)
    if label.dtype.kind == "f" and ((label > 0) & (label < 1)).any():
        return label * row_losses(True, likelihood) + (1 - label) * row_losses(False, likelihood)
    np.subtract(1.0, likelihood, out=likelihood, where=label <= 0)
    np.clip(likelihood, EPSILON, 1 - EPSILON, out=likelihood)
    return np.negative(np.log(likelihood, out=likelihood), out=likelihood)


def logit_losses(label: ArrayLike, logits: np.ndarray) -> np.ndarray:
    """Return each row's log loss, given its logit. `np.logaddexp` would take several times as long."""
    return np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits))) - np.multiply(label, logits)


def log_odds(rate: float) -> float:
    """Return the logit of a click rate, which must lie strictly between 0 and 1."""
    return math.log(rate / (1 - rate))


def entropy(rate: float) -> float:
    """Return the log loss of always predicting `rate` on rows whose click rate is `rate`."""
    return -rate * math.log(rate) - (1 - rate) * math.log1p(-rate) if 0 < rate < 1 else 0.0
