"""A bounded hash table of ids, which holds each id's count, its clicks, and its slot in the learners.

Each column has its own region of the table, so a flood of new ids in one column cannot push out another's.
`ctr.features.probing` has the layout of an entry, and the kernels.
"""

from dataclasses import dataclass

import numpy as np

from ctr._core.state import State, checked, ensure
from ctr.dataset.rows import FIELD, KEY, NUMBER, OFFSET, SLOT, Array, offsets_of
from ctr.features import probing
from ctr.features.probing import CLICKS, COUNT, MARK, OWNED, SEEN, WINDOW

NO_SLOT = -1
LOAD_FACTOR = 0.4
"""The load factor that a table is sized for. At this load, a probing window is seldom full."""
# Empty arguments, which tell `probing.visit` to skip the update or the look-up.
_NO_NUMBERS = np.empty(0, NUMBER)
_NO_SLOTS = np.empty(0, SLOT)
_NO_SIGHTINGS = np.empty(0, KEY)
_NO_STATISTICS = np.empty((0, 3), NUMBER)


@dataclass(slots=True)
class Ids:
    """The ids of some rows, in one flat array.

    Attributes:
        offsets: Shape (rows + 1,). The ids of row i are at `offsets[i]:offsets[i + 1]`.
        key: Each id's hash.
        column: Each id's column, or None if every row has one id for each column in turn.
    """

    offsets: Array
    key: Array
    column: Array | None = None

    @staticmethod
    def dense(keys: Array) -> "Ids":
        """Return the ids in an array of keys of shape (rows, columns)."""
        rows, width = keys.shape
        if not width:
            return Ids(np.zeros(rows + 1, OFFSET), keys.ravel())
        return Ids(np.arange(0, (rows + 1) * width, width, dtype=OFFSET), keys.ravel())

    def by_column(self, columns: int) -> list[Array]:
        """Return an array of keys for each of the `columns` columns."""
        if self.column is None:
            return list(self.key.reshape(len(self.offsets) - 1, columns).T)
        ends = np.cumsum(np.bincount(self.column, minlength=columns))
        return np.split(self.key[np.argsort(self.column)], ends[:-1])


class Vocabulary:
    """A hash table of the ids of some columns.

    An id gets a slot once it has been counted `min_count` times, if any slot is free. Methods that take
    `counted` use it as `ctr.features.Block` does: it says that the rows are already in the counts.

    Attributes:
        starts: Shape (columns + 1,): the entry at which each column's region begins, and then the end.
        entries: The table, as uint32 words, of shape (entries, 5), or (entries, 3) without sums.
        min_count: The count at which an id earns a slot.
        columns: The number of columns.
        has_sums: Whether each entry also holds the sums for a target encoding: weight and clicks.
        free: Shape (slots + 1,): the number of free slots, followed by a stack of them.
        pinned: The number of slots, starting from slot 0, that stay with their ids for good.
        sightings: While `screen` is in force, a byte for each id that has come only once. It is never stored.
    """

    def __init__(self, starts: Array, entries: Array, min_count: int) -> None:
        self.starts = starts
        self.entries = entries
        self.min_count = min_count
        self.columns = len(starts) - 1
        self.has_sums = entries.shape[1] > SEEN
        self.free = np.zeros(1, SLOT)
        self.pinned = 0
        self.sightings = _NO_SIGHTINGS

    @staticmethod
    def empty(sizes: Array, has_sums: bool, min_count: int) -> "Vocabulary":
        """Return a vocabulary with no ids or slots, and with room for `sizes[i]` entries in column i."""
        starts = offsets_of(np.maximum(sizes, 1).astype(OFFSET) + WINDOW)
        return Vocabulary(starts, np.zeros((starts[-1], entry_words(has_sums)), KEY), min_count)

    @staticmethod
    def entry_bytes(has_sums: bool) -> int:
        """Return the size in bytes of one entry."""
        return KEY().itemsize * entry_words(has_sums)

    @property
    def slots(self) -> int:
        """The number of slots, whether owned or free."""
        return len(self.free) - 1

    @property
    def counts(self) -> Array:
        """A view of each entry's count, which is 0 for an empty entry."""
        return self.entries.view(NUMBER)[:, COUNT]

    def look_up(self, ids: Ids, counted: bool = False) -> tuple[Array, Array]:
        """Return each id's slot, or `NO_SLOT`, and its statistics.

        The statistics have shape (ids, 3): count, weight and clicks. They are empty unless `has_sums`.
        """
        return self.look_up_then_update(ids, _NO_NUMBERS, _NO_NUMBERS, counted)

    def update(self, ids: Ids, label: Array, weight: Array, counted: bool = False) -> None:
        """Add the ids of labelled rows. `label` and `weight` have one entry for each row."""
        self._visit(ids, label, weight, counted, _NO_SLOTS, _NO_STATISTICS)

    def look_up_then_update(
        self, ids: Ids, label: Array, weight: Array, counted: bool
    ) -> tuple[Array, Array]:
        """Look up each row's ids and then add them, row by row. The result is as for `look_up`."""
        slots = np.empty(len(ids.key), SLOT)
        statistics = np.empty((len(slots), 3), NUMBER) if self.has_sums else _NO_STATISTICS
        self._visit(ids, label, weight, counted, slots, statistics)
        return slots, statistics

    def merge(self, state: State, counted: bool = False) -> None:
        """Add the counts and sums from another vocabulary's `state`. Only a full window loses an id."""
        entries = np.require(state["entries"], requirements="W")
        column = _column_of(np.flatnonzero(np.unpackbits(state["filled"])), state["starts"])
        probing.merge(
            entries, entries.view(NUMBER), column, self.starts, counted, self.min_count, self.entries,
            self.entries.view(NUMBER), self.free,
        )  # fmt: skip

    def knows(self, ids: Ids) -> Array:
        """Return whether each id has been counted."""
        return self.counts_of(ids) > 0

    def counts_of(self, ids: Ids) -> Array:
        """Return each id's count, which is 0 for an id that is not in the table."""
        marks, homes = locate(ids, self.starts)
        counts = np.empty(len(marks), NUMBER)
        probing.count(marks, homes, self.entries, self.entries.view(NUMBER), counts)
        return counts

    def pinned_columns(self) -> Array:
        """Return, for each pinned slot, the column of the id that owns it."""
        owners = self._owners(self.pinned)
        columns = np.zeros(self.pinned, np.int64)
        columns[self.entries[owners, OWNED] - 1] = _column_of(owners, self.starts)
        return columns

    def slot_counts(self, column: int) -> tuple[Array, Array, float]:
        """Return the slots of a column's ids, their counts, and the total count of its ids with no slot."""
        owned, counts = self._owned_and_counts(column)
        slots = owned.astype(SLOT) - 1
        return slots[slots >= 0], counts[slots >= 0], float(counts[slots < 0].sum())

    def key_counts(self, column: int) -> tuple[Array, Array]:
        """Return the keys of a column's entries, and their counts. Empty entries have a count of 0."""
        region = slice(*self.starts[column : column + 2])
        return probing.keys_of(self.entries[region, MARK]), self.counts[region]

    def count_frequent(self) -> int:
        """Return the number of ids that have been counted often enough to earn a slot."""
        return int(np.count_nonzero(self.counts >= self.min_count))

    def pin(self, most: int, least_count: int) -> None:
        """Give a permanent slot to each of the commonest ids, up to `most`, that has at least `least_count`.

        This must be called before any other slot exists.
        """
        chosen = self._commonest(least_count)[:most]
        self.entries[chosen, OWNED] = np.arange(1, len(chosen) + 1)
        self.pinned = len(chosen)
        self.free = np.zeros(len(chosen) + 1, SLOT)

    def assign_slots(self, used: int, slots: int) -> None:
        """Create `slots` slots, and give up to `used` of them to the commonest ids. Call this only once.

        Both numbers include the pinned slots. If some frequent ids get no slot, `min_count` rises to just
        above their highest count.
        """
        ranked = self._commonest(self.min_count)
        wanted = max(used - self.pinned, 0)
        if wanted < len(ranked):
            self.min_count = int(self.counts[ranked[wanted]]) + 1
        chosen = ranked[:wanted]
        self.entries[chosen, OWNED] = np.arange(1, len(chosen) + 1) + self.pinned
        self._free_from(self.pinned + len(chosen), max(slots, self.pinned))

    def screen(self, is_on: bool) -> None:
        """Keep an id out of the table until it comes for the second time, or stop doing so.

        Most ids of a large log come only once, and each then costs a byte in place of an entry. This is the
        doorkeeper of TinyLFU (Einziger et al. 2017). It suits only a vocabulary that has no sums.
        """
        self.sightings = np.zeros(len(self.entries), KEY) if is_on else _NO_SIGHTINGS

    def without_rare(self, spare: int) -> "Vocabulary":
        """Return a smaller vocabulary of only the ids that have slots, with `spare` entries for new ones."""
        owners = np.sort(self._owners(self.slots))  # so that both tables are walked in order
        column = _column_of(owners, self.starts)
        sizes = np.bincount(column, minlength=self.columns) / LOAD_FACTOR + spare / self.columns
        small = Vocabulary.empty(sizes, self.has_sums, self.min_count)
        probing.move(self.entries.take(owners, axis=0), column, small.starts, small.entries)
        small.free = self.free
        small.pinned = self.pinned
        return small

    def without_sums(self) -> "Vocabulary":
        """Return a vocabulary with the same ids, counts and slots, but no weights or clicks."""
        lean = Vocabulary(self.starts, self.entries[:, : entry_words(False)].copy(), self.min_count)
        lean.free = self.free
        lean.pinned = self.pinned
        return lean

    def blank(self) -> "Vocabulary":
        """Return a vocabulary with the same regions, but no ids or slots."""
        return Vocabulary(self.starts, np.zeros(self.entries.shape, KEY), self.min_count)

    def reset(self, counted: bool) -> None:
        """Forget the weights and clicks. Unless `counted`, also forget the counts and every unpinned id."""
        if counted:
            self.entries[:, SEEN:] = 0
            return
        owners = self._owners(self.pinned)
        kept = self.entries.take(owners, axis=0)
        kept[:, COUNT:] = 0
        self.entries[...] = 0
        probing.move(kept, _column_of(owners, self.starts), self.starts, self.entries)
        self._free_from(self.pinned, self.slots)

    def decay(self, keep: float) -> None:
        """Multiply every count and sum by `keep`."""
        probing.decay(self.entries.view(NUMBER), NUMBER(keep))

    def reclaim(self) -> Array:
        """Free the slots of the rarest unpinned ids until a sixteenth of all are free. Return those freed."""
        wanted = self.slots // 16 - int(self.free[0])
        if wanted <= 0:
            return _NO_SLOTS
        owners = self._owners(self.slots)
        owners = owners[self.entries[owners, OWNED] > self.pinned]
        counts = self.counts[owners]
        if wanted < len(owners):  # narrow them down first, so that fewer need sorting
            is_rare = counts <= np.partition(counts, wanted - 1)[wanted - 1]
            owners = owners[is_rare]
            counts = counts[is_rare]
        rarest = owners[np.argsort(counts, kind="stable")[:wanted]]
        slots = self.entries[rarest, OWNED].astype(SLOT) - 1
        self.entries[rarest, OWNED] = 0
        self._release(slots)
        return slots

    def state(self) -> State:
        """Return the vocabulary as named arrays.

        Most entries are empty, so only the filled ones are included, with a bitmap of where they belong.
        """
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
        """Rebuild a vocabulary from its `state`, or raise a `ModelFileError` if that is invalid."""
        starts, filled = checked_regions(state, columns)
        entries = checked(state, "entries", KEY, int(np.count_nonzero(filled)), entry_words(has_sums))
        free = checked(state, "free", SLOT, None)
        slots = len(free) - 1
        ensure(slots >= 0 and 0 <= free[0] <= slots, "a vocabulary has more unused slots than slots")
        ensure(free.min() >= 0 and free[1:].max(initial=-1) < slots, "an unused slot is outside the table")
        min_count, pinned = checked_limits(state, columns, slots, entries[:, OWNED:])

        vocabulary = Vocabulary(starts, np.zeros((len(filled), entry_words(has_sums)), KEY), min_count)
        vocabulary.entries[filled] = entries
        vocabulary.free = free
        vocabulary.pinned = pinned
        return vocabulary

    def _visit(
        self, ids: Ids, label: Array, weight: Array, counted: bool, slots: Array, statistics: Array
    ) -> None:
        marks, homes = locate(ids, self.starts)
        probing.visit(
            ids.offsets, marks, homes, label, weight, counted, self.min_count, self.entries,
            self.entries.view(NUMBER), self.free, self.sightings, slots, statistics,
            np.empty(self.columns if ids.column is None else 0, OFFSET),
        )  # fmt: skip

    def _commonest(self, least_count: int) -> Array:
        """Return the entries that have at least `least_count` and no slot, the commonest first."""
        chosen = np.flatnonzero((self.counts >= least_count) & (self.entries[:, OWNED] == 0))
        return chosen[np.argsort(-self.counts[chosen], kind="stable")]

    def _owners(self, slots: int) -> Array:
        """Return the positions of the entries that own the first `slots` slots, in table order."""
        return probing.owners(self.entries, slots, np.empty(slots, np.int64))

    def _owned_and_counts(self, column: int) -> tuple[Array, Array]:
        """Return the `OWNED` word and the count of each of a column's entries."""
        region = slice(*self.starts[column : column + 2])
        return self.entries[region, OWNED], self.counts[region]

    def _free_from(self, first: int, slots: int) -> None:
        """Set the number of slots to `slots`, of which those from `first` on are free."""
        self.free = np.zeros(slots + 1, SLOT)
        self._release(np.arange(first, slots, dtype=SLOT))

    def _release(self, slots: Array) -> None:
        """Push `slots` onto the stack of free slots, so that the first of them is handed out first."""
        top = int(self.free[0])
        self.free[1 + top : 1 + top + len(slots)] = slots[::-1]
        self.free[0] += len(slots)


def entry_words(has_sums: bool) -> int:
    """Return the number of uint32 words in one entry."""
    return CLICKS + 1 if has_sums else COUNT + 1


def locate(ids: Ids, starts: Array) -> tuple[Array, Array]:
    """Return each id's mark, and its home: the entry at which the search for it begins."""
    marks = np.empty(len(ids.key), KEY)
    homes = np.empty(len(ids.key), OFFSET)
    if ids.column is None:
        probing.locate_dense(ids.key, starts, marks, homes)
    else:
        probing.locate_ragged(ids.key, ids.column, starts, marks, homes)
    return marks, homes


def checked_regions(state: State, columns: int) -> tuple[Array, Array]:
    """Check and return a stored vocabulary's region starts, and whether each of its entries is filled."""
    starts = checked(state, "starts", OFFSET, columns + 1)
    ordered = starts[0] == 0 and (starts >= 0).all() and (np.diff(starts) > WINDOW).all()
    ensure(ordered, "the regions of a vocabulary overlap")
    size = int(starts[-1])
    bitmap = checked(state, "filled", np.uint8, (size + 7) // 8)
    return starts, np.unpackbits(bitmap, count=size).view(bool)


def checked_limits(state: State, columns: int, slots: int, values: Array) -> tuple[int, int]:
    """Check a stored vocabulary's slots and counts, and return its `min_count` and `pinned`.

    `values` are the filled entries without their marks.
    """
    ensure(values[:, 0].max(initial=0) <= slots, "an id has a slot outside the table")
    # As bits, floats that are finite and not negative are those below infinity.
    ensure(values.max(initial=0) < NUMBER(np.inf).view(KEY), "an id has an impossible count")
    min_count, pinned = checked(state, "limits", np.int64, 2).tolist()
    ensure(0 <= pinned <= slots * bool(columns), "a vocabulary pins slots that it does not have")
    return min_count, pinned


def _column_of(entries: Array, starts: Array) -> Array:
    """Return the column whose region holds each of these positions in a table."""
    return (np.searchsorted(starts, entries, side="right") - 1).astype(FIELD)
