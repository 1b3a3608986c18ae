"""One Parquet file of a stream, read in Arrow batches.

Like a text file, it is known by checksums of its first rows and of those just before the mark, so a copy
is recognised however it was compressed or cut into row groups. The checksums are taken over those few rows
written as JSON Lines. Checkpoints hold them, so the way that the rows are written may not change.
"""

import json
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa
from pyarrow import types

from ctr.readers.formats.columnar import ParquetFile, as_text, plain
from ctr.readers.io.files import File
from ctr.readers.parts import blaming
from ctr.streaming.bookmarks import Mark
from ctr.streaming.sources.base import MakeParser, Records
from ctr.streaming.sources.logfile import TAIL_BYTES, LogFile

_HEAD_BYTES = 16 << 10
_JSON_ROWS_AT_ONCE = 16
_encode = json.JSONEncoder(ensure_ascii=False, default=str).encode


class ParquetLog(LogFile):
    """A Parquet file. Its mark's `line` is the number of the next row."""

    def __init__(self, file: File, make_parser: MakeParser) -> None:
        self.file = file
        self._make_parser = make_parser
        self._batches = self._read()
        self._line = 1
        self._tail = b""  # the JSON of the rows just before the line
        batches = self._read()
        self._first_batch = next(batches, None)
        self._head = bytearray()  # as much of the first rows' JSON as has been needed
        self._more_head = _json_pieces(
            () if self._first_batch is None else chain([self._first_batch], batches)
        )

    def first_bytes(self, size: int) -> bytes:
        while len(self._head) < size and (text := next(self._more_head, None)):
            self._head += text
        return bytes(self._head[:size])

    def go_to(self, mark: Mark) -> bool:
        self._rewind()
        batches = self._batches
        while self._line != mark.line and (batch := next(batches, None)) is not None:
            wanted = mark.line - self._line
            self._advance(batch[:wanted])
            self._batches = chain([batch[wanted:]], batches)
        return self._line == mark.line and zlib.crc32(self._tail) == mark.tail_crc

    def ends_before(self, mark: Mark) -> bool:
        return sum(map(len, self._read())) < mark.line - 1

    def records(self, mark: Mark | None, name: str, size: int) -> Iterator[tuple[Records, Mark]]:
        if self._first_batch is None:
            return
        parser = self._make_parser(self._first_batch, name)
        if mark is None:
            self._rewind()
            head = self.first_bytes(_HEAD_BYTES)
            mark = Mark(len(head), zlib.crc32(head))
        for block in self._batches:
            for start in range(0, len(block), size):
                batch = block[start : start + size]
                places = partial(_places, name, self._line, len(batch))
                records = Records(len(batch), partial(parser.parse, batch), places, partial(_row_json, batch))
                self._advance(batch)
                yield records, replace(mark, line=self._line, tail_crc=zlib.crc32(self._tail))

    def _read(self) -> Iterator[pa.RecordBatch]:
        with blaming(self.file.name):
            yield from filter(len, ParquetFile(self.file).batches())

    def _rewind(self) -> None:
        self._batches = self._read()
        self._line = 1
        self._tail = b""

    def _advance(self, batch: pa.RecordBatch) -> None:
        """Move past these rows. Only as many of the last as the checksum covers are written as JSON."""
        text = b""
        stop = len(batch)
        while stop and len(text) < TAIL_BYTES:
            start = max(stop - _JSON_ROWS_AT_ONCE, 0)
            text = _json_lines(batch[start:stop]) + text
            stop = start
        self._line += len(batch)
        self._tail = (self._tail + text)[-TAIL_BYTES:]


def _places(name: str, first: int, count: int) -> list[str]:
    return [f"{name}, row {row}" for row in range(first, first + count)]


def _row_json(batch: pa.RecordBatch, row: int) -> bytes:
    return _json_lines(batch[row : row + 1])


def _json_pieces(batches: Iterable[pa.RecordBatch]) -> Iterator[bytes]:
    for batch in batches:
        for start in range(0, len(batch), _JSON_ROWS_AT_ONCE):
            yield _json_lines(batch[start : start + _JSON_ROWS_AT_ONCE])


def _json_lines(batch: pa.RecordBatch) -> bytes:
    """Return a few rows as JSON Lines, for a checksum or a dead letter."""
    names = batch.schema.names
    rows = zip(*map(_python_values, batch.columns), strict=True)
    return "".join(_encode(dict(zip(names, row, strict=True))) + "\n" for row in rows).encode()


def _python_values(array: pa.Array) -> list[Any]:
    array = plain(array)
    if types.is_map(array.type):
        return [pairs and dict(pairs) for pairs in array.to_pylist()]
    is_bytes = types.is_binary(array.type) or types.is_large_binary(array.type)
    return (as_text(array) if is_bytes or types.is_float32(array.type) else array).to_pylist()
