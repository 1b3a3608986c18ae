"""Streams of Arrow batches, and the DuckDB queries that give them."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from pathlib import PurePath
from typing import IO, Any, NoReturn

import pyarrow as pa

from ctr._core.output import scratch_space
from ctr.errors import DataError, require
from ctr.readers.formats.columnar import batch_block, cells_a_row
from ctr.readers.io.files import File
from ctr.readers.parts import Header, InputPart, Piece, block_rows, column_names
from ctr.schema import Schema


class ArrowStream(InputPart):
    """The batches are taken once, and kept in a temporary file. So every pass sees the same rows in the
    same order, though a stream cannot be read twice and a query need not repeat its order."""

    def __init__(self, reader: Callable[[], AbstractContextManager[Any]], name: str) -> None:
        self._reader, self.name = reader, name

    def header(self, schema: Schema | None = None) -> Header:
        with pa.OSFile(self._spool.name) as file:
            return Header(column_names(pa.ipc.open_stream(file).schema.names))

    def pieces(self, header: Header, peek: bool = False) -> Iterator[Piece]:
        done = 0
        with pa.OSFile(self._spool.name) as file:
            for batch in pa.ipc.open_stream(file):
                yield Piece(partial(batch_block, batch), 1 + done)
                done += len(batch)

    def cut(self, count: int) -> NoReturn:
        raise DataError("a query or an Arrow stream cannot be shared out: write its rows to Parquet first")

    def __reduce__(self) -> NoReturn:
        self.cut(1)

    @cached_property
    def _spool(self) -> IO[bytes]:
        with scratch_space():
            spool = tempfile.NamedTemporaryFile(prefix="ctr-", suffix=".arrow")  # noqa: SIM115
        with (
            self._reader() as reader,
            scratch_space(),
            pa.ipc.new_stream(spool.name, reader.schema) as writer,
        ):
            for batch in _batches_of(reader):
                step = block_rows(cells_a_row(batch))
                for start in range(0, len(batch), step):
                    writer.write_batch(batch[start : start + step])
        return spool


class Query(ArrowStream):
    """The result of the last statement in a file of DuckDB's SQL."""

    def __init__(self, file: File) -> None:
        super().__init__(partial(_result, file), file.name)
        self.file = file


def _batches_of(reader: Any) -> Iterator[pa.RecordBatch]:
    try:
        yield from reader
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"its rows cannot be read: {error}") from error


@contextmanager
def _result(file: File) -> Iterator[Any]:
    duckdb = require("duckdb", "sql")
    with file.unpacked() as (stream, _):
        text = stream.read()
    with tempfile.TemporaryDirectory(prefix="ctr-") as scratch:
        settings = {"autoinstall_known_extensions": False, "temp_directory": scratch}
        try:
            with duckdb.connect(config=settings) as connection:
                connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
                connection.execute("SET file_search_path = ?", [str(PurePath(file.path).parent)])
                if (rows := connection.sql(text.decode("utf-8-sig"))) is None:
                    raise DataError("its last statement must be a query, such as a SELECT")
                yield pa.RecordBatchReader.from_stream(rows)
        except UnicodeDecodeError:
            raise DataError("the query is not UTF-8 text") from None
        except duckdb.Error as error:
            raise DataError(f"the query failed: {error}") from None
