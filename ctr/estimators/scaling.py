"""Brings a matrix's columns to one scale, so that the same steps suit ages, prices and one-hots."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from ctr.dataset.rows import NUMBER, Array
from ctr.members.inputs import TokenRules

_SAMPLE_VALUES = 1 << 20
_TRIMMED = 0.01
# Beyond this many spreads a value grows as its logarithm, and beyond the second figure not at all.
_LINEAR = 5.0
_FARTHEST = 25.0


@dataclass(frozen=True)
class Scaling:
    """value = shrink * (x - centre) / spread. Only columns that are mostly filled have a centre."""

    centre: Array
    spread: Array
    shrink: float

    @staticmethod
    def fit(X: sparse.csr_array) -> "Scaling":
        """Fit a scaling that outliers do not sway, and under which columns of 0 and 1 keep their values."""
        rows, columns = X.shape
        # Rows of many values are scaled down, as the pipeline does with rows of many tokens.
        shrink = math.sqrt(TokenRules.usual_tokens / max(X.nnz / rows, TokenRules.usual_tokens))
        if (X.data == 1).all():
            return Scaling(np.zeros(columns), np.ones(columns), shrink)
        if X.nnz > _SAMPLE_VALUES:
            X = X[np.random.default_rng(0).choice(rows, rows * _SAMPLE_VALUES // X.nnz + 1, replace=False)]
        known = np.abs(X.data) <= np.finfo(NUMBER).max
        present = np.maximum(X.shape[0] - np.bincount(X.indices[~known], minlength=columns), 1)
        column, value = _winsorized(X.indices[known], X.data[known].astype(np.float64))

        def total(values: Array | None) -> Array:
            return np.bincount(column, values, columns)

        filled = total(None)
        mean = total(value) / present
        size = np.sqrt(total(value**2) / np.maximum(filled, 1))
        varies = total((value - (total(value) / np.maximum(filled, 1))[column]) ** 2) > (1e-9 * size) ** 2
        centred = varies & (filled > present / 2)
        deviation = np.sqrt((total((value - mean[column]) ** 2) + (present - filled) * mean**2) / present)
        spread = np.where(centred, deviation, size)
        return Scaling(np.where(centred, mean, 0), np.where(spread > 0, spread, 1), shrink)

    @cached_property
    def is_identity(self) -> bool:
        return self.shrink == 1 and not self.centre.any() and bool((self.spread == 1).all())

    @cached_property
    def _centred(self) -> Array:
        return np.flatnonzero(self.centre)

    def apply(self, X: sparse.csr_array) -> sparse.csr_array:
        """Return `X` scaled, with extreme values pulled in. NaN stays NaN."""
        if len(centred := self._centred):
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
    """The entries by column, with each column's most extreme values pulled in to the next ones."""
    order = np.lexsort((value, column))
    column, value = column[order], value[order]
    counts = np.bincount(column)
    ends = counts.cumsum()
    trim = np.minimum(np.ceil(_TRIMMED * counts).astype(int), counts // 10)
    return column, value.clip(value[(ends - counts + trim)[column]], value[(ends - 1 - trim)[column]])
