"""What every kind of input provides: a header, and blocks of rows that can be parsed on any thread."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from ctr.dataset.rows import Array
from ctr.errors import DataError, suggest
from ctr.readers import limits
from ctr.readers.values.cells import CellTable
from ctr.schema import Schema

POSITIONAL = "column_{}"


class BadRow(NamedTuple):
    at: int
    reason: str
    kind: Literal["bad", "label", "totals"] = "bad"
    """Leaving out rows for their `label` biases a model. A row of `totals` is no data."""


@dataclass(frozen=True)
class Header:
    """The names of an input's columns."""

    names: tuple[str, ...]
    positional: bool = False
    """The input has no header, so the names are made up."""
    open: bool = False
    """Rows may have further columns, as JSON objects do."""
    sparse: bool = False
    """The rows are sparse features, and these columns only stand beside them."""

    features_only: bool = False
    """There is no label or id, so a row of empty cells is a row to score rather than a blank line."""
    constants: tuple[str, ...] = ()
    """The values of the first columns, which come from the names of the file's folders."""

    def __post_init__(self) -> None:
        check_width(len(self.names))

    def find(self, name: str, taken: Container[str] = ()) -> int | None:
        """A column's position: by its name, or else in another letter case unless that is `taken`."""
        name = name.strip()
        if not self._places:
            for position, own in enumerate(self.names):
                self._places.setdefault(own.casefold(), []).append(position)
        alike = self._places.get(name.casefold(), [])
        found = [at for at in alike if self.names[at] == name]
        found = found or [at for at in alike if self.names[at] not in taken]
        if len(found) > 1:
            raise DataError(f"columns {found[0] + 1} and {found[1] + 1} are both named {name!r}: rename one")
        return found[0] if found else None

    def position(self, name: str, taken: Container[str] = (), role: str = "column") -> int:
        if (position := self.find(name, taken)) is not None:
            return position
        if self.positional:
            raise DataError(
                f"there is no {role} {name!r}: the table has no header, so its columns are "
                f"{self.names[0]} to {self.names[-1]}. Name them with `reading.names`"
            )
        if not self.names:
            raise DataError(f"there is no {role} {name!r}")
        others = [own for own in self.names if own not in taken] or self.names
        advice = " (see `columns.label`)" * (role == "label column")
        raise DataError(f"there is no {role} {name!r}; {suggest(name, others)}{advice}")

    def including(self, names: Sequence[str]) -> "Header":
        """With those of these columns that it lacks added at its end."""
        wanted = dict.fromkeys(names)
        absent = [name for name in wanted if self.find(name, wanted) is None]
        return replace(self, names=(*self.names, *absent))

    _places: dict[str, list[int]] = field(default_factory=dict, init=False, repr=False, compare=False)


@dataclass
class ParsedBlock:
    """Parsed rows. Positions are bytes into `text` if there is any, and rows otherwise."""

    table: CellTable
    origin: Array
    faults: list[BadRow] = field(default_factory=list)
    text: Array | None = None
    unknown: dict[str, None] = field(default_factory=dict)
    """The columns that some row had and an open header lacks, in order."""
    nbytes: int = 0
    """The memory that a table without `text` holds on to."""


class Piece(NamedTuple):
    parse: Callable[[], ParsedBlock]
    first: int
    """The number of its first line or row."""
    size: int = 0
    """Its share of the input's size."""


class InputPart:
    """One file or in-memory table, or a stretch of one."""

    name: str
    size: int | None = None
    unit = "row"

    def header(self, schema: Schema | None = None) -> Header:
        raise NotImplementedError

    def pieces(self, header: Header, peek: bool = False) -> Iterator[Piece]:
        """The rows in order, laid out by `header`. A peek starts at the top and uses up nothing."""
        raise NotImplementedError

    def cut(self, count: int) -> list["InputPart"]:
        """At most `count` consecutive stretches."""
        return [self]


def check_width(columns: int) -> None:
    if columns > limits.COLUMNS:
        raise DataError(f"there are {columns:,} columns, and the limit is {limits.COLUMNS:,}")


def block_rows(cells: float) -> int:
    """How many rows of an in-memory or columnar table go into a block, given the cells and items of one."""
    return int(min(max(2_000_000 // max(cells, 1), 4), 32_768))


def runs(rows: int, count: int) -> list[slice]:
    """At most `count` consecutive runs of nearly equal length, and at least one."""
    count = max(min(count, rows), 1)
    return [slice(rows * run // count, rows * (run + 1) // count) for run in range(count)]


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Put an input's name before the message of any error about it."""
    try:
        yield
    except DataError as error:
        raise type(error)(f"{name}: {error}") from error.__cause__


def column_names(names: Sequence[object]) -> tuple[str, ...]:
    """Trimmed names, with pandas' name for a column that has none."""
    return tuple(str(name).strip() or f"Unnamed: {position}" for position, name in enumerate(names))


def shown(text: str) -> str:
    """A value as a message quotes it."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
