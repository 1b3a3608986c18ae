"""A source of rows: any number of inputs, read in order."""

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
from ctr.readers.formats.sparse import Matrix
from ctr.readers.inference.first_rows import FirstRows
from ctr.readers.inference.infer import infer_schema
from ctr.readers.io.files import STDIN, File, find_files
from ctr.readers.io.partitions import PartitionedFile, folder_values, own_columns, varying_keys
from ctr.readers.io.text import TextFile
from ctr.readers.parts import BadRow, Header, InputPart, ParsedBlock, Piece, blaming
from ctr.readers.rows.row_reader import RowReader
from ctr.readers.skips import Skips
from ctr.readers.values.cells import CellTable
from ctr.readers.values.labels import labels_of
from ctr.readers.values.totals import TOTALS
from ctr.schema import ReadOptions, Roles, Schema

Data: TypeAlias = Any
"""A path, folder, glob, URL or "-", a list of them, a frame, an Arrow stream, a list of dicts, or a
`Source`."""

Chunk = TypeVar("Chunk")
_SAMPLE_ROWS = 100_000
_SAMPLE_CELLS = 8_000_000
_SAMPLE_BYTES = 64 << 20
_log = logging.getLogger("ctr")


class Source:
    """Rows that can be read again and again, unless they come from a pipe."""

    def __init__(self, parts: list[InputPart], options: ReadOptions, quiet: bool = False) -> None:
        """A pass ends by reporting its skipped rows, unless the source is `quiet`."""
        self.parts, self.options, self.quiet = parts, options, quiet
        self.skips = Skips()
        """The bad rows that the latest pass left out."""
        self._known: set[str] | None = None
        """After inference, the columns that it saw or that have been reported, in lower case."""

    @property
    def skipped(self) -> int:
        """How many they were."""
        return self.skips.rows

    @property
    def columns(self) -> tuple[str, ...]:
        """The names in the first input."""
        with blaming(self.parts[0].name):
            return widened(self.parts[0], self.parts[0].header(), None).names

    @property
    def paths(self) -> tuple[str, ...]:
        """The local files that are read."""
        files: list[File] = [part.file for part in self.parts if hasattr(part, "file")]
        return tuple(dict.fromkeys(file.path for file in files if not file.system and file.path != STDIN))

    @property
    def has_pipe(self) -> bool:
        """Whether any input can be read only once."""
        return any(part.file.size is None for part in self.parts if hasattr(part, "file"))

    @property
    def size(self) -> int | None:
        """The stored bytes, if all inputs are files."""
        sizes = [part.size for part in self.parts if part.size is not None]
        return sum(sizes) if len(sizes) == len(self.parts) else None

    def infer(self, roles: Roles, labels: Any = None) -> Schema:
        """The schema that the first rows suggest. `labels` are for data that has no label column."""
        labels = None if labels is None else labels_of(labels)
        sample = self._sample(bool(roles.impressions))
        with blaming(self.parts[0].name):
            if labels is not None and len(labels) < sample.rows:
                raise DataError(f"there are more rows than the {len(labels):,} labels")
            schema = infer_schema(sample, roles, labels, self.options)
        self._known = set(map(str.casefold, sample.header.names))
        unnamed = sample.header.positional or self.options.names
        return replace(schema, positions=own_columns(sample.header).names) if unnamed else schema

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
        """The rows in order, in chunks that are never empty. `grouped` also reads the schema's group."""
        group = schema.group if grouped else None
        needed = [
            *schema.feature_names,
            *keep,
            *filter(None, [group]),
            *(schema.outcome_names if labelled else ()),
        ]

        def prepare(part: InputPart) -> tuple[Header, Callable[[CellTable], tuple[Rows, list[BadRow]]]]:
            header = widened(part, part.header(schema), needed)
            layout = RowReader(schema, header, labelled, keep, group)
            layout.settle_date_order(self.options.date_order, lambda: top_rows(part, header))
            return header, layout.convert

        return self.converted(prepare, Rows.take, threads, progress, bool(schema.impressions))

    def shards(self, count: int) -> list["Source"]:
        """At most `count` picklable sources of similar size, which hold these rows in order."""
        sizes = [max(part.size or 1, 1) for part in self.parts]
        total, parts = sum(sizes), []
        for part, size in zip(self.parts, sizes, strict=True):
            with blaming(part.name):
                stretches = part.cut(-(-count * size // total))
            parts += [(stretch, size / len(stretches)) for stretch in stretches]
        shards: dict[int, list[InputPart]] = {}
        done = 0.0
        for part, share in parts:
            shards.setdefault(int((done + share / 2) / total * count), []).append(part)
            done += share
        return [Source(shard, self.options, self.quiet) for shard in shards.values()]

    def converted(
        self,
        prepare: Callable[[InputPart], tuple[Header, Callable[[CellTable], tuple[Chunk, list[BadRow]]]]],
        take: Callable[[Chunk, Array], Chunk],
        threads: int,
        progress: Advance | None,
        has_totals: bool = False,
    ) -> Iterator[Chunk]:
        """Chunks of any kind: `prepare` gives each input's converter, and `take` leaves bad rows out."""
        self.skips = Skips()
        for part in self.parts:
            with blaming(part.name):
                header, convert = prepare(part)
            self._report_new_columns(part, header.names)

            def work(piece: Piece, convert: Any = convert) -> tuple[Piece, ParsedBlock, Chunk]:
                block = piece.parse()
                chunk, faults = convert(block.table)
                block.faults += [fault._replace(at=int(block.origin[fault.at])) for fault in faults]
                return piece, block, chunk

            for piece, block, chunk in _blamed(part, ordered_map(work, part.pieces(header), threads)):
                rows = len(block.origin)
                self._report_new_columns(part, block.unknown)
                if block.faults:
                    self._skip(part, piece.first, block, has_totals)
                    good = np.flatnonzero(~np.isin(block.origin, [fault.at for fault in block.faults]))
                    chunk, rows = take(chunk, good), len(good)
                if progress:
                    progress(piece.size)
                if rows:
                    yield chunk
        if not self.quiet:
            self.skips.report()

    def _skip(self, part: InputPart, first: int, block: ParsedBlock, has_totals: bool) -> None:
        """Count a block's bad rows, or refuse the first. Rows of totals are neither."""
        faults = {fault.at: fault for fault in reversed(block.faults)}
        for fault in block.faults if has_totals else ():
            line = b"" if block.text is None else block.text[fault.at : fault.at + 100].tobytes()
            if fault.kind == "totals" or TOTALS.match(line.decode(errors="replace")):
                faults.pop(fault.at, None)

        def message(at: int) -> str:
            number = first + (at if block.text is None else count_lines(block.text, at))
            return f"{part.name}, {part.unit} {number}: {faults[at].reason}"

        labels = sum(fault.kind == "label" for fault in faults.values())
        if faults and not self.options.skip_bad_rows:
            advice = "" if labels else " (`reading.skip_bad_rows` leaves such rows out)"
            raise DataError(message(min(faults)) + advice)
        self.skips.add(Skips(len(faults), [message(at) for at in sorted(faults)[: self.skips.room]], labels))

    def _report_new_columns(self, part: InputPart, names: Iterable[str]) -> None:
        if self._known is not None and (
            new := [name for name in names if name.casefold() not in self._known]
        ):
            self._known.update(map(str.casefold, new))
            _log.warning(
                f"{part.name}: the rows that the columns were inferred from lack "
                f"{', '.join(map(repr, new[:12]))}, "
                "so training ignores that. To use it, put some rows that have it first."
            )

    def _sample(self, has_totals: bool) -> FirstRows:
        tables: list[tuple[CellTable, Array]] = []
        rows = size = 0
        top = None
        for part in self.parts:
            with blaming(part.name):
                header = widened(part, part.header(), None)
                top = top or header
                found = range(len(top.names)) if header.names == top.names else map(header.find, top.names)
                places = np.array([-1 if at is None else at for at in found], np.int64)
                if (places < 0).any():
                    continue  # Whether it lacks anything needed comes out when it is read.
            for piece in _blamed(part, part.pieces(header, peek=True)):
                block = piece.parse()
                if block.faults and not self.options.skip_bad_rows:
                    self._skip(part, piece.first, block, has_totals)
                tables += [(block.table, places)] if len(block.origin) else []
                rows += len(block.origin)
                size += _bytes(block)
                if rows >= min(_SAMPLE_ROWS, _SAMPLE_CELLS // (len(places) + 1)) or (
                    rows and size > _SAMPLE_BYTES
                ):
                    return FirstRows(top, tables, is_whole=False)
        if top is None or not rows:
            raise DataError(f"{self.parts[0].name}: there are no rows")
        return FirstRows(top, tables, is_whole=True)


def top_rows(part: InputPart, header: Header) -> CellTable | None:
    return next((piece.parse().table for piece in part.pieces(header, peek=True)), None)


def widened(part: InputPart, header: Header, needed: Sequence[str] | None) -> Header:
    """An open header with the columns of later rows: until all the `needed` are in, or else of a sample."""
    if not header.open or (needed is not None and _has_all(header, needed)):
        return header
    wide, rows, size = header, 0, 0
    for piece in part.pieces(header, peek=True):
        block = piece.parse()
        wide = replace(wide, names=tuple(dict.fromkeys([*wide.names, *block.unknown])))
        rows, size = rows + len(block.origin), size + _bytes(block)
        if needed is not None and _has_all(wide, needed):
            break
        # What is peeked from a pipe stays in memory.
        if (needed is None or part.size is None) and (rows >= _SAMPLE_ROWS or size > _SAMPLE_BYTES):
            break
    return wide


def _has_all(header: Header, names: Sequence[str]) -> bool:
    return all(header.find(name) is not None for name in names)


def _bytes(block: ParsedBlock) -> int:
    return block.nbytes if block.text is None else len(block.text)


def _blamed(part: InputPart, items: Iterator[Chunk]) -> Iterator[Chunk]:
    with blaming(part.name):
        yield from items


def open_source(data: Data, options: ReadOptions = ReadOptions()) -> Source:  # noqa: B008 - frozen
    """Data of any kind as a `Source`. Files are found now and read later."""
    if isinstance(data, Source):
        return data
    parts = _parts(data, options)
    files = {at: part.file for at, part in enumerate(parts) if hasattr(part, "file")}
    keys = varying_keys(list(files.values()))
    for at, file in files.items():
        if folder_values(file.path) and file.suffix != ".sql":
            parts[at] = PartitionedFile(parts[at], file, keys)
    # Spark and Hadoop leave parts of no bytes among the others.
    filled = [part for part in parts if part.size != 0] or parts
    if empty := len(parts) - len(filled):
        first = next(part.name for part in parts if part.size == 0)
        _log.warning(f"Passing over the empty file {first}" + f" and {empty - 1:,} more" * (empty > 1) + ".")
    return Source(filled, options)


def collected(data: Data) -> Data:
    """The rows of a polars LazyFrame; anything else as it is."""
    return data.collect() if hasattr(data, "collect_schema") and hasattr(data, "collect") else data


def _parts(data: Data, options: ReadOptions) -> list[InputPart]:
    if isinstance(data, str | os.PathLike):
        return [_file_part(file, options) for file in find_files(data)]
    if isinstance(data, list | tuple) and data and isinstance(data[0], Mapping):
        return [DictRecords(data)]
    if hasattr(data, "tocsr"):
        return [Matrix(data.tocsr())]
    if isinstance(data, list | tuple):
        if not data:
            raise DataError("there are no rows: the list is empty")
        return [part for item in data for part in _parts(item, options)]
    data = collected(data)
    if hasattr(data, "iloc") or isinstance(data, np.ndarray):
        if data.ndim != 2:
            raise DataError(f"expected a table with rows and columns, not an array of shape {data.shape}")
    elif hasattr(data, "__arrow_c_stream__"):
        import pyarrow as pa

        from ctr.readers.formats.arrow_stream import ArrowStream

        data = data.to_arrow() if hasattr(data, "to_arrow") else data
        if not isinstance(data, pa.Table):
            return [ArrowStream(partial(pa.RecordBatchReader.from_stream, data), "the stream")]
    else:
        raise DataError(
            "expected files, a frame, an array, an Arrow stream or a list of dicts, not "
            f"{type(data).__name__}"
        )
    from ctr.readers.formats.columnar import Frame

    return [Frame(np.asarray(data) if isinstance(data, np.ndarray) else data)]


def _file_part(file: File, options: ReadOptions) -> InputPart:
    if file.suffix == ".sql":
        from ctr.readers.formats.arrow_stream import Query

        return Query(file)
    if options.format == "parquet" or (not options.format and is_parquet(file)):
        from ctr.readers.formats.columnar import ParquetFile

        return ParquetFile(file)
    return (TextWithSideFiles if has_side_files(file) else TextFile)(file, options)


def is_parquet(file: File) -> bool:
    """By its extension, or else by its first bytes."""
    if file.suffix in (".parquet", ".pq"):
        return True
    if file.suffix in (".csv", ".tsv") or file.size is None:
        return False
    with suppress(OSError), file.open() as stream:
        return stream.read(5) == b"PAR1\x15"
    return False
