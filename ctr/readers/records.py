"""Python dicts as rows, with no frame in between."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from ctr.dataset.rows import Rows
from ctr.errors import DataError
from ctr.readers.block import Block, Header, Part, Piece, block_rows, column_names, runs
from ctr.readers.cells import Cells
from ctr.readers.layout import Layout
from ctr.readers.lists import LIST, MAPPING
from ctr.readers.values import spell
from ctr.schema import Schema

Record = Mapping[Any, Any]
# `str` spells these as a file would; "None" is one of the spellings of a missing value.
_PLAIN = frozenset({str, int, float, bool, type(None), np.int64, np.float64, np.float32, np.str_})
_MOST_PLANS = 16


class _Plan:
    """What reading one schema's records takes, worked out once."""

    def __init__(self, schema: Schema, labelled: bool) -> None:
        self.schema = schema
        self.names = [*schema.feature_names, *(schema.outcome_names if labelled else ())]
        self.compound = {*schema.item_names, *schema.names("vector")}
        self.layout = Layout(schema, Header(tuple(self.names)), labelled, has_totals=False)

    def texts(self, record: Record) -> list[str]:
        try:
            values = (
                list(map(record.__getitem__, self.names)) if type(record) is dict else self._search(record)
            )
        except KeyError:
            values = self._search(record)
        if _PLAIN.issuperset(map(type, values)):
            return [f"{value!s}" for value in values]
        texts = list(map(spell, values))
        for name, text in zip(self.names, texts, strict=True):
            if text.startswith((LIST, MAPPING)) and name not in self.compound:
                raise DataError(f"field {name!r} takes a single value, not a list or a mapping")
        return texts

    def _search(self, record: Record) -> list[Any]:
        if not isinstance(record, Mapping):
            raise DataError(f"expected a mapping of fields to values, not {type(record).__name__}")
        header, values = Header(column_names(list(record))), list(record.values())
        taken = frozenset(self.schema.all_names)
        return [values[header.position(name, taken, "field")] for name in self.names]


# By identity, because hashing a schema costs more than reading a record. A plan keeps its schema alive.
_plans: dict[tuple[int, bool], _Plan] = {}


def from_records(records: Sequence[Record], schema: Schema, *, labelled: bool) -> Rows:
    """Records as rows. None is a missing value, and an absent field is an error."""
    if (plan := _plans.get((id(schema), labelled))) is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[id(schema), labelled] = _Plan(schema, labelled)
    texts: list[str] = []
    try:
        for record in records:
            texts += plan.texts(record)
    except DataError as error:
        raise DataError(f"row {len(texts) // len(plan.names) + 1}: {error}") from None
    rows, faults = plan.layout.convert(Cells.of(texts, len(plan.names)))
    if faults:
        raise DataError(f"row {min(faults).at + 1}: {min(faults).reason}")
    return rows


@dataclass
class Records(Part):
    """A list of dicts. As in JSON Lines, a key that only some of them lack is a missing value."""

    records: Sequence[Record]
    first: int = 1
    keys: tuple[Any, ...] = ()
    name = "the records"

    def __post_init__(self) -> None:
        for number, record in enumerate(self.records, self.first):
            if not isinstance(record, Mapping):
                raise DataError(
                    f"row {number}: expected a mapping of fields to values, not {type(record).__name__}"
                )
        self.keys = self.keys or tuple(dict.fromkeys(chain.from_iterable(self.records)))

    def header(self, schema: Schema | None = None) -> Header:
        if not self.keys:
            raise DataError("they have no fields")
        return Header(column_names(self.keys))

    def pieces(self, header: Header, peek: bool = False) -> Iterator[Piece]:
        step = block_rows(len(self.keys))
        for start in range(0, len(self.records), step):
            yield Piece(partial(self._block, self.records[start : start + step]), self.first + start)

    def cut(self, count: int) -> list[Part]:
        return [
            Records(self.records[run], self.first + run.start, self.keys)
            for run in runs(len(self.records), count)
        ]

    def _block(self, records: Sequence[Record]) -> Block:
        texts = [spell(record.get(key)) for record in records for key in self.keys]
        return Block(Cells.of(texts, len(self.keys)), np.arange(len(records)))
