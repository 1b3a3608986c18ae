"""Prepares numeric columns for the network: a log scale, then standardisation by running moments.

`moments` has three rows: each column's count, mean and variance.
"""

import numpy as np

from ctr.dataset.rows import NUMBER, Array

_LARGEST = 1e30  # larger magnitudes, infinity included, are clipped to this
_MOST_DEVIATIONS = 4.0  # values are clipped at this many standard deviations from the mean
_LEAST_RATE = 1e-6  # keeps a logit finite in float32
_MISSING = 1000.0  # stands for NaN, since stored state must be finite; no number squashes to this much


def squashed(numbers: Array) -> Array:
    """Return the numbers on a signed log scale (arcsinh), with a finite marker in place of NaN."""
    scaled = np.arcsinh(np.clip(numbers, -_LARGEST, _LARGEST, dtype=np.float64))
    return np.nan_to_num(scaled, nan=_MISSING).astype(NUMBER)


def squashed_encodings(matrix: Array, rates: tuple[int, ...]) -> Array:
    """Return the trees' matrix `squashed`, but with the click rates in the columns `rates` as logits."""
    values = squashed(matrix)
    rate = np.clip(matrix[:, rates], _LEAST_RATE, 1 - _LEAST_RATE)
    values[:, rates] = np.log(rate / (1 - rate))
    return values


def standardised(values: Array, moments: Array) -> Array:
    """Centre and scale `squashed` values to lie between -1 and 1. Missing values become 0."""
    _, mean, variance = moments
    deviations = (values - mean) / np.sqrt(np.maximum(variance, 1e-12))
    return np.where(values == _MISSING, 0, np.clip(deviations / _MOST_DEVIATIONS, -1, 1))


def add_to_moments(values: Array, moments: Array) -> None:
    """Update `moments` in place with more rows of `squashed` values, skipping missing ones."""
    count, mean, variance = moments
    present = values != _MISSING
    old_count = count.copy()
    count += present.sum(axis=0)
    shift = np.sum(values - mean, axis=0, where=present) / np.maximum(count, 1)
    mean += shift
    squares = old_count * (variance + shift**2) + np.sum((values - mean) ** 2, axis=0, where=present)
    variance[:] = squares / np.maximum(count, 1)
