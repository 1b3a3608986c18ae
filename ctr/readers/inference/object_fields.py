"""Decides which objects are records, whose fields become columns, and which are bags of sparse features."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import astuple, replace

import numpy as np

from ctr.readers.inference.compound_kinds import MOSTLY
from ctr.readers.inference.sample import CellSample
from ctr.readers.parts import InnerField
from ctr.readers.rows.fields import ObjectColumn, beside_fields, few_rows, find_field, object_positions
from ctr.readers.values.compound import SPARK_FIELDS
from ctr.readers.values.objects import outer_names
from ctr.schema import Roles

# An object with more keys than this, or whose rows have a smaller share of them on average, is a bag.
_MOST_KEYS = 100
_LEAST_FILLED = 0.25

Shapes = Counter[tuple[str, ...]]
"""How many rows have values at each set of paths."""


def with_records_split(sample: CellSample, roles: Roles) -> tuple[CellSample, Roles]:
    """Return the sample with the fields of each record in its place, and the roles for those columns.

    An object that the user names stays whole, and one in which the user names a field is split. If both are
    named and the object is ignored, so are its other fields.
    """
    header = sample.header
    if header.sparse:
        return sample, roles
    named = _named_columns(roles)
    entered = {outer for name in named if header.find(name) is None for outer in outer_names(name)}
    candidates = {field.outer for name in named if (field := find_field(header, name))}
    for table, positions in sample.tables:
        found = object_positions(table, int(positions.max(initial=-1)) + 1)
        candidates.update(np.flatnonzero(np.isin(positions, found)).tolist())

    objects: dict[int, list[ObjectColumn]] = {}
    fields: dict[str, InnerField] = {}
    for position in sorted(candidates):
        name = header.names[position]
        # Bags are costly to parse, and a few rows are enough to tell most of them.
        few = [ObjectColumn.read(few_rows(table), positions[position]) for table, positions in sample.tables]
        if name not in entered and not _field_names(name, few, named, entered):
            continue
        columns = [ObjectColumn.read(table, positions[position]) for table, positions in sample.tables]
        names = _field_names(name, columns, named, entered)
        # The name of a field must not be mistaken for another column, or for a field of another.
        if names and all(header.find(each) is None for each in (*names, *outer_names(name))):
            objects[position] = columns
            fields |= {each: InnerField(position, each[len(name) + 1 :]) for each in names}
    if not fields:
        return sample, roles

    split = {outer for name in fields for outer in outer_names(name)}.difference(fields)
    ignored = split.intersection(roles.ignore)
    inside_ignored = [
        name for name in fields if name not in named and ignored.intersection(outer_names(name))
    ]
    roles = replace(roles, ignore=(*(name for name in roles.ignore if name not in ignored), *inside_ignored))
    return _with_fields_for_objects(sample, fields, objects), roles


def _named_columns(roles: Roles) -> set[str]:
    monotone = tuple(entry.rpartition(":")[0] for entry in roles.monotone)
    options = astuple(replace(roles, positive=None, derived=None, monotone=monotone))
    return {
        name for option in options if option for name in ([option] if isinstance(option, str) else option)
    }


def _field_names(name: str, columns: list[ObjectColumn], named: set[str], entered: set[str]) -> list[str]:
    """Return the columns that a column is split into, if any, given its cells in each table."""
    shapes = Counter(tuple(cell.values) for column in columns for cell in column.cells if cell.values)
    if shapes.total() <= MOSTLY * (shapes.total() + sum(column.wrong.sum() for column in columns)):
        return []
    names = list(_columns_of(name, shapes, named, entered))
    return [] if name in names else names


def _columns_of(name: str, shapes: Shapes, named: set[str], entered: set[str]) -> Iterator[str]:
    """Yield the name of an object, or those of the columns that it is split into."""
    inner: dict[str, Shapes] = defaultdict(Counter)
    for paths, rows in shapes.items():
        rests = defaultdict(list)
        for path in paths:
            key, _, rest = path.partition(".")
            rests[key].append(rest)
        for key, rest_paths in rests.items():
            inner[key][tuple(rest_paths)] += rows
    # The empty key stands for a value of the field itself, rather than one inside it.
    if set(inner) == {""} or (
        name not in entered and (name in named or not _is_record(inner, shapes.total()))
    ):
        yield name
        return
    for key, inner_shapes in inner.items():
        yield from _columns_of(f"{name}.{key}", inner_shapes, named, entered) if key else [name]


def _is_record(inner: dict[str, Shapes], rows: int) -> bool:
    is_spark_vector = {"type", "values"} <= set(inner) <= SPARK_FIELDS
    if is_spark_vector or "" in inner or len(inner) > _MOST_KEYS:
        return False
    # A field that is a value in some rows and an object in others fits no one column.
    for shapes in inner.values():
        paths = {path for shape in shapes for path in shape}
        if "" in paths and len(paths) > 1:
            return False
    return sum(shapes.total() for shapes in inner.values()) >= _LEAST_FILLED * rows * len(inner)


def _with_fields_for_objects(
    sample: CellSample, fields: dict[str, InnerField], objects: dict[int, list[ObjectColumn]]
) -> CellSample:
    wide_names = (*fields, *sample.header.names)
    places = [*(field.outer for field in fields.values()), *range(len(sample.header.names))]
    order = [
        index for index in np.argsort(places, kind="stable").tolist() if index - len(fields) not in objects
    ]
    tables = []
    for index, (table, positions) in enumerate(sample.tables):
        parsed = {position: columns[index] for position, columns in objects.items()}
        wide_positions = np.concatenate((np.arange(len(fields)), len(fields) + positions))
        tables.append((beside_fields(table, list(fields.values()), parsed), wide_positions[order]))
    header = replace(sample.header, names=tuple(wide_names[index] for index in order))
    return CellSample(header, tables, sample.share, sample.places)
