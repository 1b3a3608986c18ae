"""The kernels of a vocabulary, and the layout of its entries.

The table uses linear probing within a bounded window. An id is stored in one of the `WINDOW` entries that
begin at its home. When all of those are taken, it replaces the rarest id among them that has no slot.

Legend:
    mark: An id's scrambled key, as it is stored. It is never 0.
    home: The entry at which the search for an id begins.
    starts: The entry at which each column's region begins.
    entries: The table, as uint32 words.
    numbers: The same memory as `entries`, viewed as float32.
    free: The number of free slots, followed by a stack of them.
    sightings: For each home, a word that holds a byte of the mark of the last four unknown ids that had it.
    t: The position of an id among the ids being looked up.
"""

import numpy as np

from ctr._core.jit import inline, kernel
from ctr._core.simd import count_bits, lowest_bit, prefetch
from ctr.dataset.rows import KEY, NUMBER, Array

# The words of an entry. The last two are present only in a vocabulary that keeps sums for target encoding.
MARK = 0  # the id's mark, or 0 if the entry is empty
OWNED = 1  # the id's slot plus 1, or 0 if it has none
COUNT = 2  # float32: how many times the id was seen
SEEN = 3  # float32: the weight of the id's rows
CLICKS = 4  # float32: the weight of their clicks

WINDOW = 16
_PREFETCH_IDS = 64  # how many ids ahead to prefetch
# At this weight, both of an id's sums are halved. Its rate is exact enough by then. With larger sums, float32
# would round a row away from the weight while still adding it to the clicks.
_HALVING_WEIGHT = 2.0**21


@inline
def _mark(key: int) -> int:
    """Return a key's mark. Keys are scrambled because some, such as hours, are small numbers.

    A missing key counts as an id like any other.
    """
    return max(KEY((key ^ KEY(0x5BD1E995)) * KEY(0x9E3779B1)), KEY(1))


def keys_of(marks: Array) -> Array:
    """Return the keys that have these marks. This is the inverse of `_mark`."""
    return marks * KEY(pow(0x9E3779B1, -1, 2**32)) ^ KEY(0x5BD1E995)


@inline
def _home(mark: int, start: int, end: int) -> int:
    """Scale a mark to a home in the region from `start` to `end`, leaving room for a whole window."""
    return start + np.int64(np.uint64(mark) * np.uint64(end - start - WINDOW) >> np.uint64(32))


@kernel
def locate_dense(key: Array, starts: Array, marks: Array, homes: Array) -> None:
    """Fill `marks` and `homes` for rows that have one key for each column in turn."""
    columns = np.uint64(len(starts) - 1)
    for row in range(np.uint64(len(marks) // max(len(starts) - 1, 1))):
        for column in range(columns):
            t = row * columns + column
            marks[t] = mark = _mark(key[t])
            homes[t] = _home(mark, starts[column], starts[column + np.uint64(1)])


@kernel
def locate_ragged(key: Array, column: Array, starts: Array, marks: Array, homes: Array) -> None:
    """Fill `marks` and `homes` for keys whose columns are given in `column`."""
    for t in range(len(key)):
        marks[t] = _mark(key[t])
        homes[t] = _home(marks[t], starts[column[t]], starts[column[t] + 1])


@inline
def _probe(entries: Array, mark: int, home: int) -> int:
    """Return the window's entry with this mark, or else its first empty entry, or else its last entry."""
    entry = np.uint64(home)
    last = np.uint64(home + WINDOW - 1)
    while entries[entry, MARK] != mark and entries[entry, MARK] != 0 and entry < last:
        entry += np.uint64(1)
    return entry


@kernel
def count(marks: Array, homes: Array, entries: Array, numbers: Array, counts: Array) -> None:
    """Fill `counts` with each id's count, or with 0 if the id is not in the table."""
    for t in range(len(marks)):
        entry = _probe(entries, marks[t], homes[t])
        counts[t] = numbers[entry, COUNT] * (entries[entry, MARK] == marks[t])


@kernel
def decay(numbers: Array, keep: np.float32) -> None:
    """Multiply every entry's count and sums by `keep`."""
    for entry in range(len(numbers)):
        for word in range(np.uint64(COUNT), np.uint64(numbers.shape[1])):
            numbers[entry, word] *= keep


@kernel
def _evict(entries: Array, numbers: Array, home: int, below: float) -> int:
    """Empty the rarest entry of a full window, and return its position.

    Only an entry with no slot and a count under `below` may be emptied. If there is none, return -1.
    """
    rarest = -1
    lowest_count = below
    for entry in range(home, home + WINDOW):
        if entries[entry, OWNED] == 0 and numbers[entry, COUNT] < lowest_count:
            rarest = entry
            lowest_count = numbers[entry, COUNT]
    if rarest >= 0:
        for word in range(entries.shape[1]):
            entries[rarest, word] = 0
    return rarest


@inline
def _is_second_sighting(sightings: Array, mark: int, home: int) -> bool:
    """Return whether `sightings` has this id, and otherwise add it. One new id in 64 at most passes too."""
    word = np.int64(sightings[np.uint64(home)])
    tag = np.maximum(np.int64(mark) & 255, 1)
    if tag in (word & 255, word >> 8 & 255, word >> 16 & 255, word >> 24):
        return True
    sightings[np.uint64(home)] = word << 8 | tag
    return False


@kernel
def owners(entries: Array, slots: int, positions: Array) -> Array:
    """Return the positions of the entries that own the first `slots` slots, written into `positions`."""
    count = 0
    for entry in range(len(entries) if slots else 0):
        if count < slots and 0 < entries[entry, OWNED] <= slots:
            positions[count] = entry
            count += 1
    return positions[:count]


@kernel
def move(source: Array, column: Array, starts: Array, entries: Array) -> None:
    """Copy the entries of `source` into a table that lacks their ids. One whose window is full is dropped."""
    for row in range(len(source)):
        mark = source[row, MARK]
        entry = _probe(entries, mark, _home(mark, starts[column[row]], starts[column[row] + 1]))
        if entries[entry, MARK] == 0:
            for word in range(entries.shape[1]):
                entries[entry, word] = source[row, word]


@kernel
def visit(
    offsets: Array, marks: Array, homes: Array, label: Array, weight: Array, counted: bool, min_count: int,
    entries: Array, numbers: Array, free: Array, sightings: Array, slots: Array, statistics: Array,
    places: Array,
) -> None:  # fmt: skip
    """For each row in turn, look up its ids into `slots` and `statistics`, and then add the row to the table.

    An empty `slots` skips the look-up, and an empty `label` skips the update. Unless `sightings` is empty,
    an id enters the table only when it comes for the second time.

    `places` is working space that remembers a row's entries from the look-up, to save probing again in the
    update. It must be empty if a row can have several ids in one region, as they may compete for an entry.
    """
    words = entries.shape[1]
    last = len(marks) - 1
    has_sums = entries.shape[1] > SEEN
    reads = len(slots) > 0
    adds = len(label) > 0 and (has_sums or not counted)
    remembers_places = reads and len(places) > 0
    own_count = NUMBER(1 if counted else 0)
    for row in range(len(offsets) - 1):
        first, end = np.uint64(offsets[row]), np.uint64(offsets[row + 1])
        for t in range(first, end if reads else first):
            upcoming = homes[np.uint64(min(np.int64(t) + _PREFETCH_IDS, last))]
            prefetch(entries, upcoming * words)
            prefetch(entries, (upcoming + 2) * words)  # a probe often runs into the next cache line
            if len(sightings):
                prefetch(sightings, upcoming)
            entry = _probe(entries, marks[t], homes[t])
            is_known = entries[entry, MARK] == marks[t]
            if remembers_places:
                places[t - first] = entry
            slots[t] = np.int64(entries[entry, OWNED]) * is_known - 1
            if has_sums:
                statistics[t, 0] = max(numbers[entry, COUNT] * is_known - own_count, NUMBER(0))
                statistics[t, 1] = numbers[entry, SEEN] * is_known
                statistics[t, 2] = numbers[entry, CLICKS] * is_known
        # Update only after the whole row is read, or an id repeated within it would see the row's label.
        for t in range(first, end if adds else first):
            if not reads:
                prefetch(entries, homes[np.uint64(min(np.int64(t) + _PREFETCH_IDS, last))] * words)
            entry = np.uint64(places[t - first]) if remembers_places else _probe(entries, marks[t], homes[t])
            if entries[entry, MARK] != marks[t]:
                if counted or (len(sightings) and not _is_second_sighting(sightings, marks[t], homes[t])):
                    continue
                if entries[entry, MARK] != 0:
                    emptied = _evict(entries, numbers, homes[t], np.inf)
                    if emptied < 0:
                        continue
                    entry = np.uint64(emptied)
                entries[entry, MARK] = marks[t]
                numbers[entry, COUNT] = len(sightings) > 0
            if not counted:
                numbers[entry, COUNT] += NUMBER(1)
                # Give a frequent id a free slot. The half is slack, since counts decay between sightings.
                if entries[entry, OWNED] == 0 and free[0] > 0 and numbers[entry, COUNT] > min_count - 0.5:
                    entries[entry, OWNED] = free[free[0]] + 1
                    free[0] -= 1
            if has_sums:
                keep = NUMBER(0.5) if numbers[entry, SEEN] >= _HALVING_WEIGHT else NUMBER(1)
                numbers[entry, SEEN] = keep * numbers[entry, SEEN] + weight[row]
                numbers[entry, CLICKS] = keep * numbers[entry, CLICKS] + weight[row] * label[row]


@kernel
def merge(
    source: Array, sums: Array, column: Array, starts: Array, counted: bool, min_count: int, entries: Array,
    numbers: Array, free: Array,
) -> None:  # fmt: skip
    """Add the filled entries of another vocabulary, `source`, to the table. `sums` is `source` as float32."""
    for row in range(len(source)):
        mark = source[row, MARK]
        home = _home(mark, starts[column[row]], starts[column[row] + 1])
        entry = np.int64(_probe(entries, mark, home))
        if not counted:
            if entries[entry, MARK] != mark and entries[entry, MARK] != 0:
                entry = _evict(entries, numbers, home, np.float64(sums[row, COUNT]) + 1)
                if entry < 0:
                    continue
            entries[entry, MARK] = mark
            numbers[entry, COUNT] += sums[row, COUNT]
            if entries[entry, OWNED] == 0 and free[0] > 0 and numbers[entry, COUNT] > min_count - 0.5:
                entries[entry, OWNED] = free[free[0]] + 1
                free[0] -= 1
        if entries.shape[1] > SEEN and entries[entry, MARK] == mark:
            keep = NUMBER(1)
            while keep * numbers[entry, SEEN] >= _HALVING_WEIGHT:
                keep *= NUMBER(0.5)
            numbers[entry, SEEN] = keep * numbers[entry, SEEN] + sums[row, SEEN]
            numbers[entry, CLICKS] = keep * numbers[entry, CLICKS] + sums[row, CLICKS]


@kernel
def read_packed(
    marks: Array, homes: Array, index: Array, entries: Array, values: Array, numbers: Array, slots: Array,
    statistics: Array,
) -> None:  # fmt: skip
    """Look ids up in a `PackedVocabulary`. `slots` and `statistics` are written only for the ids found.

    `entries` holds only the filled entries. Each is a mark, followed by its values or by their row in
    `values`. Here `numbers` is `values` as float32. `index` has a row for every 64 entries of the full table:
    a bit for each that is filled, and the number of filled entries before them.
    """
    one = np.uint64(1)
    last = len(marks) - 1
    is_shared = entries.shape[1] == 2
    skip = OWNED if is_shared else 0  # a shared row of values has no mark at its start
    for t in range(len(marks) if len(entries) else 0):
        # Prefetch in two stages, because finding an entry's address takes a read of the index.
        prefetch(index, (homes[np.uint64(min(t + _PREFETCH_IDS, last))] >> 6) * 2)
        soon = np.uint64(homes[np.uint64(min(t + _PREFETCH_IDS // 2, last))])
        below = index[soon >> np.uint64(6), 0] & ((one << (soon & np.uint64(63))) - one)
        prefetch(entries, (np.int64(index[soon >> np.uint64(6), 1]) + count_bits(below)) * entries.shape[1])

        # Search the run of filled entries that begins at the id's home, up to the end of the window.
        word, bit = np.uint64(homes[t] >> 6), np.uint64(homes[t] & 63)
        entry = np.int64(index[word, 1]) + count_bits(index[word, 0] & ((one << bit) - one))
        window = index[word, 0] >> bit | (index[word + one, 0] << one) << (np.uint64(63) - bit)
        end = entry + min(lowest_bit(~window), WINDOW)
        while entry < end and entries[np.uint64(entry), MARK] != marks[t]:
            entry += 1
        if entry < end:
            row = np.uint64(entries[np.uint64(entry), 1] if is_shared else entry)
            slots[t] = np.int64(values[row, np.uint64(OWNED - skip)]) - 1
            for statistic in range(statistics.shape[1]):
                statistics[t, statistic] = numbers[row, np.uint64(COUNT - skip + statistic)]
