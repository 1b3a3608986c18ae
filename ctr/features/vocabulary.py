"""A bounded hash table of ids: how often each was seen, its clicks, and its slot in the learners.

Each column has a region of its own, so a flood of new ids in one cannot push out another's.
"""

from dataclasses import dataclass

import numpy as np

from ctr._core.state import State, checked, ensure
from ctr.dataset.rows import FIELD, KEY, NUMBER, OFFSET, SLOT, Array, offsets_of
from ctr.features import probing
from ctr.features.probing import CLICKS, COUNT, MARK, OWNED, SEEN, WINDOW

NO_SLOT = -1
LOAD = 0.4
"""The share of its entries that a table is sized to fill, at which windows seldom overflow."""
_NO_NUMBERS, _NO_SLOTS, _NO_STATISTICS = np.empty(0, NUMBER), np.empty(0, SLOT), np.empty((0, 3), NUMBER)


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

    def by_column(self, columns: int) -> list[Array]:
        if self.column is None:
            return list(self.key.reshape(len(self.offsets) - 1, columns).T)
        ends = np.cumsum(np.bincount(self.column, minlength=columns))
        return np.split(self.key[np.argsort(self.column)], ends[:-1])


class Vocabulary:
    """The ids of some columns. An id earns an unused slot once it has been counted `min_count` times.

    `counted` says that rows are in the counts already, as for `ctr.features.Block`.
    """

    def __init__(self, starts: Array, entries: Array, min_count: int) -> None:
        self.starts = starts  # (columns + 1,) where each region begins
        self.entries = entries  # (entries, 3 or 5) uint32
        self.min_count = min_count
        self.columns, self.has_sums = len(starts) - 1, entries.shape[1] > SEEN
        self.free = np.zeros(1, SLOT)  # a count, then a stack of unused slots
        self.pinned = 0
        """The first slots stay with their ids for good."""

    @staticmethod
    def empty(sizes: Array, has_sums: bool, min_count: int) -> "Vocabulary":
        """One with regions of these sizes, and no slots. `has_sums` keeps each id's weight and clicks."""
        starts = offsets_of(np.maximum(sizes, 1).astype(OFFSET) + WINDOW)
        return Vocabulary(starts, np.zeros((starts[-1], entry_words(has_sums)), KEY), min_count)

    @staticmethod
    def entry_bytes(has_sums: bool) -> int:
        return KEY().itemsize * entry_words(has_sums)

    @property
    def slots(self) -> int:
        return len(self.free) - 1

    @property
    def counts(self) -> Array:
        """Each entry's count; 0 where it is empty."""
        return self.entries.view(NUMBER)[:, COUNT]

    def look_up(self, ids: Ids, counted: bool = False) -> tuple[Array, Array]:
        """Each id's slot or NO_SLOT; and if sums are kept, shape (ids, 3): its count, weight and clicks."""
        return self.look_up_then_update(ids, _NO_NUMBERS, _NO_NUMBERS, counted)

    def update(self, ids: Ids, label: Array, weight: Array, counted: bool = False) -> None:
        self._visit(ids, label, weight, counted, _NO_SLOTS, _NO_STATISTICS)

    def look_up_then_update(
        self, ids: Ids, label: Array, weight: Array, counted: bool = False
    ) -> tuple[Array, Array]:
        """Both, for one row after another."""
        slots = np.empty(len(ids.key), SLOT)
        statistics = np.empty((len(slots), 3), NUMBER) if self.has_sums else _NO_STATISTICS
        self._visit(ids, label, weight, counted, slots, statistics)
        return slots, statistics

    def merge(self, state: State, counted: bool = False) -> None:
        """`update` with the rows of the vocabulary that had this `state`. Only a full window loses an id."""
        entries, filled = np.require(state["entries"], requirements="W"), np.unpackbits(state["filled"])
        column = (np.searchsorted(state["starts"], np.flatnonzero(filled), side="right") - 1).astype(FIELD)
        probing.merge(
            entries, entries.view(NUMBER), column, self.starts, counted, self.min_count, self.entries,
            self.entries.view(NUMBER), self.free,
        )  # fmt: skip

    def knows(self, ids: Ids) -> Array:
        """Whether each id has been counted."""
        return self.counts_of(ids) > 0

    def counts_of(self, ids: Ids) -> Array:
        marks, homes = locate(ids, self.starts)
        counts = np.empty(len(marks), NUMBER)
        probing.count(marks, homes, self.entries, self.entries.view(NUMBER), counts)
        return counts

    def pinned_columns(self) -> Array:
        """The column of the id that owns each pinned slot."""
        owners, columns = self._owners(self.pinned), np.zeros(self.pinned, np.int64)
        columns[self.entries[owners, OWNED] - 1] = self._column_of(owners)
        return columns

    def slot_counts(self, column: int) -> tuple[Array, Array, float]:
        """The slots of a column's ids, their counts, and the summed count of its ids that have no slot."""
        region = slice(*self.starts[column : column + 2])
        slots, counts = self.entries[region, OWNED].astype(SLOT) - 1, self.counts[region]
        return slots[slots >= 0], counts[slots >= 0], float(counts[slots < 0].sum())

    def key_counts(self, column: int) -> tuple[Array, Array]:
        """The keys of a column's entries, and their counts."""
        region = slice(*self.starts[column : column + 2])
        return probing.keys_of(self.entries[region, MARK]), self.counts[region]

    def frequent(self) -> int:
        """How many ids deserve a slot."""
        return int(np.count_nonzero(self.counts >= self.min_count))

    def pin(self, most: int, least_count: int) -> None:
        """Before any other slot exists: give one for good to each of the `most` commonest ids."""
        chosen = self._commonest(least_count)[:most]
        self.entries[chosen, OWNED] = np.arange(1, len(chosen) + 1)
        self.pinned, self.free = len(chosen), np.zeros(len(chosen) + 1, SLOT)

    def assign_slots(self, used: int, slots: int) -> None:
        """Once: have `slots` slots, and give `used` of them to the commonest ids.

        If that leaves out frequent ids, `min_count` rises to what the chosen ones have.
        """
        ranked, wanted = self._commonest(self.min_count), max(used - self.pinned, 0)
        if wanted < len(ranked):
            self.min_count = int(self.counts[ranked[wanted]]) + 1
        chosen = ranked[:wanted]
        self.entries[chosen, OWNED] = np.arange(1, len(chosen) + 1) + self.pinned
        self._free_from(self.pinned + len(chosen), max(slots, self.pinned))

    def without_rare(self, spare: int) -> "Vocabulary":
        """A smaller one of only the ids that have slots, with `spare` entries for new ones."""
        owners = np.sort(self._owners(self.slots))  # so that both tables are walked in order
        column = self._column_of(owners)
        sizes = np.bincount(column, minlength=self.columns) / LOAD + spare / self.columns
        small = Vocabulary.empty(sizes, self.has_sums, self.min_count)
        probing.move(self.entries.take(owners, axis=0), column, small.starts, small.entries)
        small.free, small.pinned = self.free, self.pinned
        return small

    def without_sums(self) -> "Vocabulary":
        """One with the same ids, counts and slots."""
        lean = Vocabulary(self.starts, self.entries[:, : entry_words(False)].copy(), self.min_count)
        lean.free, lean.pinned = self.free, self.pinned
        return lean

    def blank(self) -> "Vocabulary":
        """An empty one with the same regions, and no slots."""
        return Vocabulary(self.starts, np.zeros(self.entries.shape, KEY), self.min_count)

    def reset(self, counted: bool) -> None:
        """Forget the labels; unless `counted`, also the counts and the owners of unpinned slots."""
        if counted:
            self.entries[:, SEEN:] = 0
            return
        owners = self._owners(self.pinned)
        kept = self.entries.take(owners, axis=0)
        kept[:, COUNT:], self.entries[...] = 0, 0
        probing.move(kept, self._column_of(owners), self.starts, self.entries)
        self._free_from(self.pinned, self.slots)

    def decay(self, keep: float) -> None:
        probing.decay(self.entries.view(NUMBER), NUMBER(keep))

    def reclaim(self) -> Array:
        """When few slots are unused, take back those of the rarest ids, and return them."""
        wanted = self.slots // 16 - int(self.free[0])
        if wanted <= 0:
            return _NO_SLOTS
        owners = self._owners(self.slots)
        owners = owners[self.entries[owners, OWNED] > self.pinned]
        counts = self.counts[owners]
        if wanted < len(owners):
            is_rare = counts <= np.partition(counts, wanted - 1)[wanted - 1]
            owners, counts = owners[is_rare], counts[is_rare]
        rarest = owners[np.argsort(counts, kind="stable")[:wanted]]
        slots = self.entries[rarest, OWNED].astype(SLOT) - 1
        self.entries[rarest, OWNED] = 0
        self._release(slots)
        return slots

    def state(self) -> State:
        """Most entries are empty, so only the others are kept, with a bit for each that says which."""
        filled = self.entries[:, MARK] != 0
        return {
            "starts": self.starts,
            "filled": np.packbits(filled),
            "entries": self.entries.compress(filled, axis=0),
            "free": self.free,
            "limits": np.array([self.min_count, self.pinned], np.int64),
        }

    @staticmethod
    def from_state(state: State, columns: int, has_sums: bool) -> "Vocabulary":
        starts, filled = checked_regions(state, columns)
        entries = checked(state, "entries", KEY, int(np.count_nonzero(filled)), entry_words(has_sums))
        free = checked(state, "free", SLOT, None)
        slots = len(free) - 1
        ensure(slots >= 0 and 0 <= free[0] <= slots, "a vocabulary has more unused slots than slots")
        ensure(free.min() >= 0 and free[1:].max(initial=-1) < slots, "an unused slot is outside the table")
        min_count, pinned = checked_limits(state, columns, slots, entries[:, OWNED:])

        vocabulary = Vocabulary(starts, np.zeros((len(filled), entry_words(has_sums)), KEY), min_count)
        vocabulary.entries[filled], vocabulary.free, vocabulary.pinned = entries, free, pinned
        return vocabulary

    def _visit(
        self, ids: Ids, label: Array, weight: Array, counted: bool, slots: Array, statistics: Array
    ) -> None:
        marks, homes = locate(ids, self.starts)
        probing.visit(
            ids.offsets, marks, homes, label, weight, counted, self.min_count, self.entries,
            self.entries.view(NUMBER), self.free, slots, statistics,
            np.empty(self.columns if ids.column is None else 0, OFFSET),
        )  # fmt: skip

    def _commonest(self, least_count: int) -> Array:
        """The entries with at least this count and no slot, the commonest first."""
        chosen = np.flatnonzero((self.counts >= least_count) & (self.entries[:, OWNED] == 0))
        return chosen[np.argsort(-self.counts[chosen], kind="stable")]

    def _owners(self, slots: int) -> Array:
        """The entries that own the first `slots` slots."""
        return probing.owners(self.entries, slots, np.empty(slots, np.int64))

    def _column_of(self, entries: Array) -> Array:
        return (np.searchsorted(self.starts, entries, side="right") - 1).astype(FIELD)

    def _free_from(self, first: int, slots: int) -> None:
        self.free = np.zeros(slots + 1, SLOT)
        self._release(np.arange(first, slots))

    def _release(self, slots: Array) -> None:
        top = int(self.free[0])
        self.free[1 + top : 1 + top + len(slots)] = slots[::-1]
        self.free[0] += len(slots)


def entry_words(has_sums: bool) -> int:
    return CLICKS + 1 if has_sums else COUNT + 1


def locate(ids: Ids, starts: Array) -> tuple[Array, Array]:
    """Each id's mark, and the entry where the search for it begins."""
    marks, homes = np.empty(len(ids.key), KEY), np.empty(len(ids.key), OFFSET)
    if ids.column is None:
        probing.locate_dense(ids.key, starts, marks, homes)
    else:
        probing.locate_ragged(ids.key, ids.column, starts, marks, homes)
    return marks, homes


def checked_regions(state: State, columns: int) -> tuple[Array, Array]:
    """Where each stored region starts, and whether each entry is filled."""
    starts = checked(state, "starts", OFFSET, columns + 1)
    ordered = starts[0] == 0 and (starts >= 0).all() and (np.diff(starts) > WINDOW).all()
    ensure(ordered, "the regions of a vocabulary overlap")
    size = int(starts[-1])
    return starts, np.unpackbits(checked(state, "filled", np.uint8, -(-size // 8)), count=size).view(bool)


def checked_limits(state: State, columns: int, slots: int, values: Array) -> tuple[int, int]:
    """The count that earns a slot, and how many are pinned. `values` are the entries without their marks."""
    ensure(values[:, 0].max(initial=0) <= slots, "an id has a slot outside the table")
    # As bits, floats that are finite and not negative are those below infinity.
    ensure(values.max(initial=0) < NUMBER(np.inf).view(KEY), "an id has an impossible count")
    min_count, pinned = checked(state, "limits", np.int64, 2).tolist()
    ensure(0 <= pinned <= slots * bool(columns), "a vocabulary pins slots that it does not have")
    return min_count, pinned
