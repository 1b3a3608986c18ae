"""Finds columns that others determine, as a user's id determines their age."""

import numpy as np

from ctr.dataset.rows import Array

_TOLERANCE = 0.01  # users do have birthdays


def determined(by: Array, columns: Array) -> Array:
    """For each of `columns`, of shape (columns, rows): whether rows that agree on all of `by` agree on it.

    They may differ in a small share of the cases in which any two rows would.
    """
    order = np.lexsort(by)
    alike = np.flatnonzero((np.diff(by[:, order]) == 0).all(axis=0))
    differing = (columns[:, order[alike]] != columns[:, order[alike + 1]]).sum(axis=1)
    shuffled = columns[:, np.random.default_rng(0).permutation(len(order))]
    return differing <= _TOLERANCE * len(alike) * (columns != shuffled).mean(axis=1)


def is_redundant(cross: Array) -> bool:
    """Whether a cross of these columns, of shape (columns, rows), says no more than some of them do."""
    return any(determined(np.delete(cross, at, axis=0), cross[at : at + 1])[0] for at in range(len(cross)))
