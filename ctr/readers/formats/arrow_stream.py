"""Inputs that arrive as a stream of Arrow batches, including the results of DuckDB queries."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from pathlib import PurePath
from typing import IO, Any, NoReturn

import pyarrow as pa

from ctr._core.output import scratch_space
from ctr.errors import DataError, require
from ctr.readers.formats.columnar import cells_per_row, parse_batch
from ctr.readers.io.files import File
from ctr.readers.parts import Header, InputPart, Piece, block_rows, column_names
from ctr.schema import Schema


class ArrowStream(InputPart):
    """A stream of Arrow batches, which is read once and kept in a temporary file.

    A stream cannot be read twice, and a query need not repeat its order. With the file, every pass sees the
    same rows in the same order.
    """

    def __init__(self, open_reader: Callable[[], AbstractContextManager[Any]], name: str) -> None:
        self._open_reader = open_reader
        self.name = name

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
        with (
            self._open_reader() as reader,
            scratch_space(),
            pa.ipc.new_stream(spool.name, reader.schema) as writer,
        ):
            for batch in _batches_of(reader):
                step = block_rows(cells_per_row(batch))
                for start in range(0, len(batch), step):
                    writer.write_batch(batch[start : start + step])
        return spool


class SqlFile(ArrowStream):
    """A file of DuckDB SQL, whose last statement gives the rows."""

    def __init__(self, file: File) -> None:
        super().__init__(partial(_run_query, file), file.name)
        self.file = file


def _batches_of(reader: Any) -> Iterator[pa.RecordBatch]:
    try:
        yield from reader
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"its rows cannot be read: {error}") from error


@contextmanager
def _run_query(file: File) -> Iterator[Any]:
    """Run a file's statements, and give a reader of the last one's result."""
    duckdb = require("duckdb", "sql")
    with file.unpacked() as (stream, _):
        text = stream.read()
    with tempfile.TemporaryDirectory(prefix="ctr-") as scratch:
        settings = {"autoinstall_known_extensions": False, "temp_directory": scratch}
        try:
            with duckdb.connect(config=settings) as connection:
                connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
                connection.execute("SET file_search_path = ?", [str(PurePath(file.path).parent)])
                rows = connection.sql(text.decode("utf-8-sig"))
                if rows is None:
                    raise DataError("its last statement must be a query, such as a SELECT")
                yield pa.RecordBatchReader.from_stream(rows)
        except UnicodeDecodeError:
            raise DataError("the query is not UTF-8 text") from None
        except duckdb.Error as error:
            raise DataError(f"the query failed: {error}") from None
