"""A bounded hash table of ids: how often each was seen, its clicks, and its slot in the learners.

Each column has a region of its own, so a flood of new ids in one cannot push out another's.
"""

from dataclasses import dataclass

import numpy as np

from ctr._core.state import State, checked, ensure, is_finite
from ctr.dataset.rows import FIELD, KEY, NUMBER, OFFSET, SLOT, Array, offsets_of
from ctr.features import probing
from ctr.features.probing import CLICKS, COUNT, MARK, OWNED, SEEN, WINDOW, Mode

_NO_NUMBERS = np.empty(0, NUMBER)
_ROOMY_LOAD = 0.55  # a fuller region may have pushed ids out
_LEAST_EXPECTED = 20  # unseen ids, for their lack to mean anything
NO_SLOT = -1
LOAD = 0.4
"""The share of its entries that a table is sized to fill, at which windows seldom overflow."""


def too_few_unseen(unseen: float, expected: float) -> bool:
    """Whether rows have far fewer unseen ids than `IdTable.novelty` expects of new rows."""
    return expected >= _LEAST_EXPECTED and unseen < expected / 2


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
        self.columns, self.has_history = len(starts) - 1, entries.shape[1] > SEEN
        self.free = np.zeros(1, SLOT) if free is None else free  # a count, then a stack of unused slots

    @staticmethod
    def empty(sizes: Array, history: bool) -> "IdTable":
        """A table with regions of these sizes."""
        starts = offsets_of(np.maximum(sizes, 1).astype(OFFSET) + WINDOW)
        return IdTable(starts, np.zeros((starts[-1], CLICKS + 1 if history else COUNT + 1), KEY))

    @staticmethod
    def entry_bytes(history: bool) -> int:
        return KEY().itemsize * (CLICKS + 1 if history else COUNT + 1)

    @property
    def counts(self) -> Array:
        """Each entry's count; 0 where it is empty."""
        return self.entries.view(NUMBER)[:, COUNT]

    def count(self, ids: Ids, share: int = 0, shares: int = 1) -> None:
        """Count ids. Threads may each take one share of the columns at the same time."""
        first, end = (self.columns * n // shares for n in (share, share + 1))
        probing.count(*self.locate(ids, first, end), self.entries, self.entries.view(NUMBER))

    def look_up(
        self, ids: Ids, mode: Mode, label: Array | None, weight: Array | None, min_count: int
    ) -> tuple[Array, Array]:
        """Each id's slot or NO_SLOT; and its count, weight seen and clicks, if history is kept."""
        marks, homes = self.locate(ids, 0, self.columns)
        slots = np.empty(len(marks), SLOT)
        history = np.empty((len(marks) if self.has_history else 0, 3), NUMBER)
        if mode == Mode.FROZEN:
            label = weight = _NO_NUMBERS
        assert label is not None
        assert weight is not None
        probing.look_up(
            ids.offsets, marks, homes, label, weight, int(mode), min_count, self.entries,
            self.entries.view(NUMBER), self.free, slots, history,
        )  # fmt: skip
        return slots, history

    def outcomes(self, chosen: Array) -> Array:
        """The weight of clicks and of other rows in the history of the chosen entries."""
        seen, clicks = (self.entries.view(NUMBER)[chosen, word] for word in (SEEN, CLICKS))
        return np.column_stack((clicks, seen - clicks))

    def knows(self, ids: Ids, beyond: float) -> Array:
        """Whether each id has been counted more than `beyond` times."""
        marks, homes = self.locate(ids, 0, self.columns)
        known = np.zeros(len(marks), bool)
        for step in range(WINDOW):
            known |= (self.entries[homes + step, MARK] == marks) & (self.counts[homes + step] > beyond)
        return known

    def columns_of(self, slots: int) -> Array:
        """The column whose id owns each of the first `slots` slots."""
        owners = np.flatnonzero((self.entries[:, OWNED] > 0) & (self.entries[:, OWNED] <= slots))
        columns = np.zeros(slots, np.int64)
        columns[self.entries[owners, OWNED] - 1] = np.searchsorted(self.starts, owners, side="right") - 1
        return columns

    def slot_counts(self, column: int) -> tuple[Array, Array, float]:
        """The slots of a column's ids, their counts, and the summed count of its ids that have no slot."""
        region = slice(*self.starts[column : column + 2])
        slots, counts = self.entries[region, OWNED].astype(SLOT) - 1, self.counts[region]
        return slots[slots >= 0], counts[slots >= 0], float(counts[slots < 0].sum())

    def novelty(self) -> Array:
        """For each column, Good and Turing's chance that a new row's id is unseen; NaN if ids may be lost."""
        chances = np.full(self.columns, np.nan, NUMBER)
        for column in range(self.columns):
            counts = self.counts[self.starts[column] : self.starts[column + 1]]
            if 0 < np.count_nonzero(counts) < _ROOMY_LOAD * len(counts):
                chances[column] = counts[counts <= 1].sum() / counts.sum()
        return chances

    def frequent(self, min_count: int) -> int:
        """How many ids deserve a slot."""
        return int(np.count_nonzero(self.counts >= min_count))

    def assign_slots(self, min_count: int, used: int, slots: int) -> None:
        """Once: give slots from 0 to at most `used` of the commonest ids, and keep the rest for new ids."""
        chosen = np.flatnonzero(self.counts >= min_count) if used else np.empty(0, np.int64)
        chosen = chosen[np.argsort(-self.counts[chosen], kind="stable")[:used]]
        self.entries[chosen, OWNED] = np.arange(1, len(chosen) + 1)
        self.slots, self.free = slots, np.zeros(slots + 1, SLOT)
        self._release(np.arange(len(chosen), slots))

    def without_rare(self, spare: int) -> "IdTable":
        """A smaller table of only the ids that have slots, with `spare` entries for new ones."""
        owners = np.flatnonzero(self.entries[:, OWNED])
        column = (np.searchsorted(self.starts, owners, side="right") - 1).astype(FIELD)
        sizes = np.bincount(column, minlength=self.columns) / LOAD + spare / self.columns
        small = IdTable.empty(sizes, self.has_history)
        probing.move(self.entries.take(owners, axis=0), column, small.starts, small.entries)
        return IdTable(small.starts, small.entries, self.slots, self.free)

    def forget_labels(self) -> None:
        """Empty the history, to go through the counted rows again."""
        self.entries[:, SEEN:] = 0

    def fade(self, keep: float) -> None:
        self.entries.view(NUMBER)[:, COUNT:] *= NUMBER(keep)

    def reclaim(self, pinned: int) -> Array:
        """When few slots are unused, take back those of the rarest ids, sparing the first `pinned`."""
        wanted = self.slots // 16 - int(self.free[0])
        if wanted <= 0:
            return np.empty(0, SLOT)
        owners = np.flatnonzero(self.entries[:, OWNED] > pinned)
        rarest = owners[np.argsort(self.counts[owners], kind="stable")[:wanted]]
        slots = self.entries[rarest, OWNED].astype(SLOT) - 1
        self.entries[rarest, OWNED] = 0
        self._release(slots)
        return slots

    def state(self) -> State:
        """Most entries are empty, so only the others are kept, with a bit for each that says which."""
        filled = self.entries[:, MARK] != 0
        entries = self.entries.compress(filled, axis=0)
        return {"starts": self.starts, "filled": np.packbits(filled), "entries": entries, "free": self.free}

    @staticmethod
    def from_state(state: State, columns: int, history: bool) -> "IdTable":
        starts = checked(state, "starts", OFFSET, columns + 1)
        ordered = starts[0] == 0 and (starts >= 0).all() and (np.diff(starts) > WINDOW).all()
        ensure(ordered, "the regions of an id table overlap")
        words = IdTable.entry_bytes(history) // KEY().itemsize
        size = int(starts[-1])
        filled = np.flatnonzero(np.unpackbits(checked(state, "filled", np.uint8, -(-size // 8)), count=size))
        entries = checked(state, "entries", KEY, len(filled), words)
        free = checked(state, "free", SLOT, None)
        slots = len(free) - 1
        ensure(slots >= 0 and 0 <= free[0] <= slots, "an id table has more unused slots than slots")
        inside = free.min() >= 0 and free[1:].max(initial=-1) < slots
        ensure(inside and entries[:, OWNED].max(initial=0) <= slots, "an id has a slot outside the table")
        numbers = entries.view(NUMBER)[:, COUNT:]
        ensure(is_finite(numbers) and numbers.min(initial=0) >= 0, "an id has an impossible count")
        table = IdTable(starts, np.zeros((size, words), KEY), slots, free)
        table.entries[filled] = entries
        return table

    def _release(self, slots: Array) -> None:
        top = int(self.free[0])
        self.free[1 + top : 1 + top + len(slots)] = slots[::-1]
        self.free[0] += len(slots)

    def locate(self, ids: Ids, first: int, end: int) -> tuple[Array, Array]:
        """The marks and homes of the ids in columns `first` to `end`."""
        if ids.column is None:
            size = (len(ids.offsets) - 1) * (end - first)
            marks, homes = np.empty(size, KEY), np.empty(size, OFFSET)
            probing.locate_dense(ids.key, self.starts, first, end, marks, homes)
            return marks, homes
        key, column = ids.key, ids.column
        if end - first < self.columns:
            mine = (column >= first) & (column < end)
            key, column = key[mine], column[mine]
        marks, homes = np.empty(len(key), KEY), np.empty(len(key), OFFSET)
        probing.locate_ragged(key, column, self.starts, marks, homes)
        return marks, homes
