"""Types and helpers with which members split their logits into a contribution ("part") for each input.

The reference point is the average row. Members get it as the batch `usual`, which has a row for each token
column, holding every slot of that column at its mean value over all rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ctr.dataset.rows import Array, Batch


@dataclass(frozen=True)
class Parts:
    """How far each input moves each row's logit from `base`, the logit of the average row."""

    base: float
    tokens: Array | None = None  # (rows, token columns)
    matrix: Array | None = None  # (rows, features)
    numbers: Array | None = None  # (rows, numbers)


Explainer = Callable[[Batch, Array], Parts]
"""A function that takes a batch and the column number of each of its tokens, and explains the rows."""


def row_of_tokens(batch: Batch) -> Array:
    """Return the row number of each token in the batch."""
    return np.arange(len(batch)).repeat(np.diff(batch.offsets))


def by_column(batch: Batch, column: Array, columns: int, of_tokens: Array) -> Array:
    """Sum `of_tokens`, which has a number for each token, by row and column. The shape is (rows, columns)."""
    if batch.width == columns:
        return of_tokens.reshape(len(batch), columns).astype(np.float64)
    cells = row_of_tokens(batch) * columns + column
    return np.bincount(cells, of_tokens, len(batch) * columns).astype(np.float64).reshape(len(batch), columns)


def mean_embeddings(factors: Array, usual: Batch) -> Array:
    """Return each token column's mean embedding, of shape (columns, embedding width)."""
    from scipy.sparse import csr_array

    return csr_array((usual.value, usual.slot, usual.offsets), (len(usual), len(factors))) @ factors


def linear_explainer(weights: Array, intercept: float, usual: Batch) -> Explainer:
    """Return a linear model's explainer: a column's part is its weighted sum less that sum's mean."""
    means = np.bincount(row_of_tokens(usual), weights[usual.slot] * usual.value, len(usual))

    def explain(batch: Batch, column: Array) -> Parts:
        column_sums = by_column(batch, column, len(usual), weights[batch.slot] * batch.value)
        return Parts(float(intercept + means.sum()), column_sums - means)

    return explain


def through_link(parts: Array, base: Array | float, link: Callable[[Any], Array]) -> Array:
    """Carry parts through a nonlinear `link`, keeping their proportions.

    Each row is rescaled to add up to `link(base + the row's sum) - link(base)`.
    """
    total = parts.sum(axis=1)
    total = np.where(np.abs(total) < 1e-9, 1e-9, total)
    return parts * ((link(base + total) - link(base)) / total)[:, None]
