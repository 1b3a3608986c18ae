"""Detection of columns that other columns determine, as a user's id determines their age."""

import numpy as np

from ctr.dataset.rows import Array

_TOLERANCE = 0.01  # allows for occasional changes, such as a user's age on their birthday


def determined(by: Array, columns: Array) -> Array:
    """Return, for each of `columns`, whether rows that agree on all the columns of `by` also agree on it.

    Both arrays have shape (columns, rows). Such rows may still differ on a column, at up to `_TOLERANCE`
    times the rate at which two random rows do.
    """
    order = np.lexsort(by)
    tied = np.flatnonzero((np.diff(by[:, order]) == 0).all(axis=0))
    differing = (columns[:, order[tied]] != columns[:, order[tied + 1]]).sum(axis=1)
    shuffled = columns[:, np.random.default_rng(0).permutation(len(order))]
    return differing <= _TOLERANCE * len(tied) * (columns != shuffled).mean(axis=1)


def is_redundant(cross: Array) -> bool:
    """Return whether any column of a cross is determined by the others. `cross` has shape (columns, rows)."""
    return any(
        determined(np.delete(cross, column, axis=0), cross[column : column + 1])[0]
        for column in range(len(cross))
    )
