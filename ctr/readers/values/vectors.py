"""Cells that hold a list of numbers, such as an embedding."""

from typing import NamedTuple

import numpy as np

from ctr.dataset.rows import MISSING_KEY, NUMBER, Array, offsets_of
from ctr.readers import limits
from ctr.readers.values.cells import CODE, Cells, CellTable
from ctr.readers.values.compound import spark_vector
from ctr.readers.values.lists import ITEM, LIST, MAPPING, split_items
from ctr.schema import VECTOR_SUMMARY

# Whatever may stand around or between the numbers becomes a space.
_SPACED = np.arange(256, dtype=np.uint8)
_SPACED[list(f",;|^[](){{}}\"'\t\r\n{LIST}{ITEM}".encode())] = ord(" ")


class NumberLists(NamedTuple):
    """Row i has `values[offsets[i]:offsets[i + 1]]`, which is nothing where the cell is missing."""

    offsets: Array
    values: Array
    wrong: Array
    """Marks the rows that hold something other than numbers."""

    @property
    def lengths(self) -> Array:
        return np.diff(self.offsets)

    def as_vectors(self, size: int) -> Array:
        """Shape (rows, size). A row of another length is all NaN."""
        vectors, fits = np.full((len(self.lengths), size), np.nan, NUMBER), self.lengths == size
        with np.errstate(over="ignore"):
            vectors[fits] = self.values[np.repeat(fits, self.lengths)].reshape(-1, size)
        return vectors

    def summary(self) -> Array:
        """Each row's `VECTOR_SUMMARY`."""
        summary, filled = np.full((len(self.lengths), len(VECTOR_SUMMARY)), np.nan, NUMBER), self.lengths > 0
        summary[:, 0] = self.lengths
        with np.errstate(over="ignore", invalid="ignore"):
            values, starts = self.values.astype(NUMBER), self.offsets[:-1][filled]
            if len(starts):
                summary[filled, 1] = np.add.reduceat(values, starts, dtype=np.float64) / self.lengths[filled]
                summary[filled, 2] = np.fmin.reduceat(values, starts)
                summary[filled, 3] = np.fmax.reduceat(values, starts)
                summary[filled, 4] = values[self.offsets[1:][filled] - 1]
        return summary


def read_number_lists(table: CellTable, position: int) -> NumberLists:
    if stored := table.number_lists(position):
        return NumberLists(*stored, np.zeros(len(table), bool))
    return parse_number_lists(table.column(position))


def parse_number_lists(cells: Cells) -> NumberLists:
    """From one column of text."""
    if np.isin(cells.text[cells.start[:, 0]], list(f"({{{MAPPING}".encode())).any():
        cells = Cells.of([_dense(text) for text in cells.texts()])
    spaced = Cells(
        _SPACED[cells.text], cells.start, np.where(cells.keys() == MISSING_KEY, cells.start, cells.end)
    )
    offsets, items = split_items(spaced, " ")
    filled = (items.end > items.start)[:, 0]
    offsets, read = offsets_of(filled)[offsets], items.take(np.flatnonzero(filled)).numbers()
    return NumberLists(offsets, read.double[:, 0], np.diff(offsets_of(read.form[:, 0] > CODE)[offsets]) > 0)


def _dense(text: str) -> str:
    """One of Spark's vectors as a plain list; any other text as it is."""
    vector = spark_vector(text) if text.startswith(("(", "{", MAPPING)) else None
    if not vector or vector[0] > limits.VECTOR:
        return text.replace(MAPPING, "?")
    size, indices, values = vector
    given = dict(zip(range(size) if indices is None else indices, values, strict=True))
    return " ".join(given.get(at, "0") for at in range(size))
