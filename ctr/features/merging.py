"""Joins the id tables of shards. All have the same regions, so an id has the same home in each."""

import numpy as np

from ctr.features.ids import _CLICKS, _COUNT, _MARK, _SEEN, _WINDOW, Ids, IdTable
from ctr.jit import kernel
from ctr.rows import NUMBER, Array


def merge_counts(table: IdTable, other: IdTable) -> None:
    """Add `other`'s counts to `table`, before slots are assigned. Only a full window loses an id."""
    _merge(other.entries, other.counts.copy(), table.starts, table.entries, table.entries.view(NUMBER))


class HistoryChange:
    """The history of some rows, kept apart from the table that they were counted in.

    It starts from zero because float32 sums in the millions would round each single row away.
    """

    def __init__(self, table: IdTable) -> None:
        self.table = table
        self._sums = np.zeros((len(table.entries), 2), NUMBER)

    def add(self, ids: Ids, label: Array, weight: Array) -> None:
        marks, homes = self.table._locate(ids, 0, self.table.columns)
        _add(ids.offsets, marks, homes, label, weight, self.table.entries, self._sums)

    def sparse(self) -> tuple[Array, Array]:
        """The entries that were met, and for each the weight of its rows and of their clicks."""
        entries = np.flatnonzero(self._sums[:, 0])
        return entries, self._sums[entries]


def add_history(table: IdTable, entries: Array, sums: Array) -> None:
    """Apply what `HistoryChange.sparse` gave, or a sum of such changes."""
    table.entries.view(NUMBER)[entries, _SEEN : _CLICKS + 1] += sums


@kernel
def _merge(other: Array, counts: Array, starts: Array, entries: Array, numbers: Array) -> None:
    for column in range(len(starts) - 1):
        start, end = starts[column], starts[column + 1]
        for source in range(start, end):
            mark = other[source, _MARK]
            if mark == 0:
                continue
            home = start + np.int64(np.uint64(mark) * np.uint64(end - start - _WINDOW) >> np.uint64(32))
            rarest = home
            for at in range(home, home + _WINDOW):
                if entries[at, _MARK] == mark or entries[at, _MARK] == 0:
                    entries[at, _MARK] = mark
                    numbers[at, _COUNT] += counts[source]
                    break
                if numbers[at, _COUNT] < numbers[rarest, _COUNT]:
                    rarest = at
            else:
                if numbers[rarest, _COUNT] < counts[source]:
                    entries[rarest, _MARK], numbers[rarest, _COUNT] = mark, counts[source]


@kernel
def _add(
    offsets: Array, marks: Array, homes: Array, label: Array, weight: Array, entries: Array, sums: Array
) -> None:
    for row in range(len(label)):
        for t in range(offsets[row], offsets[row + 1]):
            for at in range(homes[t], homes[t] + _WINDOW):
                if entries[at, _MARK] == marks[t]:
                    sums[at, 0] += weight[row]
                    sums[at, 1] += weight[row] * label[row]
                    break
