"""Reads a ranking request: one context and many candidates.

The context's columns are read once and the candidates' columns for each candidate, so the two sides have a
reader each.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from ctr._core.jit import kernel
from ctr.dataset.candidates import Candidates
from ctr.dataset.rows import FIELD, KEY, NUMBER, Array, Items, Rows
from ctr.errors import DataError
from ctr.readers.formats.jsonlines import JsonObjects
from ctr.readers.formats.records import MOST_CACHED_READERS, Record, RecordReader, checked_record
from ctr.readers.parts import blaming, quoted
from ctr.readers.rows.column_reader import ColumnReader
from ctr.readers.rows.matches import match_numbers, match_numbers_in_shared_list
from ctr.readers.values.cells import GROUPED, Cells
from ctr.readers.values.objects import outer_names
from ctr.schema import MATCH_PARTS, Column, Schema


class _RequestSide:
    """The columns that one side of a request provides, and their positions in the rows of the full schema."""

    def __init__(self, schema: Schema, names: frozenset[str]) -> None:
        self.names = names
        side_schema = schema.restricted_to(names)
        self.reader = RecordReader(side_schema, labelled=False, taken=schema.all_names)
        self.key_columns = _positions_in(schema.key_names, side_schema.key_names)
        self.number_columns = _positions_in(schema.number_names, side_schema.number_names)
        self.item_columns = _positions_in(schema.item_names, side_schema.item_names)

    def items(self, rows: Rows) -> Items | None:
        """Return the items of this side's rows, with their columns numbered as in the full schema."""
        return rows.items and replace(rows.items, column=self.item_columns[rows.items.column])

    def seconds(self, cells: Cells, name: str) -> Array:
        """Return the epoch seconds of one of this side's time columns."""
        reader = self.reader.row_reader
        position, column = next(
            (position, column) for position, column in reader.times if column.name == name
        )
        return ColumnReader(cells, reader.header).seconds(position, column, None)


class _RequestReader:
    """Reads the requests whose candidates have these `fields`. The context provides all other features."""

    def __init__(self, schema: Schema, fields: frozenset[Any]) -> None:
        self.schema = schema
        features = frozenset(schema.feature_names)
        written = {str(field).strip() for field in fields}
        in_other_case = {field.casefold() for field in written.difference(schema.all_names)}
        candidate_names = frozenset(
            name for name in features if name in written or name.casefold() in in_other_case
        )
        # A field of an object that both sides have is looked for in each candidate, then in the context.
        candidate_names |= {
            name
            for name in features.intersection(schema.field_names)
            if in_other_case.intersection(outer_names(name.casefold()))
        }
        self.context = _RequestSide(schema, features - candidate_names)
        self.candidates = _RequestSide(schema, candidate_names)
        # Neither side's reader can compute a feature that needs a column from each.
        self.crossing_gaps = self._crossing(schema.gaps)
        self.crossing_matches = self._crossing(schema.matches)
        self.crossing_times = {name for pair in self.crossing_gaps for name in pair}

    def _crossing(self, pairs: tuple[tuple[str, str], ...]) -> list[tuple[str, str]]:
        return [pair for pair in pairs if len(self.context.names.intersection(pair)) == 1]

    def read(self, context: Record, candidates: Sequence[Record]) -> Candidates:
        schema = self.schema
        count = len(candidates)
        keys = np.empty((count, len(schema.key_names)), KEY)
        numbers = np.empty((count, len(schema.number_names)), NUMBER)
        items: dict[_RequestSide, Items | None] = {}
        seconds: dict[str, Array] = {}
        time = None
        for side, records, unit in (
            (self.context, [context], "context"),
            (self.candidates, candidates, "candidate {}"),
        ):
            if not side.names:
                continue
            rows, cells = side.reader.read(records, unit, defaults=context)
            if side is self.context:
                # Fill the first row and copy it, since whole rows are quicker to repeat than some columns.
                keys[0, side.key_columns] = rows.keys[0]
                numbers[0, side.number_columns] = rows.numbers[0]
                keys[1:] = keys[0]
                numbers[1:] = numbers[0]
            else:
                keys[:, side.key_columns] = rows.keys
                numbers[:, side.number_columns] = rows.numbers
            items[side] = side.items(rows)
            if rows.time is not None:
                time = np.broadcast_to(rows.time, count)
            seconds |= {name: side.seconds(cells, name) for name in self.crossing_times & side.names}

        context_items = items.get(self.context)
        candidate_items = items.get(self.candidates)
        for later, earlier in self.crossing_gaps:
            numbers[:, schema.number_names.index(f"{later} - {earlier}")] = seconds[later] - seconds[earlier]
        for pair in self.crossing_matches:
            # The numbers of the matches are the last columns.
            matches_from_end = len(schema.matches) - schema.matches.index(pair)
            first = len(schema.number_names) - len(MATCH_PARTS) * matches_from_end
            matched = self._match_numbers(pair, keys, context_items, candidate_items)
            numbers[:, first : first + len(MATCH_PARTS)] = matched
        if context_items and not candidate_items:
            candidate_items = Items.empty(count)
        return Candidates(Rows(keys, numbers, candidate_items, time=time), context_items)

    def _match_numbers(
        self, pair: tuple[str, str], keys: Array, context_items: Items | None, candidate_items: Items | None
    ) -> Array:
        id_name, list_name = pair
        is_shared = list_name in self.context.names
        items = context_items if is_shared else candidate_items
        assert items
        ids = keys[:, self.schema.key_names.index(id_name)]
        in_list = items.column == self.schema.item_names.index(list_name)
        if is_shared:
            return match_numbers_in_shared_list(ids, items.key[in_list])
        item_rows = np.repeat(np.arange(len(ids)), np.diff(items.offsets))
        return match_numbers(ids, item_rows[in_list], items.key[in_list])


# The key has the schema's `id`, for the same reason as in `from_records`.
_readers: dict[tuple[int, frozenset[Any]], _RequestReader] = {}


def from_candidates(context: Record, candidates: Sequence[Record], schema: Schema) -> Candidates:
    """Read the candidates of one request, parsing what they share only once.

    Args:
        context: The fields that the candidates share, such as those of the user and the page.
        candidates: One or more mappings of fields to values. Each takes from `context` the fields that it
            lacks.
        schema: The columns to read.

    Returns:
        One row for each candidate, in order. The items of the context's lists are held once, apart from
        the rows.

    Raises:
        DataError: If the context or a candidate is not a mapping, a feature is in neither, or a value does
            not fit its column.
    """
    with blaming("context"):
        checked_record(context)
    fields = _candidate_fields(candidates)
    reader = _readers.get((id(schema), fields))
    if reader is None:
        if len(_readers) >= MOST_CACHED_READERS:
            _readers.clear()
        reader = _readers[id(schema), fields] = _RequestReader(schema, fields)
    return reader.read(context, candidates)


def candidate_values(context: Record, candidates: Sequence[Record], name: str) -> Array:
    """Return the number from 0 up that each candidate, or else the context, has in the field `name`."""
    cells = _value_reader(name).cells(candidates, "candidate {}", context)
    parsed = cells.numbers()
    values = parsed.double[:, 0]
    if parsed.irregular or not _are_finite_from_zero(values):
        is_valid = (values >= 0) & (values < np.inf) & (parsed.form[:, 0] <= GROUPED)
        for index in np.flatnonzero(~is_valid)[:1].tolist():
            text = quoted(cells.texts()[index])
            raise DataError(
                f"candidate {index + 1}: the value {name!r} must be a number from 0 up, not {text}"
            )
    return values


@kernel
def _are_finite_from_zero(values: Array) -> bool:
    return bool(((values >= 0) & (values < np.inf)).all())


@lru_cache(MOST_CACHED_READERS)
def _value_reader(name: str) -> RecordReader:
    return RecordReader(Schema((Column(name, "number"),), label=""), labelled=False, taken=())


def _candidate_fields(candidates: Sequence[Record]) -> frozenset[Any]:
    """Return the fields that any candidate has."""
    indices: Sequence[int] = range(len(candidates))
    if isinstance(candidates, JsonObjects):
        # The complete objects have the same keys as the first, so they need not be decoded.
        indices = [0, *np.flatnonzero(~candidates.table.is_complete).tolist()]
    elif {dict}.issuperset(map(type, candidates)):
        return frozenset().union(*candidates)
    fields: set[Any] = set()
    for index in indices:
        try:
            fields.update(checked_record(candidates[index]))
        except DataError as error:
            raise DataError(f"candidate {index + 1}: {error}") from None
    return frozenset(fields)


def _positions_in(all_names: tuple[str, ...], names: tuple[str, ...]) -> Array:
    positions = {name: position for position, name in enumerate(all_names)}
    return np.array([positions[name] for name in names], FIELD)
