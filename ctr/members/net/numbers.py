"""Numbers as a network takes them: on a log scale, in deviations from their running mean."""

import numpy as np

from ctr.dataset.rows import NUMBER, Array

_LARGEST, _MOST_DEVIATIONS = 1e30, 4.0
_MISSING = 1000.0  # beyond any number on the log scale; state must be finite


def squashed(numbers: Array) -> Array:
    """Finite values on a log scale, from any numbers."""
    return np.nan_to_num(
        np.arcsinh(np.clip(numbers, -_LARGEST, _LARGEST, dtype=np.float64)), nan=_MISSING
    ).astype(NUMBER)


def standardised(values: Array, moments: Array) -> Array:
    """`squashed` values, from -1 to 1. `moments` has rows for each column's count, mean and variance."""
    _, mean, variance = moments
    deviations = (values - mean) / np.sqrt(np.maximum(variance, 1e-12))
    return np.where(values == _MISSING, 0, np.clip(deviations / _MOST_DEVIATIONS, -1, 1))


def add_to_moments(values: Array, moments: Array) -> None:
    count, mean, variance = moments
    present, before = values != _MISSING, count.copy()
    count += present.sum(axis=0)
    shift = np.sum(values - mean, axis=0, where=present) / np.maximum(count, 1)
    mean += shift
    squares = before * (variance + shift**2) + np.sum((values - mean) ** 2, axis=0, where=present)
    variance[:] = squares / np.maximum(count, 1)
