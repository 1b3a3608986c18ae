"""A bounded hash table of ids: how often each was seen, its clicks, and its slot in the learners.

Each column has a region of its own, so a flood of new ids in one cannot push out another's. An id
lives within `_WINDOW` entries of its home. When those are taken, it replaces the rarest one that has
no slot.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from ctr.jit import inline, kernel
from ctr.rows import FIELD, KEY, NUMBER, OFFSET, SLOT, Array, offsets_of
from ctr.simd import prefetch
from ctr.state import State, checked, ensure, is_finite

# An entry's words. A mark is a scrambled key, 0 where the entry is empty; the slot is stored plus 1.
# The rest are float32: rows seen, and for history the weight of those rows and of their clicks.
_MARK, _SLOT, _COUNT, _SEEN, _CLICKS = range(5)
_WINDOW = 16
_AHEAD = 64  # ids
# History stops at this weight until it fades. Its rate is exact enough by then, and further on float32
# would drop a row from the larger sum while still adding it to the clicks.
_FULL = 2.0**21
_NO_NUMBERS = np.empty(0, NUMBER)
NO_SLOT = -1
LOAD = 0.4
"""The share of its entries that a table is sized to fill, at which windows seldom overflow."""


class Mode(IntEnum):
    """What looking up a row does. In every mode it sees only what other rows have left."""

    FROZEN = 0
    """Nothing changes."""
    COUNTED = 1
    """The row is already in the counts; its label joins the history."""
    LIVE = 2
    """The row joins the counts and the history, and its ids may earn slots."""


@dataclass(slots=True)
class Ids:
    """The ids of some rows, flat. Without `column`, each row has one id for each column in turn."""

    offsets: Array
    key: Array
    column: Array | None = None

    @staticmethod
    def dense(keys: Array) -> "Ids":
        rows, width = keys.shape
        offsets = (
            np.arange(0, (rows + 1) * width, width, dtype=OFFSET) if width else np.zeros(rows + 1, OFFSET)
        )
        return Ids(offsets, keys.ravel())


class IdTable:
    """The ids of a group of columns."""

    def __init__(self, starts: Array, entries: Array, slots: int = 0, free: Array | None = None) -> None:
        self.starts = starts  # (columns + 1,) where each region begins
        self.entries = entries  # (entries, 3 or 5) uint32
        self.slots = slots
        self.columns, self.has_history = len(starts) - 1, entries.shape[1] > _SEEN
        self.free = np.zeros(1, SLOT) if free is None else free  # a count, then a stack of unused slots

    @staticmethod
    def empty(sizes: Array, history: bool) -> "IdTable":
        """A table with regions of these sizes."""
        starts = offsets_of(np.maximum(sizes, 1).astype(OFFSET) + _WINDOW)
        return IdTable(starts, np.zeros((starts[-1], _CLICKS + 1 if history else _COUNT + 1), KEY))

    @staticmethod
    def entry_bytes(history: bool) -> int:
        return KEY().itemsize * (_CLICKS + 1 if history else _COUNT + 1)

    @property
    def counts(self) -> Array:
        """Each entry's count; 0 where it is empty."""
        return self.entries.view(NUMBER)[:, _COUNT]

    def count(self, ids: Ids, share: int = 0, shares: int = 1) -> None:
        """Count ids. Threads may each take one share of the columns at the same time."""
        first, end = (self.columns * n // shares for n in (share, share + 1))
        _count(*self._locate(ids, first, end), self.entries, self.entries.view(NUMBER))

    def look_up(
        self, ids: Ids, mode: Mode, label: Array | None, weight: Array | None, min_count: int
    ) -> tuple[Array, Array]:
        """Each id's slot or NO_SLOT; and its count, weight seen and clicks, if history is kept."""
        marks, homes = self._locate(ids, 0, self.columns)
        slots = np.empty(len(marks), SLOT)
        history = np.empty((len(marks) if self.has_history else 0, 3), NUMBER)
        if mode == Mode.FROZEN:
            label = weight = _NO_NUMBERS
        assert label is not None
        assert weight is not None
        _look_up(
            ids.offsets, marks, homes, label, weight, int(mode), min_count, self.entries,
            self.entries.view(NUMBER), self.free, slots, history,
        )  # fmt: skip
        return slots, history

    def outcomes(self, chosen: Array) -> Array:
        """The weight of clicks and of other rows in the history of the chosen entries."""
        seen, clicks = (self.entries.view(NUMBER)[chosen, word] for word in (_SEEN, _CLICKS))
        return np.column_stack((clicks, seen - clicks))

    def knows(self, ids: Ids, beyond: float) -> Array:
        """Whether each id has been counted more than `beyond` times."""
        marks, homes = self._locate(ids, 0, self.columns)
        known = np.zeros(len(marks), bool)
        for step in range(_WINDOW):
            known |= (self.entries[homes + step, _MARK] == marks) & (self.counts[homes + step] > beyond)
        return known

    def columns_of(self, slots: int) -> Array:
        """The column whose id owns each of the first `slots` slots."""
        owners = np.flatnonzero((self.entries[:, _SLOT] > 0) & (self.entries[:, _SLOT] <= slots))
        columns = np.zeros(slots, np.int64)
        columns[self.entries[owners, _SLOT] - 1] = np.searchsorted(self.starts, owners, side="right") - 1
        return columns

    def slot_counts(self, column: int) -> tuple[Array, Array, float]:
        """The slots of a column's ids, their counts, and the summed count of its ids that have no slot."""
        region = slice(*self.starts[column : column + 2])
        slots, counts = self.entries[region, _SLOT].astype(SLOT) - 1, self.counts[region]
        return slots[slots >= 0], counts[slots >= 0], float(counts[slots < 0].sum())

    def frequent(self, min_count: int) -> int:
        """How many ids deserve a slot."""
        return int(np.count_nonzero(self.counts >= min_count))

    def assign_slots(self, min_count: int, used: int, slots: int) -> None:
        """Once: give slots from 0 to at most `used` of the commonest ids, and keep the rest for new ids."""
        chosen = np.flatnonzero(self.counts >= min_count) if used else np.empty(0, np.int64)
        chosen = chosen[np.argsort(-self.counts[chosen], kind="stable")[:used]]
        self.entries[chosen, _SLOT] = np.arange(1, len(chosen) + 1)
        self.slots, self.free = slots, np.zeros(slots + 1, SLOT)
        self._release(np.arange(len(chosen), slots))

    def without_rare(self, spare: int) -> "IdTable":
        """A smaller table of only the ids that have slots, with `spare` entries for new ones."""
        owners = np.flatnonzero(self.entries[:, _SLOT])
        column = (np.searchsorted(self.starts, owners, side="right") - 1).astype(FIELD)
        sizes = np.bincount(column, minlength=self.columns) / LOAD + spare / self.columns
        small = IdTable.empty(sizes, self.has_history)
        _move(self.entries.take(owners, axis=0), column, small.starts, small.entries)
        return IdTable(small.starts, small.entries, self.slots, self.free)

    def forget_labels(self) -> None:
        """Empty the history, to go through the counted rows again."""
        self.entries[:, _SEEN:] = 0

    def fade(self, keep: float) -> None:
        self.entries.view(NUMBER)[:, _COUNT:] *= NUMBER(keep)

    def reclaim(self, pinned: int) -> Array:
        """When few slots are unused, take back those of the rarest ids, sparing the first `pinned`."""
        wanted = self.slots // 16 - int(self.free[0])
        if wanted <= 0:
            return np.empty(0, SLOT)
        owners = np.flatnonzero(self.entries[:, _SLOT] > pinned)
        rarest = owners[np.argsort(self.counts[owners], kind="stable")[:wanted]]
        slots = self.entries[rarest, _SLOT].astype(SLOT) - 1
        self.entries[rarest, _SLOT] = 0
        self._release(slots)
        return slots

    def state(self) -> State:
        """Most entries are empty, so only the others are kept, with a bit for each that says which."""
        filled = self.entries[:, _MARK] != 0
        entries = self.entries.compress(filled, axis=0)
        return {"starts": self.starts, "filled": np.packbits(filled), "entries": entries, "free": self.free}

    @staticmethod
    def from_state(state: State, columns: int, history: bool) -> "IdTable":
        starts = checked(state, "starts", OFFSET, columns + 1)
        ordered = starts[0] == 0 and (starts >= 0).all() and (np.diff(starts) > _WINDOW).all()
        ensure(ordered, "the regions of an id table overlap")
        words = IdTable.entry_bytes(history) // KEY().itemsize
        size = int(starts[-1])
        filled = np.flatnonzero(np.unpackbits(checked(state, "filled", np.uint8, -(-size // 8)), count=size))
        entries = checked(state, "entries", KEY, len(filled), words)
        free = checked(state, "free", SLOT, None)
        slots = len(free) - 1
        ensure(slots >= 0 and 0 <= free[0] <= slots, "an id table has more unused slots than slots")
        inside = free.min() >= 0 and free[1:].max(initial=-1) < slots
        ensure(inside and entries[:, _SLOT].max(initial=0) <= slots, "an id has a slot outside the table")
        numbers = entries.view(NUMBER)[:, _COUNT:]
        ensure(is_finite(numbers) and numbers.min(initial=0) >= 0, "an id has an impossible count")
        table = IdTable(starts, np.zeros((size, words), KEY), slots, free)
        table.entries[filled] = entries
        return table

    def _release(self, slots: Array) -> None:
        top = int(self.free[0])
        self.free[1 + top : 1 + top + len(slots)] = slots[::-1]
        self.free[0] += len(slots)

    def _locate(self, ids: Ids, first: int, end: int) -> tuple[Array, Array]:
        """The marks and homes of the ids in columns `first` to `end`."""
        if ids.column is None:
            size = (len(ids.offsets) - 1) * (end - first)
            marks, homes = np.empty(size, KEY), np.empty(size, OFFSET)
            _locate_dense(ids.key, self.starts, first, end, marks, homes)
            return marks, homes
        key, column = ids.key, ids.column
        if end - first < self.columns:
            mine = (column >= first) & (column < end)
            key, column = key[mine], column[mine]
        marks, homes = np.empty(len(key), KEY), np.empty(len(key), OFFSET)
        _locate_ragged(key, column, self.starts, marks, homes)
        return marks, homes


@inline
def _mark(key: int) -> int:
    """Scrambles one to one, since keys such as hours are small numbers. A missing key is an id too."""
    return max(KEY((key ^ KEY(0x5BD1E995)) * KEY(0x9E3779B1)), KEY(1))


@inline
def _home(mark: int, start: int, end: int) -> int:
    return start + np.int64(np.uint64(mark) * np.uint64(end - start - _WINDOW) >> np.uint64(32))


@kernel
def _locate_dense(key: Array, starts: Array, first: int, end: int, marks: Array, homes: Array) -> None:
    columns, width = np.uint64(len(starts) - 1), np.uint64(end - first)
    for row in range(np.uint64(len(marks) // max(end - first, 1))):
        for place in range(width):
            column, at = np.uint64(first) + place, row * width + place
            marks[at] = mark = _mark(key[row * columns + column])
            homes[at] = _home(mark, starts[column], starts[column + np.uint64(1)])


@kernel
def _locate_ragged(key: Array, column: Array, starts: Array, marks: Array, homes: Array) -> None:
    for at in range(len(key)):
        marks[at] = _mark(key[at])
        homes[at] = _home(marks[at], starts[column[at]], starts[column[at] + 1])


@inline
def _probe(entries: Array, mark: int, home: int) -> int:
    """The entry with this mark, else the first empty one, else the last of the window."""
    at, last = np.uint64(home), np.uint64(home + _WINDOW - 1)
    while entries[at, _MARK] != mark and entries[at, _MARK] != 0 and at < last:
        at += np.uint64(1)
    return at


@kernel
def _evict(entries: Array, numbers: Array, home: int) -> int:
    """Empty the rarest entry of a full window and return it, or -1 if they all have slots."""
    rarest, lowest = -1, np.inf
    for at in range(home, home + _WINDOW):
        if entries[at, _SLOT] == 0 and numbers[at, _COUNT] < lowest:
            rarest, lowest = at, numbers[at, _COUNT]
    if rarest >= 0:
        for word in range(entries.shape[1]):
            entries[rarest, word] = 0
    return rarest


@kernel
def _count(marks: Array, homes: Array, entries: Array, numbers: Array) -> None:
    words, last = entries.shape[1], len(marks) - 1
    for t in range(len(marks)):
        prefetch(entries, homes[np.uint64(min(t + _AHEAD, last))] * words)
        at = _probe(entries, marks[t], homes[t])
        if entries[at, _MARK] != marks[t] and entries[at, _MARK] != 0:
            emptied = _evict(entries, numbers, homes[t])
            if emptied < 0:
                continue
            at = np.uint64(emptied)
        entries[at, _MARK] = marks[t]
        numbers[at, _COUNT] += NUMBER(1)


@kernel
def _move(source: Array, column: Array, starts: Array, entries: Array) -> None:
    for row in range(len(source)):
        mark = source[row, _MARK]
        at = _probe(entries, mark, _home(mark, starts[column[row]], starts[column[row] + 1]))
        if entries[at, _MARK] == 0:
            for word in range(entries.shape[1]):
                entries[at, word] = source[row, word]


@kernel
def _look_up(
    offsets: Array, marks: Array, homes: Array, label: Array, weight: Array, mode: int, min_count: int,
    entries: Array, numbers: Array, free: Array, slots: Array, history: Array,
) -> None:  # fmt: skip
    words, last, keeps_history = entries.shape[1], len(marks) - 1, entries.shape[1] > _SEEN
    itself = NUMBER(1 if mode == Mode.COUNTED else 0)
    for row in range(len(offsets) - 1):
        first, end = np.uint64(offsets[row]), np.uint64(offsets[row + 1])
        for t in range(first, end):
            upcoming = homes[np.uint64(min(np.int64(t) + _AHEAD, last))] * words
            prefetch(entries, upcoming)
            prefetch(entries, upcoming + 2 * words)  # a probe often runs into the next cache line
            at = _probe(entries, marks[t], homes[t])
            found = entries[at, _MARK] == marks[t]
            slots[t] = np.int64(entries[at, _SLOT]) * found - 1
            if keeps_history:
                history[t, 0] = max(numbers[at, _COUNT] * found - itself, NUMBER(0))
                history[t, 1] = numbers[at, _SEEN] * found
                history[t, 2] = numbers[at, _CLICKS] * found
        if mode == Mode.FROZEN or (mode == Mode.COUNTED and not keeps_history):
            continue
        # Only now, so that an id repeated within the row does not meet the row's own label.
        for t in range(first, end):
            at = _probe(entries, marks[t], homes[t])
            if mode == Mode.LIVE:
                if entries[at, _MARK] != marks[t] and entries[at, _MARK] != 0:
                    emptied = _evict(entries, numbers, homes[t])
                    if emptied < 0:
                        continue
                    at = np.uint64(emptied)
                entries[at, _MARK] = marks[t]
                numbers[at, _COUNT] += NUMBER(1)
                # Half a row of slack, since a count fades between two sightings.
                if entries[at, _SLOT] == 0 and free[0] > 0 and numbers[at, _COUNT] > min_count - 0.5:
                    entries[at, _SLOT] = free[free[0]] + 1
                    free[0] -= 1
            if keeps_history and entries[at, _MARK] == marks[t] and numbers[at, _SEEN] < _FULL:
                numbers[at, _SEEN] += weight[row]
                numbers[at, _CLICKS] += weight[row] * label[row]
