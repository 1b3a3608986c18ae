"""The block of fixed numbers that describe ids, and that training has worked out from no labels."""

from dataclasses import dataclass
from itertools import count, takewhile
from typing import Self

import numpy as np

from ctr._core.state import State, checked, ensure, nest, part
from ctr.dataset.rows import KEY, NUMBER, Array, Rows
from ctr.features.block import Block, register_block

# What a table may hold. A model file stores a table's position in this.
STATISTICS = ("frequency", "co-occurrence")


@dataclass(frozen=True, eq=False)
class IdTable:
    """A few numbers for each id of one column.

    Attributes:
        column: The column's position in `Rows.keys`.
        statistic: What the numbers are: one of `STATISTICS`.
        keys: The ids, sorted.
        values: A line for each id, and then one for all other ids.
    """

    column: int
    statistic: str
    keys: Array
    values: Array

    @property
    def names(self) -> list[str]:
        """The name of each of an id's numbers."""
        width = self.values.shape[1]
        return [self.statistic] if width == 1 else [f"{self.statistic} {n + 1}" for n in range(width)]

    def of(self, rows: Rows) -> Array:
        """Return each row's line of `values`."""
        keys = rows.keys[:, self.column]
        place = self.keys.searchsorted(keys)
        is_known = self.keys.searchsorted(keys, "right") > place
        return self.values[np.where(is_known, place, len(self.keys))]

    def state(self) -> State:
        header = np.array([self.column, STATISTICS.index(self.statistic)], np.int64)
        return {"header": header, "keys": self.keys, "values": self.values}

    @staticmethod
    def from_state(state: State, columns: int) -> "IdTable":
        column, statistic = checked(state, "header", np.int64, 2).tolist()
        ensure(0 <= column < columns and 0 <= statistic < len(STATISTICS), "a table of ids is impossible")
        keys = checked(state, "keys", KEY, None)
        values = checked(state, "values", NUMBER, len(keys) + 1, None)
        return IdTable(column, STATISTICS[statistic], keys, values)


@register_block
class IdTables(Block):
    """The block that looks up a row's ids in the context's `id_tables`. Learning does not change them."""

    name = "id_tables"
    tables: tuple[IdTable, ...] = ()

    def fit(self, sample: Rows, size: int) -> None:
        self._set_tables(self.context.id_tables)

    def transform(self, rows: Rows, matrix: Array, start: int, counted: bool) -> None:
        for table in self.tables:
            stop = start + table.values.shape[1]
            matrix[:, start:stop] = table.of(rows)
            start = stop

    def blank(self) -> Self:
        return type(self)(self.context, ())

    def state(self) -> State:
        return nest({str(number): table.state() for number, table in enumerate(self.tables)})

    def load(self, state: State) -> None:
        stored = takewhile(bool, (part(state, str(number)) for number in count()))
        self._set_tables(
            tuple(IdTable.from_state(each, len(self.context.schema.key_names)) for each in stored)
        )

    def _set_tables(self, tables: tuple[IdTable, ...]) -> None:
        self.tables = tables if self.context.has_matrix else ()
        names = self.context.schema.key_names
        self.features = tuple((names[table.column], name) for table in self.tables for name in table.names)
