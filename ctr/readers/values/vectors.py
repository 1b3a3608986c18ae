"""Parses cells that hold a list of numbers, such as an embedding."""

from typing import NamedTuple

import numpy as np

from ctr.dataset.rows import MISSING_KEY, NUMBER, Array, offsets_of
from ctr.readers import limits
from ctr.readers.values.cells import CODE, Cells, CellTable
from ctr.readers.values.compound import POINT_TEXT, spark_vector
from ctr.readers.values.lists import ITEM, LIST, MAPPING, split_items
from ctr.schema import VECTOR_SUMMARY

# A table for translating bytes, in which whatever may stand around or between the numbers becomes a space.
_SPACED = np.arange(256, dtype=np.uint8)
_SPACED[list(f",;|^[](){{}}\"'\t\r\n{LIST}{ITEM}".encode())] = ord(" ")


class NumberLists(NamedTuple):
    """Lists of numbers. Row i has `values[offsets[i]:offsets[i + 1]]`, which is empty for a missing cell."""

    offsets: Array
    values: Array
    wrong: Array
    """Marks the rows that hold something other than numbers."""

    @property
    def lengths(self) -> Array:
        return np.diff(self.offsets)

    def as_vectors(self, size: int) -> Array:
        """Return the lists with the shape (rows, size). A list of another length gives a row of NaN."""
        vectors = np.full((len(self.lengths), size), np.nan, NUMBER)
        fits = self.lengths == size
        with np.errstate(over="ignore"):
            vectors[fits] = self.values[np.repeat(fits, self.lengths)].reshape(-1, size)
        return vectors

    def summary(self) -> Array:
        """Return each list's `VECTOR_SUMMARY`. An empty list has NaN for all but its length."""
        summary = np.full((len(self.lengths), len(VECTOR_SUMMARY)), np.nan, NUMBER)
        filled = self.lengths > 0
        summary[:, 0] = self.lengths
        with np.errstate(over="ignore", invalid="ignore"):
            values = self.values.astype(NUMBER)
            starts = self.offsets[:-1][filled]
            if len(starts):
                summary[filled, 1] = np.add.reduceat(values, starts, dtype=np.float64) / self.lengths[filled]
                summary[filled, 2] = np.fmin.reduceat(values, starts)
                summary[filled, 3] = np.fmax.reduceat(values, starts)
                summary[filled, 4] = values[self.offsets[1:][filled] - 1]
        return summary


def read_number_lists(table: CellTable, position: int) -> NumberLists:
    """Read a column as lists of numbers, without parsing it if the table stores it as such."""
    if stored := table.number_lists(position):
        return NumberLists(*stored, np.zeros(len(table), bool))
    return parse_number_lists(table.column(position))


def parse_number_lists(cells: Cells) -> NumberLists:
    """Parse one column of text as lists of numbers."""
    if np.isin(cells.text[cells.start[:, 0]], list(f"({{{MAPPING}PpSs".encode())).any():
        cells = Cells.of([_as_plain_list(text) for text in cells.texts()])
    end = np.where(cells.keys() == MISSING_KEY, cells.start, cells.end)  # Missing values become empty.
    offsets, items = split_items(Cells(_SPACED[cells.text], cells.start, end), " ")
    # Spaces in a row give empty items, which are dropped.
    filled = (items.end > items.start)[:, 0]
    offsets = offsets_of(filled)[offsets]
    parsed = items.take(np.flatnonzero(filled)).numbers()
    non_numbers_per_row = np.diff(offsets_of(parsed.form[:, 0] > CODE)[offsets])
    return NumberLists(offsets, parsed.double[:, 0], non_numbers_per_row > 0)


def _as_plain_list(text: str) -> str:
    """Write a point or one of Spark's vectors as a plain list. Any other mapping is marked as not numbers."""
    if point := POINT_TEXT.fullmatch(text.strip()):
        return point[1] or ""
    vector = spark_vector(text) if text.startswith(("(", "{", MAPPING)) else None
    if not vector or vector.size > limits.VECTOR:
        return text.replace(MAPPING, "?")
    values = dict(vector.entries)
    return " ".join(values.get(index, "0") for index in range(vector.size))
