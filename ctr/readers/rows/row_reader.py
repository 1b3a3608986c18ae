"""From a table's cells to `Rows`, by a schema."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ctr.dataset.rows import FIELD, NUMBER, Array, Items, Rows, offsets_of
from ctr.readers.parts import BadRow, Header
from ctr.readers.rows.column_reader import NUMBER_ADVICE, Reading, keys_of_numbers
from ctr.readers.rows.row_features import match_numbers
from ctr.readers.values.cells import GROUPED, TRUTH, CellTable, ParsedNumbers
from ctr.readers.values.times import read_times, with_time_parts
from ctr.schema import Column, Schema


class RowReader:
    """Where a schema's columns are in one input. Single records are never `has_totals`, as a file may be."""

    def __init__(
        self,
        schema: Schema,
        header: Header,
        labelled: bool,
        keep: Sequence[str] = (),
        group: str | None = None,
        has_totals: bool = True,
    ) -> None:
        self.schema, self.header = schema, header
        self.orders: dict[str, str | None] = {}
        taken = frozenset(schema.all_names)

        def place(name: str, role: str = "column") -> int:
            return header.position(name, taken, role)

        def placed(chosen: Callable[[Column], Any]) -> list[tuple[int, Column]]:
            return [(place(column.name), column) for column in schema.columns if chosen(column)]

        self.keys = np.array([place(name) for name in schema.names("category", "integer")], np.int64)
        self.numbers = np.array([place(name) for name in schema.names("number", "integer")], np.int64)
        self.strict = frozenset(place(name) for name in schema.names("number"))
        self.quantities = dict(placed(_is_quantity))
        self.dates = placed(lambda column: column.spelling == "date")
        self.vectors = placed(lambda column: column.kind == "vector")
        self.times = placed(lambda column: column.kind == "time")
        for column in schema.columns:
            if column.name == schema.time and column.kind == "ignore":
                position = header.find(column.name, taken)
                self.times += [] if position is None else [(position, column)]
        self.lists = [] if header.sparse else placed(lambda column: column.has_items)
        self.label = self.weight = self.impressions = self.position = None
        if labelled and header.sparse:
            self.label, self.weight = header.position("label"), header.position("weight")
        elif labelled:
            self.label = place(schema.label, "label column")
            self.weight = place(schema.weight, "weight column") if schema.weight else None
            # Without the column, each row is one impression.
            self.impressions = header.find(schema.impressions, taken) if schema.impressions else None
        if schema.position and (labelled or header.find(schema.position, taken) is not None):
            self.position = place(schema.position, "position column")
        self.counts = None
        if schema.impressions and has_totals:
            found = [header.find(name, taken) for name in (schema.label, schema.impressions)]
            self.counts = [at for at in found if at is not None and None not in found]
        self.keep = {name: header.position(name) for name in keep}
        self.group = None if group is None else header.position(group, role="group column")

    def settle_date_order(self, given: str | None, top: Callable[[], CellTable | None]) -> None:
        """Take the order of day and month from the user, or else the `top` of the input, or training.

        Until this is called, each cell is read in the order that it proves, or else in training's.
        """
        table = top() if (self.times or self.dates) and not given else None
        for position, column in (*self.times, *self.dates):
            proved = read_times(table.column(position), column.clock).order() if table else None
            self.orders[column.name] = given or proved or column.date_order

    def convert(self, table: Any) -> tuple[Rows, list[BadRow]]:
        """All the rows of a table, and the faults of those that must not be used."""
        schema = self.schema
        if schema.reads_raw_durations:
            table = table.with_raw_durations()
        reading = Reading(table, self.header)
        if self.counts is not None:
            reading.note_totals(self.counts)
        label, weight = self._outcome(reading)
        keys, numbers = self._keys_and_numbers(reading)
        seconds = {}
        for position, column in self.times:
            seconds[column.name] = reading.seconds(position, column, self.orders.get(column.name))
            if column.kind == "time":
                keys, numbers = with_time_parts(keys, numbers, seconds[column.name])
        lists = {column.name: reading.items(position, column) for position, column in self.lists}
        derived = [reading.vectors(position, column) for position, column in self.vectors]
        derived += [seconds[later] - seconds[earlier] for later, earlier in schema.gaps]
        for item, within in schema.matches:
            derived.append(match_numbers(keys[:, schema.key_names.index(item)], *lists[within][:2]))
        if derived:
            numbers = np.column_stack((numbers, *derived)).astype(NUMBER, order="C")
        items = table.items(schema) if self.header.sparse else _joined(lists, len(table)) if lists else None
        text = {name: reading.texts(position) for name, position in self.keep.items()}
        group, slot = (
            None if at is None else table.keys(np.array([at])).ravel() for at in (self.group, self.position)
        )
        time = seconds.get(schema.time or "")
        return Rows(keys, numbers, items, label, weight, time, text, group, position=slot), reading.faults

    def _outcome(self, reading: Reading) -> tuple[Array | None, Array | None]:
        """The labels and the weights."""
        if self.label is None:
            return None, None
        if self.impressions is not None:
            return reading.counts(self.label, self.impressions)
        label = reading.label(self.label, self.schema.positive, self.schema.negatives)
        weight = None if self.weight is None else reading.weight(self.weight)
        return label, None if weight is None or (not self.schema.weight and (weight == 1).all()) else weight

    def _keys_and_numbers(self, reading: Reading) -> tuple[Array, Array]:
        keys, read = reading.table.keys(self.keys), reading.table.numbers(self.numbers)
        if read.irregular:
            self._mend(reading, read, keys)
        for position, column in self.quantities.items():
            own_numbers, own_keys = reading.quantities(position, column)
            read.single[:, self.numbers == position] = own_numbers[:, None]
            keys[:, self.keys == position] = own_keys[:, None]
        for position, column in self.dates:
            keys[:, self.keys == position] = reading.date_keys(
                position, column, self.orders.get(column.name)
            )[:, None]
        return keys, read.single

    def _mend(self, reading: Reading, read: ParsedNumbers, keys: Array) -> None:
        for out, position in enumerate(self.numbers.tolist()):
            if position in self.quantities:
                continue
            strict, form = position in self.strict, read.form[:, out]
            reading.check_numbers(read, out, position, NUMBER_ADVICE if strict else None)
            if not strict:
                read.single[form == TRUTH, out] = np.nan
                if len(grouped := np.flatnonzero(form == GROUPED)):
                    keys[grouped, self.keys.tolist().index(position)] = keys_of_numbers(
                        read.double[grouped, out]
                    )


def _is_quantity(column: Column) -> bool:
    is_spelt = column.spelling not in ("plain", "date") or bool(column.markers)
    return is_spelt and column.kind in ("number", "integer", "category")


def _joined(lists: dict[str, tuple[Array, Array, Array]], rows: int) -> Items:
    row, key, value = (np.concatenate(arrays) for arrays in zip(*lists.values(), strict=True))
    column = np.repeat(np.arange(len(lists), dtype=FIELD), [len(own[0]) for own in lists.values()])
    order = np.argsort(row, kind="stable")
    return Items(offsets_of(np.bincount(row, minlength=rows)), column[order], key[order], value[order])
