"""From a source's records to labelled rows, or to impressions and clicks."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from ctr.dataset.rows import Array, Rows
from ctr.errors import DataError, suggest
from ctr.model.model import Model
from ctr.readers import LineParser
from ctr.readers.parts import shown
from ctr.readers.values.cells import Cells
from ctr.schema import Column, ReadOptions
from ctr.streaming.joiner import Events
from ctr.streaming.settings import StreamSettings
from ctr.streaming.sources.base import Faults, Records

_log = logging.getLogger("ctr")


class Decoder:
    def __init__(self, model: Model, reading: ReadOptions, settings: StreamSettings) -> None:
        self.reading, self.settings = reading, settings
        schema = replace(model.schema, label=settings.label or model.schema.label)
        self._most_weight = max(model.ensembles[0].most_weight, 1.0)
        self.time = settings.time or schema.time or (*schema.names("time"), "timestamp")[0]
        if settings.window and self.time not in schema.names("time", "ignore"):
            schema = replace(schema, columns=(*schema.columns, Column(self.time, "ignore")))
        self.schema = replace(schema, time=self.time) if settings.window else schema
        self._warned: set[str] = set()

    def parser(self, head: Any, name: str) -> Any:
        """A `MakeParser`: for text or Arrow batches that begin like `head`. Refuses an input of no use."""
        parser: Any
        if isinstance(head, bytes):
            parser = LineParser(self.schema, self.reading, head, name)
        else:
            from ctr.readers.rows.stream_batches import BatchParser

            parser = BatchParser(self.schema, self.reading, head, name)
        columns = {column.casefold() for column in parser.columns}
        if self.settings.window:
            ids = (("`id`", column) for column in self.settings.id_columns)
            for option, column in (("`event`", self.settings.event), *ids, ("`time`", self.time)):
                if columns and column.casefold() not in columns:
                    hint = suggest(column, parser.columns)
                    raise DataError(f"{name}: joining needs the column {column!r} (see {option}); {hint}")
        elif self.settings.event in columns and self.schema.label.casefold() not in columns:
            raise DataError(
                f"{name}: there is no label column {self.schema.label!r}. "
                "If these are impressions and clicks, join them with `window`"
            )
        parser.layout(labelled=False)  # Refuses delimited text that lacks a feature.
        features = self.schema.names("category", "number", "integer", "time", "list", "text", "vector")
        absent = [feature for feature in features if feature.casefold() not in columns]
        if features and columns and not self.settings.window:
            if self.schema.label.casefold() not in columns:
                others = [column for column in parser.columns if column not in self.schema.all_names]
                hint = suggest(self.schema.label, others or parser.columns)
                raise DataError(
                    f"{name}: there is no label column {self.schema.label!r}; {hint} (see `label`)"
                )
            if len(absent) == len(features):
                raise DataError(f"{name}: it has none of the model's columns, such as {absent[0]!r}")
        parser.layout(labelled=not self.settings.window)
        # JSON may leave out an empty field, so this is no error.
        if absent := [feature for feature in absent if feature not in self._warned]:
            self._warned.update(absent)
            _log.warning(f"{name}: the first events lack {', '.join(absent[:12])}; taken as missing values.")
        return parser

    def rows(self, records: Records) -> tuple[Rows, Faults]:
        rows, faults = records.parse(labelled=True)
        heavy = np.flatnonzero(rows.weights > self._most_weight)
        if len(heavy):
            reason = f"the weight is over the limit of {self._most_weight:g}"
            faults = sorted([*faults, *((at, reason) for at in _parsed(records, faults)[heavy].tolist())])
            rows = rows.take(np.delete(np.arange(len(rows)), heavy))
        return rows, faults

    def events(self, records: Records) -> tuple[Events, Faults]:
        from pandas.util import hash_array

        event, key, weight = self.settings.event, self.settings.id_columns, self.schema.weight
        rows, faults = records.parse(labelled=False, keep=[event, *key, *filter(None, [weight])])
        assert rows.time is not None
        is_click, is_impression = _kinds(rows.text[event])
        checks = [
            (~(is_click | is_impression), event, "{} is neither 'impression' nor 'click'"),
            *((rows.text[id] == "", id, "the request id is empty") for id in key),
            (np.isnan(rows.time), self.time, "the time is empty"),
        ]
        weights = Cells.of(rows.text[weight].tolist()).numbers().single[:, 0] if weight else None
        if weight and weights is not None:
            unfit = is_impression & ~((weights >= 0) & (weights <= self._most_weight))
            checks.append((unfit, weight, f"the weight {{}} is not a number from 0 to {self._most_weight:g}"))
        record, good = _parsed(records, faults), np.ones(len(rows), bool)
        for wrong, column, reason in checks:
            for row in np.flatnonzero(wrong & good).tolist():
                cell = shown(rows.text[column][row]) if column in rows.text else ""
                faults.append((int(record[row]), f"column {column!r}: {reason.format(cell)}"))
            good &= ~wrong
        features = replace(rows, weight=weights, text={}).take(np.flatnonzero(good))
        ids = np.zeros(len(features), np.uint64)
        for id in key:
            ids = ids * np.uint64(0x9E3779B97F4A7C15) + hash_array(rows.text[id][good], categorize=False)
        partition = None if records.partitions is None else records.partitions[record[good]]
        return Events(ids, rows.time[good], is_click[good], features, partition), sorted(faults)


def _parsed(records: Records, faults: Faults) -> Array:
    """The index of each row's record."""
    return np.delete(np.arange(records.count), [index for index, _ in faults])


def _kinds(texts: Array) -> tuple[Array, Array]:
    """Which events are clicks, and which impressions, in any letter case."""
    is_click, is_impression = texts == "click", texts == "impression"
    if len(rest := np.flatnonzero(~(is_click | is_impression))):
        spelt = np.array([text.strip().casefold() for text in texts[rest]], object)
        is_click[rest], is_impression[rest] = spelt == "click", spelt == "impression"
    return is_click, is_impression
