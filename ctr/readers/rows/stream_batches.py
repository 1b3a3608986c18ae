"""Parsing a stream's Arrow batches, each row on its own merits."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ctr.dataset.rows import Rows
from ctr.readers.formats.columnar import ArrowTable
from ctr.readers.io.partitions import with_constants, with_folder_columns
from ctr.readers.parts import Header, blaming, column_names
from ctr.readers.rows.row_reader import RowReader
from ctr.readers.values.cells import CellTable
from ctr.schema import ReadOptions, Schema


class BatchParser:
    """What `LineParser` is for text. The columns and date order are those of the batch `head`.

    A column that the batches lack is read as missing values, since a file of clicks has no features.
    """

    def __init__(self, schema: Schema, options: ReadOptions, head: pa.RecordBatch, name: str) -> None:
        self.schema, self.options, self.name, self._head = schema, options, name, head
        self._header = with_folder_columns(Header(column_names(head.schema.names)), name, schema)
        self.columns = self._header.names
        self._layouts: dict[tuple[bool, tuple[str, ...]], RowReader] = {}

    def parse(
        self, batch: pa.RecordBatch, *, labelled: bool, keep: Sequence[str] = ()
    ) -> tuple[Rows, list[tuple[int, str]]]:
        """The good rows, and the index and reason of each of the others."""
        layout = self.layout(labelled, tuple(keep))
        with blaming(self.name):
            rows, faults = layout.convert(self._table(batch))
        bad = {fault.at: fault.reason for fault in reversed(faults)}  # a row's first fault
        return rows.take(np.delete(np.arange(len(rows)), list(bad))) if bad else rows, sorted(bad.items())

    def layout(self, labelled: bool, keep: tuple[str, ...] = ()) -> RowReader:
        if (labelled, keep) not in self._layouts:
            with blaming(self.name):
                header = self._header.including([*self.schema.all_names, *keep])
                layout = RowReader(self.schema, header, labelled, keep)
                layout.settle_date_order(self.options.date_order, lambda: self._table(self._head))
            self._layouts[labelled, keep] = layout
        return self._layouts[labelled, keep]

    def _table(self, batch: pa.RecordBatch) -> CellTable:
        """It is empty in every column past the batch's own."""
        own = ArrowTable(
            len(batch), lambda at: batch.column(at) if at < batch.num_columns else pa.nulls(len(batch))
        )
        return with_constants(own, self._header)
