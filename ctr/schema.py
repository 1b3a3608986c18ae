"""What a log's columns are: as the user declares them, and as a model remembers them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

Kind = Literal["category", "number", "integer", "time", "list", "sparse", "ignore"]
Clock = Literal["auto", "calendar", "yymmddhh", "epoch", "elapsed"]


@dataclass(frozen=True)
class Roles:
    """What the user says about columns. Every other column is inferred."""

    label: str | None = None
    weight: str | None = None
    time: str | None = None
    ignore: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    numeric: tuple[str, ...] = ()
    lists: tuple[str, ...] = ()
    group: str | None = None
    """An empty name says that there is none."""


@dataclass(frozen=True)
class ReadOptions:
    """How files are spelt. `None` is worked out from each file."""

    format: Literal["csv", "parquet", "jsonl", "libsvm", "libffm", "vw"] | None = None
    separator: str | None = None
    encoding: str | None = None
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    names: tuple[str, ...] = ()
    """The columns of a table that has no header."""
    skip_bad_rows: bool = False


@dataclass(frozen=True)
class Column:
    """One input column.

    An `integer` column may be ids or a quantity, so it is read as both a category and a number.
    A `sparse` column is a field or namespace of a sparse text format.
    """

    name: str
    kind: Kind
    separator: str = ","
    """What stands between the items of a `list` written as text."""
    clock: Clock = "auto"
    """How to read a `time` written as a bare number that fits several spellings, such as 20101112."""
    date_order: Literal["dmy", "mdy"] | None = None
    """How training wrote a `time` such as 01/02/2024. It settles such dates where an input does not."""


@dataclass(frozen=True)
class Schema:
    """The columns of a model's input, which fix the layout of its `Rows`."""

    columns: tuple[Column, ...]
    label: str
    weight: str | None = None
    time: str | None = None
    """The time column that orders the rows."""
    positions: tuple[str, ...] = ()
    """If the training table had no header, all its columns in order."""
    group: str | None = None
    """The column whose rows training kept together, such as a request's. Only training reads it."""

    def names(self, *kinds: Kind) -> tuple[str, ...]:
        """The columns of these kinds, in order."""
        return tuple(column.name for column in self.columns if column.kind in kinds)

    @cached_property
    def all_names(self) -> tuple[str, ...]:
        """Every column of the training data, with the label and the weight."""
        return (*(column.name for column in self.columns), self.label, *filter(None, [self.weight]))

    @cached_property
    def key_names(self) -> tuple[str, ...]:
        """The columns of `Rows.keys`. A time gives its UTC hour and weekday, as keys from 1."""
        parts = (f"{name}:{part}" for name in self.names("time") for part in ("hour", "weekday"))
        return (*self.names("category", "integer"), *parts)

    @cached_property
    def number_names(self) -> tuple[str, ...]:
        """The columns of `Rows.numbers`. A time gives its whole UTC hour."""
        return (*self.names("number", "integer"), *(f"{name}:hour" for name in self.names("time")))

    @cached_property
    def item_names(self) -> tuple[str, ...]:
        """The columns that `Items.column` counts through."""
        return self.names("list", "sparse")
