"""Reads Python dicts as rows, without building a frame."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Rows
from ctr.errors import DataError
from ctr.readers.formats.jsonlines import JsonObjects
from ctr.readers.parts import (
    Header,
    InputPart,
    ParsedBlock,
    Piece,
    blaming,
    block_rows,
    column_names,
    even_slices,
)
from ctr.readers.rows.fields import find_field
from ctr.readers.rows.row_reader import RowReader
from ctr.readers.values.cells import Cells
from ctr.readers.values.lists import LIST, MAPPING
from ctr.readers.values.objects import ObjectCell
from ctr.readers.values.python_values import PLAIN_TYPES, cell_text, cell_texts
from ctr.schema import Schema

Record = Mapping[Any, Any]
MOST_CACHED_READERS = 16

# In a feature, `str` will do for None too, since "None" is read as a missing value.
_PLAIN_OR_NONE = PLAIN_TYPES | {type(None)}
_DICT_TYPE = frozenset({dict})
_NO_DEFAULTS: Record = {}


class RecordReader:
    """Reads a schema's columns from records, such as those of a request to the server.

    `schema` may hold only some of a model's columns. `taken` has the names of all of them, so that the
    field of one column is never read as another column in a different letter case.
    """

    def __init__(self, schema: Schema, labelled: bool, taken: Iterable[str]) -> None:
        self.schema = schema
        self.names = [*schema.input_names, *(schema.outcome_names if labelled else ())]
        self._taken = frozenset(taken)
        columns = self._taken.difference(schema.outcome_names)
        self._field_names = {name for name in schema.field_names if name.partition(".")[0] not in columns}
        self._pick = itemgetter(*self.names or [""])
        self._compound_names = {*schema.item_names, *schema.names("vector")}
        self.row_reader = RowReader(schema, Header(tuple(self.names)), labelled, has_totals=False)

    def read(
        self, records: Sequence[Record], unit: str, defaults: Record = _NO_DEFAULTS
    ) -> tuple[Rows, Cells]:
        """Return the records as rows, and as the cells that the rows were read from.

        A field that a record lacks is taken from `defaults`. A bad record raises `DataError`, which names it
        by the template `unit`, such as "row {}".
        """
        cells = self.cells(records, unit, defaults)
        rows, bad_rows = self.row_reader.convert(cells)
        if bad_rows:
            first = min(bad_rows)
            raise DataError(f"{unit.format(first.position + 1)}: {first.reason}")
        return rows, cells

    def cells(self, records: Sequence[Record], unit: str, defaults: Record) -> Cells:
        """Return only the cells that `read` would."""
        width = len(self.names)
        if isinstance(records, JsonObjects):
            return self._cells_of_json(records, unit, defaults)
        # The fast path is for plain dicts that have every field, with no lists or mappings as values.
        if records and _DICT_TYPE.issuperset(map(type, records)):
            with suppress(KeyError):
                picked = map(self._pick if len(records) == 1 else self._picker_for(records[0]), records)
                values = list(chain.from_iterable(picked) if width > 1 else picked)
                if isinstance(values[0], str):
                    with suppress(TypeError):  # raised unless all the values are text
                        return Cells.of(values, width)
                if _PLAIN_OR_NONE.issuperset(map(type, values)):
                    return Cells.of([f"{value!s}" for value in values], width)
        return self._cells_one_by_one(records, range(len(records)), unit, defaults)

    def _picker_for(self, record: Record) -> Callable[[Record], Any]:
        """Pick the fields by the record's own key objects, which the others share and a dict finds sooner."""
        own_keys = dict(zip(record, record, strict=True))
        return itemgetter(*[own_keys[name] for name in self.names or [""]])

    def _cells_of_json(self, records: JsonObjects, unit: str, defaults: Record) -> Cells:
        """Take the cells straight from the JSON text, and decode only the objects that are irregular."""
        keys, cells, is_complete = records.table
        header = Header(keys)
        try:
            positions = [header.position(name, self._taken) for name in self.names]
        except DataError:
            return self._cells_one_by_one(records, range(len(records)), unit, defaults)
        cells = Cells(cells.text, cells.start.take(positions, axis=1), cells.end.take(positions, axis=1))
        irregular = np.flatnonzero(~is_complete)
        if not len(irregular):
            return cells
        return cells.with_rows(irregular, self._cells_one_by_one(records, irregular.tolist(), unit, defaults))

    def _cells_one_by_one(
        self, records: Sequence[Record], indices: Iterable[int], unit: str, defaults: Record
    ) -> Cells:
        texts: list[str] = []
        for index in indices:
            try:
                texts += self._texts(records[index], defaults)
            except DataError as error:
                raise DataError(f"{unit.format(index + 1)}: {error}") from None
        return Cells.of(texts, len(self.names))

    def _texts(self, record: Record, defaults: Record) -> list[str]:
        try:
            if type(record) is dict:
                values = [record[name] for name in self.names]
            else:
                values = self._find_values(record, defaults)
        except KeyError:
            values = self._find_values(record, defaults)
        texts = cell_texts(values)
        for name, text in zip(self.names, texts, strict=True):
            if text.startswith((LIST, MAPPING)) and name not in self._compound_names:
                raise DataError(f"field {name!r} takes a single value, not a list or a mapping")
        return texts

    def _find_values(self, record: Record, defaults: Record) -> list[Any]:
        """Look the fields up as a file's columns are, trimmed and in any letter case, then in `defaults`."""
        header = Header(column_names(list(checked_record(record))))
        values = list(record.values())
        default_header = Header(column_names(list(defaults)))
        default_values = list(defaults.values())

        objects: dict[str, ObjectCell] = {}

        def inside(outer: str) -> ObjectCell:
            if outer not in objects:
                sides = ((default_header, default_values), (header, values))
                found = [side[at] for names, side in sides if (at := names.find(outer)) is not None]
                objects[outer] = _object_cell(outer, reduce(_merged, found))
            return objects[outer]

        def value(name: str) -> Any:
            position = header.find(name, self._taken)
            if position is not None:
                return values[position]
            text = None
            if name in self._field_names and (
                field := find_field(header, name) or find_field(default_header, name)
            ):
                text = inside(name[: -len(field.path) - 1]).field(field.path)
            position = default_header.find(name, self._taken)
            if position is not None and not (text and find_field(header, name)):
                return default_values[position]
            return values[header.position(name, self._taken, "field")] if text is None else text

        return list(map(value, self.names))


def _merged(default: Any, value: Any) -> Any:
    """Return `value`. A mapping takes from `default` the fields that it lacks, at any depth."""
    if not (isinstance(default, Mapping) and isinstance(value, Mapping)):
        return value
    return {**default, **{key: _merged(default.get(key), inner) for key, inner in value.items()}}


def _object_cell(name: str, value: Any) -> ObjectCell:
    text = cell_text(value)
    is_missing = not text.startswith(MAPPING) and Cells.of([text]).keys().item() == MISSING_KEY
    try:
        return ObjectCell("" if is_missing else text)
    except DataError as error:
        raise DataError(f"field {name!r} {error}") from None


def checked_record(record: Any) -> Record:
    """Return `record`, or raise `DataError` if it is not a mapping."""
    if not isinstance(record, Mapping):
        raise DataError(f"expected a mapping of fields to values, not {type(record).__name__}")
    return record


# The key is the schema's `id`, because hashing a schema costs more than reading a record. A reader keeps its
# schema alive, so the `id` cannot be reused.
_readers: dict[tuple[int, bool], RecordReader] = {}


def from_records(records: Sequence[Record], schema: Schema, *, labelled: bool) -> Rows:
    """Read mappings of fields to values as rows. This is the quick way to read a few rows.

    Args:
        records: One mapping for each row. Each must have every feature of `schema`, with None for a missing
            value. Other fields are ignored.
        schema: The columns to read.
        labelled: Whether to read the labels and weights too. The records must then have those fields.

    Returns:
        One row for each record, in order.

    Raises:
        DataError: If a record is not a mapping, lacks a field, or has a value that does not fit its column.
    """
    reader = _readers.get((id(schema), labelled))
    if reader is None:
        if len(_readers) >= MOST_CACHED_READERS:
            _readers.clear()
        reader = _readers[id(schema), labelled] = RecordReader(schema, labelled, schema.all_names)
    return reader.read(records, "row {}")[0]


@dataclass
class DictRecords(InputPart):
    """A list of dicts as an input. As in JSON Lines, a key that only some of them lack is a missing value."""

    records: Sequence[Record]
    first_row: int = 1
    keys: tuple[Any, ...] = ()
    """The columns. By default, every key that any record has."""
    name = "the records"

    def __post_init__(self) -> None:
        for number, record in enumerate(self.records, self.first_row):
            if not isinstance(record, Mapping):
                with blaming(f"row {number}"):
                    checked_record(record)
        self.keys = self.keys or tuple(dict.fromkeys(chain.from_iterable(self.records)))

    def header(self, schema: Schema | None = None) -> Header:
        if not self.keys:
            raise DataError("they have no fields")
        return Header(column_names(self.keys))

    def pieces(self, header: Header, peek: bool = False) -> Iterator[Piece]:
        for start in range(0, len(self.records), block_rows(len(self.keys))):
            yield Piece(partial(self._parse, start), self.first_row + start)

    def cut(self, count: int) -> list[InputPart]:
        return [
            DictRecords(self.records[rows], self.first_row + rows.start, self.keys)
            for rows in even_slices(len(self.records), count)
        ]

    def _parse(self, start: int) -> ParsedBlock:
        cells = self._cells_from(start) if start else self._top_cells
        return ParsedBlock(cells, np.arange(len(cells)))

    @cached_property
    def _top_cells(self) -> Cells:
        """The first block, which is looked at for its dates and its objects before it is read."""
        return self._cells_from(0)

    def _cells_from(self, start: int) -> Cells:
        records = self.records[start : start + block_rows(len(self.keys))]
        values = chain.from_iterable(map(record.get, self.keys) for record in records)
        return Cells.of(cell_texts(values), len(self.keys))
