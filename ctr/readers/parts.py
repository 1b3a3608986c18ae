"""The interface of every kind of input: a header, and blocks of rows that can be parsed on any thread."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from ctr.dataset.rows import Array
from ctr.errors import DataError, suggest
from ctr.readers import limits
from ctr.readers.values.cells import CellTable
from ctr.schema import Schema


class BadRow(NamedTuple):
    """A row that cannot be used, and the reason."""

    position: int
    """The row's index in its table; or, in a `ParsedBlock` of text, the byte at which it starts."""
    reason: str
    kind: Literal["bad", "label", "totals"] = "bad"
    """Rows with a bad `label` are counted apart, because leaving them out biases a model. A row of
    `totals` is not data, so leaving it out is no error."""


class InnerField(NamedTuple):
    """Where an input stores a field that is inside an object."""

    outer: int
    """The position of the column of objects."""
    path: str
    flat: int | None = None
    """The position of a column that has the field's whole name. Its filled cells come first."""


@dataclass(frozen=True)
class Header:
    """The names of an input's columns."""

    names: tuple[str, ...]
    positional: bool = False
    """Whether the input has no header, so that the names are made up."""
    open: bool = False
    """Whether later rows may have further columns, as JSON objects may."""
    sparse: bool = False
    """Whether the rows are sparse features. `names` then has only the label, the weight and the like."""
    features_only: bool = False
    """Whether there is no label or id, so that a row of empty cells is a row to score, not a blank line."""
    constants: tuple[str, ...] = ()
    """The values of the first columns, which come from the names of the file's folders."""
    fields: tuple[InnerField, ...] = ()
    """Where to find the first columns, if they are inside objects. See `with_fields`."""
    _stored: "Header | None" = field(default=None, repr=False)
    _positions: dict[str, list[int]] = field(default_factory=dict, init=False, repr=False, compare=False)
    """The positions of each name in lower case, filled in by the first `find`."""

    def __post_init__(self) -> None:
        check_width(len(self.names))

    def find(self, name: str, taken: Container[str] = ()) -> int | None:
        """Return the position of a column, or None if there is none of this name.

        If no name matches exactly, one in another letter case is accepted, unless it is in `taken`: the
        names that mean other columns. Raises `DataError` if two columns match.
        """
        name = name.strip()
        if not self._positions:
            for position, column in enumerate(self.names):
                self._positions.setdefault(column.casefold(), []).append(position)
        in_any_case = self._positions.get(name.casefold(), [])
        matches = [position for position in in_any_case if self.names[position] == name]
        if not matches:
            matches = [position for position in in_any_case if self.names[position] not in taken]
        if len(matches) > 1:
            raise DataError(
                f"columns {matches[0] + 1} and {matches[1] + 1} are both named {name!r}: rename one"
            )
        return matches[0] if matches else None

    def position(self, name: str, taken: Container[str] = (), role: str = "column") -> int:
        """Like `find`, but raise `DataError` if there is no such column. The message calls it a `role`."""
        position = self.find(name, taken)
        if position is not None:
            return position
        if self.positional:
            raise DataError(
                f"there is no {role} {name!r}: the table has no header, so its columns are "
                f"{self.names[0]} to {self.names[-1]}. Name them with `reading.names`"
            )
        if not self.names:
            raise DataError(f"there is no {role} {name!r}")
        others = [column for column in self.names if column not in taken] or self.names
        advice = " (see `columns.label`)" if role == "label column" else ""
        raise DataError(f"there is no {role} {name!r}; {suggest(name, others)}{advice}")

    def listed(self) -> str:
        """Quote the first names, for a message."""
        return ", ".join(map(quoted, self.names[:50]))

    def including(self, names: Sequence[str]) -> "Header":
        """Return this header with any of `names` that it lacks added at the end."""
        wanted = dict.fromkeys(names)
        absent = [name for name in wanted if self.find(name, wanted) is None]
        return replace(self, names=(*self.names, *absent))

    def with_fields(self, fields: dict[str, InnerField]) -> "Header":
        """Return a header that starts with these fields, by name, and goes on with this one's columns."""
        if not fields:
            return self
        flat = {inner.flat for inner in fields.values()}
        names = ("" if position in flat else name for position, name in enumerate(self.names))
        return replace(self, names=(*fields, *names), fields=tuple(fields.values()), _stored=self)

    @property
    def stored(self) -> "Header":
        """The header without its `fields`: the columns that the input itself gives."""
        return self._stored or self


@dataclass
class ParsedBlock:
    """Consecutive rows that have been split into cells."""

    table: CellTable
    origin: Array
    """The position of each row of `table`: its first byte in `text`, or without `text` its index."""
    bad_rows: list[BadRow] = field(default_factory=list)
    """The bad rows, with positions of the same kind as `origin`."""
    text: Array | None = None
    unknown_columns: dict[str, None] = field(default_factory=dict)
    """An ordered set of the columns that some row has and an open header lacks."""
    table_bytes: int = 0
    """The memory that a table without `text` holds on to."""

    @property
    def nbytes(self) -> int:
        """Roughly the memory that keeping this block costs."""
        return self.table_bytes if self.text is None else len(self.text)


class Piece(NamedTuple):
    """A block of rows that has been read but not parsed yet."""

    parse: Callable[[], ParsedBlock]
    first: int
    """The number of the block's first line or row, counted from 1."""
    size: int = 0
    """How much of the input's `size` the block accounts for, to show progress."""


class InputPart:
    """One file or in-memory table, or a range of its rows."""

    name: str
    """What messages call this input."""
    size: int | None = None
    """The stored bytes, or None if this is a pipe or not a file."""
    unit = "row"
    """What messages count in: rows or lines."""
    is_read_once = False
    """Whether this is a pipe that has not ended within what was peeked."""

    def header(self, schema: Schema | None = None) -> Header:
        """Return the input's columns. A model's `schema` helps to tell a header from data."""
        raise NotImplementedError

    def pieces(self, header: Header, peek: bool = False) -> Iterator[Piece]:
        """Yield the rows in order, with the columns of `header`. Call `header` first.

        A `peek` starts at the top of the file, even if this part is a later range, and does not use up a
        pipe.
        """
        raise NotImplementedError

    def cut(self, count: int) -> list["InputPart"]:
        """Split this input into at most `count` consecutive ranges of rows."""
        return [self]


def check_width(columns: int) -> None:
    """Raise `DataError` if a table has too many columns."""
    if columns > limits.COLUMNS:
        raise DataError(f"there are {columns:,} columns, and the limit is {limits.COLUMNS:,}")


def block_rows(cells_per_row: float) -> int:
    """Return how many rows of an in-memory or columnar table go into a block. List items count as cells."""
    return int(min(max(2_000_000 // max(cells_per_row, 1), 4), 32_768))


def even_slices(rows: int, count: int) -> list[slice]:
    """Split `rows` into at most `count` slices of nearly equal length, and at least one."""
    count = max(min(count, rows), 1)
    return [slice(rows * index // count, rows * (index + 1) // count) for index in range(count)]


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Put an input's name before the message of any `DataError` raised inside the block."""
    try:
        yield
    except DataError as error:
        raise type(error)(f"{name}: {error}") from error.__cause__


def column_names(names: Sequence[object]) -> tuple[str, ...]:
    """Return names as trimmed text. A column with no name gets the one that pandas would give it."""
    return tuple(str(name).strip() or f"Unnamed: {position}" for position, name in enumerate(names))


def quoted(text: str) -> str:
    """Quote a value for a message, shortening it if it is long."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
