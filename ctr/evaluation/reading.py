"""One pass over a source, for any number of models and the columns that evaluation needs beside them.

A row that is bad for one reader is bad for all, so they stay in step, and a pipe is enough.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ctr._core import progress
from ctr.dataset.rows import Array, Rows
from ctr.evaluation.inputs import NOT_PROBABILITIES
from ctr.readers import Source, Values
from ctr.readers.parts import BadRow, Header, InputPart, blaming
from ctr.readers.rows.column_reader import Reading
from ctr.readers.rows.exact_values import Selection
from ctr.readers.rows.row_reader import RowReader
from ctr.readers.source import top_rows, widened
from ctr.readers.values.cells import CellTable
from ctr.schema import Schema


@dataclass(frozen=True)
class ExtraColumns:
    """The columns to read besides the models' features."""

    label: str
    weight: str | None = None
    time: str | None = None
    scores: tuple[str, ...] = ()
    by: tuple[str, ...] = ()
    identities: tuple[str, ...] = ()
    """Groups and clusters, whose values only need telling apart."""
    impressions: str | None = None
    positive: str | None = None
    negatives: tuple[str, ...] = ()
    are_raw: bool = False
    """Whether `scores` may be any numbers."""

    def completed(self, source: Source, schema: Schema, weighted: bool = True) -> "ExtraColumns":
        """With the model's own weight, impressions and time where none is chosen, if the first input has
        them."""
        part = source.parts[0]
        with blaming(part.name):
            header = part.header(schema)
            present = Header(source.columns) if header.open else header
            own = ("weight" if header.sparse else schema.weight, schema.time, schema.impressions)
            weight, time, impressions = (
                name if name and present.find(name) is not None else None for name in own
            )
        is_own_label = self.label.casefold() == schema.label.casefold()
        return replace(
            self,
            label="label" if header.sparse and self.label == schema.label else self.label,
            weight=(self.weight or weight) if weighted else None,
            time=self.time or time,
            impressions=self.impressions or (None if self.weight else impressions),
            positive=self.positive or (schema.positive if is_own_label else None),
            negatives=() if self.positive else schema.negatives,
        )


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows: as each schema lays them out, without labels, and their other columns."""

    rows: list[Rows]
    values: Values

    def take(self, index: Array) -> "Chunk":
        return Chunk([rows.take(index) for rows in self.rows], self.values.take(index))


def read_chunks(
    source: Source, schemas: Sequence[Schema], columns: ExtraColumns, threads: int
) -> Iterator[Chunk]:
    """The rows of `source` in order, in chunks that are never empty."""
    # A model remembers how its own times are spelt, which a few rows may not show.
    own = [
        c
        for s in schemas[:1]
        for c in s.columns
        if c.name == columns.time and (c.kind == "time" or c.name == s.time)
    ]
    own_time = own[0] if own else None
    times = [columns.time] if columns.time and not own_time else []
    texts = list(dict.fromkeys([*columns.by, *columns.identities]))
    selection = Selection(
        columns.scores,
        times,
        texts,
        columns.label,
        columns.weight,
        columns.impressions,
        columns.positive,
        columns.negatives,
    )
    features = [name for schema in schemas for name in schema.feature_names]

    def prepare(part: InputPart) -> tuple[Header, Callable[[CellTable], tuple[Chunk, list[BadRow]]]]:
        header = widened(part, part.header(next(iter(schemas), None)), [*features, *selection.names])
        header.position(columns.label, role="label column")
        top, order = partial(top_rows, part, header), source.options.date_order
        read_values = selection.reader(header, order, top)
        layouts = [RowReader(schema, header, labelled=False, has_totals=False) for schema in schemas]
        for layout in layouts:
            layout.settle_date_order(order, top)

        def convert(table: CellTable) -> tuple[Chunk, list[BadRow]]:
            values, faults = read_values(table)
            laid_out, reading = [layout.convert(table) for layout in layouts], Reading(table, header)
            for name, score in () if columns.are_raw else values.numbers.items():
                reading.refuse(
                    (score < 0) | (score > 1),
                    header.position(name),
                    "{} is not from 0 to 1" + NOT_PROBABILITIES,
                )
            if own_time and own_time.name == schemas[0].time and (time := laid_out[0][0].time) is not None:
                values.times[own_time.name] = time
            elif own_time:
                position, own_order = header.position(own_time.name), layouts[0].orders.get(own_time.name)
                values.times[own_time.name] = reading.seconds(position, own_time, own_order)
            faults += [*reading.faults, *(fault for _, found in laid_out for fault in found)]
            return Chunk([rows for rows, _ in laid_out], values), faults

        return header, convert

    with progress.step("Scoring" if schemas else "Reading", source.size) as advance:
        yield from source.converted(prepare, Chunk.take, threads, advance, bool(columns.impressions))
