"""The description of a log's columns: what the user declares, and what a model remembers."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, get_args

Kind = Literal["category", "number", "integer", "time", "list", "text", "vector", "sparse", "ignore"]
Spelling = Literal[
    "plain", "amount", "duration", "time of day", "version", "interval", "date", "pairs", "json", "indices"
]
# The parts of a URL, an email and an IP address. A subnet is a /24, or a /48 in IPv6; a network, /16 or /32.
Part = Literal["host", "domain", "subnet", "network"]
Clock = Literal["auto", "calendar", "yymmddhh", "epoch", "elapsed"]

# The numbers that replace a vector whose length varies from row to row.
VECTOR_SUMMARY = ("length", "mean", "least", "most", "last")
# The numbers that say how often, and where, a row's id occurs in one of its lists.
MATCH_PARTS = ("times", "place from the start", "place from the end")


@dataclass(frozen=True)
class Roles:
    """What the user declares about the columns. The kinds of all other columns are inferred.

    Attributes:
        label: The column that says whether the row was clicked. Sparse formats do not need it.
        weight: The column of row weights, which must be finite and not negative.
        time: The column that orders the rows. If None, the time of the event is inferred.
        ignore: Columns that are not features.
        categorical: Columns to read as categories.
        numeric: Columns to read as numbers.
        lists: Columns whose cells are lists of ids.
        group: The column, such as a request id, whose rows validation keeps together. If None, it is
            inferred; an empty name says that there is no group.
        text: Columns to read as words.
        vectors: Columns whose cells are lists of numbers, such as embeddings.
        positive: The value of the label that means a click. Every other value is negative.
        impressions: The column that counts each row's impressions. The label then counts clicks. It cannot
            be combined with `weight` or `positive`.
        position: The column that holds the slot in which the ad was shown. It is not a feature, because
            the slot is not known when a row is scored.
        slate: The column, such as a request id, whose rows were shown together. Each row is then compared
            with the others of its slate, so scoring needs whole slates like those of the log.
        derived: The features to compute from a row's times and lists, such as "ts - published_at",
            "signup:date" and "item_id in history". If None, they are inferred.
        converted_at: The column that holds the time at which the label turned positive, and is empty if it
            has not yet. It can take the place of `label`.
        propensity: The column that holds the logging policy's chance of each row. It is never a feature.
        monotone: The numbers that the score must never fall with, as in "bid:+", or never rise with, as in
            "price:-".
    """

    label: str | None = None
    weight: str | None = None
    time: str | None = None
    ignore: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    numeric: tuple[str, ...] = ()
    lists: tuple[str, ...] = ()
    group: str | None = None
    text: tuple[str, ...] = ()
    vectors: tuple[str, ...] = ()
    positive: str | None = None
    impressions: str | None = None
    position: str | None = None
    slate: str | None = None
    derived: tuple[str, ...] | None = None
    converted_at: str | None = None
    propensity: str | None = None
    monotone: tuple[str, ...] = ()


@dataclass(frozen=True)
class ReadOptions:
    """How to parse input files.

    Attributes:
        format: The file format. If None, it is detected from each file's extension and first lines.
        separator: The separator of a delimited file: one ASCII character, `"::"`, or one of the names
            `"tab"`, `"comma"`, `"semicolon"`, `"pipe"` and `"space"`. If None, it is detected for each file.
        encoding: The encoding of text that has no UTF-16 or UTF-32 byte-order mark. None means UTF-8.
        decimal: The decimal mark. If None, it is detected from the numbers at the top of each file.
        date_order: Whether a date such as 01/02/2024 has the day or the month first. If None, the order is
            the one that the first rows prove, or else the one that the model was trained with.
        names: The column names of a delimited file that has no header.
        skip_bad_rows: Whether to leave out and count the rows that cannot be read. Otherwise the first
            such row raises `DataError`.
    """

    format: Literal["csv", "parquet", "jsonl", "libsvm", "libffm", "vw"] | None = None
    separator: str | None = None
    encoding: str | None = None
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    names: tuple[str, ...] = ()
    skip_bad_rows: bool = False


@dataclass(frozen=True)
class Column:
    """One input column, and how to read its cells.

    Attributes:
        name: The column's name in the training data.
        kind: What the column holds. An `integer` column may be ids or a quantity, so it is read as both a
            category and a number. A `sparse` column is a field or namespace of a sparse text format, or a
            column of objects that map features to values.
        separator: The character between the items of a `list` that is written as text.
        clock: How to read a `time` that is written as a bare number, such as 20101112.
        date_order: The order of day and month in the training data. It settles a date such as 01/02/2024
            when the input itself does not.
        spelling: How the cells are written, if they are not plain numbers or names.
        units: The units that an `amount` may have, such as $.
        decimal: The decimal mark to assume for an ambiguous `amount`, such as $1,234.
        markers: The texts that stand for a missing value in a `number` column, such as ?.
        size: The length of a `vector`. It is 0 if the length varies, and each vector is then read as its
            `VECTOR_SUMMARY`.
        has_words: Whether a `category` is also read as `text`.
        id_fields: The fields of a `sparse` column's objects whose numbers are ids rather than values.
        reduced_to: The part of an address that a `category` is read as, because whole ones do not recur.
        parts: The parts of an address that each give a further key, the finest first.
    """

    name: str
    kind: Kind
    separator: str = ","
    clock: Clock = "auto"
    date_order: Literal["dmy", "mdy"] | None = None
    spelling: Spelling = "plain"
    units: tuple[str, ...] = ()
    decimal: Literal[".", ","] = "."
    markers: tuple[str, ...] = ()
    size: int = 0
    has_words: bool = False
    id_fields: tuple[str, ...] = ()
    reduced_to: Part | None = None
    parts: tuple[Part, ...] = ()

    @property
    def has_items(self) -> bool:
        """Whether a cell gives any number of features, which are stored in `Rows.items`."""
        return self.kind in ("list", "text", "sparse") or self.has_words

    def without_own_ids(self) -> "Column":
        """Give up this column's ids, because they do not recur.

        Returns:
            A category of its `parts`, or an ignored column if it has none.
        """
        if not self.parts:
            return Column(self.name, "ignore")
        return Column(self.name, "category", reduced_to=self.parts[0], parts=self.parts[1:])


@dataclass(frozen=True)
class Decision:
    """Something that was inferred from the data. Training prints it, and the model keeps it.

    Attributes:
        subject: What was decided: a kind of column, such as "category", or a role, such as "order by".
        value: The column of that kind or role; or, for the click rate, what was done, in words.
        evidence: What in the data led to this.
        override: The options that settle the matter otherwise.
    """

    subject: str
    value: str
    evidence: str = ""
    override: str = ""


@dataclass(frozen=True)
class Schema:
    """The columns of a model's input. They fix the layout of the `Rows` that the readers produce.

    Attributes:
        columns: Every column of the training data other than the label, the weight and the impressions.
        label: The name of the label column.
        weight: The name of the weight column, if there is one.
        time: The name of the time column that orders the rows, if there is one.
        positions: If the training table had no header, the names of all its columns in order.
        group: The column, such as a request id, whose rows training kept together. Scoring does not need it.
        positive: The value of the label that means a click, if the user named one.
        negatives: With `positive`, the other values of the label in the sample of the training rows.
        impressions: The column that counts each row's impressions, if the label counts clicks.
        position: An ignored column that holds the ad's slot. Learning needs it, and scoring does not.
        gaps: Pairs of time columns. Each pair gives a number: the first time minus the second, in seconds.
        matches: Pairs of an id column and a list column of the same ids. Each pair gives the numbers
            `MATCH_PARTS`.
        reads_raw_durations: Whether the durations, periods and intervals of a frame or a Parquet file are
            read as Arrow stores them, so that a duration is a count of ticks. Otherwise they are read as
            text, as from a CSV file.
        drops_missing_words: Whether to drop a Vowpal Wabbit feature that has a word for a missing value
            after its colon, such as `c:NA`. Otherwise the whole of `c:NA` is the name of a feature.
        slate: An ignored column whose rows were shown together, and are compared. Only `rank` does without.
        request_ids: Columns that are ignored because their ids never outlast a request, the finest first.
        dates: Time columns that also give a number: their epoch seconds.
        decisions: What was inferred rather than declared, and why. Equal schemas may differ in these.
        converted_at: An ignored column that holds the time of each conversion. If the data had no other
            label, it is `label` too.
        horizon: A conversion counts if it comes within this many seconds of its row. None is no limit.
        as_of: The epoch seconds at which the log was taken, if the user gave them. A model keeps none.
        propensity: An ignored column that holds the logging policy's chance of each row.
        monotone: Number columns, each with 1 if the score never falls as it grows, or -1 if it never rises.
    """

    columns: tuple[Column, ...]
    label: str
    weight: str | None = None
    time: str | None = None
    positions: tuple[str, ...] = ()
    group: str | None = None
    positive: str | None = None
    negatives: tuple[str, ...] = ()
    impressions: str | None = None
    position: str | None = None
    gaps: tuple[tuple[str, str], ...] = ()
    matches: tuple[tuple[str, str], ...] = ()
    reads_raw_durations: bool = False
    drops_missing_words: bool = False
    slate: str | None = None
    request_ids: tuple[str, ...] = ()
    dates: tuple[str, ...] = ()
    decisions: tuple[Decision, ...] = field(default=(), compare=False)
    converted_at: str | None = None
    horizon: float | None = None
    as_of: float | None = None
    propensity: str | None = None
    monotone: tuple[tuple[str, int], ...] = ()

    def with_label(self, name: str | None) -> "Schema":
        """Read the labels from another column.

        Args:
            name: The column, or None for the schema's own.

        Returns:
            The schema with that label. The labels of another column are final, and have no `converted_at`.
        """
        if name is None or name.casefold() == self.label.casefold():
            return self
        return replace(self, label=name, converted_at=None)

    def restricted_to(self, names: Iterable[str]) -> "Schema":
        """Read only some of the features.

        Args:
            names: The columns to keep.

        Returns:
            A schema of those columns, and of the features that are derived from them alone.
        """
        kept = frozenset(names)
        return replace(
            self,
            columns=tuple(column for column in self.columns if column.name in kept),
            gaps=tuple(filter(kept.issuperset, self.gaps)),
            dates=tuple(filter(kept.__contains__, self.dates)),
            matches=tuple(filter(kept.issuperset, self.matches)),
            position=None,
            slate=None,
            group=None,
            request_ids=(),
        )

    def with_decisions(self, decisions: Iterable[Decision]) -> "Schema":
        """Record further decisions.

        Args:
            decisions: The decisions to add. An earlier one on the kind of a column that has changed goes.

        Returns:
            A copy of the schema.
        """
        kinds = {(column.kind, column.name) for column in self.columns}
        kept = (
            earlier
            for earlier in self.decisions
            if earlier.subject not in get_args(Kind) or (earlier.subject, earlier.value) in kinds
        )
        return replace(self, decisions=(*kept, *decisions))

    def names(self, *kinds: Kind) -> tuple[str, ...]:
        """Select columns by their kind.

        Args:
            *kinds: The kinds to include.

        Returns:
            The names of the columns of these kinds, in the order of `columns`.
        """
        return tuple(column.name for column in self.columns if column.kind in kinds)

    @cached_property
    def feature_names(self) -> tuple[str, ...]:
        """The columns from which features are computed."""
        return tuple(column.name for column in self.columns if column.kind != "ignore")

    @cached_property
    def input_names(self) -> tuple[str, ...]:
        """The columns that scoring needs."""
        return (*self.feature_names, *filter(None, [self.slate]))

    @property
    def monotone_names(self) -> tuple[str, ...]:
        """The columns of `monotone`."""
        return tuple(name for name, _ in self.monotone)

    @property
    def request(self) -> str | None:
        """The column that best tells one request from another, if there is any."""
        return next(filter(None, (self.slate, *self.request_ids, self.group)), None)

    @property
    def has_brief_requests(self) -> bool:
        """Whether the rows that share a `request` came at once. In a timed log, a group may last for long."""
        return bool(self.slate or self.request_ids or (self.group and not self.time))

    @cached_property
    def outcome_names(self) -> tuple[str, ...]:
        """The columns that learning needs in addition to the features."""
        optional = filter(None, [self.weight, self.impressions, self.position, self.converted_at])
        return tuple(dict.fromkeys((self.label, *optional)))

    @cached_property
    def all_names(self) -> tuple[str, ...]:
        """Every column of the training data."""
        return tuple(dict.fromkeys((*(column.name for column in self.columns), *self.outcome_names)))

    @cached_property
    def field_names(self) -> tuple[str, ...]:
        """The columns that may be fields inside objects, as `request.ad` may unless `request` is a column."""
        columns = {column.name for column in self.columns}
        return tuple(name for name in self.all_names if "." in name and name.partition(".")[0] not in columns)

    @cached_property
    def key_names(self) -> tuple[str, ...]:
        """The columns of `Rows.keys`. A time gives its UTC hour and weekday, as keys that start at 1."""
        return (*self.names("category", "integer"), *self._address_parts, *self._time_parts)

    @cached_property
    def number_names(self) -> tuple[str, ...]:
        """The columns of `Rows.numbers`. A time gives its whole UTC hour."""
        hours = (f"{name}:hour" for name in self.names("time"))
        return (*self.names("number", "integer"), *hours, *self._derived_numbers)

    @property
    def derived_names(self) -> tuple[str, ...]:
        """The `gaps`, `dates` and `matches`, as they are printed and as `Roles.derived` takes them."""
        dates = (f"{name}:date" for name in self.dates)
        return (*map(" - ".join, self.gaps), *dates, *map(" in ".join, self.matches))

    @cached_property
    def item_names(self) -> tuple[str, ...]:
        """The columns of `Rows.items`. `Items.column` is an index into them."""
        return tuple(column.name for column in self.columns if column.has_items)

    def sources(self, name: str) -> tuple[str, ...]:
        """Find the input columns from which a feature is computed.

        Args:
            name: One of `key_names`, `number_names` or `item_names`.

        Returns:
            The names of one or two input columns.
        """
        return self._sources.get(name, (name,))

    @cached_property
    def _address_parts(self) -> dict[str, tuple[str, ...]]:
        """The names of the keys from `Column.parts`, with the column that they come from."""
        return {f"{column.name}:{part}": (column.name,) for column in self.columns for part in column.parts}

    @cached_property
    def _time_parts(self) -> dict[str, tuple[str, ...]]:
        """The names of the hour and the weekday of each time, with the column that they come from."""
        return {f"{name}:{part}": (name,) for name in self.names("time") for part in ("hour", "weekday")}

    @cached_property
    def _derived_numbers(self) -> dict[str, tuple[str, ...]]:
        """The names of the numbers from vectors and `derived_names`, with the columns they come from."""
        derived: dict[str, tuple[str, ...]] = {}
        for column in self.columns:
            if column.kind == "vector":
                parts = range(column.size) if column.size else VECTOR_SUMMARY
                derived |= {f"{column.name}[{part}]": (column.name,) for part in parts}
        derived |= {f"{later} - {earlier}": (later, earlier) for later, earlier in self.gaps}
        derived |= {f"{name}:date": (name,) for name in self.dates}
        for id_name, list_name in self.matches:
            derived |= {f"{id_name} in {list_name}:{part}": (id_name, list_name) for part in MATCH_PARTS}
        return derived

    @cached_property
    def _sources(self) -> dict[str, tuple[str, ...]]:
        return self._derived_numbers | self._address_parts | self._time_parts
