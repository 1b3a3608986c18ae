"""The kernels of an id table, and the layout of its entries.

An id lives within `WINDOW` entries of its home. When those are taken, it replaces the rarest one that has
no slot.
"""

from enum import IntEnum

import numpy as np

from ctr._core.jit import inline, kernel
from ctr._core.simd import prefetch
from ctr.dataset.rows import KEY, NUMBER, Array

# An entry's words. A mark is a scrambled key, 0 where the entry is empty; the slot it owns is stored plus 1.
# The rest are float32: rows seen, and for history the weight of those rows and of their clicks.
MARK, OWNED, COUNT, SEEN, CLICKS = range(5)
WINDOW = 16
_AHEAD = 64  # ids
# History stops at this weight until it fades. Its rate is exact enough by then, and further on float32
# would drop a row from the larger sum while still adding it to the clicks.
_FULL = 2.0**21


class Mode(IntEnum):
    """What looking up a row does. In every mode it sees only what other rows have left."""

    FROZEN = 0
    """Nothing changes."""
    COUNTED = 1
    """The row is already in the counts; its label joins the history."""
    LIVE = 2
    """The row joins the counts and the history, and its ids may earn slots."""


@inline
def _mark(key: int) -> int:
    """Scrambles one to one, since keys such as hours are small numbers. A missing key is an id too."""
    return max(KEY((key ^ KEY(0x5BD1E995)) * KEY(0x9E3779B1)), KEY(1))


@inline
def _home(mark: int, start: int, end: int) -> int:
    return start + np.int64(np.uint64(mark) * np.uint64(end - start - WINDOW) >> np.uint64(32))


@kernel
def locate_dense(key: Array, starts: Array, first: int, end: int, marks: Array, homes: Array) -> None:
    columns, width = np.uint64(len(starts) - 1), np.uint64(end - first)
    for row in range(np.uint64(len(marks) // max(end - first, 1))):
        for place in range(width):
            column, at = np.uint64(first) + place, row * width + place
            marks[at] = mark = _mark(key[row * columns + column])
            homes[at] = _home(mark, starts[column], starts[column + np.uint64(1)])


@kernel
def locate_ragged(key: Array, column: Array, starts: Array, marks: Array, homes: Array) -> None:
    for at in range(len(key)):
        marks[at] = _mark(key[at])
        homes[at] = _home(marks[at], starts[column[at]], starts[column[at] + 1])


@inline
def _probe(entries: Array, mark: int, home: int) -> int:
    """The entry with this mark, else the first empty one, else the last of the window."""
    at, last = np.uint64(home), np.uint64(home + WINDOW - 1)
    while entries[at, MARK] != mark and entries[at, MARK] != 0 and at < last:
        at += np.uint64(1)
    return at


@kernel
def _evict(entries: Array, numbers: Array, home: int) -> int:
    """Empty the rarest entry of a full window and return it, or -1 if they all have slots."""
    rarest, lowest = -1, np.inf
    for at in range(home, home + WINDOW):
        if entries[at, OWNED] == 0 and numbers[at, COUNT] < lowest:
            rarest, lowest = at, numbers[at, COUNT]
    if rarest >= 0:
        for word in range(entries.shape[1]):
            entries[rarest, word] = 0
    return rarest


@kernel
def count(marks: Array, homes: Array, entries: Array, numbers: Array) -> None:
    words, last = entries.shape[1], len(marks) - 1
    for t in range(len(marks)):
        prefetch(entries, homes[np.uint64(min(t + _AHEAD, last))] * words)
        # As in `look_up`. A helper for both would count references to its arrays, and take twice as long.
        at = _probe(entries, marks[t], homes[t])
        if entries[at, MARK] != marks[t] and entries[at, MARK] != 0:
            emptied = _evict(entries, numbers, homes[t])
            if emptied < 0:
                continue
            at = np.uint64(emptied)
        entries[at, MARK] = marks[t]
        numbers[at, COUNT] += NUMBER(1)


@kernel
def move(source: Array, column: Array, starts: Array, entries: Array) -> None:
    for row in range(len(source)):
        mark = source[row, MARK]
        at = _probe(entries, mark, _home(mark, starts[column[row]], starts[column[row] + 1]))
        if entries[at, MARK] == 0:
            for word in range(entries.shape[1]):
                entries[at, word] = source[row, word]


@kernel
def look_up(
    offsets: Array, marks: Array, homes: Array, label: Array, weight: Array, mode: int, min_count: int,
    entries: Array, numbers: Array, free: Array, slots: Array, history: Array,
) -> None:  # fmt: skip
    words, last, keeps_history = entries.shape[1], len(marks) - 1, entries.shape[1] > SEEN
    itself = NUMBER(1 if mode == Mode.COUNTED else 0)
    for row in range(len(offsets) - 1):
        first, end = np.uint64(offsets[row]), np.uint64(offsets[row + 1])
        for t in range(first, end):
            upcoming = homes[np.uint64(min(np.int64(t) + _AHEAD, last))] * words
            prefetch(entries, upcoming)
            prefetch(entries, upcoming + 2 * words)  # a probe often runs into the next cache line
            at = _probe(entries, marks[t], homes[t])
            found = entries[at, MARK] == marks[t]
            slots[t] = np.int64(entries[at, OWNED]) * found - 1
            if keeps_history:
                history[t, 0] = max(numbers[at, COUNT] * found - itself, NUMBER(0))
                history[t, 1] = numbers[at, SEEN] * found
                history[t, 2] = numbers[at, CLICKS] * found
        if mode == Mode.FROZEN or (mode == Mode.COUNTED and not keeps_history):
            continue
        # Only now, so that an id repeated within the row does not meet the row's own label.
        for t in range(first, end):
            at = _probe(entries, marks[t], homes[t])
            if mode == Mode.LIVE:
                if entries[at, MARK] != marks[t] and entries[at, MARK] != 0:
                    emptied = _evict(entries, numbers, homes[t])
                    if emptied < 0:
                        continue
                    at = np.uint64(emptied)
                entries[at, MARK] = marks[t]
                numbers[at, COUNT] += NUMBER(1)
                # Half a row of slack, since a count fades between two sightings.
                if entries[at, OWNED] == 0 and free[0] > 0 and numbers[at, COUNT] > min_count - 0.5:
                    entries[at, OWNED] = free[free[0]] + 1
                    free[0] -= 1
            if keeps_history and entries[at, MARK] == marks[t] and numbers[at, SEEN] < _FULL:
                numbers[at, SEEN] += weight[row]
                numbers[at, CLICKS] += weight[row] * label[row]


@kernel
def merge(other: Array, counts: Array, starts: Array, entries: Array, numbers: Array) -> None:
    for column in range(len(starts) - 1):
        start, end = starts[column], starts[column + 1]
        for source in range(start, end):
            mark = other[source, MARK]
            if mark == 0:
                continue
            home = _home(mark, start, end)
            at = np.int64(_probe(entries, mark, home))
            if entries[at, MARK] == mark or entries[at, MARK] == 0:
                entries[at, MARK] = mark
                numbers[at, COUNT] += counts[source]
                continue
            at = home + np.argmin(numbers[home : home + WINDOW, COUNT])
            if numbers[at, COUNT] < counts[source]:
                entries[at, MARK], numbers[at, COUNT] = mark, counts[source]


@kernel
def sum_history(
    offsets: Array, marks: Array, homes: Array, label: Array, weight: Array, entries: Array, sums: Array
) -> None:
    for row in range(len(label)):
        for t in range(offsets[row], offsets[row + 1]):
            at = _probe(entries, marks[t], homes[t])
            if entries[at, MARK] == marks[t]:
                sums[at, 0] += weight[row]
                sums[at, 1] += weight[row] * label[row]
