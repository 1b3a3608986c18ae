"""The kernels of a vocabulary, and the layout of its entries.

An id lives within `WINDOW` entries of its home. When those are taken, it replaces the rarest one that has
no slot.
"""

import numpy as np

from ctr._core.jit import inline, kernel
from ctr._core.simd import count_bits, lowest_bit, prefetch
from ctr.dataset.rows import KEY, NUMBER, Array

# An entry's words. A mark is a scrambled key, 0 where the entry is empty; the slot it owns is stored plus 1.
# The rest are float32: rows seen, and for target encoding the weight of those rows and of their clicks.
MARK, OWNED, COUNT, SEEN, CLICKS = range(5)
WINDOW = 16
_AHEAD = 64  # ids
# At this weight both of an id's sums are halved. Its rate is exact enough by then, and further on float32
# would drop a row from the larger sum while still adding it to the clicks.
_FULL = 2.0**21


@inline
def _mark(key: int) -> int:
    """Scrambles one to one, since keys such as hours are small numbers. A missing key is an id too."""
    return max(KEY((key ^ KEY(0x5BD1E995)) * KEY(0x9E3779B1)), KEY(1))


def keys_of(marks: Array) -> Array:
    """The inverse of `_mark`."""
    return marks * KEY(pow(0x9E3779B1, -1, 2**32)) ^ KEY(0x5BD1E995)


@inline
def _home(mark: int, start: int, end: int) -> int:
    return start + np.int64(np.uint64(mark) * np.uint64(end - start - WINDOW) >> np.uint64(32))


@kernel
def locate_dense(key: Array, starts: Array, marks: Array, homes: Array) -> None:
    columns = np.uint64(len(starts) - 1)
    for row in range(np.uint64(len(marks) // max(len(starts) - 1, 1))):
        for column in range(columns):
            at = row * columns + column
            marks[at] = mark = _mark(key[at])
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
def count(marks: Array, homes: Array, entries: Array, numbers: Array, counts: Array) -> None:
    for t in range(len(marks)):
        at = _probe(entries, marks[t], homes[t])
        counts[t] = numbers[at, COUNT] * (entries[at, MARK] == marks[t])


@kernel
def decay(numbers: Array, keep: np.float32) -> None:
    for at in range(len(numbers)):
        for word in range(np.uint64(COUNT), np.uint64(numbers.shape[1])):
            numbers[at, word] *= keep


@kernel
def _evict(entries: Array, numbers: Array, home: int, below: float) -> int:
    """Empty the rarest entry of a full window and return it; -1 if all have slots or a count of `below`."""
    rarest, lowest = -1, below
    for at in range(home, home + WINDOW):
        if entries[at, OWNED] == 0 and numbers[at, COUNT] < lowest:
            rarest, lowest = at, numbers[at, COUNT]
    if rarest >= 0:
        for word in range(entries.shape[1]):
            entries[rarest, word] = 0
    return rarest


@kernel
def owners(entries: Array, slots: int, found: Array) -> Array:
    """The entries that own the first `slots` slots, in `found`."""
    count = 0
    for at in range(len(entries) if slots else 0):
        if count < slots and 0 < entries[at, OWNED] <= slots:
            found[count] = at
            count += 1
    return found[:count]


@kernel
def move(source: Array, column: Array, starts: Array, entries: Array) -> None:
    for row in range(len(source)):
        mark = source[row, MARK]
        at = _probe(entries, mark, _home(mark, starts[column[row]], starts[column[row] + 1]))
        if entries[at, MARK] == 0:
            for word in range(entries.shape[1]):
                entries[at, word] = source[row, word]


@kernel
def visit(
    offsets: Array, marks: Array, homes: Array, label: Array, weight: Array, counted: bool, min_count: int,
    entries: Array, numbers: Array, free: Array, slots: Array, statistics: Array, places: Array,
) -> None:  # fmt: skip
    """For each row in turn: read its ids if `slots` has room for them, then add it if it has a label.

    If a row's ids each have a region of their own, `places` has room to keep their entries in between.
    """
    words, last, has_sums = entries.shape[1], len(marks) - 1, entries.shape[1] > SEEN
    reads, adds = len(slots) > 0, len(label) > 0 and (has_sums or not counted)
    is_placed = reads and len(places) > 0
    itself = NUMBER(1 if counted else 0)
    for row in range(len(offsets) - 1):
        first, end = np.uint64(offsets[row]), np.uint64(offsets[row + 1])
        for t in range(first, end if reads else first):
            upcoming = homes[np.uint64(min(np.int64(t) + _AHEAD, last))] * words
            prefetch(entries, upcoming)
            prefetch(entries, upcoming + 2 * words)  # a probe often runs into the next cache line
            at = _probe(entries, marks[t], homes[t])
            found = entries[at, MARK] == marks[t]
            if is_placed:
                places[t - first] = at
            slots[t] = np.int64(entries[at, OWNED]) * found - 1
            if has_sums:
                statistics[t, 0] = max(numbers[at, COUNT] * found - itself, NUMBER(0))
                statistics[t, 1] = numbers[at, SEEN] * found
                statistics[t, 2] = numbers[at, CLICKS] * found
        # Only now, so that an id repeated within the row does not meet the row's own label.
        for t in range(first, end if adds else first):
            if not reads:
                prefetch(entries, homes[np.uint64(min(np.int64(t) + _AHEAD, last))] * words)
            at = np.uint64(places[t - first]) if is_placed else _probe(entries, marks[t], homes[t])
            if not counted:
                if entries[at, MARK] != marks[t] and entries[at, MARK] != 0:
                    emptied = _evict(entries, numbers, homes[t], np.inf)
                    if emptied < 0:
                        continue
                    at = np.uint64(emptied)
                entries[at, MARK] = marks[t]
                numbers[at, COUNT] += NUMBER(1)
                # Half a row of slack, since a count decays between two sightings.
                if entries[at, OWNED] == 0 and free[0] > 0 and numbers[at, COUNT] > min_count - 0.5:
                    entries[at, OWNED] = free[free[0]] + 1
                    free[0] -= 1
            if has_sums and entries[at, MARK] == marks[t]:
                keep = NUMBER(0.5) if numbers[at, SEEN] >= _FULL else NUMBER(1)
                numbers[at, SEEN] = keep * numbers[at, SEEN] + weight[row]
                numbers[at, CLICKS] = keep * numbers[at, CLICKS] + weight[row] * label[row]


@kernel
def merge(
    source: Array, sums: Array, column: Array, starts: Array, counted: bool, min_count: int, entries: Array,
    numbers: Array, free: Array,
) -> None:  # fmt: skip
    """Add the entries of another vocabulary; `sums` is `source` as numbers."""
    for row in range(len(source)):
        mark = source[row, MARK]
        home = _home(mark, starts[column[row]], starts[column[row] + 1])
        at = np.int64(_probe(entries, mark, home))
        if not counted:
            if entries[at, MARK] != mark and entries[at, MARK] != 0:
                at = _evict(entries, numbers, home, np.float64(sums[row, COUNT]) + 1)
                if at < 0:
                    continue
            entries[at, MARK] = mark
            numbers[at, COUNT] += sums[row, COUNT]
            if entries[at, OWNED] == 0 and free[0] > 0 and numbers[at, COUNT] > min_count - 0.5:
                entries[at, OWNED] = free[free[0]] + 1
                free[0] -= 1
        if entries.shape[1] > SEEN and entries[at, MARK] == mark:
            keep = NUMBER(1)
            while keep * numbers[at, SEEN] >= _FULL:
                keep *= NUMBER(0.5)
            numbers[at, SEEN] = keep * numbers[at, SEEN] + sums[row, SEEN]
            numbers[at, CLICKS] = keep * numbers[at, CLICKS] + sums[row, CLICKS]


@kernel
def read_packed(
    marks: Array, homes: Array, index: Array, entries: Array, values: Array, numbers: Array, slots: Array,
    statistics: Array,
) -> None:  # fmt: skip
    """Look ids up among only the filled entries, which `index` has a row for every 64 of: a bit for each
    that is filled, and how many are before. An entry is a mark, then its values or their row in `values`.
    """
    one, last, is_shared = np.uint64(1), len(marks) - 1, entries.shape[1] == 2
    skip = OWNED if is_shared else 0
    for t in range(len(marks) if len(entries) else 0):
        prefetch(index, (homes[np.uint64(min(t + _AHEAD, last))] >> 6) * 2)
        soon = np.uint64(homes[np.uint64(min(t + _AHEAD // 2, last))])
        below = index[soon >> np.uint64(6), 0] & ((one << (soon & np.uint64(63))) - one)
        prefetch(entries, (np.int64(index[soon >> np.uint64(6), 1]) + count_bits(below)) * entries.shape[1])

        word, bit = np.uint64(homes[t] >> 6), np.uint64(homes[t] & 63)
        at = np.int64(index[word, 1]) + count_bits(index[word, 0] & ((one << bit) - one))
        window = index[word, 0] >> bit | (index[word + one, 0] << one) << (np.uint64(63) - bit)
        end = at + min(lowest_bit(~window), WINDOW)
        while at < end and entries[np.uint64(at), MARK] != marks[t]:
            at += 1
        if at < end:
            row = np.uint64(entries[np.uint64(at), 1] if is_shared else at)
            slots[t] = np.int64(values[row, np.uint64(OWNED - skip)]) - 1
            for each in range(statistics.shape[1]):
                statistics[t, each] = numbers[row, np.uint64(COUNT - skip + each)]
