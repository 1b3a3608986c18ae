"""Joins the id tables of shards. All have the same regions, so an id has the same home in each."""

import numpy as np

from ctr.dataset.rows import NUMBER, Array
from ctr.features.ids import Ids, IdTable
from ctr.features.probing import CLICKS, SEEN, merge, sum_history


def merge_counts(table: IdTable, other: IdTable) -> None:
    """Add `other`'s counts to `table`, before slots are assigned. Only a full window loses an id."""
    merge(other.entries, other.counts.copy(), table.starts, table.entries, table.entries.view(NUMBER))


class HistoryChange:
    """The history of some rows, kept apart from the table that they were counted in.

    It starts from zero because float32 sums in the millions would round each single row away.
    """

    def __init__(self, table: IdTable) -> None:
        self.table = table
        self._sums = np.zeros((len(table.entries), 2), NUMBER)

    def add(self, ids: Ids, label: Array, weight: Array) -> None:
        marks, homes = self.table.locate(ids, 0, self.table.columns)
        sum_history(ids.offsets, marks, homes, label, weight, self.table.entries, self._sums)

    def sparse(self) -> tuple[Array, Array]:
        """The entries that were met, and for each the weight of its rows and of their clicks."""
        entries = np.flatnonzero(self._sums[:, 0])
        return entries, self._sums[entries]


def add_history(table: IdTable, entries: Array, sums: Array) -> None:
    """Apply what `HistoryChange.sparse` gave, or a sum of such changes."""
    table.entries.view(NUMBER)[entries, SEEN : CLICKS + 1] += sums
