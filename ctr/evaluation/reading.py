"""Reads a source once, for any number of models and for the other columns that an evaluation needs.

A row that is bad for one model is dropped for all, so their rows stay aligned, and the source may be a pipe.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ctr._core import progress
from ctr.dataset.rows import Array, Rows
from ctr.evaluation.inputs import NOT_PROBABILITIES
from ctr.evaluation.policy.actions import Actions
from ctr.evaluation.policy.choices import ChoiceReader
from ctr.model.model import Model
from ctr.readers import Source, Values
from ctr.readers.parts import BadRow, Header, InputPart, blaming
from ctr.readers.rows.column_reader import ColumnReader
from ctr.readers.rows.conversions import ConversionReader
from ctr.readers.rows.exact_values import ValueColumns
from ctr.readers.rows.row_reader import RowReader
from ctr.readers.source import top_rows, with_later_columns
from ctr.readers.values.cells import CellTable
from ctr.schema import Column, Schema


@dataclass(frozen=True)
class ExtraColumns:
    """The names of the columns to read besides the models' features, and how to interpret them.

    Attributes:
        label: The label column.
        weight: The column of weights.
        time: The time column.
        scores: The columns that hold other tools' scores.
        by: The columns to slice by.
        identities: The columns of groups and clusters, whose values only need to be told apart.
        impressions: The column of impressions, if the label is a number of clicks.
        positive: The label's positive class.
        negatives: With `positive`, the other labels that the model's training began with.
        are_raw: Whether `scores` may hold any numbers, rather than only probabilities.
        live: Whether each row should see the impressions before it.
        converted_at: The first model's column of conversion times, if the labels come from that.
        as_of: The epoch seconds at which such a log was taken, if the caller has said.
        actions: What the models choose among, in an off-policy evaluation.
    """

    label: str
    weight: str | None = None
    time: str | None = None
    scores: tuple[str, ...] = ()
    by: tuple[str, ...] = ()
    identities: tuple[str, ...] = ()
    impressions: str | None = None
    positive: str | None = None
    negatives: tuple[str, ...] = ()
    are_raw: bool = False
    live: bool = False
    converted_at: str | None = None
    as_of: float | None = None
    actions: Actions | None = None

    def with_model_defaults(self, source: Source, schema: Schema, weighted: bool) -> "ExtraColumns":
        """Return a copy in which whatever the caller did not choose is taken from a model's schema.

        The schema's columns other than the label are used only if the source's first part has them.
        """
        part = source.parts[0]
        with blaming(part.name):
            is_sparse = part.header(schema).sparse
        names = [
            "weight" if is_sparse else schema.weight,
            schema.time,
            schema.impressions,
            schema.converted_at,
        ]
        weight, time, impressions, converted_at = available_columns(source, schema, names)
        is_model_label = self.label.casefold() == schema.label.casefold()
        return replace(
            self,
            label="label" if is_sparse and self.label == schema.label else self.label,
            weight=(self.weight or weight) if weighted else None,
            time=self.time or time,
            impressions=self.impressions or (None if self.weight else impressions),
            positive=self.positive or (schema.positive if is_model_label else None),
            negatives=() if self.positive else schema.negatives,
            converted_at=converted_at if is_model_label else None,
        )


def available_columns(source: Source, schema: Schema, names: Sequence[str | None]) -> list[str | None]:
    """Return `names`, with None in place of each that the source's first part lacks."""
    available = source.first_header(schema, filter(None, names))
    with blaming(source.parts[0].name):
        return [name if name and available.find(name) is not None else None for name in names]


@dataclass(frozen=True)
class EvaluationChunk:
    """Consecutive rows of a source.

    Attributes:
        rows: The features of the rows, without labels, as each model's schema parses them.
        values: The values of the `ExtraColumns`.
        choices: In an off-policy evaluation, what `ChoiceReader.read` returns.
    """

    rows: list[Rows]
    values: Values
    choices: Array | None = None

    def take(self, index: Array) -> "EvaluationChunk":
        """Return the rows that `index` selects."""
        choices = None if self.choices is None else self.choices[index]
        return EvaluationChunk([rows.take(index) for rows in self.rows], self.values.take(index), choices)


def read_chunks(
    source: Source, models: Sequence[Model], columns: ExtraColumns, threads: int
) -> Iterator[EvaluationChunk]:
    """Yield the rows of `source` in order, in chunks that are never empty."""
    schemas = [model.schema for model in models]
    first_schema = schemas[0] if schemas else None
    # If the first model knows the time column, its schema says how times are written. That is safer than
    # inferring the format again from a few rows.
    model_time = _time_column(first_schema, columns.time) if first_schema else None
    times = [columns.time] if columns.time and not model_time else []
    texts = list(dict.fromkeys([*columns.by, *columns.identities]))
    selection = ValueColumns(
        columns.scores,
        times,
        texts,
        None if columns.converted_at else columns.label,
        columns.weight,
        columns.impressions,
        columns.positive,
        columns.negatives,
    )
    needed = [name for schema in schemas for name in schema.input_names] + selection.names
    if columns.converted_at:
        needed.append(columns.converted_at)
    if columns.actions:
        needed += [columns.actions.action, columns.actions.propensity]

    def prepare(
        part: InputPart,
    ) -> tuple[Header, Callable[[CellTable], tuple[EvaluationChunk, list[BadRow]]]]:
        """Return the header of one part of the source, and a function that converts that part's cells."""
        header = with_later_columns(part, part.header(first_schema), needed, schemas)
        conversions = None
        if columns.converted_at:
            conversions = ConversionReader(replace(schemas[0], as_of=columns.as_of), header)
        else:
            header.position(columns.label, role="label column")  # raises if the column is absent
        read_top_rows = partial(top_rows, part, header)
        date_order = source.options.date_order
        read_values = selection.reader(header, date_order, read_top_rows)
        row_readers = [RowReader(schema, header, labelled=False, has_totals=False) for schema in schemas]
        for row_reader in row_readers:
            row_reader.settle_date_order(date_order, read_top_rows)
        choice_reader = ChoiceReader(columns.actions, models, row_readers) if columns.actions else None

        def convert(table: CellTable) -> tuple[EvaluationChunk, list[BadRow]]:
            values, faults = read_values(table)
            converted = [row_reader.convert(table) for row_reader in row_readers]
            model_rows = [rows for rows, _ in converted]
            reading = ColumnReader(table, header)
            if not columns.are_raw:
                message = "{} is not from 0 to 1" + NOT_PROBABILITIES
                for name, score in values.numbers.items():
                    reading.refuse((score < 0) | (score > 1), header.position(name), message)
            if conversions:
                order = row_readers[0].orders.get(str(schemas[0].time))
                label, label_time = conversions.read(reading, np.asarray(model_rows[0].time), order)
                values = replace(values, label=label)
                model_rows[0] = replace(model_rows[0], label_time=label_time)
            if model_time:
                name = model_time.name
                if name == schemas[0].time and model_rows[0].time is not None:
                    values.times[name] = model_rows[0].time
                else:
                    order = row_readers[0].orders.get(name)
                    values.times[name] = reading.seconds(header.position(name), model_time, order)
            in_features = [fault for _, row_faults in converted for fault in row_faults]
            bad_rows = [fault.position for fault in (*faults, *in_features)]
            choices = choice_reader.read(reading, bad_rows) if choice_reader else None
            return EvaluationChunk(model_rows, values, choices), [*faults, *reading.faults, *in_features]

        return header, convert

    with progress.step("Scoring" if schemas else "Reading", source.size) as advance:
        yield from source.converted(
            prepare, EvaluationChunk.take, threads, advance, bool(columns.impressions)
        )


def _time_column(schema: Schema, name: str | None) -> Column | None:
    """Return the schema's column of this name, if the schema reads it as a time."""
    for column in schema.columns:
        if column.name == name and (column.kind == "time" or column.name == schema.time):
            return column
    return None
