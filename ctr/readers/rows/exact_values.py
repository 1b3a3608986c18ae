"""Chosen columns at full precision, with no schema."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ctr.dataset.rows import Array
from ctr.readers.parts import BadRow, Header
from ctr.readers.rows.column_reader import Reading
from ctr.readers.values.cells import FRACTION, WHOLE, Cells, CellTable
from ctr.readers.values.times import find_clock, read_times
from ctr.schema import Column


@dataclass(frozen=True)
class Values:
    """Consecutive rows of some columns, under the names that were asked for."""

    numbers: dict[str, Array]  # float64, never NaN
    times: dict[str, Array]  # float64 epoch seconds; NaN where empty
    text: dict[str, Array]  # object arrays of str
    label: Array
    weight: Array | None

    def take(self, index: Array) -> "Values":
        numbers, times, text = (
            {name: values[index] for name, values in columns.items()}
            for columns in (self.numbers, self.times, self.text)
        )
        return Values(
            numbers, times, text, self.label[index], None if self.weight is None else self.weight[index]
        )


@dataclass(frozen=True)
class Selection:
    """The columns to read, by role."""

    numbers: Sequence[str]
    times: Sequence[str]
    keep: Sequence[str]
    label: str
    weight: str | None
    impressions: str | None = None
    positive: str | None = None
    negatives: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        return [
            *self.numbers,
            *self.times,
            *self.keep,
            self.label,
            *filter(None, [self.weight, self.impressions]),
        ]

    def reader(
        self, header: Header, date_order: str | None, top: Callable[[], CellTable | None]
    ) -> Callable[[CellTable], tuple[Values, list[BadRow]]]:
        """What converts the tables of one input, whose `top` shows how it spells times."""
        place = {name: header.position(name) for name in self.names}
        spellings = {name: (Column(name, "time"), date_order) for name in self.times}
        if self.times and (first := top()):
            for name in self.times:
                cells = first.column(place[name])
                column = Column(name, "time", clock=find_clock(name, cells.numbers().double[:, 0])[0])
                spellings[name] = column, date_order or read_times(cells, column.clock).order()

        def convert(table: CellTable) -> tuple[Values, list[BadRow]]:
            reading = Reading(table, header)
            weight: Array | None
            if self.impressions:
                reading.note_totals([place[self.label], place[self.impressions]])
                label, weight = reading.counts(place[self.label], place[self.impressions])
            else:
                label = reading.label(place[self.label], self.positive, self.negatives)
                weight = reading.weight(place[self.weight]) if self.weight else None
            values = Values(
                {name: _exact(reading, place[name]) for name in self.numbers},
                {name: reading.seconds(place[name], *spellings[name]) for name in self.times},
                {name: reading.texts(place[name]) for name in self.keep},
                label,
                weight,
            )
            return values, reading.faults

        return convert


def _exact(reading: Reading, position: int) -> Array:
    read = reading.table.numbers(np.array([position]))
    values = read.double[:, 0]
    reading.check_numbers(read, 0, position, None)
    reading.refuse(np.isnan(values), position, "{} is not a number")
    if isinstance(reading.table, Cells):
        # The kernel can be a unit off in the last place, which would make or break ties.
        plain = np.flatnonzero(np.isin(read.form[:, 0], (WHOLE, FRACTION)))
        texts = reading.table.column(position).take(plain).texts()
        values[plain] = [float(text.strip(_BLANKS).replace(",", ".")) for text in texts]
    return values


_BLANKS = "".join(map(chr, range(33)))
