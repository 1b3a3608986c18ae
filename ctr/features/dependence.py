"""Detection of columns that other columns determine, as a user's id determines their age."""

from functools import lru_cache

import numpy as np

from ctr._core.jit import kernel
from ctr.dataset.rows import Array

_TOLERANCE = 0.01  # allows for occasional changes, such as a user's age on their birthday


def determined(by: Array, columns: Array) -> Array:
    """Return, for each of `columns`, whether rows that agree on all the columns of `by` also agree on it.

    Both arrays have shape (columns, rows). Such rows may still differ on a column, at up to `_TOLERANCE`
    times the rate at which two random rows do.
    """
    earlier = _earlier_twins(by)
    tied = np.flatnonzero(earlier >= 0)
    differing = (columns.take(tied, axis=1) != columns.take(earlier[tied], axis=1)).sum(axis=1)
    shuffled = columns.take(_random_order(by.shape[1]), axis=1)
    return differing <= _TOLERANCE * len(tied) * (columns != shuffled).mean(axis=1)


def is_redundant(cross: Array) -> bool:
    """Return whether any column of a cross is determined by the others. `cross` has shape (columns, rows)."""
    return any(
        determined(np.delete(cross, column, axis=0), cross[column : column + 1])[0]
        for column in range(len(cross))
    )


@lru_cache(maxsize=4)
def _random_order(rows: int) -> Array:
    return np.random.default_rng(0).permutation(rows)


def _earlier_twins(by: Array) -> Array:
    """Return, for each row, the last row before it that agrees with it on all of `by`; or -1 if none does."""
    hashes = np.zeros(by.shape[1], np.uint64)
    for column in by:
        hashes = (hashes ^ hashes >> np.uint64(29) ^ column.astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
    earlier = np.empty(len(hashes), np.int64)
    _link_equal_hashes(hashes, np.full(2 << len(hashes).bit_length(), -1, np.int64), earlier)
    return earlier


@kernel
def _link_equal_hashes(hashes: Array, last_rows: Array, earlier: Array) -> None:
    """Fill `earlier`. `last_rows` is an empty table, a power of 2 long, for each hash's last row."""
    mask = len(last_rows) - 1
    for row in range(len(hashes)):
        entry = np.int64(hashes[row] >> np.uint64(32)) & mask
        while last_rows[entry] >= 0 and hashes[last_rows[entry]] != hashes[row]:
            entry = (entry + 1) & mask
        earlier[row] = last_rows[entry]
        last_rows[entry] = row
