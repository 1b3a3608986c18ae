"""Text files, read as blocks of whole records."""

import codecs
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise

import numpy as np

from ctr.dataset.rows import Array
from ctr.errors import DataError
from ctr.readers import limits
from ctr.readers.formats.delimited_kernels import NEWLINE, count_lines, record_ends
from ctr.readers.formats.detection import Format, encoding_of, parse_text, sniff
from ctr.readers.io.files import File
from ctr.readers.parts import Header, InputPart, Piece
from ctr.readers.values.cells import PADDING, padded
from ctr.schema import ReadOptions, Schema

BLOCK_BYTES = 1 << 20  # With its cells, about what a core has in cache.
_MOST_CELLS = 4_000_000
_NO_ENDS = np.empty(0, np.int64)

Chunk = tuple[bytes, int]  # UTF-8, and the stored bytes that it took


@dataclass
class TextFile(InputPart):
    file: File
    options: ReadOptions
    span: tuple[int, int, int] | None = None
    """The first byte, the end and the first line of a stretch."""

    unit = "line"

    def __post_init__(self) -> None:
        self.name, self._encoding = self.file.name, encoding_of(self.options)
        self.size = self.span[1] - self.span[0] if self.span else self.file.size
        self._format: Format
        self._top_line = 1
        self._pipe: Iterator[Chunk] | None = None
        self._peeked: list[Chunk] | None = []
        self._verbatim = not self.file.compression and self.file.size is not None

    def header(self, schema: Schema | None = None) -> Header:
        head = b""
        with closing(self._chunks(peek=True)) as chunks:
            for data, _ in chunks:
                head += data
                if head.count(b"\n") > 2 or len(head) > limits.RECORD_BYTES:
                    head = head[: head.rfind(b"\n") + 1] if len(data) >= BLOCK_BYTES else head
                    break
        self._format = sniff(head, self.file.suffix, self.options, schema)
        self._top_line = 1 + head.count(b"\n", 0, self._format.skip)
        return self._format.header(schema)

    def pieces(self, header: Header, peek: bool = False) -> Iterator[Piece]:
        parse = partial(parse_text, self._format, header=header)
        for text, line, size in self._blocks(peek):
            # A short JSON line still takes a cell for every column.
            most = _MOST_CELLS // (len(header.names) + 1)
            for number, part in enumerate(_in_parts(text, most) if header.open else [text]):
                yield Piece(partial(parse, part), line + number * most, 0 if number else size)

    def cut(self, count: int) -> list[InputPart]:
        if self.size is None:
            raise DataError("it is a pipe, which cannot be shared out: save it to a file")
        self.header()
        if count == 1 or self.span or not self._verbatim or not self.size:
            return [self]
        at = self._format.skip
        starts = [(at, self._top_line)]
        for text, line, _ in self._blocks(peek=True):
            size = len(text) - PADDING
            while len(starts) < count and (goal := self.size * len(starts) // count - at) < size:
                end = record_ends(text, max(goal, 0), self._format.separator, _NO_ENDS)
                starts.append((at + end, line + count_lines(text, end)))
            at += size
        bounds = pairwise([*starts, (self.size, 0)])
        return [replace(self, span=(a, b, line)) for (a, line), (b, _) in bounds if b > a] or [self]

    def _blocks(self, peek: bool) -> Iterator[tuple[Array, int, int]]:
        """Padded texts that end where a record does, each with its first line and its stored size."""
        stretch = None if peek else self.span
        skip, line = (0, stretch[2]) if stretch else (self._format.skip, self._top_line)
        rest, owed = np.empty(0, np.uint8), 0
        for data, size in self._stretch(*stretch[:2]) if stretch else self._chunks(peek):
            fresh, skip, owed = np.frombuffer(data, np.uint8)[skip:], max(skip - len(data), 0), owed + size
            text = np.concatenate([rest, fresh, np.zeros(PADDING, np.uint8)])
            filled = len(text) - PADDING
            end = record_ends(text, filled, self._format.separator, _NO_ENDS)
            if filled > limits.RECORD_BYTES and not record_ends(
                text, limits.RECORD_BYTES, self._format.separator, _NO_ENDS
            ):
                raise DataError(f"line {line} is longer than the limit of {limits.RECORD_BYTES >> 20} MB")
            rest = text[end:filled].copy()
            if end:
                text[end : end + PADDING] = 0
                lines = count_lines(text, end)
                yield text[: end + PADDING], line, owed
                line, owed = line + lines, 0
        if len(rest) or owed:
            yield np.concatenate([rest, np.frombuffer(b"\n" + bytes(PADDING), np.uint8)]), line, owed

    def _stretch(self, start: int, stop: int) -> Iterator[Chunk]:
        with self.file.unpacked() as (stream, _):
            stream.seek(start)
            for at in range(start, stop, BLOCK_BYTES):
                data = stream.read(min(BLOCK_BYTES, stop - at))
                yield data, len(data)

    def _chunks(self, peek: bool) -> Generator[Chunk, None, None]:
        if self.file.size is not None:
            yield from self._read()
            return
        # What was peeked from a pipe is kept until the one real pass.
        self._pipe = self._pipe or self._read()
        if self._peeked is None:
            raise DataError("it is a pipe, which can be read only once: save it to a file")
        peeked = self._peeked
        if not peek:
            self._peeked = None
        yield from peeked[:]
        for chunk in self._pipe:
            if peek:
                peeked.append(chunk)
            yield chunk

    def _read(self) -> Iterator[Chunk]:
        with self.file.unpacked() as (stream, stored):
            chunks = iter(partial(stream.read, BLOCK_BYTES), b"")
            if self._encoding != "utf-8":
                self._verbatim, chunks = False, _transcoded(chunks, self._encoding)
            first = next(chunks, b"")
            chunks = chain([first], chunks)
            if b"\r" in first and b"\n" not in first:
                self._verbatim, chunks = False, (data.replace(b"\r", b"\n") for data in chunks)
            done = 0
            for data in chunks:
                at = done + len(data) if self.file.size is None else stored.tell()
                yield data, at - done
                done = at


def _in_parts(text: Array, lines: int) -> list[Array]:
    """Padded text as padded parts of at most so many lines."""
    if count_lines(text, len(text) - PADDING) <= lines:
        return [text]
    ends = np.flatnonzero(text == NEWLINE)[:-1][lines - 1 :: lines] + 1
    return [padded(part.data) for part in np.split(text[:-PADDING], ends)]


def _transcoded(chunks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(chunks, encoding):
            yield text.encode()
    except UnicodeError as error:
        raise DataError(f"it is not {encoding} text ({error}): check `reading.encoding`") from error
