"""Parses the Arrow batches of a stream. A bad row is reported, and does not affect the others."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ctr.dataset.rows import Rows
from ctr.readers.formats.columnar import ArrowTable
from ctr.readers.io.partitions import with_constants, with_folder_columns
from ctr.readers.parts import Header, ParsedBlock, blaming, column_names
from ctr.readers.rows.fields import block_with_fields, including_fields, names_with_fields
from ctr.readers.rows.row_reader import RowReader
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
        self.columns = names_with_fields(self._header, self._block(head, self._header).table)
        self._readers: dict[tuple[bool, tuple[str, ...]], RowReader] = {}

    def parse(
        self, batch: pa.RecordBatch, *, labelled: bool, keep: Sequence[str] = ()
    ) -> tuple[Rows, list[tuple[int, str]]]:
        """Return the good rows, and the index and reason of each bad one."""
        reader = self.layout(labelled, tuple(keep))
        with blaming(self.name):
            block = self._block(batch, reader.header)
            rows, bad_rows = reader.convert(block.table)
        # In reverse, so that a row with several faults keeps its first.
        reasons = {row.position: row.reason for row in reversed([*block.bad_rows, *bad_rows])}
        if reasons:
            rows = rows.take(np.delete(np.arange(len(rows)), list(reasons)))
        return rows, sorted(reasons.items())

    def layout(self, labelled: bool, keep: tuple[str, ...] = ()) -> RowReader:
        """Return the reader that `parse` uses for these arguments, making it on first use."""
        if (labelled, keep) not in self._readers:
            with blaming(self.name):
                header = including_fields(self._header, self.schema, keep)
                reader = RowReader(self.schema, header, labelled, keep)
                reader.settle_date_order(
                    self.options.date_order, lambda: self._block(self._head, header).table
                )
            self._readers[labelled, keep] = reader
        return self._readers[labelled, keep]

    def _block(self, batch: pa.RecordBatch, header: Header) -> ParsedBlock:
        """Wrap a batch as a block in which every stored column after the batch's last one is empty."""

        def fetch(position: int) -> pa.Array:
            return batch.column(position) if position < batch.num_columns else pa.nulls(len(batch))

        table = with_constants(ArrowTable(len(batch), fetch), self._header)
        return block_with_fields(ParsedBlock(table, np.arange(len(batch))), header)
