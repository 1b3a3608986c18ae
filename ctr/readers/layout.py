"""From a table's cells to `Rows`, by a schema."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ctr.dataset.rows import FIELD, MISSING_KEY, NUMBER, Array, Items, Rows, offsets_of
from ctr.errors import DataError
from ctr.readers import limits
from ctr.readers.block import Fault, Header, shown
from ctr.readers.cells import AMBIGUOUS, EMPTY, GROUPED, TEXT, TRUTH, Cells, Numbers, Table
from ctr.readers.lists import ITEM, LIST, MAPPING, split_items
from ctr.readers.times import read_times, with_time_parts
from ctr.readers.values import spell
from ctr.schema import Column, Schema

_LABELS = "0/1, -1/1, true/false or yes/no"


class Reading:
    """One table being read, and the faults found in its rows so far."""

    def __init__(self, table: Table, header: Header) -> None:
        self.table, self.header = table, header
        self.faults: list[Fault] = []

    def refuse(self, wrong: Array, position: int, reason: str) -> None:
        """Note a fault, `reason` with the cell in place of {}, in each row where `wrong` holds."""
        if wrong.any():
            rows = np.flatnonzero(wrong)
            prefix = f"column {self.header.names[position]!r}: "
            texts = self.table.column(position).take(rows).texts()
            for row, text in zip(rows.tolist(), texts, strict=True):
                self.faults.append(Fault(row, prefix + reason.format(shown(_as_written(text)))))

    def label(self, position: int) -> Array:
        values = self.table.numbers(np.array([position])).double[:, 0]
        self.refuse(_not_labels(values), position, f"the label {{}} is not one of {_LABELS}")
        return (values > 0).astype(NUMBER)

    def weight(self, position: int) -> Array:
        read = self.table.numbers(np.array([position]))
        values = read.single[:, 0]
        self.check_numbers(read, 0, position, None)
        if self.header.sparse:
            values[read.form[:, 0] == EMPTY] = 1
        self.refuse(
            ~(np.isfinite(values) & (values >= 0)), position, "the weight {} is not a number from 0 up"
        )
        return values

    def check_numbers(self, numbers: Numbers, out: int, position: int, advice: str | None) -> None:
        """Refuse the cells that are ambiguous and, given `advice`, those that are no numbers."""
        form = numbers.form[:, out]
        self.refuse(
            form == AMBIGUOUS, position, "{} could have a decimal or a thousands mark: set `reading.decimal`"
        )
        if advice is not None:
            self.refuse(form == TEXT, position, "{} is not a number" + advice)

    def seconds(self, position: int, column: Column, order: str | None) -> Array:
        readings = read_times(self.table.column(position), column.clock)
        seconds = readings.seconds(order, usual=column.date_order)
        unread = readings.filled & np.isnan(seconds)
        if unread.any():
            either = np.isfinite(readings.dmy) & np.isfinite(readings.mdy)
            self.refuse(
                unread & either,
                position,
                "{} could be day or month first: set `reading.date_order` to dmy or mdy",
            )
            spelling = f" in the order {order}" if order else ""
            self.refuse(
                unread & ~either,
                position,
                f"{{}} is not a time{spelling}; see `columns.categorical` and `columns.ignore`",
            )
        return seconds

    def texts(self, position: int) -> Array:
        return np.array(self.table.column(position).texts(), object)

    def items(self, position: int, column: Column) -> tuple[Array, Array, Array]:
        """The row, key and value of each item in a column."""
        cells = self.table.column(position)
        offsets, items = split_items(cells, column.separator)
        counts = np.diff(offsets)
        mapping = (cells.text[cells.start[:, 0]] == ord(MAPPING)) & (counts > 0)
        too_many = counts > limits.ITEMS * (1 + mapping)
        self.refuse(too_many, position, f"{{}} has more items than the limit of {limits.ITEMS:,}")
        if column.kind == "sparse":
            plain = (
                ~mapping & (cells.keys()[:, 0] != MISSING_KEY) & (cells.text[cells.start[:, 0]] != ord(LIST))
            )
            self.refuse(plain, position, "{} is not a mapping of features to values")
        row, key, value = (
            np.repeat(np.arange(len(cells)), counts),
            items.keys()[:, 0],
            np.ones(len(items), NUMBER),
        )
        if mapping.any():
            second = np.flatnonzero(mapping[row] & ((np.arange(len(row)) - offsets[row]) % 2 == 1))
            value[second - 1], key[second] = items.take(second).numbers().single[:, 0], MISSING_KEY
            key[second - 1] = np.maximum(key[second - 1], 1)  # A feature may be named "null".
        kept = (key != MISSING_KEY) & (value != 0) & ~np.isnan(value)
        return row[kept], key[kept], value[kept]


class Layout:
    """Where a schema's columns are in one input."""

    def __init__(
        self,
        schema: Schema,
        header: Header,
        labelled: bool,
        keep: Sequence[str] = (),
        group: str | None = None,
    ) -> None:
        self.schema, self.header = schema, header
        self.orders: dict[str, str | None] = {}
        taken = frozenset(schema.all_names)

        def place(name: str, role: str = "column") -> int:
            return header.position(name, taken, role)

        self.keys = np.array([place(name) for name in schema.names("category", "integer")], np.int64)
        self.numbers = np.array([place(name) for name in schema.names("number", "integer")], np.int64)
        self.strict = frozenset(place(name) for name in schema.names("number"))
        self.times = [(place(column.name), column) for column in schema.columns if column.kind == "time"]
        for column in schema.columns:
            if column.name == schema.time and column.kind == "ignore":
                position = header.find(column.name, taken)
                self.times += [] if position is None else [(position, column)]
        ragged = [column for column in schema.columns if column.kind in ("list", "sparse")]
        self.lists = [] if header.sparse else [(place(column.name), column) for column in ragged]
        self.label = self.weight = None
        if labelled and header.sparse:
            self.label, self.weight = header.position("label"), header.position("weight")
        elif labelled:
            self.label = place(schema.label, "label column")
            self.weight = place(schema.weight, "weight column") if schema.weight else None
        self.keep = {name: header.position(name) for name in keep}
        self.group = None if group is None else np.array([header.position(group, role="group column")])

    def settle_date_order(self, given: str | None, top: Callable[[], Table | None]) -> None:
        """Take the order of day and month from the user, or else the `top` of the input, or training.

        Until this is called, each cell is read in the order that it proves, or else in training's.
        """
        table = top() if self.times and not given else None
        for position, column in self.times:
            proved = read_times(table.column(position), column.clock).order() if table else None
            self.orders[column.name] = given or proved or column.date_order

    def convert(self, table: Any) -> tuple[Rows, list[Fault]]:
        """All the rows of a table, and the faults of those that must not be used."""
        reading = Reading(table, self.header)
        label = None if self.label is None else reading.label(self.label)
        weight = None if self.weight is None else reading.weight(self.weight)
        if weight is not None and not self.schema.weight and (weight == 1).all():
            weight = None
        keys, read = table.keys(self.keys), table.numbers(self.numbers)
        if read.irregular:
            self._mend(reading, read, keys)
        numbers, time = read.single, None
        for position, column in self.times:
            seconds = reading.seconds(position, column, self.orders.get(column.name))
            time = seconds if column.name == self.schema.time else time
            if column.kind == "time":
                keys, numbers = with_time_parts(keys, numbers, seconds)
        items = (
            table.items(self.schema) if self.header.sparse else self._items(reading) if self.lists else None
        )
        text = {name: reading.texts(position) for name, position in self.keep.items()}
        group = None if self.group is None else table.keys(self.group).ravel()
        return Rows(keys, numbers, items, label, weight, time, text, group), reading.faults

    def _mend(self, reading: Reading, read: Numbers, keys: Array) -> None:
        for out, position in enumerate(self.numbers.tolist()):
            strict, form = position in self.strict, read.form[:, out]
            reading.check_numbers(
                read, out, position, "; see `columns.categorical` and `reading.decimal`" if strict else None
            )
            if not strict:
                read.single[form == TRUTH, out] = np.nan
                if len(grouped := np.flatnonzero(form == GROUPED)):
                    plain = Cells.of([str(value) for value in read.double[grouped, out].tolist()])
                    keys[grouped, self.keys.tolist().index(position)] = plain.keys()[:, 0]

    def _items(self, reading: Reading) -> Items:
        parts = [reading.items(position, column) for position, column in self.lists]
        row, key, value = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        column = np.repeat(np.arange(len(parts), dtype=FIELD), [len(part[0]) for part in parts])
        order = np.argsort(row, kind="stable")
        offsets = offsets_of(np.bincount(row, minlength=len(reading.table)))
        return Items(offsets, column[order], key[order], value[order])


def _as_written(text: str) -> str:
    return f"[{text[1:].replace(ITEM, ', ')}]" if text.startswith((LIST, MAPPING)) else text


def _not_labels(values: Array) -> Array:
    return (values != 0) & (np.abs(values) != 1)


def labels_of(values: Any) -> Array:
    """Labels in any of their spellings as float32 0 and 1.

    >>> labels_of(["yes", "FALSE", -1, 1.0])
    array([1., 0., 0., 1.], dtype=float32)
    """
    given = np.asarray(values).ravel()
    numeric = given.dtype.kind in "biuf"
    numbers = given.astype(float) if numeric else Cells.of([*map(spell, given)]).numbers().double[:, 0]
    if len(wrong := np.flatnonzero(_not_labels(numbers))):
        raise DataError(
            f"row {wrong[0] + 1}: the label {shown(spell(given[wrong[0]]))} is not one of {_LABELS}"
        )
    return (numbers > 0).astype(NUMBER)
