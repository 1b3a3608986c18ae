"""`Source`, which reads any number of inputs in order, and `open_source`, which makes one."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ctr._core.progress import Advance
from ctr._core.threads import ordered_map
from ctr.dataset.rows import Array, Rows
from ctr.errors import DataError
from ctr.readers.formats.delimited_kernels import count_lines
from ctr.readers.formats.records import DictRecords
from ctr.readers.formats.side_files import TextWithSideFiles, has_side_files
from ctr.readers.formats.sparse import InMemorySparseMatrix
from ctr.readers.inference.infer import infer_schema
from ctr.readers.inference.object_fields import with_records_split
from ctr.readers.inference.sample import CellSample
from ctr.readers.inference.sampler import SAMPLE_BYTES, SAMPLE_ROWS, Sampler
from ctr.readers.io.files import STDIN, File, find_files
from ctr.readers.io.partitions import PartitionedFile, folder_values, varying_keys, without_folder_columns
from ctr.readers.io.text import TextFile
from ctr.readers.parts import BadRow, Header, InputPart, ParsedBlock, Piece, blaming
from ctr.readers.rows.fields import pieces_with_fields, with_fields
from ctr.readers.rows.row_reader import RowReader
from ctr.readers.skips import Skips
from ctr.readers.values.cells import CellTable
from ctr.readers.values.labels import labels_of
from ctr.readers.values.objects import outer_names
from ctr.readers.values.totals import TOTALS
from ctr.schema import ReadOptions, Roles, Schema

Data: TypeAlias = Any
"""Anything that `open_source` accepts: paths, a frame, an array, an Arrow stream, dicts or a `Source`."""

T = TypeVar("T")

_log = logging.getLogger("ctr")


class Source:
    """One or more inputs, read in order as a single table. Make one with `open_source`.

    A source can be read any number of times, unless an input is a pipe that is longer than its sample.

    Args:
        parts: The inputs, in order.
        options: How to parse them, and whether to skip bad rows.
        quiet: Whether to leave out the warnings about skipped rows that otherwise end each pass.

    Attributes:
        parts: The inputs, in order.
        options: How they are parsed.
        quiet: Whether skipped rows go unreported.
        skips: The tally of the bad rows that the latest pass left out.
    """

    def __init__(self, parts: list[InputPart], options: ReadOptions, quiet: bool = False) -> None:
        self.parts = parts
        self.options = options
        self.quiet = quiet
        self.skips = Skips()
        # In lower case, the columns that inference saw or that have been reported since. None before `infer`.
        self._known_columns: set[str] | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the first input's columns."""
        with blaming(self.parts[0].name):
            return with_later_columns(self.parts[0], self.parts[0].header(), None).names

    @property
    def paths(self) -> tuple[str, ...]:
        """The paths of the inputs that are local files."""
        files: list[File] = [part.file for part in self.parts if hasattr(part, "file")]
        return tuple(dict.fromkeys(file.path for file in files if not file.system and file.path != STDIN))

    @property
    def has_pipe(self) -> bool:
        """Whether any input can be read only once."""
        return any(part.is_read_once for part in self.parts)

    @property
    def size(self) -> int | None:
        """The stored bytes of all inputs, or None unless all are data files."""
        sizes = [part.size for part in self.parts if part.size is not None]
        return sum(sizes) if len(sizes) == len(self.parts) else None

    def first_header(self, schema: Schema, names: Iterable[str] = ()) -> Header:
        """Find out which columns the first input has.

        Args:
            schema: The columns of a model.
            names: Further columns that may be fields inside objects.

        Returns:
            The input's header, with the fields inside its objects that `schema` or `names` has.
        """
        part = self.parts[0]
        with blaming(part.name):
            header = with_later_columns(part, part.header(schema), None)
            return with_fields(header, names, [schema], partial(top_rows, part, header))

    def infer(self, roles: Roles, labels: Any = None) -> Schema:
        """Infer a schema from up to 100,000 rows, spread over the first million. This does not use up a pipe.

        Args:
            roles: What the user declares about the columns.
            labels: For data that has no label column, one label for each row, in any form that `labels_of`
                accepts.

        Returns:
            The schema, to pass to `rows`.

        Raises:
            DataError: If the rows cannot be read, a column in `roles` does not exist, or no column is a
                feature.
            SettingError: If no label is given, or `roles` contradicts itself.
        """
        if labels is not None:
            labels = labels_of(labels)
        sample = self._sample(has_totals=bool(roles.impressions), needs_places=labels is not None)
        with blaming(self.parts[0].name):
            if labels is not None:
                if len(labels) <= sample.places[-1]:
                    raise DataError(f"there are more rows than the {len(labels):,} labels")
                labels = labels[sample.places]
            split, roles = with_records_split(sample, roles)
            schema = infer_schema(split, roles, labels, self.options)
        names = map(str.casefold, split.header.names)
        self._known_columns = {known for name in names for known in (name, *outer_names(name))}
        if sample.header.positional or self.options.names:
            return replace(schema, positions=without_folder_columns(sample.header).names)
        return schema

    def rows(
        self,
        schema: Schema,
        *,
        labelled: bool,
        keep: Sequence[str] = (),
        grouped: bool = False,
        threads: int = 1,
        progress: Advance | None = None,
    ) -> Iterator[Rows]:
        """Read all the rows.

        Args:
            schema: The columns to read, from `infer` or from a model.
            labelled: Whether to read the labels and weights too.
            keep: Columns to return as they are written, in `Rows.text`.
            grouped: Whether to read the schema's group column, into `Rows.group`, and to check its
                propensities, as training does.
            threads: How many blocks to parse at a time. The result does not depend on it.
            progress: A function to call after each block, with the number of stored bytes that it took.

        Yields:
            The rows in order, in chunks that are never empty.

        Raises:
            DataError: If an input cannot be read or lacks a column, or if a row is bad and
                `options.skip_bad_rows` is not set.
        """
        group = schema.group if grouped else None
        needed = [*schema.input_names, *keep]
        if group:
            needed.append(group)
        if labelled:
            needed += schema.outcome_names

        def prepare(part: InputPart) -> tuple[Header, Callable[[CellTable], tuple[Rows, list[BadRow]]]]:
            header = with_later_columns(part, part.header(schema), needed, [schema])
            reader = RowReader(schema, header, labelled, keep, group, checks_propensity=grouped)
            reader.settle_date_order(self.options.date_order, lambda: top_rows(part, header))
            return header, reader.convert

        return self.converted(prepare, Rows.take, threads, progress, bool(schema.impressions))

    def shards(self, count: int) -> list["Source"]:
        """Split this source so that several processes can read it.

        Args:
            count: The most shards to make.

        Returns:
            Picklable sources of similar size, which together hold this source's rows in order.

        Raises:
            DataError: If an input is a pipe, a query or an Arrow stream.
        """
        sizes = [max(part.size or 1, 1) for part in self.parts]
        total = sum(sizes)
        sized_ranges = []
        for part, size in zip(self.parts, sizes, strict=True):
            with blaming(part.name):
                ranges = part.cut(-(-count * size // total))  # its share of `count`, rounded up
            sized_ranges += [(row_range, size / len(ranges)) for row_range in ranges]
        # Each range joins the shard in which its middle falls.
        shards: dict[int, list[InputPart]] = {}
        done = 0.0
        for row_range, share in sized_ranges:
            shards.setdefault(int((done + share / 2) / total * count), []).append(row_range)
            done += share
        return [Source(shard, self.options, self.quiet) for shard in shards.values()]

    def converted(
        self,
        prepare: Callable[[InputPart], tuple[Header, Callable[[CellTable], tuple[T, list[BadRow]]]]],
        take: Callable[[T, Array], T],
        threads: int,
        progress: Advance | None,
        has_totals: bool = False,
    ) -> Iterator[T]:
        """Read all the rows as chunks of any type. This is the general form of `rows`.

        Args:
            prepare: A function that is called for each input. It returns the input's header, and a function
                that converts a table of its cells to a chunk and a list of the bad rows.
            take: A function that selects the rows of a chunk by their indices, to leave out the bad ones.
            threads: How many blocks to parse and convert at a time.
            progress: A function to call after each block, with the number of stored bytes that it took.
            has_totals: Whether the inputs may have rows of totals, which are left out without an error.

        Yields:
            The chunks in order. None is empty.

        Raises:
            DataError: If an input cannot be read, or if a row is bad and `options.skip_bad_rows` is not set.
        """
        self.skips = Skips()
        for part in self.parts:
            with blaming(part.name):
                header, convert = prepare(part)
            self._report_new_columns(part, header.names)
            results = ordered_map(
                partial(_parse_and_convert, convert), pieces_with_fields(part, header), threads
            )
            for piece, block, chunk in _with_input_name(part, results):
                row_count = len(block.origin)
                self._report_new_columns(part, block.unknown_columns)
                if block.bad_rows:
                    self._skip_or_raise(part, piece.first, block, has_totals)
                    good = np.flatnonzero(~np.isin(block.origin, [row.position for row in block.bad_rows]))
                    chunk = take(chunk, good)
                    row_count = len(good)
                if progress:
                    progress(piece.size)
                if row_count:
                    yield chunk
        if not self.quiet:
            self.skips.report()

    def _skip_or_raise(self, part: InputPart, first: int, block: ParsedBlock, has_totals: bool) -> None:
        """Add a block's bad rows to `skips`, or raise an error for the first. Rows of totals are exempt."""
        # In reverse, so that a row with several faults keeps its first.
        bad_rows = {row.position: row for row in reversed(block.bad_rows)}
        left_out = len(bad_rows)
        if has_totals:
            for row in block.bad_rows:
                line = b"" if block.text is None else block.text[row.position : row.position + 100].tobytes()
                if row.kind == "totals" or TOTALS.match(line.decode(errors="replace")):
                    bad_rows.pop(row.position, None)

        def message(position: int) -> str:
            number = first + (position if block.text is None else count_lines(block.text, position))
            return f"{part.name}, {part.unit} {number}: {bad_rows[position].reason}"

        bad_labels = sum(row.kind == "label" for row in bad_rows.values())
        if bad_rows and not self.options.skip_bad_rows:
            advice = "" if bad_labels else " (`reading.skip_bad_rows` leaves such rows out)"
            raise DataError(message(min(bad_rows)) + advice)
        messages = [message(position) for position in sorted(bad_rows)[: self.skips.room]]
        self.skips.add(Skips(len(bad_rows), messages, bad_labels, totals=left_out - len(bad_rows)))

    def _report_new_columns(self, part: InputPart, names: Iterable[str]) -> None:
        """Warn, once for each, of the columns that inference did not see."""
        if self._known_columns is None:
            return
        new = [name for name in names if name.casefold() not in self._known_columns]
        if new:
            self._known_columns.update(map(str.casefold, new))
            listed = ", ".join(map(repr, new[:12]))
            _log.warning(
                f"{part.name}: the rows that the columns were inferred from lack {listed}, "
                "so training ignores that. To use it, put some rows that have it first."
            )

    def _sample(self, has_totals: bool, needs_places: bool) -> CellSample:
        """Read the sample that inference works on. Its columns are those of the first input."""
        first = self.parts[0]
        with blaming(first.name):
            first_header = with_later_columns(first, first.header(), None)
        # A block's place is known without parsing those before it only in a single table.
        is_one_table = len(self.parts) == 1 and first.unit == "row"
        spreads = not (self.has_pipe or first_header.sparse) and (is_one_table or not needs_places)
        sampler = Sampler(first_header, spreads)
        for part in self.parts:
            with blaming(part.name):
                header = first_header if part is first else with_later_columns(part, part.header(), None)
                positions = _positions_of(first_header.names, header)
            if positions is None:
                continue  # If the column that this input lacks is needed, reading it will say so.
            for piece in _with_input_name(part, part.pieces(header, peek=True)):
                if sampler.is_done:
                    return sampler.sample(has_reached_end=False)
                if sampler.wants_next():
                    block = piece.parse()
                    # Once blocks have been passed over, a bad row may not be the first. Reading reports it.
                    if block.bad_rows and not self.options.skip_bad_rows and sampler.stride == 1:
                        self._skip_or_raise(part, piece.first, block, has_totals)
                    sampler.add(block, positions, piece.first - 1 if is_one_table else sampler.rows)
        if not sampler.rows:
            raise DataError(f"{first.name}: there are no rows")
        return sampler.sample(has_reached_end=True)


def top_rows(part: InputPart, header: Header) -> CellTable | None:
    """Return the cells of an input's first block, or None if it has no block."""
    return next((piece.parse().table for piece in pieces_with_fields(part, header, peek=True)), None)


def with_later_columns(
    part: InputPart, header: Header, needed: Sequence[str] | None, schemas: Sequence[Schema] = ()
) -> Header:
    """Extend an open header, such as that of JSON Lines, with the columns that only later rows have.

    The search goes on until all the `needed` columns are found. If `needed` is None, it covers as many rows
    as inference reads. Any header gets the fields inside objects that are `needed` or in `schemas`.
    """

    def with_needed_fields(stored: Header) -> Header:
        return with_fields(stored, needed or (), schemas, partial(top_rows, part, stored))

    found = with_needed_fields(header)
    if not header.open or (needed is not None and _has_all(found, needed)):
        return found
    wide = header
    row_count = 0
    nbytes = 0
    for piece in part.pieces(header, peek=True):
        block = piece.parse()
        if not set(wide.names).issuperset(block.unknown_columns):
            wide = replace(wide, names=tuple(dict.fromkeys([*wide.names, *block.unknown_columns])))
            found = with_needed_fields(wide)
        row_count += len(block.origin)
        nbytes += block.nbytes
        if needed is not None and _has_all(found, needed):
            break
        # The search of a pipe is limited too, because what is peeked from a pipe stays in memory.
        if (needed is None or part.size is None) and (row_count >= SAMPLE_ROWS or nbytes > SAMPLE_BYTES):
            break
    return found


def _has_all(header: Header, names: Sequence[str]) -> bool:
    return all(header.find(name) is not None for name in names)


def _positions_of(names: tuple[str, ...], header: Header) -> Array | None:
    """Return the position of each of these columns in `header`, or None if it lacks any."""
    if names == header.names:
        return np.arange(len(names), dtype=np.int64)
    positions = [header.find(name) for name in names]
    return None if None in positions else np.array(positions, np.int64)


def _parse_and_convert(
    convert: Callable[[CellTable], tuple[T, list[BadRow]]], piece: Piece
) -> tuple[Piece, ParsedBlock, T]:
    """Do one thread's work on a piece. The block that is returned has the bad rows of both steps."""
    block = piece.parse()
    chunk, bad_rows = convert(block.table)
    block.bad_rows += [row._replace(position=int(block.origin[row.position])) for row in bad_rows]
    return piece, block, chunk


def _with_input_name(part: InputPart, items: Iterator[T]) -> Iterator[T]:
    """Yield from `items`, putting the input's name before any `DataError` that they raise."""
    with blaming(part.name):
        yield from items


def open_source(data: Data, options: ReadOptions = ReadOptions()) -> Source:  # noqa: B008 - frozen
    """Open data of any supported kind. Files are found now and read later.

    Args:
        data: One of these, or a list of them:

            - a path, folder, glob or URL, or `"-"` for standard input;
            - a pandas or polars frame, a polars `LazyFrame`, or an Arrow table or stream;
            - a 2-D array, whose columns are named `x0`, `x1` and so on, or a scipy sparse matrix;
            - a list of dicts.

            It may also be a single `Source`, which is returned as it is, with its own options.
        options: How to parse files, and whether to skip bad rows.

    Returns:
        A `Source` of the rows of all the inputs, in order.

    Raises:
        DataError: If a file does not exist, a folder holds no data files, or `data` is of another type.
        SettingError: If `options.encoding` is not a known encoding.
    """
    if isinstance(data, Source):
        return data
    parts = _input_parts(data, options)
    files = {index: part.file for index, part in enumerate(parts) if hasattr(part, "file")}
    keys = varying_keys(list(files.values()))
    for index, file in files.items():
        if folder_values(file.path) and file.suffix != ".sql":
            parts[index] = PartitionedFile(parts[index], file, keys)
    # Spark and Hadoop leave files of no bytes among the others.
    empty = [part for part in parts if part.size == 0]
    if 0 < len(empty) < len(parts):
        more = f" and {len(empty) - 1:,} more" if len(empty) > 1 else ""
        _log.warning(f"Passing over the empty file {empty[0].name}{more}.")
        parts = [part for part in parts if part.size != 0]
    return Source(parts, options)


def collected(data: Data) -> Data:
    """Collect a polars `LazyFrame` into a frame. Return anything else as it is."""
    return data.collect() if hasattr(data, "collect_schema") and hasattr(data, "collect") else data


def _input_parts(data: Data, options: ReadOptions) -> list[InputPart]:
    """Wrap each input in `data`. Types are told by their attributes, to import no library needlessly."""
    if isinstance(data, str | os.PathLike):
        return [_file_part(file, options) for file in find_files(data)]
    if isinstance(data, list | tuple) and data and isinstance(data[0], Mapping):
        return [DictRecords(data)]
    if hasattr(data, "tocsr"):
        return [InMemorySparseMatrix(data.tocsr())]
    if isinstance(data, list | tuple):
        if not data:
            raise DataError("there are no rows: the list is empty")
        return [part for item in data for part in _input_parts(item, options)]
    data = collected(data)
    if hasattr(data, "iloc") or isinstance(data, np.ndarray):
        if data.ndim != 2:
            raise DataError(f"expected a table with rows and columns, not an array of shape {data.shape}")
    elif hasattr(data, "__arrow_c_stream__"):
        import pyarrow as pa

        from ctr.readers.formats.arrow_stream import ArrowStream

        if hasattr(data, "to_arrow"):
            data = data.to_arrow()
        if not isinstance(data, pa.Table):
            return [ArrowStream(data)]
    else:
        raise DataError(
            "expected files, a frame, an array, an Arrow stream or a list of dicts, "
            f"not {type(data).__name__}"
        )
    from ctr.readers.formats.columnar import InMemoryTable

    return [InMemoryTable(np.asarray(data) if isinstance(data, np.ndarray) else data)]


def _file_part(file: File, options: ReadOptions) -> InputPart:
    if file.suffix == ".sql":
        from ctr.readers.formats.arrow_stream import SqlFile

        return SqlFile(file)
    if options.format == "parquet" or (not options.format and is_parquet(file)):
        from ctr.readers.formats.columnar import ParquetFile

        return ParquetFile(file)
    if has_side_files(file):
        return TextWithSideFiles(file, options)
    return TextFile(file, options)


def is_parquet(file: File) -> bool:
    """Return whether a file is Parquet, judging by its extension or else by its first bytes."""
    if file.suffix in (".parquet", ".pq"):
        return True
    if file.suffix in (".csv", ".tsv") or file.size is None:
        return False
    with suppress(OSError), file.open() as stream:
        return stream.read(5) == b"PAR1\x15"
    return False
