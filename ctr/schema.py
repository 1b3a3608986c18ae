"""What a log's columns are: as the user declares them, and as a model remembers them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

Kind = Literal["category", "number", "integer", "time", "list", "text", "vector", "sparse", "ignore"]
Spelling = Literal[
    "plain", "amount", "duration", "time of day", "version", "interval", "date", "pairs", "json", "indices"
]
Clock = Literal["auto", "calendar", "yymmddhh", "epoch", "elapsed"]

VECTOR_SUMMARY = ("length", "mean", "least", "most", "last")
MATCH_PARTS = ("times", "place from the start", "place from the end")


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
    text: tuple[str, ...] = ()
    vectors: tuple[str, ...] = ()
    positive: str | None = None
    """The label's positive class. Every other value is negative."""
    impressions: str | None = None
    """The label counts clicks out of this many impressions."""
    position: str | None = None
    """The slot in which the ad was shown, which only the log knows."""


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
    spelling: Spelling = "plain"
    """How the cells are written, beyond plain numbers and names."""
    units: tuple[str, ...] = ()
    """Those that an `amount` may have, such as $."""
    decimal: Literal[".", ","] = "."
    """The mark of an `amount` that leaves it open, such as $1,234."""
    markers: tuple[str, ...] = ()
    """Text that stands for no value in a `number` column, such as ?."""
    size: int = 0
    """The length of a `vector`; 0 if that varies, and each is read as its `VECTOR_SUMMARY`."""
    has_words: bool = False
    """Whether a `category` is also read as `text`."""
    id_fields: tuple[str, ...] = ()
    """The fields of a `sparse` column's objects whose numbers are ids."""

    @property
    def has_items(self) -> bool:
        return self.kind in ("list", "text", "sparse") or self.has_words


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
    positive: str | None = None
    negatives: tuple[str, ...] = ()
    """With `positive`: the other labels that training began with."""
    impressions: str | None = None
    position: str | None = None
    """An ignored column that holds the ad's slot. Learning reads it, and scoring does not."""
    gaps: tuple[tuple[str, str], ...] = ()
    """Pairs of times. The seconds from the second to the first are a number."""
    matches: tuple[tuple[str, str], ...] = ()
    """An id column and a list of the same ids. Where the id occurs in the list gives `MATCH_PARTS`."""
    reads_raw_durations: bool = False
    """Whether a frame's durations, periods and intervals are read as Arrow stores them, not as text."""
    drops_missing_words: bool = False
    """Whether a Vowpal Wabbit feature such as `c:NA` is dropped, not read as a name."""

    def names(self, *kinds: Kind) -> tuple[str, ...]:
        """The columns of these kinds, in order."""
        return tuple(column.name for column in self.columns if column.kind in kinds)

    @cached_property
    def feature_names(self) -> tuple[str, ...]:
        """The columns that scoring needs."""
        return tuple(column.name for column in self.columns if column.kind != "ignore")

    @cached_property
    def outcome_names(self) -> tuple[str, ...]:
        """The further columns that learning needs."""
        return (self.label, *filter(None, [self.weight, self.impressions, self.position]))

    @cached_property
    def all_names(self) -> tuple[str, ...]:
        """Every column of the training data."""
        return tuple(dict.fromkeys((*(column.name for column in self.columns), *self.outcome_names)))

    @cached_property
    def key_names(self) -> tuple[str, ...]:
        """The columns of `Rows.keys`. A time gives its UTC hour and weekday, as keys from 1."""
        parts = (f"{name}:{part}" for name in self.names("time") for part in ("hour", "weekday"))
        return (*self.names("category", "integer"), *parts)

    @cached_property
    def number_names(self) -> tuple[str, ...]:
        """The columns of `Rows.numbers`. A time gives its whole UTC hour."""
        hours = (f"{name}:hour" for name in self.names("time"))
        return (*self.names("number", "integer"), *hours, *self._derived_numbers)

    @cached_property
    def item_names(self) -> tuple[str, ...]:
        """The columns that `Items.column` counts through."""
        return tuple(column.name for column in self.columns if column.has_items)

    def sources(self, name: str) -> tuple[str, ...]:
        """The input columns behind one of `key_names`, `number_names` or `item_names`."""
        return self._sources.get(name, (name,))

    @cached_property
    def _derived_numbers(self) -> dict[str, tuple[str, ...]]:
        derived: dict[str, tuple[str, ...]] = {}
        for column in self.columns:
            if column.kind == "vector":
                parts = range(column.size) if column.size else VECTOR_SUMMARY
                derived |= {f"{column.name}[{part}]": (column.name,) for part in parts}
        derived |= {f"{later} - {earlier}": (later, earlier) for later, earlier in self.gaps}
        for item, items in self.matches:
            derived |= {f"{item} in {items}:{part}": (item, items) for part in MATCH_PARTS}
        return derived

    @cached_property
    def _sources(self) -> dict[str, tuple[str, ...]]:
        times = {f"{name}:{part}": (name,) for name in self.names("time") for part in ("hour", "weekday")}
        return self._derived_numbers | times
