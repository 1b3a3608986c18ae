"""Turn a source's records into labelled rows, or into impressions and clicks."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from ctr.dataset.rows import Array, Rows
from ctr.errors import DataError, suggest
from ctr.model.model import Model
from ctr.readers import LineParser
from ctr.readers.parts import quoted
from ctr.readers.values.cells import Cells
from ctr.schema import Column, ReadOptions
from ctr.streaming.joiner import Events
from ctr.streaming.settings import StreamSettings
from ctr.streaming.sources.base import Faults, Records

_log = logging.getLogger("ctr")
# A feed of all these has a step that any one model does not use. Such events are passed over, not set aside.
_FUNNEL = ("impression", "click", "conversion")


class Decoder:
    """Parses records for one model. A bad record is returned as a fault, so that the stream can go on."""

    def __init__(self, model: Model, reading: ReadOptions, settings: StreamSettings) -> None:
        self.reading = reading
        self.settings = settings
        schema = model.schema.with_label(settings.label)
        self.time_column = settings.time or schema.time or (*schema.names("time"), "timestamp")[0]
        """The column that gives the events' time, for joining."""
        if settings.window:
            if self.time_column not in schema.names("time", "ignore"):
                schema = replace(schema, columns=(*schema.columns, Column(self.time_column, "ignore")))
            schema = replace(schema, time=self.time_column)
        self.schema = schema
        self._most_weight = max(model.ensembles[0].most_weight, 1.0)
        self._warned_of: set[str] = set()

    def parser(self, head: Any, name: str) -> Any:
        """Return a parser for the text or Arrow batches that begin with `head`. This is a `MakeParser`.

        Raises:
            DataError: If the input called `name` lacks columns that the stream cannot do without.
        """
        parser: Any
        if isinstance(head, bytes):
            parser = LineParser(self.schema, self.reading, head, name)
        else:
            from ctr.readers.rows.stream_batches import BatchParser

            parser = BatchParser(self.schema, self.reading, head, name)
        columns = {column.casefold() for column in parser.columns}
        has_label = self.schema.label.casefold() in columns
        if self.schema.label == self.schema.converted_at:  # JSON may leave it out until a row converts
            has_label = has_label or self.settings.event not in columns
        if self.settings.window:
            self._check_join_columns(parser.columns, name)
        elif self.settings.event in columns and not has_label:
            raise DataError(
                f"{name}: there is no label column {self.schema.label!r}. "
                "If these are impressions and clicks, join them with `window`"
            )
        parser.layout(labelled=False)  # refuses delimited text that lacks a feature
        plain = self.schema.names("category", "number", "integer", "time", "list", "text", "vector")
        features = [name for name in self.schema.input_names if name in plain or name == self.schema.slate]
        absent = [feature for feature in features if feature.casefold() not in columns]
        if features and columns and not self.settings.window:
            if not has_label:
                others = [column for column in parser.columns if column not in self.schema.all_names]
                hint = suggest(self.schema.label, others or parser.columns)
                raise DataError(
                    f"{name}: there is no label column {self.schema.label!r}; {hint} (see `label`)"
                )
            if len(absent) == len(features):
                raise DataError(f"{name}: it has none of the model's columns, such as {absent[0]!r}")
            if self.schema.slate in absent:
                raise DataError(f"{name}: there is no slate column {self.schema.slate!r}")
        parser.layout(labelled=not self.settings.window)
        self._warn_of_absent(absent, name)
        return parser

    def rows(self, records: Records) -> tuple[Rows, Faults]:
        """Return the labelled rows of the good records, and the faults of the others."""
        rows, faults = records.parse(labelled=True)
        too_heavy = np.flatnonzero(rows.weights > self._most_weight)
        if len(too_heavy):
            reason = f"the weight is over the limit of {self._most_weight:g}"
            heavy_records = _record_indices(records, faults)[too_heavy].tolist()
            faults = sorted([*faults, *((index, reason) for index in heavy_records)])
            rows = rows.take(np.delete(np.arange(len(rows)), too_heavy))
        return rows, faults

    def events(self, records: Records) -> tuple[Events, Faults]:
        """Return the impressions and clicks of the good records, and the faults of the others."""
        from pandas.util import hash_array

        event_column = self.settings.event
        id_columns = self.settings.id_columns
        weight_column = self.schema.weight
        as_text = [event_column, *id_columns]
        if weight_column:
            as_text.append(weight_column)
        rows, faults = records.parse(labelled=False, keep=as_text)
        assert rows.time is not None

        row_event, positive_event = self.settings.event_names
        kinds = _normalised(rows.text[event_column], self.settings.event_names)
        is_impression = kinds == row_event
        is_click = kinds == positive_event
        is_passed_over = ~(is_click | is_impression)
        is_passed_over[is_passed_over] = np.isin(kinds[is_passed_over], _FUNNEL)
        # Each check has the rows that fail it, the column to blame, and a reason with {} for the cell.
        checks = [
            (
                ~(is_click | is_impression),
                event_column,
                f"{{}} is neither {row_event!r} nor {positive_event!r}",
            ),
            *((rows.text[column] == "", column, "the request id is empty") for column in id_columns),
            (np.isnan(rows.time), self.time_column, "the time is empty"),
        ]
        weights = None
        if weight_column:
            # Only impressions need a weight, so it is read here and not by the parser.
            weights = Cells.of(rows.text[weight_column].tolist()).numbers().single[:, 0]
            is_unfit = is_impression & ~((weights >= 0) & (weights <= self._most_weight))
            reason = f"the weight {{}} is not a number from 0 to {self._most_weight:g}"
            checks.append((is_unfit, weight_column, reason))

        record_of_row = _record_indices(records, faults)
        is_good = ~is_passed_over
        for fails, column, reason in checks:
            for row in np.flatnonzero(fails & is_good).tolist():
                cell = quoted(rows.text[column][row]) if column in rows.text else ""
                faults.append(
                    (int(record_of_row[row]), f"column {column!r}: {reason.replace('{}', cell, 1)}")
                )
            is_good &= ~fails

        features = replace(rows, weight=weights, text={}).take(np.flatnonzero(is_good))
        # Checkpoints hold these hashes, so the way that they are made may not change.
        ids = np.zeros(len(features), np.uint64)
        for column in id_columns:
            hashes = hash_array(rows.text[column][is_good], categorize=False)
            ids = ids * np.uint64(0x9E3779B97F4A7C15) + hashes
        partition = None if records.partitions is None else records.partitions[record_of_row[is_good]]
        return Events(ids, rows.time[is_good], is_click[is_good], features, partition), sorted(faults)

    def _check_join_columns(self, columns: list[str], name: str) -> None:
        present = {column.casefold() for column in columns}
        needed = [
            ("`event`", self.settings.event),
            *(("`id`", column) for column in self.settings.id_columns),
            ("`time`", self.time_column),
        ]
        for option, column in needed:
            if present and column.casefold() not in present:
                hint = suggest(column, columns)
                raise DataError(f"{name}: joining needs the column {column!r} (see {option}); {hint}")

    def _warn_of_absent(self, features: list[str], name: str) -> None:
        """Warn once of each absent feature. It is no error, because JSON may leave out an empty field."""
        unreported = [feature for feature in features if feature not in self._warned_of]
        if unreported:
            self._warned_of.update(unreported)
            listed = ", ".join(unreported[:12])
            _log.warning(f"{name}: the first events lack {listed}; taken as missing values.")


def _record_indices(records: Records, faults: Faults) -> Array:
    """Return the index of each parsed row's record. Records with faults gave no rows."""
    return np.delete(np.arange(records.count), [index for index, _ in faults])


def _normalised(cells: Array, expected: tuple[str, str]) -> Array:
    """Return cells without spaces around them, in lower case. Most are one of the `expected` already."""
    others = np.flatnonzero((cells != expected[0]) & (cells != expected[1]))
    cells = cells.copy()
    cells[others] = [cell.strip().casefold() for cell in cells[others]]
    return cells
