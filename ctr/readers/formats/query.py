"""Runs a file of SQL in DuckDB. This module is light: it imports DuckDB and Arrow only to run a query."""

import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from ctr.errors import DataError, require
from ctr.readers.io.files import File
from ctr.readers.parts import InputPart, blaming

_CSV_BUFFER_BYTES = 32_000_000  # DuckDB's default
# How many CSV buffers must fit within a limit on memory. DuckDB holds a few for each thread and file.
_CSV_BUFFERS = 16
_INTERRUPT_SECONDS = 0.05


@dataclass
class Query:
    """A file of DuckDB SQL, whose last statement gives the rows.

    Attributes:
        file: The file of SQL.
        threads: The most threads that DuckDB may use, or None for its default.
        memory: The most bytes that DuckDB may hold before it spills to disk, or None for its default.
        opened: The paths that DuckDB opened, once the query has run.
    """

    file: File
    threads: int | None = None
    memory: int | None = None
    opened: list[str] = field(default_factory=list)

    def run(self, keep: Callable[[Any], None]) -> None:
        """Run the statements, and call `keep` with an Arrow reader of the last one's result."""
        import pyarrow as pa

        duckdb = require("duckdb", "sql")
        with self.file.unpacked() as (stream, _):
            try:
                text = stream.read().decode("utf-8-sig")
            except UnicodeDecodeError:
                raise DataError("the query is not UTF-8 text") from None
        options = self._reader_options()
        text = _with_reader_options(text, options)

        def work(connection: Any) -> None:
            # FROM 'log.csv' stands for a call of read_csv_auto, and a macro of that name takes its place.
            for reader in ("read_csv", "read_json"):
                call = f"{reader}(path{_as_arguments(options[reader])})"
                connection.execute(f"CREATE TEMP MACRO {reader}_auto(path) AS TABLE FROM {call}")
            rows = connection.sql(text)
            if rows is None:
                raise DataError("its last statement must be a query, such as a SELECT")
            keep(pa.RecordBatchReader.from_stream(rows))
            opened = "SELECT DISTINCT message ->> 'path' FROM duckdb_logs WHERE type = 'FileSystem'"
            self.opened = [os.path.realpath(path) for (path,) in connection.execute(opened).fetchall()]

        try:
            with self._connected(duckdb) as connection:
                _run_interruptibly(work, connection)
        except duckdb.Error as error:
            raise DataError(f"the query failed: {error}") from None

    @contextmanager
    def _connected(self, duckdb: Any) -> Iterator[Any]:
        with tempfile.TemporaryDirectory(prefix="ctr-") as scratch:
            settings: dict[str, Any] = {"autoinstall_known_extensions": False, "temp_directory": scratch}
            if self.threads:
                settings["threads"] = self.threads
            if self.memory:
                settings["memory_limit"] = f"{self.memory}B"
            folder = os.path.dirname(self.file.path)
            if "," in folder:  # DuckDB splits its search path at commas, and has no way to escape one
                link = Path(scratch, "folder")
                link.symlink_to(folder)
                folder = str(link)
            with duckdb.connect(config=settings) as connection:
                connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
                # Otherwise a table's name could resolve to one of our Python variables.
                connection.execute("SET python_enable_replacements = false")
                connection.execute("SET file_search_path = ?", [folder])
                connection.execute("CALL enable_logging('FileSystem')")
                yield connection

    def _reader_options(self) -> dict[str, dict[str, int]]:
        """Return the options that each of DuckDB's readers of text gets, unless the query gives them.

        By default, DuckDB takes a column's type from the first rows of the first files, and casts later
        values to it in silence, as 2.6 to 3. With -1, it looks at all the rows of all the files.
        """
        csv = {"sample_size": -1, "files_to_sniff": -1}
        if self.memory:
            csv["buffer_size"] = min(self.memory // _CSV_BUFFERS, _CSV_BUFFER_BYTES)
        json = {"sample_size": -1, "maximum_sample_files": -1}
        return {"read_csv": csv, "read_json": json, "read_ndjson": json}


def limit_queries(parts: Iterable[InputPart], threads: int | None, memory: int | None) -> None:
    """Set the threads and bytes of memory that any queries among `parts` may use. None changes nothing."""
    for part in parts:
        if query := getattr(part, "query", None):
            query.threads = threads or query.threads
            query.memory = memory or query.memory


def opened_by_queries(parts: Iterable[InputPart]) -> Iterator[str]:
    """Yield the paths that any queries among `parts` read or write. A query runs now, if it has not yet."""
    for part in parts:
        if query := getattr(part, "query", None):
            with blaming(part.name):
                part.header()
            yield from query.opened


def _run_interruptibly(work: Callable[[Any], None], connection: Any) -> None:
    """Call `work(connection)` on another thread, so that this one is free to handle Ctrl-C or SIGTERM."""
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work, connection)
        try:
            running.result()
        finally:
            while not running.done():  # an interrupt that comes between two statements is lost
                connection.interrupt()
                wait([running], _INTERRUPT_SECONDS)


def _with_reader_options(sql: str, options: dict[str, dict[str, int]]) -> str:
    """Add to each call of a reader those of its `options` that the call lacks.

    A reader's alias, such as read_csv_auto, is replaced by its plain name, since our macros take no options.
    """
    text = sql.encode()  # the tokenizer counts bytes
    # Spaces and comments stay at the end of the token before them.
    starts = [start for start, kind in require("duckdb", "sql").tokenize(sql) if kind.name != "comment"]
    tokens = [text[start:stop].decode() for start, stop in pairwise([0, *starts, len(text)])]
    # The names within each parenthesis that is open, and the index of the token before it.
    open_calls: list[tuple[set[str], int]] = []
    for index, token in enumerate(tokens):
        if token.startswith("("):
            open_calls.append((set(), index - 1))
        elif token.startswith(")") and open_calls:
            names, function = open_calls.pop()
            reader = _name(tokens[function]).removesuffix("_auto")
            if reader in options:
                lacking = {name: value for name, value in options[reader].items() if name not in names}
                tokens[function] = reader
                tokens[index] = _as_arguments(lacking) + token
        elif open_calls:
            open_calls[-1][0].add(_name(token))
    return "".join(tokens)


def _name(token: str) -> str:
    """Return the name that a token holds, in lower case, or nothing if it is a string or an operator."""
    name = re.match(r'"?(\w+)', token)
    return name[1].lower() if name else ""


def _as_arguments(options: dict[str, int]) -> str:
    return "".join(f", {name} = {value}" for name, value in options.items())
