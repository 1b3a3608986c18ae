"""Parses the Arrow batches of a stream. A bad row is reported, and does not affect the others."""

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
    """The counterpart of `LineParser` for Arrow batches. The batch `head` fixes the columns and date order.

    A column that the batches lack is read as missing values, since a file of clicks has no features.
    """

    def __init__(self, schema: Schema, options: ReadOptions, head: pa.RecordBatch, name: str) -> None:
        self.schema = schema
        self.options = options
        self.name = name
        self._head = head
        self._header = with_folder_columns(Header(column_names(head.schema.names)), name, schema)
        self.columns = self._header.names
        self._readers: dict[tuple[bool, tuple[str, ...]], RowReader] = {}

    def parse(
        self, batch: pa.RecordBatch, *, labelled: bool, keep: Sequence[str] = ()
    ) -> tuple[Rows, list[tuple[int, str]]]:
        """Return the good rows, and the index and reason of each bad one."""
        reader = self.layout(labelled, tuple(keep))
        with blaming(self.name):
            rows, bad_rows = reader.convert(self._table(batch))
        # In reverse, so that a row with several faults keeps its first.
        reasons = {row.position: row.reason for row in reversed(bad_rows)}
        if reasons:
            rows = rows.take(np.delete(np.arange(len(rows)), list(reasons)))
        return rows, sorted(reasons.items())

    def layout(self, labelled: bool, keep: tuple[str, ...] = ()) -> RowReader:
        """Return the reader that `parse` uses for these arguments, making it on first use."""
        if (labelled, keep) not in self._readers:
            with blaming(self.name):
                header = self._header.including([*self.schema.all_names, *keep])
                reader = RowReader(self.schema, header, labelled, keep)
                reader.settle_date_order(self.options.date_order, lambda: self._table(self._head))
            self._readers[labelled, keep] = reader
        return self._readers[labelled, keep]

    def _table(self, batch: pa.RecordBatch) -> CellTable:
        """Wrap a batch as a table in which every column after the batch's last one is empty."""

        def fetch(position: int) -> pa.Array:
            return batch.column(position) if position < batch.num_columns else pa.nulls(len(batch))

        return with_constants(ArrowTable(len(batch), fetch), self._header)
