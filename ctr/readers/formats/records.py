"""Python dicts as rows, with no frame in between."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from ctr.dataset.rows import Rows
from ctr.errors import DataError
from ctr.readers.formats.jsonlines import JsonObjects
from ctr.readers.parts import Header, InputPart, ParsedBlock, Piece, blaming, block_rows, column_names, runs
from ctr.readers.rows.row_reader import RowReader
from ctr.readers.values.cells import Cells
from ctr.readers.values.lists import LIST, MAPPING
from ctr.readers.values.python_values import spell
from ctr.schema import Schema

Record = Mapping[Any, Any]
# `str` spells these as a file would; "None" is one of the spellings of a missing value.
_PLAIN = frozenset({str, int, float, bool, type(None), np.int64, np.float64, np.float32, np.str_})
_DICT = frozenset({dict})
_NOTHING: Record = {}
MOST_READERS = 16


class RecordReader:
    """Reads some or all of a schema's columns from records. `taken` are the names of all its columns."""

    def __init__(self, schema: Schema, labelled: bool, taken: Iterable[str]) -> None:
        self.schema, self._taken = schema, frozenset(taken)
        self.names = [*schema.feature_names, *(schema.outcome_names if labelled else ())]
        self._pick = itemgetter(*self.names or [""])
        self._compound = {*schema.item_names, *schema.names("vector")}
        self.layout = RowReader(schema, Header(tuple(self.names)), labelled, has_totals=False)

    def read(self, records: Sequence[Record], unit: str, defaults: Record = _NOTHING) -> tuple[Rows, Cells]:
        """`unit` names a record in errors, such as "row {}". A field that one lacks comes from `defaults`."""
        cells = self._cells(records, unit, defaults)
        rows, faults = self.layout.convert(cells)
        if faults:
            raise DataError(f"{unit.format(min(faults).at + 1)}: {min(faults).reason}")
        return rows, cells

    def _cells(self, records: Sequence[Record], unit: str, defaults: Record) -> Cells:
        width = len(self.names)
        if isinstance(records, JsonObjects):
            return self._split(records, unit, defaults)
        if records and _DICT.issuperset(map(type, records)):
            with suppress(KeyError):
                picked = map(self._pick, records)
                values = list(chain.from_iterable(picked) if width > 1 else picked)
                if type(values[0]) is str:
                    with suppress(TypeError):  # unless all are text already
                        return Cells.of(values, width)
                if _PLAIN.issuperset(map(type, values)):
                    return Cells.of([f"{value!s}" for value in values], width)
        return self._one_by_one(records, range(len(records)), unit, defaults)

    def _split(self, records: JsonObjects, unit: str, defaults: Record) -> Cells:
        keys, cells, is_whole = records.table
        header = Header(keys)
        try:
            places = [header.position(name, self._taken) for name in self.names]
        except DataError:
            return self._one_by_one(records, range(len(records)), unit, defaults)
        cells = Cells(cells.text, cells.start.take(places, axis=1), cells.end.take(places, axis=1))
        if len(rest := np.flatnonzero(~is_whole)):
            return cells.with_rows(rest, self._one_by_one(records, rest.tolist(), unit, defaults))
        return cells

    def _one_by_one(
        self, records: Sequence[Record], chosen: Iterable[int], unit: str, defaults: Record
    ) -> Cells:
        texts: list[str] = []
        for at in chosen:
            try:
                texts += self._texts(records[at], defaults)
            except DataError as error:
                raise DataError(f"{unit.format(at + 1)}: {error}") from None
        return Cells.of(texts, len(self.names))

    def _texts(self, record: Record, defaults: Record) -> list[str]:
        try:
            is_dict = type(record) is dict
            values = [record[name] for name in self.names] if is_dict else self._search(record, defaults)
        except KeyError:
            values = self._search(record, defaults)
        texts = list(map(spell, values))
        for name, text in zip(self.names, texts, strict=True):
            if text.startswith((LIST, MAPPING)) and name not in self._compound:
                raise DataError(f"field {name!r} takes a single value, not a list or a mapping")
        return texts

    def _search(self, record: Record, defaults: Record) -> list[Any]:
        header, values = Header(column_names(list(checked_record(record)))), list(record.values())
        others, other_values = Header(column_names(list(defaults))), list(defaults.values())

        def value(name: str) -> Any:
            if header.find(name, self._taken) is None and (at := others.find(name, self._taken)) is not None:
                return other_values[at]
            return values[header.position(name, self._taken, "field")]

        return list(map(value, self.names))


def checked_record(record: Any) -> Record:
    if not isinstance(record, Mapping):
        raise DataError(f"expected a mapping of fields to values, not {type(record).__name__}")
    return record


# By identity, because hashing a schema costs more than reading a record. A reader keeps its schema alive.
_readers: dict[tuple[int, bool], RecordReader] = {}


def from_records(records: Sequence[Record], schema: Schema, *, labelled: bool) -> Rows:
    """Records as rows. None is a missing value, and an absent field is an error."""
    if (reader := _readers.get((id(schema), labelled))) is None:
        if len(_readers) >= MOST_READERS:
            _readers.clear()
        reader = _readers[id(schema), labelled] = RecordReader(schema, labelled, schema.all_names)
    return reader.read(records, "row {}")[0]


@dataclass
class DictRecords(InputPart):
    """A list of dicts. As in JSON Lines, a key that only some of them lack is a missing value."""

    records: Sequence[Record]
    first: int = 1
    keys: tuple[Any, ...] = ()
    name = "the records"

    def __post_init__(self) -> None:
        for number, record in enumerate(self.records, self.first):
            if not isinstance(record, Mapping):
                with blaming(f"row {number}"):
                    checked_record(record)
        self.keys = self.keys or tuple(dict.fromkeys(chain.from_iterable(self.records)))

    def header(self, schema: Schema | None = None) -> Header:
        if not self.keys:
            raise DataError("they have no fields")
        return Header(column_names(self.keys))

    def pieces(self, header: Header, peek: bool = False) -> Iterator[Piece]:
        step = block_rows(len(self.keys))
        for start in range(0, len(self.records), step):
            yield Piece(partial(self._block, self.records[start : start + step]), self.first + start)

    def cut(self, count: int) -> list[InputPart]:
        return [
            DictRecords(self.records[run], self.first + run.start, self.keys)
            for run in runs(len(self.records), count)
        ]

    def _block(self, records: Sequence[Record]) -> ParsedBlock:
        texts = [spell(record.get(key)) for record in records for key in self.keys]
        return ParsedBlock(Cells.of(texts, len(self.keys)), np.arange(len(records)))
