"""A read-only vocabulary for scoring, which uses the stored arrays without expanding them into a table."""

from typing import NoReturn

import numpy as np

from ctr._core.state import State, checked, ensure
from ctr.dataset.rows import KEY, NUMBER, SLOT, Array, offsets_of
from ctr.errors import ScoringOnlyError
from ctr.features import probing
from ctr.features.probing import MARK, OWNED
from ctr.features.vocabulary import (
    NO_SLOT,
    Ids,
    Vocabulary,
    checked_limits,
    checked_regions,
    entry_words,
    locate,
)


class PackedVocabulary(Vocabulary):
    """A vocabulary that can look ids up, but raises `ScoringOnlyError` if asked to change.

    `entries` holds only the filled entries. An index over the bitmap of filled entries converts a position in
    the full table to a row of `entries`.

    An entry's *values* are its words after the mark: slot, count and any sums. In a compact model, ids with
    equal values share them, and an entry is only a mark and a row number in a separate array of values.
    """

    def __init__(self, state: State, columns: int, has_sums: bool) -> None:
        self._state = state
        self.columns = columns
        self.has_sums = has_sums
        self.starts, filled = checked_regions(state, columns)
        count = int(np.count_nonzero(filled))
        words = entry_words(has_sums)
        value_words = words - OWNED
        if "values" in state:  # a compact model
            self.entries = checked(state, "entries", KEY, count, 2)
            self._values = checked(state, "values", KEY, None, value_words)
            self._slots = checked(state, "slots", np.int64, 1).item()
            ensure(not count or self.entries[:, 1].max() < len(self._values), "an id has no values")
        else:
            self._values = self.entries = checked(state, "entries", KEY, count, words)
            self._slots = len(checked(state, "free", SLOT, None)) - 1
        ensure(0 <= self._slots < 2**31, "a vocabulary has an impossible number of slots")
        values = self._values[:, -value_words:]
        self.min_count, self.pinned = checked_limits(state, columns, self._slots, values)

        self._index = _bitmap_index(filled)
        filled_per_column = [np.count_nonzero(region) for region in np.split(filled, self.starts[1:])]
        self._first_entries = offsets_of(np.array(filled_per_column))

    @property
    def slots(self) -> int:
        return self._slots

    def look_up(self, ids: Ids, counted: bool = False) -> tuple[Array, Array]:
        slots, statistics = self._read(ids, 3 if self.has_sums else 0)
        if counted and self.has_sums:
            statistics[:, 0] = np.maximum(statistics[:, 0] - 1, 0)
        return slots, statistics

    def counts_of(self, ids: Ids) -> Array:
        return self._read(ids, 1)[1][:, 0]

    def pinned_columns(self) -> Array:
        columns = np.zeros(self.pinned, np.int64)
        if self.pinned:
            for column in range(self.columns):
                slots = self.slot_counts(column)[0]
                columns[slots[slots < self.pinned]] = column
        return columns

    def key_counts(self, column: int) -> tuple[Array, Array]:
        entries = self._entries_of(column)
        return probing.keys_of(entries[:, MARK]), self._values_of(entries)[:, 1].view(NUMBER)

    def state(self) -> State:
        return self._state

    def compact_state(self, new_slots: Array) -> State:
        """Return the state for a compact model, in which each distinct row of values is stored once.

        Slot i is renumbered as `new_slots[i]`.
        """
        values = self._values_of(self.entries).copy()
        values[:, 0] = np.append(0, new_slots + 1)[values[:, 0]]  # slots are stored plus 1, and 0 is none
        order = np.lexsort(values.T[::-1])
        # Prepending the first row's complement makes that row count as new.
        is_new = np.diff(values[order], axis=0, prepend=~values[order[:1]]).any(axis=1)
        entries = np.empty((len(values), 2), KEY)
        entries[:, MARK] = self.entries[:, MARK]
        entries[order, 1] = is_new.cumsum() - 1
        slots = np.array([new_slots.max(initial=-1) + 1], np.int64)
        kept = {name: self._state[name] for name in ("starts", "filled", "limits")}
        return kept | {"entries": entries, "values": values[order[is_new]], "slots": slots}

    def _entries_of(self, column: int) -> Array:
        start, end = self._first_entries[column : column + 2]
        return self.entries[start:end]

    def _owned_and_counts(self, column: int) -> tuple[Array, Array]:
        values = self._values_of(self._entries_of(column))
        return values[:, 0], values[:, 1].view(NUMBER)

    def _values_of(self, entries: Array) -> Array:
        return entries[:, OWNED:] if self._values is self.entries else self._values[entries[:, 1]]

    def _read(self, ids: Ids, width: int) -> tuple[Array, Array]:
        """Return each id's slot, and the first `width` of its count, weight and clicks."""
        slots = np.full(len(ids.key), NO_SLOT, SLOT)
        statistics = np.zeros((len(ids.key), width), NUMBER)
        probing.read_packed(
            *locate(ids, self.starts), self._index, self.entries, self._values, self._values.view(NUMBER),
            slots, statistics,
        )  # fmt: skip
        return slots, statistics

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise ScoringOnlyError

    _visit = merge = blank = reset = decay = reclaim = _refuse


def _bitmap_index(filled: Array) -> Array:
    """Return a row for every 64 entries: their bits of `filled`, and the number of filled entries before."""
    bits = np.zeros(len(filled) // 64 + 2, np.uint64)  # with a spare word, as a look-up reads two at a time
    packed = np.packbits(filled, bitorder="little")
    bits.view(np.uint8)[: len(packed)] = packed
    filled_per_word = np.unpackbits(bits.view(np.uint8)).reshape(-1, 64).sum(axis=1)
    return np.column_stack((bits, offsets_of(filled_per_word)[:-1].astype(np.uint64)))
