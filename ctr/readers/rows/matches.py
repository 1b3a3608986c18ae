"""Computes the features of `Schema.matches`: how often, and where, a row's id occurs in one of its lists."""

import numpy as np

from ctr.dataset.rows import NUMBER, Array, offsets_of
from ctr.schema import MATCH_PARTS


def match_numbers(ids: Array, item_rows: Array, item_keys: Array) -> Array:
    """Return the `MATCH_PARTS` of each row's id, given the row and the key of every item of the list column.

    A history may put its latest item first or last, so the nearest place is counted from both ends. Places
    start at 1, and are NaN if the id is not in the list.
    """
    offsets = offsets_of(np.bincount(item_rows, minlength=len(ids)))
    matching_items = np.flatnonzero(ids[item_rows] == item_keys)
    rows = item_rows[matching_items]
    numbers = np.full((len(ids), len(MATCH_PARTS)), np.nan, NUMBER)
    numbers[:, 0] = np.bincount(rows, minlength=len(ids))
    np.fmin.at(numbers[:, 1], rows, 1 + matching_items - offsets[rows])
    np.fmin.at(numbers[:, 2], rows, offsets[rows + 1] - matching_items)
    return numbers


def match_numbers_in_shared_list(ids: Array, item_keys: Array) -> Array:
    """Return what `match_numbers` would if every row had this same list."""
    order = np.argsort(item_keys, kind="stable")
    sorted_keys = item_keys[order]
    first = np.searchsorted(sorted_keys, ids, "left")
    end = np.searchsorted(sorted_keys, ids, "right")
    is_in_list = first < end
    numbers = np.full((len(ids), len(MATCH_PARTS)), np.nan, NUMBER)
    numbers[:, 0] = end - first
    numbers[is_in_list, 1] = 1 + order[first[is_in_list]]
    numbers[is_in_list, 2] = len(item_keys) - order[end[is_in_list] - 1]
    return numbers
