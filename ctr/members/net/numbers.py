"""Prepares numeric columns for the network: a log scale, then standardisation by running moments.

`moments` has three rows: each column's count, mean and variance.
"""

import numpy as np

from ctr._core.jit import kernel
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
    """Return the trees' matrix on a signed log scale, with the click rates in the columns `rates` as logits.

    It is far wider than a row's own numbers, so it takes a logarithm, which is quicker than an arcsinh.
    """
    is_rate = np.zeros(matrix.shape[1], np.bool_)
    is_rate[list(rates)] = True
    values = np.empty(matrix.shape, NUMBER)
    _before_logarithm(matrix, is_rate, values)
    np.log(values, out=values)
    np.copyto(values, _MISSING, where=np.isnan(values))
    return values


def standardised(values: Array, moments: Array) -> Array:
    """Centre and scale `squashed` values to lie between -1 and 1. Missing values become 0."""
    _, mean, variance = moments
    result = np.empty(values.shape, NUMBER)
    _standardise(values, mean, 1 / (_MOST_DEVIATIONS * np.sqrt(np.maximum(variance, 1e-12))), result)
    return result


def add_to_moments(values: Array, moments: Array) -> None:
    """Update `moments` in place with more rows of `squashed` values, skipping missing ones."""
    count, mean, variance = moments
    sums = np.zeros(moments.shape)
    _sum_deviations(values, mean, sums[0], sums[1], sums[2])
    present, deviations, squares = sums
    divisor = np.maximum(count + present, 1)
    shift = deviations / divisor
    variance[:] = np.maximum((count * variance + squares) / divisor - shift**2, 0)
    mean += shift
    count += present


@kernel
def _before_logarithm(matrix: Array, is_rate: Array, values: Array) -> None:
    """Write a rate's odds; for any other x, 1 + x, or 1 / (1 - x) if it is negative. NaN stays NaN."""
    one = NUMBER(1)
    for row in range(len(matrix)):
        for column in range(len(is_rate)):
            x = matrix[row, column]
            rate = min(max(x, NUMBER(_LEAST_RATE)), NUMBER(1 - _LEAST_RATE))
            size = one + min(abs(x), NUMBER(_LARGEST))
            above = rate if is_rate[column] else (one if x < 0 else size)
            below = one - rate if is_rate[column] else (size if x < 0 else one)
            values[row, column] = above / below if x == x else x


@kernel
def _standardise(values: Array, mean: Array, scale: Array, result: Array) -> None:
    for row in range(len(values)):
        for column in range(len(mean)):
            scaled = min(max((values[row, column] - mean[column]) * scale[column], -1.0), 1.0)
            result[row, column] = 0.0 if values[row, column] == _MISSING else scaled


@kernel
def _sum_deviations(values: Array, mean: Array, present: Array, deviations: Array, squares: Array) -> None:
    """For each column, count the values present; sum their deviations from `mean` and the squares."""
    for row in range(len(values)):
        for column in range(len(mean)):
            is_present = values[row, column] != _MISSING
            deviation = values[row, column] - mean[column] if is_present else 0.0
            present[column] += is_present
            deviations[column] += deviation
            squares[column] += deviation * deviation
