"""Reads labels that are given as the time of a conversion."""

import numpy as np

from ctr.dataset.rows import NUMBER, Array
from ctr.errors import SettingError
from ctr.readers.parts import Header
from ctr.readers.rows.column_reader import ColumnReader
from ctr.readers.values.cells import Cells
from ctr.readers.values.python_values import cell_text
from ctr.readers.values.times import read_times
from ctr.schema import Schema


class ConversionReader:
    """Reads `Schema.converted_at` from the tables of one input, and checks it against any label column."""

    def __init__(self, schema: Schema, header: Header) -> None:
        self.schema = schema
        taken = frozenset(schema.all_names)
        self.column = next(column for column in schema.columns if column.name == schema.converted_at)
        self.position = header.position(self.column.name, taken, "conversion time column")
        self.time = header.position(str(schema.time), taken, "time column")
        self.label = None if schema.label == schema.converted_at else header.find(schema.label, taken)

    def read(self, reading: ColumnReader, time: Array, date_order: str | None) -> tuple[Array, Array]:
        """Return each row's label, and the time of its conversion, which is NaN unless the label is 1.

        `time` has the rows' own times, and `date_order` is the order of day and month in those.
        """
        schema = self.schema
        advice = "leave it empty if the row has not converted"
        converted = reading.seconds(self.position, self.column, date_order, advice)
        reason = f"{{}} is before the row's own {schema.time!r}; {advice}"
        reading.refuse(converted < time, self.position, reason, "label")
        if schema.as_of is not None:
            for position, seconds in ((self.time, time), (self.position, converted)):
                reading.refuse(seconds > schema.as_of, position, "{} is after `as_of`", "label")
        has_time = ~np.isnan(converted)
        counts = has_time & ~(converted - time > (schema.horizon or np.inf))
        if self.label is not None:
            is_positive = reading.label(self.label, schema.positive, schema.negatives) > 0
            name = self.column.name
            reason = f"the label is {{}}, but {name!r} has no time for the conversion"
            reading.refuse(is_positive & ~has_time, self.label, reason, "label")
            reason = f"the label is {{}}, but {name!r} says that the row has converted"
            reading.refuse(~is_positive & counts, self.label, reason, "label")
        return counts.astype(NUMBER), np.where(counts, converted, np.nan)


def read_as_of(given: str | float | None, schema: Schema) -> float | None:
    """Return the epoch seconds of the time that a user gave as `as_of`, spelt as the log's times may be."""
    if given is None:
        return None
    column = next(column for column in schema.columns if column.name == schema.time)
    times = read_times(Cells.of([cell_text(given)]), column.clock)
    seconds = times.seconds(None, usual=column.date_order).item()
    if np.isnan(seconds):
        raise SettingError(f"`as_of` must be a time such as 2025-01-31T12:00, not {given!r}")
    return float(seconds)


def has_conversions(schema: Schema, header: Header) -> bool:
    """Return whether an input's labels are times of conversions. If it lacks those, its labels are final."""
    if schema.converted_at is None:
        return False
    is_only_label = schema.label == schema.converted_at
    return is_only_label or header.find(schema.converted_at, frozenset(schema.all_names)) is not None
