"""Chooses the features that combine two columns of a row: `Schema.gaps` and `Schema.matches`."""

from itertools import combinations

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Array
from ctr.readers.inference.first_rows import IdColumns
from ctr.readers.inference.names import named_as_id

_MOST_GAPS = 10
_MOST_MATCHES = 8
_LEAST_MATCHING_ROWS = 10
_LEAST_OVERLAP = 0.25  # the share of an id column's values that are also among a list column's items
_BEYOND_CHANCE = 3  # how many times more often than by chance rows must match, if the overlap is smaller


def find_gaps(seconds: dict[str, Array], event_time: str | None) -> tuple[tuple[str, str], ...]:
    """Return the pairs of time columns whose difference varies. Pairs with the event's time come first.

    A time that never changes, such as that of the export, is left out: a gap to it would only tell the date.
    """
    names = [name for name, times in seconds.items() if _varies(times)]
    names.sort(key=lambda name: name != event_time)
    pairs = [
        (first, second)
        for first, second in combinations(names[:_MOST_GAPS], 2)
        if _varies(seconds[first] - seconds[second])
    ]
    return tuple(pairs[:_MOST_GAPS])


def find_matches(id_columns: IdColumns, lists: dict[str, tuple[Array, Array]]) -> tuple[tuple[str, str], ...]:
    """Return the pairs of an id column and a list column that hold the same kind of id, the likeliest first.

    They do if they share many values, or if a row's id is in its list far more often than by chance. `lists`
    has the row and the key of every item of each list column.
    """
    if not lists:
        return ()
    overlaps = {}
    for id_name, ids in id_columns():
        for list_name, (item_rows, item_keys) in lists.items():
            matching_rows = _count_matching_rows(ids, item_rows, item_keys)
            if matching_rows < _LEAST_MATCHING_ROWS:
                continue
            by_chance = _count_matching_rows(np.roll(ids, len(ids) // 2), item_rows, item_keys)
            overlap = np.isin(ids[ids != MISSING_KEY], item_keys).mean()
            if not named_as_id(id_name):
                # It may be a count, and any small count is among a list's ids. So test the other way too.
                overlap = min(overlap, np.isin(item_keys, ids).mean())
            if overlap >= _LEAST_OVERLAP or matching_rows >= _BEYOND_CHANCE * (by_chance + 1):
                overlaps[id_name, list_name] = overlap
    return tuple(sorted(overlaps, key=lambda pair: -overlaps[pair])[:_MOST_MATCHES])


def _count_matching_rows(ids: Array, item_rows: Array, item_keys: Array) -> int:
    return len(np.unique(item_rows[ids[item_rows] == item_keys]))


def _varies(values: Array) -> bool:
    filled = values[np.isfinite(values)]
    return len(filled) > 0 and bool(filled.min() < filled.max())
