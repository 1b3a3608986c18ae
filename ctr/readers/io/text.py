"""Reads text files, workbooks and pipes in blocks of whole records."""

import codecs
import io
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from ctr.dataset.rows import Array
from ctr.errors import DataError
from ctr.readers import limits
from ctr.readers.formats.delimited_kernels import NEWLINE, count_lines, record_ends
from ctr.readers.formats.detection import TextFormat, detect_format, encoding_of, parse_text
from ctr.readers.formats.workbook import WORKBOOK_SIGNATURES, sheet_as_csv
from ctr.readers.io.files import File
from ctr.readers.parts import Header, InputPart, Piece
from ctr.readers.values.cells import PADDING, padded
from ctr.schema import ReadOptions, Schema

BLOCK_BYTES = 1 << 20  # A block and its cells are about the size of a core's cache.
_MOST_CELLS = 4_000_000  # in one block of JSON Lines
_NO_ENDS = np.empty(0, np.int64)
# The encodings that a byte-order mark declares. UTF-32 is first, since one of its marks starts as UTF-16's.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}

_TextChunk = tuple[bytes, int]  # some UTF-8, and the number of stored bytes that it came from


class _ByteRange(NamedTuple):
    """A range of whole records in a file."""

    start: int
    stop: int
    first_line: int


@dataclass
class TextFile(InputPart):
    """A file or pipe in any of the text formats. If `span` is given, only that range of the file."""

    file: File
    options: ReadOptions
    span: _ByteRange | None = None

    unit = "line"

    def __post_init__(self) -> None:
        self.name = self.file.name
        self.size = self.span.stop - self.span.start if self.span else self.file.size
        self._encoding = encoding_of(self.options)
        # `header` detects the format, and the line on which the first record is.
        self._format: TextFormat
        self._first_line = 1
        self._sheet: bytes | None = None  # A workbook is converted to CSV only once.
        self.is_read_once = self.file.size is None
        self._pipe: Iterator[_TextChunk] | None = None
        # What has been peeked from a pipe. None once the pipe has been used up.
        self._peeked: list[_TextChunk] | None = []
        # Whether the text is the stored bytes unchanged, so that a range of it can be read by seeking.
        self._is_seekable = not self.file.compression and self.file.size is not None

    def header(self, schema: Schema | None = None) -> Header:
        head = b""
        with closing(self._chunks(peek=True)) as chunks:
            for data, _ in chunks:
                head += data
                if head.count(b"\n") > 2 or len(head) > limits.RECORD_BYTES:
                    if len(data) >= BLOCK_BYTES:  # The file may go on, so the last line may be incomplete.
                        head = head[: head.rfind(b"\n") + 1]
                    break
        options = self.options
        if self._sheet is not None:
            options = replace(options, format="csv", separator=",", decimal=options.decimal or ".")
        self._format = detect_format(head, self.file.suffix, options, schema)
        self._first_line = 1 + head.count(b"\n", 0, self._format.header_bytes)
        return self._format.header(schema)

    def pieces(self, header: Header, peek: bool = False) -> Iterator[Piece]:
        parse = partial(parse_text, self._format, header=header)
        # Even a short JSON line takes a cell for every column, so a block of them may have to be split.
        most_lines = _MOST_CELLS // (len(header.names) + 1)
        for block, line, size in self._blocks(peek):
            texts = _split_by_lines(block, most_lines) if header.open else [block]
            for index, text in enumerate(texts):
                yield Piece(partial(parse, text), line + index * most_lines, size if index == 0 else 0)

    def cut(self, count: int) -> list[InputPart]:
        if self.size is None:
            raise DataError("it is a pipe, which cannot be shared out: save it to a file")
        self.header()
        if count == 1 or self.span or not self._is_seekable or not self.size:
            return [self]
        # A quoted cell may hold line breaks, so only a scan from the top can tell where records end.
        block_start = self._format.header_bytes
        starts = [(block_start, self._first_line)]
        for text, line, _ in self._blocks(peek=True):
            block_size = len(text) - PADDING
            while len(starts) < count:
                target = self.size * len(starts) // count - block_start
                if target >= block_size:
                    break
                end = self._last_record_end(text, max(target, 0))
                starts.append((block_start + end, line + count_lines(text, end)))
            block_start += block_size
        ranges: list[InputPart] = [
            replace(self, span=_ByteRange(start, stop, line))
            for (start, line), (stop, _) in pairwise([*starts, (self.size, 0)])
            if stop > start
        ]
        return ranges or [self]

    def _last_record_end(self, text: Array, size: int) -> int:
        """Return where the last complete record in the first `size` bytes ends, or 0 if there is none."""
        return record_ends(text, size, self._format.separator, _NO_ENDS)

    def _blocks(self, peek: bool) -> Iterator[tuple[Array, int, int]]:
        """Yield padded texts of whole records, each with its first line's number and its stored size."""
        chunks: Iterator[_TextChunk]
        if self.span and not peek:
            chunks = self._read_range(self.span)
            to_skip = 0
            line = self.span.first_line
        else:
            chunks = self._chunks(peek)
            to_skip = self._format.header_bytes
            line = self._first_line
        unfinished = np.empty(0, np.uint8)  # the start of a record that the next chunk completes
        stored_size = 0  # the stored bytes read since the last block
        for data, size in chunks:
            new_text = np.frombuffer(data, np.uint8)[to_skip:]
            to_skip = max(to_skip - len(data), 0)
            stored_size += size
            text = np.concatenate([unfinished, new_text, np.zeros(PADDING, np.uint8)])
            length = len(text) - PADDING
            end = self._last_record_end(text, length)
            if length > limits.RECORD_BYTES and not self._last_record_end(text, limits.RECORD_BYTES):
                raise DataError(f"line {line} is longer than the limit of {limits.RECORD_BYTES >> 20} MB")
            unfinished = text[end:length].copy()
            if end:
                text[end : end + PADDING] = 0
                lines = count_lines(text, end)  # now, because parsing changes the text in place
                yield text[: end + PADDING], line, stored_size
                line += lines
                stored_size = 0
        if len(unfinished) or stored_size:
            ending = np.frombuffer(b"\n" + bytes(PADDING), np.uint8)
            yield np.concatenate([unfinished, ending]), line, stored_size

    def _read_range(self, span: _ByteRange) -> Iterator[_TextChunk]:
        with self.file.unpacked() as (stream, _):
            stream.seek(span.start)
            for offset in range(span.start, span.stop, BLOCK_BYTES):
                data = stream.read(min(BLOCK_BYTES, span.stop - offset))
                yield data, len(data)

    def _chunks(self, peek: bool) -> Generator[_TextChunk, None, None]:
        """Yield the text from the top. What is peeked from a pipe is kept; if that is all of it, for good."""
        if self.file.size is not None:
            yield from self._read_all()
            return
        self._pipe = self._pipe or self._read_all()
        if self._peeked is None:
            raise DataError("it is a pipe, which can be read only once: save it to a file")
        peeked = self._peeked
        if self.is_read_once and not peek:
            self._peeked = None
        yield from peeked[:]
        for chunk in self._pipe:
            if peek:
                peeked.append(chunk)
            yield chunk
        if peek:
            self.is_read_once = False

    def _read_all(self) -> Iterator[_TextChunk]:
        """Yield the whole file, decompressed and converted to UTF-8."""
        with self.file.unpacked() as (stream, stored):
            chunks = iter(partial(stream.read, BLOCK_BYTES), b"")
            chunks = self._as_utf8(chunks)
            first = next(chunks, b"")
            chunks = chain([first], chunks)
            if b"\r" in first and b"\n" not in first:  # Lines end as on the classic Mac OS.
                self._is_seekable = False
                chunks = (data.replace(b"\r", b"\n") for data in chunks)
            done = 0
            for data in chunks:
                offset = done + len(data) if self.file.size is None else stored.tell()
                yield data, offset - done
                done = offset

    def _as_utf8(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Convert a workbook, or text in the encoding of its byte-order mark or else of the options."""
        first = next(chunks, b"")
        chunks = chain([first], chunks)
        if first.startswith(WORKBOOK_SIGNATURES):
            self._is_seekable = False
            if self._sheet is None:
                self._sheet = sheet_as_csv(b"".join(chunks), self.name, self.options.decimal or ".")
            return iter(partial(io.BytesIO(self._sheet).read, BLOCK_BYTES), b"")
        encoding = next((name for name, marks in _MARKS.items() if first.startswith(marks)), self._encoding)
        if encoding == "utf-8":
            return chunks
        self._is_seekable = False
        return _to_utf8(chunks, encoding)


def _split_by_lines(text: Array, most_lines: int) -> list[Array]:
    """Split padded text into padded texts of at most `most_lines` lines each."""
    if count_lines(text, len(text) - PADDING) <= most_lines:
        return [text]
    ends = np.flatnonzero(text == NEWLINE)[:-1][most_lines - 1 :: most_lines] + 1
    return [padded(part.data) for part in np.split(text[:-PADDING], ends)]


def _to_utf8(chunks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(chunks, encoding):
            yield text.encode()
    except UnicodeError as error:
        raise DataError(f"it is not {encoding} text ({error}): check `reading.encoding`") from error
