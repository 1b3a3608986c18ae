"""Columns that stand in the names of folders, as in `country=de/part-0.parquet`."""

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
    """The key and value of each `key=value` folder on the way to a file."""
    pairs = (folder.partition("=") for folder in PurePath(path).parts[:-1])
    return {
        unquote(key).strip(): "" if value == _HIVE_NULL else unquote(value)
        for key, mark, value in pairs
        if key and mark
    }


def varying_keys(files: list[File]) -> frozenset[str]:
    """The keys that tell these files apart. Others, such as a `run=3` above them all, say nothing."""
    values = [folder_values(file.path) for file in files]
    keys = {key for own in values for key in own}
    return frozenset(key for key in keys if len({own.get(key) for own in values}) > 1)


def with_folder_columns(
    header: Header, path: str, schema: Schema | None, keys: Container[str] = ()
) -> Header:
    """A header that begins with those of the path's keys that it lacks, if `schema` or `keys` has them."""
    wanted = {name.casefold() for name in schema.all_names} if schema else set()
    added = {
        key: value
        for key, value in folder_values(path).items()
        if (key in keys or key.casefold() in wanted) and not header.sparse and header.find(key) is None
    }
    return (
        replace(header, names=(*added, *header.names), constants=tuple(added.values())) if added else header
    )


def own_columns(header: Header) -> Header:
    if not header.constants:
        return header
    return replace(header, names=header.names[len(header.constants) :], constants=())


def with_constants(table: CellTable, header: Header) -> CellTable:
    """The table of a file's own columns, laid out as `header` says."""
    if not header.constants:
        return table
    one_row = Cells.of(list(header.constants), len(header.constants))
    return _SideBySide(one_row.take(np.zeros(len(table), int)), table)


@dataclass
class PartitionedFile(InputPart):
    """A file with the columns of its folders. `keys` are given even where no schema asks for them."""

    part: InputPart
    file: File
    keys: frozenset[str]

    def __post_init__(self) -> None:
        self.name, self.size, self.unit = self.part.name, self.part.size, self.part.unit

    def header(self, schema: Schema | None = None) -> Header:
        return with_folder_columns(self.part.header(schema), self.file.path, schema, self.keys)

    def pieces(self, header: Header, peek: bool = False) -> Iterator[Piece]:
        for piece in self.part.pieces(own_columns(header), peek):
            yield piece._replace(parse=partial(_widened, piece.parse, header))

    def cut(self, count: int) -> list[InputPart]:
        return [replace(self, part=stretch) for stretch in self.part.cut(count)]


def _widened(parse: Callable[[], ParsedBlock], header: Header) -> ParsedBlock:
    block = parse()
    return replace(block, table=with_constants(block.table, header))


class _SideBySide(CellTable):
    def __init__(self, left: Cells, right: CellTable) -> None:
        self.left, self.right, self.width = left, right, left.start.shape[1]

    def __len__(self) -> int:
        return len(self.left)

    def keys(self, columns: Array) -> Array:
        is_left = columns < self.width
        return _merged(
            is_left, self.left.keys(columns[is_left]), self.right.keys(columns[~is_left] - self.width)
        )

    def numbers(self, columns: Array) -> ParsedNumbers:
        is_left = columns < self.width
        left, right = self.left.numbers(columns[is_left]), self.right.numbers(columns[~is_left] - self.width)
        single, double, form = (_merged(is_left, *pair) for pair in zip(left[:3], right[:3], strict=True))
        return ParsedNumbers(single, double, form, left.irregular or right.irregular)

    def column(self, position: int) -> Cells:
        return (
            self.left.column(position) if position < self.width else self.right.column(position - self.width)
        )

    def take(self, rows: Array) -> CellTable:
        return _SideBySide(self.left.take(rows), self.right.take(rows))

    def number_lists(self, position: int) -> tuple[Array, Array] | None:
        return None if position < self.width else self.right.number_lists(position - self.width)

    def with_raw_durations(self) -> CellTable:
        return _SideBySide(self.left, self.right.with_raw_durations())


def _merged(is_left: Array, left: Array, right: Array) -> Array:
    both = np.empty((len(left), len(is_left)), left.dtype)
    both[:, is_left], both[:, ~is_left] = left, right
    return both
