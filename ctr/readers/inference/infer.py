"""Builds a schema from a sample of the rows, and from what the user has declared."""

import warnings
from dataclasses import replace

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Array
from ctr.errors import DataError, SettingError, suggest
from ctr.readers import limits
from ctr.readers.formats.sparse import SparseTable
from ctr.readers.inference.clocks import find_clock
from ctr.readers.inference.declared import columns_by_role, declared_group, declared_kinds, monotone_signs
from ctr.readers.inference.derived_features import varies, with_declared_features, with_derived_features
from ctr.readers.inference.event_time import find_event_time
from ctr.readers.inference.groups import find_group
from ctr.readers.inference.integers import grows_with_time
from ctr.readers.inference.kinds import InferredColumn, KindInference
from ctr.readers.inference.row_meaning import check_counts, check_one_candidate_a_row, second_row_fault
from ctr.readers.inference.sample import CellSample
from ctr.readers.parts import Header
from ctr.readers.values.labels import class_keys
from ctr.readers.values.times import DateOrder, read_times
from ctr.schema import Column, Decision, Kind, ReadOptions, Roles, Schema

_MOST_NEGATIVE_CLASSES = 100  # that a schema remembers


def infer_schema(sample: CellSample, roles: Roles, labels: Array | None, options: ReadOptions) -> Schema:
    """Infer the schema of some data from a sample. Its `labels`, if given, stand in for a label column."""
    header = sample.header
    if header.sparse:
        return _sparse_schema(sample, roles)
    named = columns_by_role(header, roles, needs_label=labels is None)
    has_counts = "impressions" in named
    if has_counts:
        count_columns = [header.position(named[role]) for role in ("label", "impressions")]
        sample = sample.without_totals(count_columns)
        check_counts(sample, *count_columns)
    negatives: tuple[str, ...] = ()
    has_label_column = labels is None
    if labels is None and named["label"] == named.get("converted_at"):
        labels = (sample.keys(header.position(named["label"])) != MISSING_KEY).astype(float)
    elif labels is None:
        labels, negatives = _read_labels(sample, named["label"], roles)
    inference = KindInference(sample, labels, options.decimal, has_counts)
    time = named.get("time")
    inferred, seconds = _with_dates_read(
        _infer_columns(sample, roles, named, inference), sample, time, options
    )

    def keys_of(*kinds: Kind) -> dict[str, Array]:
        return {
            column.name: sample.keys(position)
            for position, (column, _) in inferred.items()
            if column.kind in kinds and column.name != named.get("position")
        }

    decisions: list[Decision] = []
    if not time:
        time, decisions = find_event_time(
            seconds,
            lambda: list(keys_of("category", "integer", "number", "ignore").values()),
            labels,
            sample.is_whole,
        )
    if "converted_at" in named:
        inferred |= _conversion_column(named["converted_at"], inferred, sample, time, options)
    event_seconds = seconds[time] if time and varies(seconds[time]) else None
    if event_seconds is not None:
        inferred |= _growing_ids(inferred, sample, event_seconds)
    if fault := second_row_fault(keys_of("category", "integer", "ignore"), labels, sample.share):
        _report_second_rows(*fault, roles, only_warn=not has_label_column)
    group = declared_group(header, roles, named["label"])
    if roles.group is None and not has_counts:
        found = find_group(keys_of("category", "integer", "ignore"), labels, event_seconds, sample.share)
        # A group that was found may be coarser than the slate, as a session is. Time tells if it is.
        group = named.get("slate")
        if found and (time or not group):
            group = found.value
            decisions.append(found)
    # The size of a group's id would only let trees memorise the groups, which later rows never share.
    inferred |= {
        position: InferredColumn(Column(column.name, "category"), "the ids of groups")
        for position, (column, evidence) in inferred.items()
        if evidence and column.name == group and column.kind == "integer"
    }
    schema = Schema(
        columns=tuple(column for column, _ in inferred.values()),
        label=named["label"],
        weight=named.get("weight"),
        time=time,
        group=group,
        positive=roles.positive,
        negatives=negatives,
        impressions=named.get("impressions"),
        position=named.get("position"),
        slate=named.get("slate"),
        converted_at=named.get("converted_at"),
        propensity=named.get("propensity"),
        monotone=tuple(monotone_signs(header, roles).items()),
        decisions=(*(each.decision for each in inferred.values() if each.evidence), *decisions),
    )
    if roles.derived is not None:
        return with_declared_features(schema, roles.derived)
    return with_derived_features(schema, sample, labels, seconds)


def _report_second_rows(id_column: str, message: str, roles: Roles, only_warn: bool) -> None:
    """Stop, unless the user has declared the id column. Estimators only warn, as they do of a leak."""
    if id_column.casefold() in (name.strip().casefold() for name in roles.categorical):
        return
    if not only_warn:
        raise DataError(message)
    warnings.warn(message, stacklevel=2)


def _with_dates_read(
    inferred: dict[int, InferredColumn], sample: CellSample, time: str | None, options: ReadOptions
) -> tuple[dict[int, InferredColumn], dict[str, Array]]:
    """Return the columns with their orders of day and month, and the epoch seconds of each time, by name."""
    dated = {}
    seconds = {}
    for position, (column, evidence) in inferred.items():
        is_time = column.kind == "time" or column.name == time
        if is_time or column.spelling == "date":
            column, column_seconds = _with_date_order(sample, position, column, options.date_order)
            dated[position] = InferredColumn(column, evidence)
            if is_time:
                seconds[column.name] = column_seconds
    return inferred | dated, seconds


def _conversion_column(
    name: str, inferred: dict[int, InferredColumn], sample: CellSample, time: str | None, options: ReadOptions
) -> dict[int, InferredColumn]:
    """Return the column of conversion times by its position. It is on the clock of the rows' own times."""
    if not time:
        raise DataError("`columns.converted_at` needs the time of each row too; name it with `columns.time`")
    position = sample.header.position(name)
    own = inferred[sample.header.position(time)].column
    values = sample.values(position)
    is_spelt_otherwise = own.clock == "calendar" and np.isfinite(values).any()
    column = Column(name, "ignore", clock=find_clock(name, values)[0] if is_spelt_otherwise else own.clock)
    column, _ = _with_date_order(sample, position, column, options.date_order or own.date_order)
    return {position: InferredColumn(column)}


def _growing_ids(
    inferred: dict[int, InferredColumn], sample: CellSample, time: Array
) -> dict[int, InferredColumn]:
    """Return, as categories, the columns of whole numbers whose size only tells the time."""
    growing = {}
    for position, (column, evidence) in inferred.items():
        if evidence and column.kind in ("integer", "number") and column.spelling == "plain":
            values = sample.values(position)
            if not np.nan_to_num(values % 1).any() and grows_with_time(values, time):
                evidence = "whole numbers that grow with time, as ids given out in turn do"
                growing[position] = InferredColumn(Column(column.name, "category"), evidence)
    return growing


def _infer_columns(
    sample: CellSample, roles: Roles, named: dict[str, str], inference: KindInference
) -> dict[int, InferredColumn]:
    """Return every column but the label, the weight and the impressions, by its position in the header."""
    header = sample.header
    reserved = {name: f"`columns.{role}`" for role, name in named.items() if role != "time"}
    never_features = [named.get(role) for role in ("slate", "converted_at", "propensity")]
    # Ignoring one of those is no conflict.
    roles = replace(roles, ignore=tuple(name for name in roles.ignore if name not in never_features))
    declared = declared_kinds(header, roles, reserved)
    ignored = list(filter(None, (named.get("position"), *never_features)))
    declared |= dict.fromkeys(ignored, "ignore")
    names = {
        position: name
        for position, name in enumerate(header.names)
        if name not in reserved or name in ignored
    }
    for name in names.values():
        if declared.get(name) != "ignore":
            header.position(name)  # This refuses a name that two columns have.
    columns = inference.columns(list(names), declared, named.get("time"))
    if all(column.kind == "ignore" for column, _ in columns):
        raise DataError(
            f"nothing in {header.listed()} is a feature; see `reading.separator` and `columns.categorical`"
        )
    return dict(zip(names, columns, strict=True))


def _read_labels(sample: CellSample, name: str, roles: Roles) -> tuple[Array, tuple[str, ...]]:
    """Return the sample's labels, which are NaN for counts, and the classes other than `roles.positive`."""
    position = sample.header.position(name)
    if roles.impressions:
        return np.full(sample.rows, np.nan), ()
    if roles.positive is None:
        check_one_candidate_a_row(sample, position)
        labels = sample.values(position)
        if all((labels == value).any() for value in (-1, 0, 1)):
            raise DataError(
                f"column {name!r} holds the labels -1, 0 and 1. Use either 0/1 or -1/1, "
                "and leave out the rows whose label is unknown"
            )
        return labels, ()
    texts = sample.texts(position, np.ones(sample.rows, bool))
    keys = class_keys(texts)
    positive = class_keys([roles.positive])[0]
    classes = {key: text for key, text in zip(keys.tolist(), texts, strict=True) if key != MISSING_KEY}
    if positive not in classes and (sample.is_whole or positive == MISSING_KEY):
        hint = suggest(roles.positive, classes.values())
        raise DataError(f"no label in column {name!r} is {roles.positive!r} (see `columns.positive`); {hint}")
    classes.pop(positive, None)
    return (keys == positive).astype(float), tuple(sorted(classes.values())[:_MOST_NEGATIVE_CLASSES])


def _sparse_schema(sample: CellSample, roles: Roles) -> Schema:
    """Return the schema of a sparse format, which has one column for each namespace or field."""
    for role in (
        "time",
        "weight",
        "numeric",
        "lists",
        "text",
        "vectors",
        "impressions",
        "position",
        "slate",
        "derived",
        "converted_at",
        "propensity",
        "monotone",
    ):
        is_built_in_weight = role == "weight" and roles.weight == "weight"
        if getattr(roles, role) and not is_built_in_weight:
            raise SettingError(f"`columns.{role}` does not apply to sparse formats")
    tables = [table for table, _ in sample.tables if isinstance(table, SparseTable)]
    names = list(dict.fromkeys(name for table in tables for name in table.namespaces()))
    if len(names) > limits.FIELDS:
        raise DataError(f"there are {len(names):,} fields or namespaces, and the limit is {limits.FIELDS:,}")
    if all(name.isdecimal() for name in names):
        names.sort(key=lambda name: (len(name), name))
    namespaces = Header(tuple(names))
    for name in roles.categorical:  # This only exempts a namespace from the leak check, but it must exist.
        namespaces.position(name, role="namespace or field")
    ignored = {names[namespaces.position(name, role="namespace or field")] for name in roles.ignore}
    if len(ignored) == len(names):
        raise DataError("there are no features to learn from")
    weighted = "weight" in sample.header.names and sample.keys(sample.header.position("weight")).any()
    has_queries = roles.group is None and "qid" in sample.header.names
    return Schema(
        columns=tuple(Column(name, "ignore" if name in ignored else "sparse") for name in names),
        label=roles.label or "label",
        weight="weight" if weighted else None,
        group="qid" if has_queries else declared_group(sample.header, roles, "label"),
        positive=roles.positive,
    )


def _with_date_order(
    sample: CellSample, position: int, column: Column, given: DateOrder | None
) -> tuple[Column, Array]:
    """Set a column's date order to the given one, or to the one that its tables agree on.

    Returns the column and its epoch seconds.
    """
    times_by_table = [read_times(cells, column.clock) for cells in sample.cells(position)]
    proved = {times.order() for times in times_by_table} - {None}
    order = given or (proved.pop() if len(proved) == 1 else None)
    # Dates that nothing settles are refused when they are read. For inference, any order will do.
    seconds = np.concatenate([times.seconds(order or times.order(), usual="dmy") for times in times_by_table])
    return replace(column, date_order=order), seconds
