"""A vocabulary that is read as it is stored, with no room for new ids. It only scores."""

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
    """`entries` are only the filled ones. In a compact model, those with equal values share them."""

    def __init__(self, state: State, columns: int, has_sums: bool) -> None:
        self._state, self.columns, self.has_sums = state, columns, has_sums
        self.starts, filled = checked_regions(state, columns)
        count, words = int(np.count_nonzero(filled)), entry_words(has_sums)
        if "values" in state:
            self.entries = checked(state, "entries", KEY, count, 2)
            self._values = checked(state, "values", KEY, None, words - OWNED)
            self._slots = checked(state, "slots", np.int64, 1).item()
            ensure(not count or self.entries[:, 1].max() < len(self._values), "an id has no values")
        else:
            self._values = self.entries = checked(state, "entries", KEY, count, words)
            self._slots = len(checked(state, "free", SLOT, None)) - 1
        ensure(0 <= self._slots < 2**31, "a vocabulary has an impossible number of slots")
        values = self._values[:, OWNED - words :]
        self.min_count, self.pinned = checked_limits(state, columns, self._slots, values)

        bits = np.zeros(len(filled) // 64 + 2, np.uint64)
        packed = np.packbits(filled, bitorder="little")
        bits.view(np.uint8)[: len(packed)] = packed
        in_word = np.unpackbits(bits.view(np.uint8)).reshape(-1, 64).sum(axis=1)
        self._index = np.column_stack((bits, offsets_of(in_word)[:-1].astype(np.uint64)))
        self._firsts = offsets_of(
            np.array([np.count_nonzero(own) for own in np.split(filled, self.starts[1:])])
        )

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
        for column in range(self.columns if self.pinned else 0):
            slots = self.slot_counts(column)[0]
            columns[slots[slots < self.pinned]] = column
        return columns

    def slot_counts(self, column: int) -> tuple[Array, Array, float]:
        values = self._values_of(self.entries[slice(*self._firsts[column : column + 2])])
        slots, counts = values[:, 0].astype(SLOT) - 1, values[:, 1].view(NUMBER)
        return slots[slots >= 0], counts[slots >= 0], float(counts[slots < 0].sum())

    def key_counts(self, column: int) -> tuple[Array, Array]:
        entries = self.entries[slice(*self._firsts[column : column + 2])]
        return probing.keys_of(entries[:, MARK]), self._values_of(entries)[:, 1].view(NUMBER)

    def state(self) -> State:
        return self._state

    def compact_state(self, new_slots: Array) -> State:
        """With each slot renumbered, and each distinct row of values kept once."""
        values = self._values_of(self.entries).copy()
        values[:, 0] = np.append(0, new_slots + 1)[values[:, 0]]
        order = np.lexsort(values.T[::-1])
        is_new = np.diff(values[order], axis=0, prepend=~values[order[:1]]).any(axis=1)
        entries = np.empty((len(values), 2), KEY)
        entries[:, MARK], entries[order, 1] = self.entries[:, MARK], is_new.cumsum() - 1
        slots = np.array([new_slots.max(initial=-1) + 1], np.int64)
        kept = {name: self._state[name] for name in ("starts", "filled", "limits")}
        return kept | {"entries": entries, "values": values[order[is_new]], "slots": slots}

    def _values_of(self, entries: Array) -> Array:
        return entries[:, OWNED:] if self._values is self.entries else self._values[entries[:, 1]]

    def _read(self, ids: Ids, statistics: int) -> tuple[Array, Array]:
        slots, found = np.full(len(ids.key), NO_SLOT, SLOT), np.zeros((len(ids.key), statistics), NUMBER)
        probing.read_packed(
            *locate(ids, self.starts), self._index, self.entries, self._values, self._values.view(NUMBER),
            slots, found,
        )  # fmt: skip
        return slots, found

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise ScoringOnlyError

    _visit = merge = blank = reset = decay = reclaim = _refuse
