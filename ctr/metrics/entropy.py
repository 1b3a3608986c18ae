"""Log losses of single rows and of a rate. These need only numpy."""

import math

import numpy as np
from numpy.typing import ArrayLike

# A probability of exactly 0 or 1 is moved in by this much, as in scikit-learn, to keep the loss finite.
EPSILON = float(np.finfo(np.float64).eps)


def row_losses(label: ArrayLike, probability: ArrayLike) -> np.ndarray:
    """Each row's log loss. A label between 0 and 1 is a click rate, and gives the mean of its impressions."""
    likelihood, label = np.array(probability, np.float64), np.asarray(label)
    if label.dtype.kind == "f" and ((label > 0) & (label < 1)).any():
        return label * row_losses(True, likelihood) + (1 - label) * row_losses(False, likelihood)
    np.subtract(1.0, likelihood, out=likelihood, where=label <= 0)
    np.clip(likelihood, EPSILON, 1 - EPSILON, out=likelihood)
    return np.negative(np.log(likelihood, out=likelihood), out=likelihood)


def entropy(rate: float) -> float:
    """The log loss of always predicting `rate` where that is the click rate."""
    return -rate * math.log(rate) - (1 - rate) * math.log1p(-rate) if 0 < rate < 1 else 0.0
