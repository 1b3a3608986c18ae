"""Reads chosen columns at full precision and without a schema, as evaluation needs for scores and times."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ctr.dataset.rows import NUMBER, Array
from ctr.readers.inference.clocks import find_clock
from ctr.readers.parts import BadRow, Header
from ctr.readers.rows.column_reader import ColumnReader
from ctr.readers.values.cells import EMPTY, FRACTION, WHOLE, Cells, CellTable
from ctr.readers.values.times import read_times
from ctr.schema import Column

_BLANKS = "".join(map(chr, range(33)))  # what the kernels trim from a cell


@dataclass(frozen=True)
class Values:
    """Some columns of consecutive rows, under the names that they were asked for by.

    Attributes:
        numbers: A float64 array for each column of numbers. Only an empty cell, where allowed, is NaN.
        times: A float64 array of epoch seconds for each column of times, with NaN where a cell is empty.
        text: An object array of `str` for each column that is kept as written.
        label: The labels as 0 and 1, or the click rates if the rows count impressions.
        weight: The row weights or the numbers of impressions; None if neither was asked for.
    """

    numbers: dict[str, Array]
    times: dict[str, Array]
    text: dict[str, Array]
    label: Array
    weight: Array | None

    def take(self, index: Array) -> "Values":
        """Select rows.

        Args:
            index: The positions of the rows.

        Returns:
            A copy of those rows, with all the columns.
        """

        def taken(columns: dict[str, Array]) -> dict[str, Array]:
            return {name: values[index] for name, values in columns.items()}

        weight = None if self.weight is None else self.weight[index]
        return Values(taken(self.numbers), taken(self.times), taken(self.text), self.label[index], weight)

    @staticmethod
    def concat(parts: Sequence["Values"]) -> "Values":
        """Join rows end to end.

        Args:
            parts: One or more sets of rows with the same columns.

        Returns:
            The rows of all the parts.
        """

        def joined(columns: list[dict[str, Array]]) -> dict[str, Array]:
            return {name: np.concatenate([each[name] for each in columns]) for name in columns[0]}

        weights = [part.weight for part in parts if part.weight is not None]
        return Values(
            joined([part.numbers for part in parts]),
            joined([part.times for part in parts]),
            joined([part.text for part in parts]),
            np.concatenate([part.label for part in parts]),
            np.concatenate(weights) if weights else None,
        )


@dataclass(frozen=True)
class ValueColumns:
    """The names of the columns to read into `Values`, by role. `keep` are those to keep as text.

    With no `label`, every row's label is 0, for the caller to replace.
    """

    numbers: Sequence[str]
    times: Sequence[str]
    keep: Sequence[str]
    label: str | None
    weight: str | None
    impressions: str | None = None
    positive: str | None = None
    negatives: tuple[str, ...] = ()
    may_be_empty: bool = False
    """Whether a cell of `numbers` may be empty."""

    @property
    def names(self) -> list[str]:
        """Every column that is read."""
        optional = filter(None, [self.label, self.weight, self.impressions])
        return [*self.numbers, *self.times, *self.keep, *optional]

    def reader(
        self, header: Header, date_order: str | None, top: Callable[[], CellTable | None]
    ) -> Callable[[CellTable], tuple[Values, list[BadRow]]]:
        """Return a function that converts the tables of one input.

        `top` returns the input's first rows, from which the spelling of its times is inferred.
        """
        positions = {name: header.position(name) for name in self.names}
        time_columns = {name: Column(name, "time") for name in self.times}
        date_orders: dict[str, str | None] = dict.fromkeys(self.times, date_order)
        first_rows = top() if self.times else None
        if first_rows:
            for name in self.times:
                cells = first_rows.column(positions[name])
                clock, _ = find_clock(name, cells.numbers().double[:, 0])
                time_columns[name] = Column(name, "time", clock=clock)
                date_orders[name] = date_order or read_times(cells, clock).order()

        def convert(table: CellTable) -> tuple[Values, list[BadRow]]:
            reading = ColumnReader(table, header)
            weight: Array | None
            if self.label and self.impressions:
                reading.note_totals([positions[self.label], positions[self.impressions]])
                label, weight = reading.counts(positions[self.label], positions[self.impressions])
            else:
                label = np.zeros(len(table), NUMBER)
                if self.label:
                    label = reading.label(positions[self.label], self.positive, self.negatives)
                weight = reading.weight(positions[self.weight]) if self.weight else None
            numbers = {
                name: _exact_numbers(reading, positions[name], self.may_be_empty) for name in self.numbers
            }
            times = {
                name: reading.seconds(positions[name], time_columns[name], date_orders[name])
                for name in self.times
            }
            text = {name: reading.texts(positions[name]) for name in self.keep}
            return Values(numbers, times, text, label, weight), reading.faults

        return convert


def _exact_numbers(reading: ColumnReader, position: int, may_be_empty: bool) -> Array:
    parsed = reading.table.numbers(np.array([position]))
    values = parsed.double[:, 0]
    reading.refuse_ambiguous(parsed.form[:, 0], position)
    is_excused = may_be_empty & (parsed.form[:, 0] == EMPTY)
    reading.refuse(np.isnan(values) & ~is_excused, position, "{} is not a number")
    if isinstance(reading.table, Cells):
        # The kernel can be a unit off in the last place, which would make or break ties. Python is exact.
        plain = np.flatnonzero(np.isin(parsed.form[:, 0], (WHOLE, FRACTION)))
        texts = reading.table.column(position).take(plain).texts()
        values[plain] = [float(text.strip(_BLANKS).replace(",", ".")) for text in texts]
    return values
