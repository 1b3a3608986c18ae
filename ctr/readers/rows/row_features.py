"""Features of two columns of one row: the age between two times, and where an id occurs in a list."""

from collections.abc import Callable, Iterable
from itertools import combinations

import numpy as np

from ctr.dataset.rows import MISSING_KEY, NUMBER, Array, offsets_of
from ctr.readers.inference.names import named_as_id
from ctr.schema import MATCH_PARTS

_MOST_GAPS, _MOST_MATCHES = 10, 8
_LEAST_MATCHES, _LEAST_SHARED, _BEYOND_CHANCE = 10, 0.25, 3


def find_gaps(seconds: dict[str, Array], event_time: str | None) -> tuple[tuple[str, str], ...]:
    """The pairs of these times whose difference says something new, the event's own first.

    From a time that never changes, such as that of the export, an age would only tell the date.
    """
    names = [name for name, own in seconds.items() if _varies(own)]
    names.sort(key=lambda name: name != event_time)
    pairs = (
        pair for pair in combinations(names[:_MOST_GAPS], 2) if _varies(seconds[pair[0]] - seconds[pair[1]])
    )
    return tuple(pairs)[:_MOST_GAPS]


def find_matches(
    ids: Callable[[], Iterable[tuple[str, Array]]], lists: dict[str, tuple[Array, Array]]
) -> tuple[tuple[str, str], ...]:
    """The pairs of an id column and a list that hold the same ids. Each list is its items' rows and keys.

    They do if they share many values, or if rows match far more often than by chance.
    """
    found = {}
    for name, keys in ids() if lists else ():
        for within, (row, key) in lists.items():
            matches = len(np.unique(row[keys[row] == key]))
            if matches < _LEAST_MATCHES:
                continue
            by_chance = len(np.unique(row[np.roll(keys, len(keys) // 2)[row] == key]))
            shared = np.isin(keys[keys != MISSING_KEY], key).mean()
            if not named_as_id(name):  # any small count is among a list's ids
                shared = min(shared, np.isin(key, keys).mean())
            if shared >= _LEAST_SHARED or matches >= _BEYOND_CHANCE * (by_chance + 1):
                found[name, within] = shared
    return tuple(sorted(found, key=lambda pair: -found[pair])[:_MOST_MATCHES])


def match_numbers(ids: Array, row: Array, key: Array) -> Array:
    """`MATCH_PARTS` for each row's id, from the rows and keys of a list's items.

    A history may put its latest item first or last, so the nearest place is counted from both ends.
    """
    offsets, found = offsets_of(np.bincount(row, minlength=len(ids))), np.flatnonzero(ids[row] == key)
    numbers, owner = np.full((len(ids), len(MATCH_PARTS)), np.nan, NUMBER), row[found]
    numbers[:, 0] = np.bincount(owner, minlength=len(ids))
    np.fmin.at(numbers[:, 1], owner, 1 + found - offsets[owner])
    np.fmin.at(numbers[:, 2], owner, offsets[owner + 1] - found)
    return numbers


def match_numbers_in_one(ids: Array, key: Array) -> Array:
    """`match_numbers` where every row has the same list."""
    order = np.argsort(key, kind="stable")
    first, end = (np.searchsorted(key[order], ids, side) for side in ("left", "right"))
    numbers, found = np.full((len(ids), len(MATCH_PARTS)), np.nan, NUMBER), first < end
    numbers[:, 0] = end - first
    numbers[found, 1], numbers[found, 2] = 1 + order[first[found]], len(key) - order[end[found] - 1]
    return numbers


def _varies(values: Array) -> bool:
    filled = values[np.isfinite(values)]
    return len(filled) > 0 and bool(filled.min() < filled.max())
