"""Turns fields inside objects into columns, which stand to the left of those that an input stores."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Array
from ctr.errors import DataError
from ctr.readers.io.partitions import SideBySide
from ctr.readers.parts import BadRow, Header, InnerField, InputPart, ParsedBlock, Piece
from ctr.readers.rows.column_reader import ColumnReader
from ctr.readers.values.cells import TEXT, Cells, CellTable
from ctr.readers.values.lists import MAPPING
from ctr.readers.values.objects import ObjectCell, outer_names
from ctr.schema import Schema

_EXAMINED_ROWS = 100  # of each table, to tell which columns hold objects


class ObjectColumn(NamedTuple):
    """A column that has been parsed as objects."""

    cells: list[ObjectCell]
    wrong: Array
    """Marks the rows that hold something else. Their `cells` are empty."""

    @staticmethod
    def read(table: CellTable, position: int) -> "ObjectColumn":
        column = table.column(position)
        empty = ObjectCell("")
        cells = [empty] * len(column)
        wrong = np.zeros(len(column), bool)
        filled = np.flatnonzero(column.keys()[:, 0] != MISSING_KEY)
        for row, text in zip(filled.tolist(), column.take(filled).texts(), strict=True):
            try:
                cells[row] = ObjectCell(text)
            except DataError:
                wrong[row] = True
        return ObjectColumn(cells, wrong)

    @property
    def paths(self) -> list[str]:
        """The paths at which any row has a value, in the order of first appearance."""
        return list({path: None for cell in self.cells for path in cell.values})


def few_rows(table: CellTable) -> CellTable:
    """Return a few rows that are spread over a table."""
    return table.take(np.arange(0, len(table), len(table) // _EXAMINED_ROWS + 1))


def object_positions(table: CellTable, width: int) -> list[int]:
    """Return the columns in which any of a few spread rows starts as an object does."""
    if not (len(table) and width):
        return []
    few = few_rows(table)
    has_text = (few.numbers(np.arange(width)).form == TEXT).any(axis=0)
    return [
        position
        for position in np.flatnonzero(has_text).tolist()
        if any(text.startswith(("{", MAPPING)) for text in few.column(position).texts())
    ]


def names_with_fields(header: Header, table: CellTable) -> tuple[str, ...]:
    """Return the names of a table's columns, and then those of all the fields inside its objects."""
    fields = (
        f"{header.names[position]}.{path}"
        for position in object_positions(table, len(header.names))
        for path in ObjectColumn.read(table, position).paths
    )
    return (*header.names, *fields)


def find_field(header: Header, name: str) -> InnerField | None:
    """Return where a field of this name would be, or None if no column could hold it."""
    for outer in outer_names(name):
        position = header.find(outer)
        if position is not None:
            return InnerField(position, name[len(outer) + 1 :])
    return None


def with_fields(
    header: Header, names: Iterable[str], schemas: Sequence[Schema], top: Callable[[], CellTable | None]
) -> Header:
    """Add to a header the fields that are among these `names` or the columns of these `schemas`.

    `top` returns the input's first rows. A field must have a value in those, unless it is a feature or the
    group of a schema: the objects of a file may all leave such a field out, as each may.
    """
    may_be_absent: dict[str, bool] = {}
    for schema in schemas:
        for name in schema.field_names:
            may_be_absent[name] = may_be_absent.get(name) or name in (*schema.input_names, schema.group)
    columns = {name for schema in schemas for name in schema.all_names}
    may_be_absent |= {name: False for name in names if name not in columns}
    top = cache(top)

    @cache
    def top_objects(position: int) -> ObjectColumn:
        return ObjectColumn.read(top() or Cells.of([""] * len(header.names), len(header.names)), position)

    fields = {}
    for name, is_optional in may_be_absent.items():
        field = find_field(header, name)
        if field and header.find(name) is None:
            cells, wrong = top_objects(field.outer)
            holds_objects = not wrong.any() or any(cell.values for cell in cells)
            if holds_objects and (is_optional or any(cell.field(field.path) for cell in cells)):
                fields[name] = field
    return header.with_fields(fields)


def including_fields(header: Header, schema: Schema, keep: Sequence[str]) -> Header:
    """Return a stream's header with all the columns that it lacks, which later records may have.

    A later record may have `request.ad` as a key of its own or inside an object, so both are looked for.
    """
    wanted = [*schema.all_names, *keep]
    possible = [*schema.field_names, *(name for name in keep if name not in schema.all_names)]
    absent = [name for name in possible if header.find(name) is None]
    stored = header.including([*wanted, *(name.partition(".")[0] for name in absent)])
    outer = replace(stored, names=tuple("" if name in absent else name for name in stored.names))
    fields = {name: field for name in absent if (field := find_field(outer, name))}
    return stored.with_fields(
        {name: field._replace(flat=stored.find(name)) for name, field in fields.items()}
    )


def beside_fields(
    table: CellTable, fields: Sequence[InnerField], objects: dict[int, ObjectColumn]
) -> CellTable:
    """Put these fields to the left of a table, given its parsed columns of objects by position."""
    columns = []
    for field in fields:
        texts = [cell.field(field.path) for cell in objects[field.outer].cells]
        if field.flat is not None:
            texts = [own or text for own, text in zip(table.column(field.flat).texts(), texts, strict=True)]
        columns.append(texts)
    cells = Cells.of(list(chain.from_iterable(zip(*columns, strict=True))), len(fields))
    return SideBySide(cells, table)


def block_with_fields(block: ParsedBlock, header: Header) -> ParsedBlock:
    """Give all the columns of `header` to a block that was parsed with `header.stored`."""
    if not header.fields:
        return block
    reading = ColumnReader(block.table, header.stored)
    objects = {
        outer: ObjectColumn.read(block.table, outer) for outer in {each.outer for each in header.fields}
    }
    unknown_columns = dict(block.unknown_columns)
    for position, column in objects.items():
        reading.refuse(column.wrong, position, "{} is not a mapping of fields to values")
        read = {field.path for field in header.fields if field.outer == position}
        unread = (f"{header.stored.names[position]}.{path}" for path in _unread(column.paths, read))
        unknown_columns |= dict.fromkeys(unread)
    bad_rows = [BadRow(int(block.origin[row.position]), row.reason) for row in reading.faults]
    return replace(
        block,
        table=beside_fields(block.table, header.fields, objects),
        bad_rows=[*block.bad_rows, *bad_rows],
        unknown_columns=unknown_columns,
    )


def _unread(paths: list[str], read: set[str]) -> Iterator[str]:
    """Yield for each path that no `read` field covers the outermost field that holds none of those."""
    entered = {outer for path in read for outer in outer_names(path)}
    for path in paths:
        outermost = [path, *(outer for outer in outer_names(path) if outer not in entered)][-1]
        if outermost not in read:
            yield outermost


def pieces_with_fields(part: InputPart, header: Header, peek: bool = False) -> Iterator[Piece]:
    """Like `part.pieces`, for a header that may have fields."""
    for piece in part.pieces(header.stored, peek):
        yield piece._replace(parse=partial(_parse_with_fields, piece.parse, header))


def _parse_with_fields(parse: Callable[[], ParsedBlock], header: Header) -> ParsedBlock:
    return block_with_fields(parse(), header)
