"""The sample of rows from which a schema is inferred."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Array
from ctr.readers.parts import Header
from ctr.readers.rows.column_reader import ColumnReader
from ctr.readers.values.cells import POINT, Cells, CellTable
from ctr.readers.values.lists import LIST, MAPPING
from ctr.readers.values.totals import totals_rows
from ctr.schema import Column

_MOST_EXAMPLES = 1000  # the cells of a column that are examined as text
_ENOUGH_BYTES = 8 << 20  # of one column, beyond which examples come from no further table
_ENOUGH_ITEMS = 500_000  # the items of a list column that are examined


class CellSample:
    """Stretches of the data's rows, each in a table. Methods take a column's position in `header`.

    Attributes:
        header: The columns of the first input.
        tables: Each table, with the position in it of every column of `header`. Files may differ in these.
        share: The share of the data's rows that these are. None if the end of the data was not reached.
        places: Each row's place in the data.
        rows: The number of rows.
    """

    def __init__(
        self, header: Header, tables: list[tuple[CellTable, Array]], share: float | None, places: Array
    ) -> None:
        self.header = header
        self.tables = tables
        self.share = share
        self.places = places
        self.rows = sum(len(table) for table, _ in tables)
        self._keys: dict[int, Array] = {}

    @property
    def is_whole(self) -> bool:
        """Whether these are all the rows of the data."""
        return self.share == 1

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
        if column not in self._keys:
            self._keys[column] = np.concatenate([
                table.keys(positions[[column]])[:, 0] if hashed is None else hashed[column]
                for (table, positions), hashed in zip(self.tables, self._hashed_tables, strict=True)
            ])  # fmt: skip
        return self._keys[column]

    @cached_property
    def _hashed_tables(self) -> list[Array | None]:
        """The keys of each table of text, by column. Text lies row by row, and is far quicker read so."""
        return [
            table.keys(positions).T.copy() if isinstance(table, Cells) else None
            for table, positions in self.tables
        ]

    def cells(self, column: int) -> Iterator[Cells]:
        """Yield a column of each table in turn."""
        return (table.column(positions[column]) for table, positions in self.tables)

    def examples(self, column: int) -> Cells:
        """Return some filled cells of a column, from each table that has the first one's decimal mark."""
        texts: list[str] = []
        decimal = POINT
        examined_bytes = 0
        for cells, hashed in zip(self.cells(column), self._hashed_tables, strict=True):
            is_filled = (cells.keys()[:, 0] if hashed is None else hashed[column]) != MISSING_KEY
            blank = np.flatnonzero(~is_filled)
            is_filled[blank] = is_native(cells.take(blank))  # an empty list is a value
            filled = np.flatnonzero(is_filled)
            if len(filled) and (not texts or cells.decimal == decimal):
                decimal = cells.decimal
                texts += cells.take(filled[:: len(filled) * len(self.tables) // _MOST_EXAMPLES + 1]).texts()
            examined_bytes += int((cells.end - cells.start).sum())
            if texts and examined_bytes > _ENOUGH_BYTES:
                break
        return Cells.of(texts, decimal=decimal)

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

    def without_totals(self, count_columns: list[int]) -> "CellSample":
        """Drop the rows of totals, unless no row would be left. `count_columns`: clicks and impressions."""
        tables = []
        for table, positions in self.tables:
            totals = totals_rows(table, len(positions), positions[count_columns].tolist())
            kept = table.take(np.delete(np.arange(len(table)), totals)) if len(totals) else table
            if len(kept):
                tables.append((kept, positions))
        tables = tables or self.tables
        return CellSample(
            self.header, tables, self.share, self.places[: sum(len(table) for table, _ in tables)]
        )


def is_native(cells: Cells) -> Array:
    """Mark the cells of a column that are native lists or mappings, rather than text."""
    first_byte = cells.text[cells.start[:, 0]]
    return ((first_byte == ord(LIST)) | (first_byte == ord(MAPPING))) & (cells.end > cells.start)[:, 0]
