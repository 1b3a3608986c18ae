"""The sample of first rows from which a schema is inferred."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Array
from ctr.readers.parts import Header
from ctr.readers.rows.column_reader import ColumnReader
from ctr.readers.values.cells import Cells, CellTable
from ctr.readers.values.lists import LIST, MAPPING
from ctr.readers.values.totals import totals_rows
from ctr.schema import Column

IdColumns = Callable[[], Iterable[tuple[str, Array]]]
"""Returns the name and the keys of each column that may hold ids. As a function, it hashes only on demand."""

_MOST_EXAMPLES = 1000  # the cells of a column that are examined as text
_ENOUGH_ITEMS = 500_000  # the items of a list column that are examined


class FirstRows:
    """The first rows of the data, in one or more tables. Methods take a column's position in `header`.

    Attributes:
        header: The columns of the first input.
        tables: Each table, with the position in it of every column of `header`. Files may differ in these.
        is_whole: Whether these are all the rows of the data.
        rows: The number of rows.
    """

    def __init__(self, header: Header, tables: list[tuple[CellTable, Array]], is_whole: bool) -> None:
        self.header = header
        self.tables = tables
        self.is_whole = is_whole
        self.rows = sum(len(table) for table, _ in tables)

    def numbers(self, columns: list[int]) -> tuple[Array, Array]:
        """Return the values and the forms of some columns, each with the shape (columns, rows)."""
        values = np.empty((len(columns), self.rows))
        form = np.empty(values.shape, np.uint8)
        done = 0
        for table, positions in self.tables:
            parsed = table.numbers(positions[columns])
            values[:, done : done + len(table)] = parsed.double.T
            form[:, done : done + len(table)] = parsed.form.T
            done += len(table)
        return values, form

    def values(self, column: int) -> Array:
        """Return one column as numbers, with NaN where a cell is not one."""
        values, _ = self.numbers([column])
        return values[0]

    def keys(self, column: int) -> Array:
        """Return the hash of each cell of a column."""
        return np.concatenate([table.keys(positions[[column]])[:, 0] for table, positions in self.tables])

    def cells(self, column: int) -> Iterator[Cells]:
        """Yield a column of each table in turn."""
        return (table.column(positions[column]) for table, positions in self.tables)

    def examples(self, column: int) -> Cells:
        """Return some filled cells of a column, spread evenly over the first table that has any."""
        for cells in self.cells(column):
            filled = np.flatnonzero((cells.keys()[:, 0] != MISSING_KEY) | is_native(cells))
            if len(filled):
                break
        return cells.take(filled[:: len(filled) // _MOST_EXAMPLES + 1])

    def texts(self, column: int, chosen: Array) -> list[str]:
        """Return a column's trimmed text in the rows that the boolean array `chosen` marks."""
        texts: list[str] = []
        done = 0
        for cells in self.cells(column):
            texts += cells.take(np.flatnonzero(chosen[done : done + len(cells)])).texts()
            done += len(cells)
        return [text.strip() for text in texts]

    def items(self, position: int, column: Column) -> tuple[Array, Array]:
        """Return the row and the key of each item of a list column, stopping once there are enough."""
        rows = []
        keys = []
        done = 0
        for table, positions in self.tables:
            # The names would only appear in the reasons of bad rows, which are not used here.
            nameless = Header(("",) * (int(positions.max()) + 1))
            row, key, _ = ColumnReader(table, nameless).items(positions[position], column)
            rows.append(row + done)
            keys.append(key)
            done += len(table)
            if sum(map(len, keys)) > _ENOUGH_ITEMS:
                break
        return np.concatenate(rows), np.concatenate(keys)

    def without_totals(self, count_columns: list[int]) -> "FirstRows":
        """Drop the rows of totals, unless no row would be left. `count_columns`: clicks and impressions."""
        tables = []
        for table, positions in self.tables:
            totals = totals_rows(table, len(positions), positions[count_columns].tolist())
            kept = table.take(np.delete(np.arange(len(table)), totals)) if len(totals) else table
            if len(kept):
                tables.append((kept, positions))
        return FirstRows(self.header, tables or self.tables, self.is_whole)


def is_native(cells: Cells) -> Array:
    """Mark the cells of a column that are native lists or mappings, rather than text."""
    first_byte = cells.text[cells.start[:, 0]]
    return ((first_byte == ord(LIST)) | (first_byte == ord(MAPPING))) & (cells.end > cells.start)[:, 0]
