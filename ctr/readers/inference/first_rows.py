"""The first rows of some data, from which its columns are inferred."""

from collections.abc import Iterator

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Array
from ctr.readers.parts import Header
from ctr.readers.rows.column_reader import Reading
from ctr.readers.values.cells import Cells, CellTable
from ctr.readers.values.lists import LIST, MAPPING
from ctr.readers.values.totals import totals_rows
from ctr.schema import Column

_GLANCE = 1000  # filled cells that are looked at as text
_MOST_ITEMS = 500_000


class FirstRows:
    """The first rows of the data, as tables with the position in each of every column."""

    def __init__(self, header: Header, tables: list[tuple[CellTable, Array]], is_whole: bool) -> None:
        self.header, self.tables, self.is_whole = header, tables, is_whole
        self.rows = sum(len(table) for table, _ in tables)

    def numbers(self, columns: list[int]) -> tuple[Array, Array]:
        """Values and forms, each (columns, rows)."""
        values = np.empty((len(columns), self.rows))
        form, at = np.empty(values.shape, np.uint8), 0
        for table, places in self.tables:
            read, rows = table.numbers(places[columns]), slice(at, at + len(table))
            values[:, rows], form[:, rows], at = read.double.T, read.form.T, rows.stop
        return values, form

    def keys(self, column: int) -> Array:
        return np.concatenate([table.keys(places[[column]])[:, 0] for table, places in self.tables])

    def cells(self, column: int) -> Iterator[Cells]:
        return (table.column(places[column]) for table, places in self.tables)

    def glance(self, column: int) -> Cells:
        """Some filled cells, spread over the first table that has any."""
        for cells in self.cells(column):
            filled = np.flatnonzero((cells.keys()[:, 0] != MISSING_KEY) | is_native(cells))
            if len(filled):
                break
        return cells.take(filled[:: len(filled) // _GLANCE + 1])

    def texts(self, column: int, chosen: Array) -> list[str]:
        """The trimmed text of the rows that this boolean array marks."""
        texts, done = list[str](), 0
        for cells in self.cells(column):
            texts += cells.take(np.flatnonzero(chosen[done : done + len(cells)])).texts()
            done += len(cells)
        return [text.strip() for text in texts]

    def items(self, at: int, column: Column) -> tuple[Array, Array]:
        """The row and key of each item of a list column, in as many tables as it takes to have plenty."""
        rows, keys, done = [], list[Array](), 0
        for table, places in self.tables:
            names = Header(("",) * (int(places.max()) + 1))
            row, key, _ = Reading(table, names).items(places[at], column)
            rows.append(row + done)
            keys.append(key)
            done += len(table)
            if sum(map(len, keys)) > _MOST_ITEMS:
                break
        return np.concatenate(rows), np.concatenate(keys)

    def without_totals(self, counts: list[int]) -> "FirstRows":
        """`counts` are the columns of clicks and impressions."""
        tables = []
        for table, places in self.tables:
            totals = totals_rows(table, len(places), places[counts].tolist())
            tables.append(
                (table.take(np.delete(np.arange(len(table)), totals)) if len(totals) else table, places)
            )
        return FirstRows(self.header, [each for each in tables if len(each[0])] or self.tables, self.is_whole)


def is_native(cells: Cells) -> Array:
    """Marks the cells that are lists or mappings, rather than text."""
    first = cells.text[cells.start[:, 0]]
    return ((first == ord(LIST)) | (first == ord(MAPPING))) & (cells.end > cells.start)[:, 0]
