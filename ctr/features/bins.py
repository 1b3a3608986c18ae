"""Quantile bins, which let linear and factor models use numbers of any scale."""

import numpy as np

from ctr._core.jit import kernel
from ctr._core.state import State, checked, ensure
from ctr.dataset.rows import KEY, NUMBER, Array

_TILE_ROWS = 256
_MAX_SAMPLE_ROWS = 100_000
_PADDING = np.finfo(NUMBER).max  # stands for infinity in stored edges, because stored arrays must be finite


def fit_edges(numbers: Array, bins: int) -> Array:
    """Return the upper edges of each column's quantile bins, of shape (columns, bins - 1).

    A column with fewer bins is padded with infinity. A very common value gets a bin to itself.
    """
    edges = np.full((numbers.shape[1], bins - 1), np.inf, NUMBER)
    for column, values in enumerate(numbers[:: len(numbers) // _MAX_SAMPLE_ROWS + 1].T):
        distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
        if len(distinct) > bins:
            # Capping the counts leaves more bins for the tail when one value is most of the column.
            ranks = np.cumsum(np.minimum(counts, max(counts.sum() // bins, 1)))
            cuts = np.unique(np.searchsorted(ranks, np.arange(1, bins + 1) * ranks[-1] / bins))
            distinct = distinct[cuts]
        edges[column, : max(len(distinct) - 1, 0)] = distinct[:-1]
    return edges


def edges_state(edges: Array) -> State:
    """Return bin edges in the form in which they are saved."""
    return {"edges": np.minimum(edges, _PADDING)}


def load_edges(state: State, columns: int) -> Array:
    """Return the checked bin edges of `columns` columns from a saved state."""
    edges = checked(state, "edges", NUMBER, columns, None)
    ensure((edges[:, 1:] >= edges[:, :-1]).all(), "bin edges are out of order")
    return np.where(edges == _PADDING, NUMBER(np.inf), edges)


def bin_counts(edges: Array) -> Array:
    """Return the number of bins in each column, including the one for missing values."""
    return np.isfinite(edges).sum(axis=1) + 2


def find_bins(numbers: Array, edges: Array) -> Array:
    """Return each number's bin: 0 if it is missing, and otherwise 1 plus the count of edges below it."""
    bins = np.empty(numbers.shape, KEY)
    _find_bins(numbers, edges, np.empty(_TILE_ROWS, NUMBER), np.empty(_TILE_ROWS, np.int32), bins)
    return bins


@kernel
def _find_bins(numbers: Array, edges: Array, tile: Array, below: Array, bins: Array) -> None:
    # Comparing a tile of rows with every edge vectorises, and beats a binary search for each row.
    for start in range(0, len(numbers), _TILE_ROWS):
        size = min(_TILE_ROWS, len(numbers) - start)
        for column in range(numbers.shape[1]):
            for row in range(size):
                tile[row] = numbers[np.uint64(start + row), column]
                below[row] = tile[row] == tile[row]  # 0 for NaN, and 1 for a number
            for edge in range(edges.shape[1]):
                limit = edges[column, edge]
                if limit == np.inf:
                    break
                for row in range(size):
                    below[row] += tile[row] > limit
            for row in range(size):
                bins[np.uint64(start + row), column] = below[row]
