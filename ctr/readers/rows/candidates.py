"""One context and many candidates as rows. Each side's columns are read by a schema of their own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ctr.dataset.candidates import Candidates
from ctr.dataset.rows import FIELD, KEY, NUMBER, OFFSET, Array, Items, Rows
from ctr.errors import DataError
from ctr.readers.formats.jsonlines import JsonObjects
from ctr.readers.formats.records import MOST_READERS, Record, RecordReader, checked_record
from ctr.readers.parts import blaming
from ctr.readers.rows.column_reader import Reading
from ctr.readers.rows.row_features import match_numbers, match_numbers_in_one
from ctr.readers.values.cells import Cells
from ctr.schema import MATCH_PARTS, Schema


class _Side:
    """Some of a schema's columns, and where they lie in its rows."""

    def __init__(self, schema: Schema, names: frozenset[str]) -> None:
        self.names = names
        self.schema = own = replace(
            schema,
            columns=tuple(column for column in schema.columns if column.name in names),
            gaps=tuple(filter(names.issuperset, schema.gaps)),
            matches=tuple(filter(names.issuperset, schema.matches)),
            position=None,
        )
        self.reader = RecordReader(own, False, schema.all_names)
        self.keys = _places(own.key_names, schema.key_names)
        self.numbers = _places(own.number_names, schema.number_names)
        self.item_columns = _places(own.item_names, schema.item_names)

    def items(self, rows: Rows) -> Items | None:
        return rows.items and replace(rows.items, column=self.item_columns[rows.items.column])

    def seconds(self, cells: Cells, name: str) -> Array:
        layout = self.reader.layout
        position, column = next(each for each in layout.times if each[1].name == name)
        return Reading(cells, layout.header).seconds(position, column, None)


class _RequestReader:
    """Reads requests whose candidates have these fields."""

    def __init__(self, schema: Schema, fields: frozenset[Any]) -> None:
        self.schema, features = schema, frozenset(schema.feature_names)
        written = {str(field).strip() for field in fields}
        folded = {field.casefold() for field in written.difference(schema.all_names)}
        own = frozenset(name for name in features if name in written or name.casefold() in folded)
        self.context, self.candidates = _Side(schema, features - own), _Side(schema, own)

    def read(self, context: Record, candidates: Sequence[Record]) -> Candidates:
        schema, count = self.schema, len(candidates)
        keys = np.empty((count, len(schema.key_names)), KEY)
        numbers = np.empty((count, len(schema.number_names)), NUMBER)
        items, seconds, time = dict[_Side, Items | None](), dict[str, Array](), None
        for side, records, unit in (
            (self.context, [context], "context"),
            (self.candidates, candidates, "candidate {}"),
        ):
            if not side.names:
                continue
            rows, cells = side.reader.read(records, unit, context)
            if side is self.context:  # whole rows are quicker to repeat than scattered columns
                keys[0, side.keys], numbers[0, side.numbers] = rows.keys[0], rows.numbers[0]
                keys[1:], numbers[1:] = keys[0], numbers[0]
            else:
                keys[:, side.keys], numbers[:, side.numbers] = rows.keys, rows.numbers
            items[side] = side.items(rows)
            time = time if rows.time is None else np.broadcast_to(rows.time, count)
            times = {name for pair in self._across(schema.gaps) for name in pair}
            seconds |= {name: side.seconds(cells, name) for name in times & side.names}

        shared, own = items.get(self.context), items.get(self.candidates)
        for later, earlier in self._across(schema.gaps):
            numbers[:, schema.number_names.index(f"{later} - {earlier}")] = seconds[later] - seconds[earlier]
        for pair in self._across(schema.matches):
            first = len(schema.number_names) - len(MATCH_PARTS) * (
                len(schema.matches) - schema.matches.index(pair)
            )
            numbers[:, first : first + len(MATCH_PARTS)] = self._matches(pair, keys, shared, own)
        if shared and not own:
            own = Items(
                np.zeros(count + 1, OFFSET), np.empty(0, FIELD), np.empty(0, KEY), np.empty(0, NUMBER)
            )
        return Candidates(Rows(keys, numbers, own, time=time), shared)

    def _across(self, pairs: tuple[tuple[str, str], ...]) -> list[tuple[str, str]]:
        """Those with a column on each side."""
        return [pair for pair in pairs if len(self.context.names.intersection(pair)) == 1]

    def _matches(self, pair: tuple[str, str], keys: Array, shared: Items | None, own: Items | None) -> Array:
        (name, within), schema = pair, self.schema
        items = shared if within in self.context.names else own
        assert items
        ids, chosen = keys[:, schema.key_names.index(name)], items.column == schema.item_names.index(within)
        if items is shared:
            return match_numbers_in_one(ids, items.key[chosen])
        return match_numbers(
            ids, np.repeat(np.arange(len(ids)), np.diff(items.offsets))[chosen], items.key[chosen]
        )


_splits: dict[tuple[int, frozenset[Any]], _RequestReader] = {}


def from_candidates(context: Record, candidates: Sequence[Record], schema: Schema) -> Candidates:
    """One or more candidates. Each takes from the context the fields that it lacks."""
    with blaming("context"):
        checked_record(context)
    fields = _fields(candidates)
    if (split := _splits.get((id(schema), fields))) is None:
        if len(_splits) >= MOST_READERS:
            _splits.clear()
        split = _splits[id(schema), fields] = _RequestReader(schema, fields)
    return split.read(context, candidates)


def _fields(candidates: Sequence[Record]) -> frozenset[Any]:
    """Those that any candidate has."""
    places: Sequence[int] = range(len(candidates))
    if isinstance(candidates, JsonObjects):
        places = [0, *np.flatnonzero(~candidates.table[2]).tolist()]
    elif {dict}.issuperset(map(type, candidates)):
        return frozenset().union(*candidates)
    fields: set[Any] = set()
    for at in places:
        try:
            fields.update(checked_record(candidates[at]))
        except DataError as error:
            raise DataError(f"candidate {at + 1}: {error}") from None
    return frozenset(fields)


def _places(names: tuple[str, ...], among: tuple[str, ...]) -> Array:
    places = {name: at for at, name in enumerate(among)}
    return np.array([places[name] for name in names], FIELD)
