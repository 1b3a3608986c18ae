"""From the first rows and what the user has said, to a schema."""

import textwrap
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import get_args

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Array
from ctr.errors import DataError, SettingError, suggest
from ctr.readers import limits
from ctr.readers.formats.sparse import SparseTable
from ctr.readers.inference.event_time import find_event_time
from ctr.readers.inference.first_rows import FirstRows
from ctr.readers.inference.groups import find_group
from ctr.readers.inference.kinds import Kinds
from ctr.readers.parts import Header, shown
from ctr.readers.rows.row_features import find_gaps, find_matches
from ctr.readers.values.cells import Cells
from ctr.readers.values.labels import class_keys
from ctr.readers.values.times import DateOrder, read_times
from ctr.schema import Column, Kind, ReadOptions, Roles, Schema

_MOST_CLASSES = 100


def infer_schema(sample: FirstRows, roles: Roles, labels: Array | None, options: ReadOptions) -> Schema:
    """`labels`, if given, stand in for a label column."""
    header = sample.header
    if header.sparse:
        return _sparse_schema(sample, roles)
    named = _named_columns(header, roles, needs_label=labels is None)
    if "impressions" in named:
        sample = sample.without_totals([header.position(named[role]) for role in ("label", "impressions")])
    negatives: tuple[str, ...] = ()
    if labels is None:
        labels, negatives = _labels(sample, named["label"], roles)
    labels, time, position = labels[: sample.rows], named.get("time"), named.get("position")
    reserved = {name: f"`columns.{role}`" for role, name in named.items() if role != "time"}
    declared = _declared_kinds(header, roles, reserved)
    if position:
        declared[position] = "ignore"
    places = [at for at, name in enumerate(header.names) if name not in reserved or name == position]
    for at in places:
        if declared.get(header.names[at]) != "ignore":
            header.position(header.names[at])  # Refuses a name that is used twice.
    kinds = Kinds(sample, labels, options.decimal, has_counts="impressions" in named)
    columns, seconds = dict(zip(places, kinds.columns(places, declared, time), strict=True)), {}
    if all(column.kind == "ignore" for column in columns.values()):
        raise DataError(
            f"nothing in {_listed(header.names[:50])} is a feature; "
            "see `reading.separator` and `columns.categorical`"
        )
    for at, column in columns.items():
        if column.kind == "time" or column.name == time:
            columns[at], seconds[column.name] = _with_date_order(sample, at, column, options.date_order)
        elif column.spelling == "date":
            columns[at] = _with_date_order(sample, at, column, options.date_order)[0]

    @cache
    def keys_of(*of: Kind) -> list[tuple[str, Array]]:
        chosen = (at for at, column in columns.items() if column.kind in of and column.name != position)
        return [(header.names[at], sample.keys(at)) for at in chosen]

    time = time or find_event_time(
        seconds, lambda: keys_of("category", "integer", "number", "ignore"), sample.is_whole
    )
    group = _named_group(header, roles, named["label"])
    if roles.group is None and "impressions" not in named:
        group = find_group(
            keys_of("category", "integer", "ignore"),
            labels,
            seconds.get(time or ""),
            lambda name: _is_sorted(sample.glance(header.position(name))),
        )
    lists = {column.name: sample.items(at, column) for at, column in columns.items() if column.kind == "list"}
    times = {column.name: seconds[column.name] for column in columns.values() if column.kind == "time"}
    return Schema(
        tuple(columns.values()),
        named["label"],
        named.get("weight"),
        time,
        group=group,
        positive=roles.positive,
        negatives=negatives,
        impressions=named.get("impressions"),
        position=position,
        gaps=find_gaps(times, time),
        matches=find_matches(lambda: keys_of("category", "integer"), lists),
    )


def _named_columns(header: Header, roles: Roles, needs_label: bool) -> dict[str, str]:
    """The column of each role that has one, as the header spells it. Labels given apart get a free name."""
    if needs_label and roles.label is None:
        raise SettingError(
            f"name the label column with `columns.label`; the columns are {_listed(header.names[:50])}"
        )
    if roles.impressions and (roles.weight or roles.positive is not None):
        raise SettingError("`columns.impressions` does not go with `columns.weight` or `columns.positive`")
    named = {}
    if not needs_label:
        named["label"] = roles.label or "label"
        while not roles.label and header.find(named["label"]) is not None:
            named["label"] += "_"
    for role in ("label", "weight", "impressions", "position", "time"):
        if role not in named and (given := getattr(roles, role)) is not None:
            name = header.names[header.position(given, role=f"{role} column")]
            for other in (other for other, own in named.items() if own == name):
                raise SettingError(f"column {name!r} is given to both `columns.{other}` and `columns.{role}`")
            named[role] = name
    return named


def _labels(sample: FirstRows, name: str, roles: Roles) -> tuple[Array, tuple[str, ...]]:
    """The sample's labels, which are NaN for counts; and the classes other than a named positive one."""
    at = sample.header.position(name)
    if roles.impressions:
        return np.full(sample.rows, np.nan), ()
    if roles.positive is None:
        labels = sample.numbers([at])[0][0]
        if all((labels == value).any() for value in (-1, 0, 1)):
            raise DataError(
                f"column {name!r} holds the labels -1, 0 and 1. Use either 0/1 or -1/1, "
                "and leave out the rows whose label is unknown"
            )
        return labels, ()
    texts = sample.texts(at, np.ones(sample.rows, bool))
    keys, positive = class_keys(texts), class_keys([roles.positive])[0]
    classes = {key: text for key, text in zip(keys.tolist(), texts, strict=True) if key != MISSING_KEY}
    if positive not in classes and (sample.is_whole or positive == MISSING_KEY):
        hint = suggest(roles.positive, classes.values())
        raise DataError(f"no label in column {name!r} is {roles.positive!r} (see `columns.positive`); {hint}")
    classes.pop(positive, None)
    return (keys == positive).astype(float), tuple(sorted(classes.values())[:_MOST_CLASSES])


def _is_sorted(cells: Cells) -> bool:
    """Whether values rise or fall from row to row, as text or as numbers."""
    spellings = (np.array(cells.texts()), cells.numbers().double[:, 0])
    return any((each[1:] >= each[:-1]).all() or (each[1:] <= each[:-1]).all() for each in spellings)


def _named_group(header: Header, roles: Roles, label: str) -> str | None:
    group = header.names[header.position(roles.group, role="group column")] if roles.group else None
    if group == label:
        raise SettingError(f"column {label!r} is given to both `columns.label` and `columns.group`")
    return group


def _sparse_schema(sample: FirstRows, roles: Roles) -> Schema:
    for role in ("time", "weight", "numeric", "lists", "text", "vectors", "impressions", "position"):
        if getattr(roles, role) and (role, roles.weight) != ("weight", "weight"):
            raise SettingError(f"`columns.{role}` does not apply to sparse formats")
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
    return Schema(
        columns, roles.label or "label", "weight" if weighted else None, group=group, positive=roles.positive
    )


def _with_date_order(
    sample: FirstRows, at: int, column: Column, given: DateOrder | None
) -> tuple[Column, Array]:
    """A time column with the order that is given or that its rows agree on, and their epoch seconds."""
    readings = [read_times(cells, column.clock) for cells in sample.cells(at)]
    proved = {each.order() for each in readings} - {None}
    order = given or (proved.pop() if len(proved) == 1 else None)
    # Dates that nothing settles are refused when they are read. Here any order will do.
    seconds = np.concatenate([each.seconds(order or each.order(), usual="dmy") for each in readings])
    return replace(column, date_order=order), seconds


def _declared_kinds(header: Header, roles: Roles, reserved: dict[str, str]) -> dict[str, Kind]:
    options: list[tuple[str, Kind, Sequence[str]]] = [
        ("`columns.ignore`", "ignore", roles.ignore),
        ("`columns.categorical`", "category", roles.categorical),
        ("`columns.numeric`", "number", roles.numeric),
        ("`columns.lists`", "list", roles.lists),
        ("`columns.text`", "text", roles.text),
        ("`columns.vectors`", "vector", roles.vectors),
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


def _listed(names: Sequence[str]) -> str:
    return ", ".join(shown(name) for name in names)


def describe(schema: Schema) -> str:
    """A schema in a few lines, one for each role and kind."""
    label = f"{schema.label} = {schema.positive}" if schema.positive else schema.label
    groups = {"label": [label], "out of": _some(schema.impressions), "weight": _some(schema.weight)}
    for kind in get_args(Kind):
        groups[kind] = [_described(c) for c in schema.columns if c.kind == kind and c.name != schema.position]
    groups["derived"] = [" - ".join(pair) for pair in schema.gaps] + [
        " in ".join(pair) for pair in schema.matches
    ]
    groups |= {
        "position": _some(schema.position),
        "order by": _some(schema.time),
        "group by": _some(schema.group),
    }
    lines = []
    for title, names in groups.items():
        listed = ", ".join(names[:40]) + (f" and {len(names) - 40:,} more" if len(names) > 40 else "")
        lines += textwrap.wrap(listed, 100, initial_indent=f"{title:<10}", subsequent_indent=" " * 10)
    return "\n".join(lines)


def _some(name: str | None) -> list[str]:
    return [name] if name else []


def _described(column: Column) -> str:
    spelling = "and its words" if column.has_words else str(column.size or column.spelling)
    return column.name if spelling == "plain" else f"{column.name} ({spelling})"
