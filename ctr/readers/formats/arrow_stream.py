"""Inputs that arrive as a stream of Arrow batches, including the results of DuckDB queries."""

import tempfile
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import IO, Any, NoReturn

import pyarrow as pa

from ctr._core.output import scratch_space
from ctr.errors import DataError
from ctr.readers.formats.columnar import cells_per_row, parse_batch
from ctr.readers.formats.query import Query
from ctr.readers.io.files import File
from ctr.readers.parts import Header, InputPart, Piece, block_rows, column_names
from ctr.schema import Schema


class ArrowStream(InputPart):
    """A stream of Arrow batches, which is read once and kept in a temporary file.

    A stream cannot be read twice, and a query need not repeat its order. With the file, every pass sees the
    same rows in the same order.
    """

    name = "the stream"

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def header(self, schema: Schema | None = None) -> Header:
        with pa.OSFile(self._spool.name) as file:
            return Header(column_names(pa.ipc.open_stream(file).schema.names))

    def pieces(self, header: Header, peek: bool = False) -> Iterator[Piece]:
        done = 0
        with pa.OSFile(self._spool.name) as file:
            for batch in pa.ipc.open_stream(file):
                yield Piece(partial(parse_batch, batch), 1 + done)
                done += len(batch)

    def cut(self, count: int) -> NoReturn:
        raise DataError("a query or an Arrow stream cannot be shared out: write its rows to Parquet first")

    def __reduce__(self) -> NoReturn:
        self.cut(1)  # Pickling is refused with the same advice.

    @cached_property
    def _spool(self) -> IO[bytes]:
        """The temporary file, which is written on first use. Each of its batches is one block."""
        with scratch_space():
            spool = tempfile.NamedTemporaryFile(prefix="ctr-", suffix=".arrow")  # noqa: SIM115
        self._produce(partial(_write_blocks, spool.name))
        return spool

    def _produce(self, keep: Callable[[Any], None]) -> None:
        """Call `keep` with a reader of the stream."""
        with pa.RecordBatchReader.from_stream(self._stream) as reader:
            keep(reader)


class SqlFile(ArrowStream):
    """The result of a file of DuckDB SQL."""

    def __init__(self, file: File) -> None:
        self.name = file.name
        self.file = file
        self.query = Query(file)

    def _produce(self, keep: Callable[[Any], None]) -> None:
        self.query.run(keep)


def _write_blocks(path: str, reader: Any) -> None:
    with scratch_space(), pa.ipc.new_stream(path, reader.schema) as writer:
        for batch in _batches_of(reader):
            step = block_rows(cells_per_row(batch))
            for start in range(0, len(batch), step):
                writer.write_batch(batch[start : start + step])


def _batches_of(reader: Any) -> Iterator[pa.RecordBatch]:
    try:
        yield from reader
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"its rows cannot be read: {error}") from error
