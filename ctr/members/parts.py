"""What members take and give when they explain their logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ctr.dataset.rows import Array, Batch


@dataclass(frozen=True)
class Parts:
    """How far each thing moves a row's logit from `base`, the logit of the usual row."""

    base: float
    tokens: Array | None = None  # (rows, token columns)
    matrix: Array | None = None  # (rows, features)
    numbers: Array | None = None  # (rows, numbers)


Explainer = Callable[[Batch, Array], Parts]
"""From some rows, and the column of each of their tokens."""


def row_of_tokens(batch: Batch) -> Array:
    return np.arange(len(batch)).repeat(np.diff(batch.offsets))


def by_column(batch: Batch, column: Array, columns: int, of_tokens: Array) -> Array:
    """Shape (rows, columns): sums of a figure for each token."""
    if batch.width == columns:
        return of_tokens.reshape(len(batch), columns).astype(np.float64)
    cells = row_of_tokens(batch) * columns + column
    return np.bincount(cells, of_tokens, len(batch) * columns).astype(np.float64).reshape(len(batch), columns)


def mean_embeddings(factors: Array, usual: Batch) -> Array:
    """Shape (columns, width)."""
    from scipy.sparse import csr_array

    return csr_array((usual.value, usual.slot, usual.offsets), (len(usual), len(factors))) @ factors


def linear_explainer(weights: Array, intercept: float, usual: Batch) -> Explainer:
    """Each column's weights, less their mean."""
    means = np.bincount(row_of_tokens(usual), weights[usual.slot] * usual.value, len(usual))

    def explain(batch: Batch, column: Array) -> Parts:
        own = by_column(batch, column, len(usual), weights[batch.slot] * batch.value)
        return Parts(float(intercept + means.sum()), own - means)

    return explain


def stretched(parts: Array, base: Array | float, link: Callable[[Any], Array]) -> Array:
    """Parts that add up to `link(base + their sum) - link(base)`, in the same proportions."""
    total = parts.sum(axis=1)
    total = np.where(np.abs(total) < 1e-9, 1e-9, total)
    return parts * ((link(base + total) - link(base)) / total)[:, None]
