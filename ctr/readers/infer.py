"""Working out what each column is, from the first rows."""

import logging
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import get_args

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Array
from ctr.errors import DataError, SettingError
from ctr.readers import limits
from ctr.readers.block import Header, shown
from ctr.readers.cells import AMBIGUOUS, CODE, EMPTY, FRACTION, GROUPED, TEXT, TRUTH, Cells, Table
from ctr.readers.event_time import find_event_time
from ctr.readers.groups import find_group
from ctr.readers.lists import ITEM, LIST, MAPPING
from ctr.readers.names import words
from ctr.readers.quantity import is_quantity
from ctr.readers.sparse import SparseTable
from ctr.readers.times import DateOrder, find_clock, read_times
from ctr.schema import Column, Kind, Roles, Schema

_GLANCE = 1000  # filled cells that are looked at as text
_MOSTLY = 0.9
_FEWEST_ROWS_FOR_IDS = 200
_INDEX = re.compile(r"Unnamed: \d+|__index_level_\d+__")
_WITH_UNIT = re.compile(r"\s*-?([$€£¥] ?[\d.,]+|[\d.,]+( ?[$€£¥%]| [A-Za-z]{1,4}))\s*")
_TIME_LOOK = re.compile(
    r"\d\d?[-/.:]\d|\d{8}[T ]|\d[A-Z][A-Za-z]{2}\d{4}|\d[-/ ,]+[A-Za-z]{3}|[A-Za-z]{3}\.? \d"
)
_ID_WORDS = {
    "id",
    "ids",
    "uid",
    "uuid",
    "guid",
    "idx",
    "index",
    "key",
    "code",
    "hash",
    "zip",
    "userid",
    "itemid",
}
_TIME_WORD = re.compile(
    r"(time|timestamp|date|stamp)$|^(ts|dt|at|hour|day|epoch|created|updated|when|utc|t)$"
)


class Sample:
    """The first rows of the data, as tables with the position in each of every column."""

    def __init__(self, header: Header, tables: list[tuple[Table, Array]], is_whole: bool) -> None:
        self.header, self.tables, self.is_whole = header, tables, is_whole
        self.rows = sum(len(table) for table, _ in tables)

    def numbers(self, columns: list[int]) -> tuple[Array, Array]:
        """Values and forms, each (columns, rows)."""
        values = np.empty((len(columns), self.rows))
        form, at = np.empty(values.shape, np.uint8), 0
        for table, places in self.tables:
            read, rows = table.numbers(places[columns]), slice(at, at + len(table))
            values[:, rows], form[:, rows], at = read.double.T, read.form.T, rows.stop
        return values, form

    def keys(self, column: int) -> Array:
        return np.concatenate([table.keys(places[[column]])[:, 0] for table, places in self.tables])

    def cells(self, column: int) -> Iterator[Cells]:
        return (table.column(places[column]) for table, places in self.tables)

    def glance(self, column: int) -> Cells:
        """Some filled cells, spread over the first table that has any."""
        for cells in self.cells(column):
            filled = np.flatnonzero((cells.keys()[:, 0] != MISSING_KEY) | _native(cells))
            if len(filled):
                break
        return cells.take(filled[:: len(filled) // _GLANCE + 1])


def infer_schema(sample: Sample, roles: Roles, labels: Array | None, date_order: DateOrder | None) -> Schema:
    """`labels`, if given, stand in for a label column."""
    header = sample.header
    if header.sparse:
        return _sparse_schema(sample, roles)
    label, weight, time = (
        None if name is None else header.names[header.position(name, role=f"{role} column")]
        for role, name in (
            ("label", roles.label if labels is None else None),
            ("weight", roles.weight),
            ("time", roles.time),
        )
    )
    if label is not None:
        labels = sample.numbers([header.position(label)])[0][0]
        if all((labels == value).any() for value in (-1, 0, 1)):
            raise DataError(
                f"column {label!r} holds the labels -1, 0 and 1. Use either 0/1 or -1/1, "
                "and leave out the rows whose label is unknown"
            )
    elif labels is None:
        raise SettingError(
            f"name the label column with `columns.label`; the columns are {_listed(header.names[:50])}"
        )
    else:
        label = roles.label or "label"
        while not roles.label and header.find(label) is not None:
            label += "_"
    if weight == label:
        raise SettingError(f"column {label!r} is given to both `columns.label` and `columns.weight`")
    declared = _declared_kinds(header, roles, {label: "`columns.label`", weight: "`columns.weight`"})
    if time in (label, weight) and time is not None:
        raise SettingError(f"column {time!r} cannot be the time as well as the label or weight")
    places = [at for at, name in enumerate(header.names) if name not in (label, weight)]
    for at in places:
        if declared.get(header.names[at]) != "ignore":
            header.position(header.names[at])  # Refuses a name that is used twice.
    columns = _infer_columns(sample, places, declared, time, labels[: sample.rows])
    if all(column.kind == "ignore" for column in columns):
        raise DataError(
            f"nothing in {_listed(header.names[:50])} is a feature; "
            "see `reading.separator` and `columns.categorical`"
        )
    by_place, seconds = dict(zip(places, columns, strict=True)), {}
    for at, column in by_place.items():
        if column.kind == "time" or column.name == time:
            by_place[at], seconds[column.name] = _with_date_order(sample, at, column, date_order)
    ids = [at for at in places if by_place[at].kind in ("category", "integer", "number", "ignore")]
    keys = cache(lambda: [(header.names[at], sample.keys(at)) for at in ids])
    time = time or find_event_time(seconds, keys, sample.is_whole)
    categories = [at for at in places if by_place[at].kind in ("category", "integer", "ignore")]
    group = _named_group(header, roles, label)
    if roles.group is None:
        group = find_group(
            ((header.names[at], sample.keys(at)) for at in categories),
            labels[: sample.rows],
            seconds.get(time or ""),
            lambda name: _is_sorted(sample.glance(header.position(name))),
        )
    return Schema(tuple(by_place.values()), label, weight, time, group=group)


def _is_sorted(cells: Cells) -> bool:
    """Whether values rise or fall from row to row, as text or as numbers."""
    spellings = (np.array(cells.texts()), cells.numbers().double[:, 0])
    return any((each[1:] >= each[:-1]).all() or (each[1:] <= each[:-1]).all() for each in spellings)


def _named_group(header: Header, roles: Roles, label: str) -> str | None:
    group = header.names[header.position(roles.group, role="group column")] if roles.group else None
    if group == label:
        raise SettingError(f"column {label!r} is given to both `columns.label` and `columns.group`")
    return group


def _sparse_schema(sample: Sample, roles: Roles) -> Schema:
    if roles.time or roles.numeric or roles.lists or roles.weight not in (None, "weight"):
        raise SettingError(
            "`columns.time`, `columns.weight`, `columns.numeric` and `columns.lists` "
            "do not apply to sparse formats"
        )
    tables = [table for table, _ in sample.tables if isinstance(table, SparseTable)]
    names = list(dict.fromkeys(name for table in tables for name in table.namespaces()))
    if len(names) > limits.FIELDS:
        raise DataError(f"there are {len(names):,} fields or namespaces, and the limit is {limits.FIELDS:,}")
    if all(name.isdecimal() for name in names):
        names.sort(key=lambda name: (len(name), name))
    spaces = Header(tuple(names))
    for name in roles.categorical:  # which only exempts it from the leak check
        spaces.position(name, role="namespace or field")
    ignored = {names[spaces.position(name, role="namespace or field")] for name in roles.ignore}
    if len(ignored) == len(names):
        raise DataError("there are no features to learn from")
    weighted = "weight" in sample.header.names and sample.keys(sample.header.position("weight")).any()
    columns = tuple(Column(name, "ignore" if name in ignored else "sparse") for name in names)
    has_queries = roles.group is None and "qid" in sample.header.names
    group = "qid" if has_queries else _named_group(sample.header, roles, "label")
    return Schema(columns, roles.label or "label", "weight" if weighted else None, group=group)


def _with_date_order(
    sample: Sample, at: int, column: Column, given: DateOrder | None
) -> tuple[Column, Array]:
    """A time column with the order that is given or that its rows agree on, and their epoch seconds."""
    readings = [read_times(cells, column.clock) for cells in sample.cells(at)]
    proved = {each.order() for each in readings} - {None}
    order = given or (proved.pop() if len(proved) == 1 else None)
    # Dates that nothing settles are refused when they are read. Here any order will do.
    seconds = np.concatenate([each.seconds(order or each.order(), usual="dmy") for each in readings])
    return replace(column, date_order=order), seconds


def _declared_kinds(header: Header, roles: Roles, reserved: dict[str | None, str]) -> dict[str, Kind]:
    options: list[tuple[str, Kind, Sequence[str]]] = [
        ("`columns.ignore`", "ignore", roles.ignore),
        ("`columns.categorical`", "category", roles.categorical),
        ("`columns.numeric`", "number", roles.numeric),
        ("`columns.lists`", "list", roles.lists),
    ]
    kinds, given_to = {}, dict(reserved)
    for option, kind, names in options:
        for name in names:
            if name not in header.names:
                name = header.names[header.position(name, role=f"{option} column")]
            if given_to.setdefault(name, option) != option:
                raise SettingError(f"column {name!r} is given to both {given_to[name]} and {option}")
            kinds[name] = kind
    return kinds


def _infer_columns(
    sample: Sample, places: list[int], declared: dict[str, Kind], time: str | None, labels: Array
) -> list[Column]:
    columns, numeric = {}, []
    for at in places:
        name = sample.header.names[at]
        kind = declared.get(name)
        if name == time:
            if kind not in (None, "ignore"):
                raise SettingError(
                    f"column {name!r} is given to `columns.time`, so it cannot also be a {kind}"
                )
            values = sample.numbers([at])[0][0]
            clock = find_clock(name, values)[0] if np.isfinite(values).any() else "calendar"
            columns[at] = Column(name, kind or "time", clock=clock)
        elif kind == "list":
            columns[at] = Column(name, kind, _list_separator(sample.glance(at).texts(), declared=True) or ",")
        elif kind:
            columns[at] = Column(name, kind)
        elif column := _text_column(sample, at):
            columns[at] = column
        else:
            numeric.append(at)
    for first in range(0, len(numeric), 32):
        batch = numeric[first : first + 32]
        for at, values, form in zip(batch, *sample.numbers(batch), strict=True):
            columns[at] = _numeric_column(sample, at, values, form, labels)
    return [columns[at] for at in places]


def _native(cells: Cells) -> Array:
    first = cells.text[cells.start[:, 0]]
    return ((first == ord(LIST)) | (first == ord(MAPPING))) & (cells.end > cells.start)[:, 0]


def _text_column(sample: Sample, at: int) -> Column | None:
    """What a column is, unless it is mostly numbers."""
    name, cells = sample.header.names[at], sample.glance(at)
    if _native(cells).any():
        return Column(name, "sparse" if any(text[0] == MAPPING for text in cells.texts()) else "list")
    form = cells.numbers().form[:, 0]
    if (form <= CODE).all():
        return None
    texts = cells.texts()
    if np.isin(form, (GROUPED, AMBIGUOUS)).any() and not (form == TEXT).any():
        # 101,102,103 is a list, but no list has short items in first place alone.
        if any(re.search(r"^\s*-?\d\d?,|[.\xa0\u202f]", text) for text in texts):
            return None
    elif _is_time(name, cells):
        return Column(name, "time", clock="calendar")
    if separator := _list_separator(texts):
        return Column(name, "list", separator)
    if (form < TRUTH).mean() >= _MOSTLY:
        return None
    values = len(np.unique(cells.keys()))
    if values > 20 and all(map(_WITH_UNIT.fullmatch, texts)):
        logging.getLogger("ctr").warning(
            f"Column {name!r} holds text such as {shown(texts[0])}. Drop the unit to make it a number."
        )
    distinct = values >= 0.99 * len(cells)
    return Column(name, "ignore" if distinct and _identifies_rows(sample.keys(at)) else "category")


def _named_as_id(name: str) -> bool:
    return bool(_ID_WORDS.intersection(words(name)[-1:])) or words(name)[:1] == ["id"]


def _named_as_time(name: str) -> bool:
    return not _named_as_id(name) and any(_TIME_WORD.search(word) for word in words(name))


def _is_time(name: str, cells: Cells) -> bool:
    few = cells.take(np.arange(min(len(cells), 50)))
    texts = few.texts()
    if sum(bool(_TIME_LOOK.search(text)) for text in texts) < _MOSTLY * len(texts):
        return False
    readings = read_times(few)
    read = (np.isfinite(readings.dmy) | np.isfinite(readings.mdy)) & (few.numbers().form[:, 0] == TEXT)
    # 10.2.11 is more often a version than a date.
    versions = all(re.fullmatch(r"\s*\d+\.\d+\.\d\d?\s*", text) for text in texts)
    return read.mean() >= _MOSTLY and (not versions or _named_as_time(name))


def _list_separator(texts: list[str], declared: bool = False) -> str | None:
    if "".join(texts).isalnum():
        return None
    texts = [text.strip() for text in texts]
    bracketed = [text for text in texts if text[:1] + text[-1:] in ("[]", "{}") and '":' not in text]
    if texts and len(bracketed) >= _MOSTLY * len(texts):
        spaced = not any("," in text for text in texts) and any(
            re.search(r"[\d'] +[\d']", text) for text in texts
        )
        return " " if spaced else ","
    joined = ITEM.join(texts)
    for separator in sorted(",|;^ ", key=lambda mark: (mark == " ", -joined.count(mark))):
        if separator not in joined:
            continue
        if declared:
            return separator
        cells = [[item.strip() for item in text.split(separator)] for text in texts]
        items = [item for cell in cells for item in cell]
        lengths = {len(cell) for cell in cells}
        if separator == " ":
            if len(lengths) > 2 and all(item.isdigit() for item in items):
                return separator
            continue
        # Prose has spaces within its parts; names such as "Paris, TX" always have as many parts.
        terse = sum(item.count(" ") for item in items) <= 0.5 * len(items)
        distinct = set(map(tuple, cells))
        recombined = len(distinct) > 20 or len(set(items)) < sum(map(len, distinct))
        varied = (recombined and (len(lengths) > 1 or min(lengths) > 2)) or all(map(str.isdigit, items))
        several = sum(len(cell) > 1 for cell in cells) >= 0.02 * len(cells)
        if terse and varied and several and (max(lengths) > 2 or f"{separator} " not in joined):
            return separator
    return None


def _identifies_rows(keys: Array) -> bool:
    if len(keys) < _FEWEST_ROWS_FOR_IDS or not keys.all():
        return False
    return bool(np.count_nonzero(np.diff(np.sort(keys))) >= 0.99 * len(keys))


def _numeric_column(sample: Sample, at: int, values: Array, form: Array, labels: Array) -> Column:
    name = sample.header.names[at]
    counts = np.bincount(form, minlength=TEXT + 1)
    filled, stray = len(form) - counts[EMPTY], counts[TEXT] + counts[TRUTH]
    if _INDEX.fullmatch(name) and not counts[FRACTION]:
        return Column(name, "ignore")
    if not filled:
        return Column(name, "integer")
    finite = values[np.isfinite(values)]
    if _named_as_time(name) and stray <= 0.01 * filled:
        clock, plausible = find_clock(name, finite)
        if plausible:
            return Column(name, "time", clock=clock)
    fractional = bool((finite != np.floor(finite)).any()) or counts[AMBIGUOUS] > 0
    huge = np.count_nonzero(np.abs(finite) >= 2**31) > 0.1 * filled
    if stray > (1 - _MOSTLY) * filled or (
        not fractional and (huge or _named_as_id(name) or counts[CODE] > 0.01 * filled)
    ):
        return Column(name, "ignore" if _identifies_rows(sample.keys(at)) else "category")
    if stray:
        _warn_of_text(sample, at, form)
        return Column(name, "integer")
    if fractional:
        return Column(name, "number")
    if _counts_rows(values):
        return Column(name, "ignore")
    return Column(name, "number" if is_quantity(values, labels) else "integer")


def _counts_rows(values: Array) -> bool:
    """Whether whole numbers number the rows, in order or shuffled, rather than measure something."""
    if len(values) < _FEWEST_ROWS_FOR_IDS or not np.isfinite(values).all():
        return False
    if np.count_nonzero(np.diff(values) == 1) > 0.9 * len(values):
        return True
    # Measurements that lie this close together would often coincide.
    if len(np.unique(values[:1000])) < len(values[:1000]):
        return False
    gaps = np.diff(np.sort(values))
    return bool(gaps.all() and np.count_nonzero(gaps == 1) > 20)


def _warn_of_text(sample: Sample, at: int, form: Array) -> None:
    stray = np.flatnonzero((form == TEXT) | (form == TRUTH))
    example = [text for cells in sample.cells(at) for text in cells.texts()][stray[0]]
    logging.getLogger("ctr").warning(
        f"Column {sample.header.names[at]!r} holds numbers, and text such as {shown(example)} in "
        f"{len(stray):,} of the first {len(form):,} rows. The text is read as a category with no number."
    )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(shown(name) for name in names)


def describe(schema: Schema) -> str:
    """A schema in a few lines, one for each role and kind."""
    groups = {"label": [schema.label], "weight": [schema.weight] if schema.weight else []}
    groups |= {kind: list(schema.names(kind)) for kind in get_args(Kind)}
    groups["order by"] = [schema.time] if schema.time else []
    groups["group by"] = [schema.group] if schema.group else []
    lines = []
    for title, names in groups.items():
        listed = ", ".join(names[:40]) + (f" and {len(names) - 40:,} more" if len(names) > 40 else "")
        lines += textwrap.wrap(listed, 100, initial_indent=f"{title:<10}", subsequent_indent=" " * 10)
    return "\n".join(lines)
