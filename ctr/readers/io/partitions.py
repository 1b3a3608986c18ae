"""Hive-style partitions: columns that are written in folder names, as in `country=de/part-0.parquet`."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePath
from urllib.parse import unquote

import numpy as np

from ctr.dataset.rows import Array
from ctr.readers.io.files import File
from ctr.readers.parts import Header, InputPart, ParsedBlock, Piece
from ctr.readers.values.cells import Cells, CellTable, ParsedNumbers
from ctr.schema import Schema

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def folder_values(path: str) -> dict[str, str]:
    """Return the key and value of each `key=value` folder in a file's path."""
    pairs = (folder.partition("=") for folder in PurePath(path).parts[:-1])
    return {
        unquote(key).strip(): "" if value == _HIVE_NULL else unquote(value)
        for key, equals, value in pairs
        if key and equals
    }


def varying_keys(files: list[File]) -> frozenset[str]:
    """Return the folder keys whose values differ among these files.

    The other keys, such as that of a folder `run=3` above all the files, carry no information.
    """
    values_by_file = [folder_values(file.path) for file in files]
    keys = {key for values in values_by_file for key in values}
    return frozenset(key for key in keys if len({values.get(key) for values in values_by_file}) > 1)


def with_folder_columns(
    header: Header, path: str, schema: Schema | None, keys: Container[str] = ()
) -> Header:
    """Put the folder keys of `path` at the start of a file's header, with their values as its `constants`.

    A key is added only if it is in `keys` or in `schema`, and the file has no column of that name.
    """
    wanted = {name.casefold() for name in schema.all_names} if schema else set()
    added = {
        key: value
        for key, value in folder_values(path).items()
        if (key in keys or key.casefold() in wanted) and not header.sparse and header.find(key) is None
    }
    if not added:
        return header
    return replace(header, names=(*added, *header.names), constants=tuple(added.values()))


def without_folder_columns(header: Header) -> Header:
    """Return a header with only the columns that the file itself holds."""
    if not header.constants:
        return header
    return replace(header, names=header.names[len(header.constants) :], constants=())


def with_constants(table: CellTable, header: Header) -> CellTable:
    """Put the folder columns of `header` to the left of a table that was read from the file."""
    if not header.constants:
        return table
    one_row = Cells.of(list(header.constants), len(header.constants))
    return SideBySide(one_row.take(np.zeros(len(table), int)), table)


@dataclass
class PartitionedFile(InputPart):
    """A file together with the columns in its folder names."""

    part: InputPart
    file: File
    keys: frozenset[str]
    """The folder keys that become columns even if no schema asks for them."""

    def __post_init__(self) -> None:
        self.name = self.part.name
        self.size = self.part.size
        self.unit = self.part.unit

    @property
    def is_read_once(self) -> bool:  # type: ignore[override]
        return self.part.is_read_once

    def header(self, schema: Schema | None = None) -> Header:
        return with_folder_columns(self.part.header(schema), self.file.path, schema, self.keys)

    def pieces(self, header: Header, peek: bool = False) -> Iterator[Piece]:
        for piece in self.part.pieces(without_folder_columns(header), peek):
            yield piece._replace(parse=partial(_parse_with_constants, piece.parse, header))

    def cut(self, count: int) -> list[InputPart]:
        return [replace(self, part=row_range) for row_range in self.part.cut(count)]


def _parse_with_constants(parse: Callable[[], ParsedBlock], header: Header) -> ParsedBlock:
    block = parse()
    return replace(block, table=with_constants(block.table, header))


class SideBySide(CellTable):
    """Two tables of the same rows, seen as one: the columns of `left`, then those of `right`."""

    def __init__(self, left: Cells, right: CellTable) -> None:
        self.left, self.right = left, right
        self.left_width = left.start.shape[1]

    def __len__(self) -> int:
        return len(self.left)

    def keys(self, columns: Array) -> Array:
        is_left = columns < self.left_width
        left = self.left.keys(columns[is_left])
        right = self.right.keys(columns[~is_left] - self.left_width)
        return _merge_columns(is_left, left, right)

    def numbers(self, columns: Array) -> ParsedNumbers:
        is_left = columns < self.left_width
        left = self.left.numbers(columns[is_left])
        right = self.right.numbers(columns[~is_left] - self.left_width)
        return ParsedNumbers(
            _merge_columns(is_left, left.single, right.single),
            _merge_columns(is_left, left.double, right.double),
            _merge_columns(is_left, left.form, right.form),
            left.irregular or right.irregular,
        )

    def column(self, position: int) -> Cells:
        if position < self.left_width:
            return self.left.column(position)
        return self.right.column(position - self.left_width)

    def take(self, rows: Array) -> CellTable:
        return SideBySide(self.left.take(rows), self.right.take(rows))

    def number_lists(self, position: int) -> tuple[Array, Array] | None:
        return None if position < self.left_width else self.right.number_lists(position - self.left_width)

    def with_raw_durations(self) -> CellTable:
        return SideBySide(self.left, self.right.with_raw_durations())


def _merge_columns(is_left: Array, left: Array, right: Array) -> Array:
    merged = np.empty((len(left), len(is_left)), left.dtype)
    merged[:, is_left] = left
    merged[:, ~is_left] = right
    return merged
