"""Converts tables of cells to `Rows`, as a schema describes them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ctr.dataset.rows import FIELD, NUMBER, Array, Items, Rows, offsets_of
from ctr.readers.parts import BadRow, Header
from ctr.readers.rows.column_reader import NUMBER_ADVICE, ColumnReader, keys_of_numbers
from ctr.readers.rows.conversions import ConversionReader, has_conversions
from ctr.readers.rows.matches import match_numbers
from ctr.readers.values.addresses import part_keys
from ctr.readers.values.cells import GROUPED, TEXT, TRUTH, CellTable, ParsedNumbers
from ctr.readers.values.times import read_times, with_time_parts
from ctr.schema import Column, Schema


class RowReader:
    """Finds a schema's columns in the header of one input, and converts that input's tables to `Rows`.

    Args:
        schema: The columns to read.
        header: The columns that the input has.
        labelled: Whether to read the labels and weights too.
        keep: Columns to return as they are written, in `Rows.text`.
        group: The column to read into `Rows.group`, if any.
        has_totals: Whether to look for rows of totals, if the schema counts impressions. A file may have
            such rows, whereas single records never do.
        checks_propensity: Whether to refuse impossible values in the schema's propensity column.
    """

    def __init__(
        self,
        schema: Schema,
        header: Header,
        labelled: bool,
        keep: Sequence[str] = (),
        group: str | None = None,
        has_totals: bool = True,
        checks_propensity: bool = False,
    ) -> None:
        self.schema = schema
        self.header = header
        self.orders: dict[str, str | None] = {}
        """The order of day and month in each column of times or dates; see `settle_date_order`."""
        taken = frozenset(schema.all_names)

        def require(name: str, role: str = "column") -> int:
            return header.position(name, taken, role)

        def find(name: str | None) -> int | None:
            return header.find(name, taken) if name else None

        def columns_where(test: Callable[[Column], bool]) -> list[tuple[int, Column]]:
            return [(require(column.name), column) for column in schema.columns if test(column)]

        # From here on, every attribute holds positions in the header.
        self.keys = np.array([require(name) for name in schema.names("category", "integer")], np.int64)
        self.numbers = np.array([require(name) for name in schema.names("number", "integer")], np.int64)
        self.only_numbers = frozenset(require(name) for name in schema.names("number"))
        self.quantities = dict(columns_where(_has_special_spelling))
        self.dates = columns_where(lambda column: column.spelling == "date")
        self.addresses = columns_where(lambda column: bool(column.reduced_to or column.parts))
        self.vectors = columns_where(lambda column: column.kind == "vector")
        self.times = columns_where(lambda column: column.kind == "time")
        for column in schema.columns:
            # A time that orders the rows but is no feature is read only if the input has it.
            if column.name == schema.time and column.kind == "ignore":
                position = find(column.name)
                if position is not None:
                    self.times.append((position, column))
        self.lists = [] if header.sparse else columns_where(lambda column: column.has_items)

        self.label = self.weight = self.impressions = self.ad_slot = None
        self.conversions = None
        if labelled and has_conversions(schema, header):
            self.conversions = ConversionReader(schema, header)
            self.weight = require(schema.weight, "weight column") if schema.weight else None
        elif labelled and header.sparse:
            self.label = header.position("label")
            self.weight = header.position("weight")
        elif labelled:
            self.label = require(schema.label, "label column")
            self.weight = require(schema.weight, "weight column") if schema.weight else None
            self.impressions = find(schema.impressions)  # Without this column, each row is one impression.
        if schema.position and (labelled or find(schema.position) is not None):
            self.ad_slot = require(schema.position, "position column")
        self.count_columns: list[int] | None = None
        """The argument for `totals_rows`, or None if rows of totals are not looked for."""
        if schema.impressions and has_totals:
            clicks = find(schema.label)
            impressions = find(schema.impressions)
            self.count_columns = [] if clicks is None or impressions is None else [clicks, impressions]
        self.propensity = find(schema.propensity) if checks_propensity else None
        self.keep = {name: header.position(name) for name in keep}
        self.group = None if group is None else header.position(group, role="group column")
        self.request = require(schema.slate, "slate column") if schema.slate else find(schema.request)

    def settle_date_order(self, given: str | None, top: Callable[[], CellTable | None]) -> None:
        """Fix the order of day and month in each column of times or dates.

        It is the `given` order, or else the one that the input's first rows prove, or else training's. `top`
        returns those rows. Until this is called, each cell is read in the order that it proves by itself, or
        else in training's.
        """
        table = top() if (self.times or self.dates) and not given else None
        for position, column in (*self.times, *self.dates):
            proved = read_times(table.column(position), column.clock).order() if table else None
            self.orders[column.name] = given or proved or column.date_order

    def convert(self, table: Any) -> tuple[Rows, list[BadRow]]:
        """Return all the rows of a `CellTable`, and a list of the bad ones, which the caller must drop."""
        schema = self.schema
        if schema.reads_raw_durations:
            table = table.with_raw_durations()
        reading = ColumnReader(table, self.header)
        if self.count_columns is not None:
            reading.note_totals(self.count_columns)
        label, weight = self._labels_and_weights(reading)
        if self.propensity is not None:
            reading.propensity(self.propensity, may_be_empty=True)
        keys, numbers = self._keys_and_numbers(reading)
        seconds = {}
        for position, column in self.times:
            seconds[column.name] = reading.seconds(position, column, self.orders.get(column.name))
            if column.kind == "time":
                keys, numbers = with_time_parts(keys, numbers, seconds[column.name])
        time = seconds.get(schema.time or "")
        label_time = None
        if self.conversions and time is not None:
            label, label_time = self.conversions.read(reading, time, self.orders.get(str(schema.time)))
        lists = {column.name: reading.items(position, column) for position, column in self.lists}

        # These follow the order of `Schema.number_names`.
        derived = [reading.vectors(position, column) for position, column in self.vectors]
        derived += [seconds[later] - seconds[earlier] for later, earlier in schema.gaps]
        derived += [seconds[name] for name in schema.dates]
        for id_name, list_name in schema.matches:
            item_rows, item_keys, _ = lists[list_name]
            derived.append(match_numbers(keys[:, schema.key_names.index(id_name)], item_rows, item_keys))
        if derived:
            numbers = np.column_stack((numbers, *derived)).astype(NUMBER, order="C")

        if self.header.sparse:
            items = table.items(schema)
        else:
            items = _items_by_row(lists, len(table)) if lists else None
        rows = Rows(
            keys,
            numbers,
            items,
            label,
            weight,
            time=time,
            text={name: reading.texts(position) for name, position in self.keep.items()},
            group=_optional_keys(table, self.group),
            position=_optional_keys(table, self.ad_slot),
            request=_optional_keys(table, self.request),
            label_time=label_time,
        )
        return rows, reading.faults

    def _labels_and_weights(self, reading: ColumnReader) -> tuple[Array | None, Array | None]:
        label = None
        if self.label is not None:
            if self.impressions is not None:
                return reading.counts(self.label, self.impressions)
            label = reading.label(self.label, self.schema.positive, self.schema.negatives)
        if self.weight is None:
            return label, None
        weight = reading.weight(self.weight)
        # A sparse format always has a weight column, even if no line gives a weight.
        is_unweighted = not self.schema.weight and (weight == 1).all()
        return label, None if is_unweighted else weight

    def _keys_and_numbers(self, reading: ColumnReader) -> tuple[Array, Array]:
        """Read all the categories and numbers as plain ones, then redo the columns that are not plain."""
        keys = reading.table.keys(self.keys)
        parsed = reading.table.numbers(self.numbers)
        if parsed.irregular:
            self._handle_irregular_numbers(reading, parsed, keys)
        for position, column in self.quantities.items():
            column_numbers, column_keys = reading.quantities(position, column)
            parsed.single[:, self.numbers == position] = column_numbers[:, None]
            keys[:, self.keys == position] = column_keys[:, None]
        for position, column in self.dates:
            date_keys = reading.date_keys(position, column, self.orders.get(column.name))
            keys[:, self.keys == position] = date_keys[:, None]
        for position, column in self.addresses:
            cells = reading.table.column(position)
            if column.reduced_to:
                keys[:, self.keys.tolist().index(position)] = part_keys(cells, column.reduced_to)
            if column.parts:
                keys = np.column_stack((keys, *(part_keys(cells, part) for part in column.parts)))
        return keys, parsed.single

    def _handle_irregular_numbers(self, reading: ColumnReader, parsed: ParsedNumbers, keys: Array) -> None:
        """Refuse the cells that are not plain numbers, or correct them in `parsed` and `keys`."""
        for index, position in enumerate(self.numbers.tolist()):
            if position in self.quantities:
                continue
            form = parsed.form[:, index]
            reading.refuse_ambiguous(form, position)
            if position in self.only_numbers:
                reading.refuse(form == TEXT, position, "{} is not a number" + NUMBER_ADVICE)
                continue
            # In an `integer` column, a word is a category with no number, and 1,234 is the same id as 1234.
            parsed.single[form == TRUTH, index] = np.nan
            grouped = np.flatnonzero(form == GROUPED)
            if len(grouped):
                key_index = self.keys.tolist().index(position)
                keys[grouped, key_index] = keys_of_numbers(parsed.double[grouped, index])


def _has_special_spelling(column: Column) -> bool:
    """Return whether a column's numbers have a spelling or markers that the kernels cannot read."""
    is_spelt = column.spelling not in ("plain", "date") or bool(column.markers)
    return is_spelt and column.kind in ("number", "integer", "category")


def _optional_keys(table: CellTable, position: int | None) -> Array | None:
    return None if position is None else table.keys(np.array([position])).ravel()


def _items_by_row(lists: dict[str, tuple[Array, Array, Array]], row_count: int) -> Items:
    """Merge the rows, keys and values of each column's items into one `Items`."""
    row, key, value = (np.concatenate(arrays) for arrays in zip(*lists.values(), strict=True))
    column = np.repeat(np.arange(len(lists), dtype=FIELD), [len(rows) for rows, _, _ in lists.values()])
    order = np.argsort(row, kind="stable")
    return Items(offsets_of(np.bincount(row, minlength=row_count)), column[order], key[order], value[order])
