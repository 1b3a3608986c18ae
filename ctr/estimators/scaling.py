"""Standardises a matrix's columns, so that the same step sizes suit ages, prices and one-hots."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from ctr.dataset.rows import NUMBER, Array
from ctr.members.inputs import TokenRules

# A scaling is fitted on a sample of rows with about this many non-zero values.
_SAMPLE_VALUES = 1 << 20
# The share of a column's values, at each end, that is winsorized before its mean and spread are measured.
_TRIMMED = 0.01
# A scaled value grows only logarithmically beyond `_LINEAR` spreads, and not at all beyond `_FARTHEST`.
_LINEAR = 5.0
_FARTHEST = 25.0


@dataclass(frozen=True)
class Scaling:
    """Maps each value x to `shrink * (x - centre) / spread`.

    Attributes:
        centre: Each column's mean if it is mostly non-zero, and otherwise 0, so that it stays sparse.
        spread: Each centred column's standard deviation. For another, the RMS of its non-zero values.
        shrink: A factor of at most 1 for all columns, which scales down rows that have many values.
    """

    centre: Array
    spread: Array
    shrink: float

    @staticmethod
    def fit(X: sparse.csr_array) -> "Scaling":
        """Fit a scaling that is robust to outliers. Columns of 0 and 1 get centre 0 and spread 1."""
        rows, columns = X.shape
        # Rows of many values are scaled down, as the pipeline does with rows of many tokens.
        shrink = math.sqrt(TokenRules.usual_tokens / max(X.nnz / rows, TokenRules.usual_tokens))
        if (X.data == 1).all():
            return Scaling(np.zeros(columns), np.ones(columns), shrink)
        if X.nnz > _SAMPLE_VALUES:
            X = X[np.random.default_rng(0).choice(rows, rows * _SAMPLE_VALUES // X.nnz + 1, replace=False)]
        is_finite = np.abs(X.data) <= np.finfo(NUMBER).max
        # The number of rows in which each column is not missing. Zeros count.
        present = np.maximum(X.shape[0] - np.bincount(X.indices[~is_finite], minlength=columns), 1)
        column, value = _winsorized(X.indices[is_finite], X.data[is_finite].astype(np.float64))

        def column_sums(values: Array) -> Array:
            return np.bincount(column, values, columns)

        # Statistics of the non-zero values alone.
        nonzeros = np.bincount(column, minlength=columns)
        sums = column_sums(value)
        nonzero_mean = sums / np.maximum(nonzeros, 1)
        nonzero_rms = np.sqrt(column_sums(value**2) / np.maximum(nonzeros, 1))
        varies = column_sums((value - nonzero_mean[column]) ** 2) > (1e-9 * nonzero_rms) ** 2

        # Statistics that include the zeros.
        mean = sums / present
        squares = column_sums((value - mean[column]) ** 2) + (present - nonzeros) * mean**2
        deviation = np.sqrt(squares / present)

        is_centred = varies & (nonzeros > present / 2)
        spread = np.where(is_centred, deviation, nonzero_rms)
        return Scaling(np.where(is_centred, mean, 0), np.where(spread > 0, spread, 1), shrink)

    @cached_property
    def is_identity(self) -> bool:
        """Whether every centre is 0, and every factor 1."""
        return self.shrink == 1 and not self.centre.any() and bool((self.spread == 1).all())

    @cached_property
    def _centred_columns(self) -> Array:
        return np.flatnonzero(self.centre)

    def apply(self, X: sparse.csr_array) -> sparse.csr_array:
        """Return `X` scaled, with extreme values pulled in. NaN stays NaN."""
        if len(centred := self._centred_columns):
            rows = X.shape[0]
            centres = np.tile(self.centre[centred], rows)
            offsets = np.arange(rows + 1) * len(centred)
            X = X - sparse.csr_array((centres, np.tile(centred, rows), offsets), X.shape)
        with np.errstate(over="ignore"):
            value = X.data / self.spread[X.indices]
        far = np.flatnonzero(np.abs(value) > _LINEAR)
        excess = np.minimum(np.abs(value[far]), _FARTHEST) - _LINEAR
        value[far] = np.copysign(_LINEAR + np.log1p(excess), value[far])
        return sparse.csr_array((value * self.shrink, X.indices, X.indptr), X.shape)


def _winsorized(column: Array, value: Array) -> tuple[Array, Array]:
    """Return the entries sorted by column, with each column's most extreme values clipped."""
    order = np.lexsort((value, column))
    column, value = column[order], value[order]
    counts = np.bincount(column)
    ends = counts.cumsum()
    trim = np.minimum(np.ceil(_TRIMMED * counts).astype(int), counts // 10)
    lowest = value[(ends - counts + trim)[column]]
    highest = value[(ends - 1 - trim)[column]]
    return column, value.clip(lowest, highest)
