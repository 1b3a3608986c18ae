"""One text file of a stream, which may grow or be replaced while it is read."""

import os
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain

from ctr.readers import LineParser
from ctr.readers.io.files import File
from ctr.readers.parts import blaming
from ctr.streaming.bookmarks import Mark
from ctr.streaming.sources.base import Records
from ctr.streaming.sources.logfile import TAIL_BYTES, LogFile
from ctr.streaming.sources.text import HEAD_BYTES, READ_BYTES, RecordCutter


class TextLog(LogFile):
    """A text file, perhaps compressed. Offsets and checksums refer to the text, not the compressed bytes.

    Reading runs ahead of the offset, which moves only as text is made into records.
    """

    def __init__(self, file: File, make_parser: Callable[[bytes, str], LineParser], follow: bool) -> None:
        self.file = file
        self._make_parser = make_parser
        self._is_plain = not file.compression
        self.growing = follow and self._is_plain
        # Before the descriptor is opened, which would leak if the file turned out to be damaged.
        unpacked = b"" if self._is_plain else next(self._unpacked_pieces(), b"")
        self._descriptor = os.open(file.path, os.O_RDONLY)
        self.head = os.pread(self._descriptor, HEAD_BYTES, 0) if self._is_plain else unpacked[:HEAD_BYTES]
        self._offset = 0
        self._tail = b""  # the text just before the offset
        self._pieces: Iterator[bytes | None] = iter(())

    def close(self) -> None:
        os.close(self._descriptor)

    def first_bytes(self, size: int) -> bytes:
        return self.head[:size]

    def go_to(self, mark: Mark) -> bool:
        self._skip_to(mark.offset)
        return self._offset == mark.offset and zlib.crc32(self._tail) == mark.tail_crc

    def ends_before(self, mark: Mark) -> bool:
        self._skip_to(mark.offset)
        return self._offset < mark.offset

    def records(self, mark: Mark | None, name: str, size: int) -> Iterator[tuple[Records, Mark]]:
        if not self.head.strip():
            return
        parser = self._make_parser(self.head[: mark.head_bytes] if mark else self.head, name)
        if mark is None:
            line = 1 + self.head.count(b"\n", 0, parser.header_bytes)
            mark = Mark(len(self.head), zlib.crc32(self.head), line=line)
            self._skip_to(parser.header_bytes)
        cutter = RecordCutter(parser, mark.line)
        is_at_end = False
        while not is_at_end:
            text = next(self._pieces, b"")
            if text is None:  # what was read is no longer there
                return
            is_at_end = not text
            for records, used in cutter.batches(text, final=is_at_end and not self.growing, size=size):
                self._advance(used)
                yield (
                    records,
                    replace(mark, offset=self._offset, tail_crc=zlib.crc32(self._tail), line=cutter.line),
                )

    def _skip_to(self, offset: int) -> None:
        """Go to this offset, or stop short of it if the file does."""
        self._tail = b""
        if self._is_plain:
            self._offset = max(offset - TAIL_BYTES, 0)
            self._advance(os.pread(self._descriptor, offset - self._offset, self._offset))
            self._pieces = self._plain_pieces(self._offset, self._tail)
            return
        self._offset = 0
        self._pieces = pieces = self._unpacked_pieces()
        for piece in pieces:
            wanted = offset - self._offset
            self._advance(piece[:wanted])
            if len(piece) > wanted:
                self._pieces = chain([piece[wanted:]], pieces)
                break

    def _advance(self, text: bytes) -> None:
        self._offset += len(text)
        self._tail = _extend_tail(self._tail, text)

    def _plain_pieces(self, offset: int, tail: bytes) -> Iterator[bytes | None]:
        """Yield the text from an offset: no bytes at the present end, and None if `tail` is no longer there.

        Each read overlaps the last, which shows a file that was truncated and has grown again.
        """
        while True:
            text = os.pread(self._descriptor, len(tail) + READ_BYTES, offset - len(tail))
            if not text.startswith(tail):
                yield None
                return
            text = text[len(tail) :]
            offset += len(text)
            tail = _extend_tail(tail, text)
            yield text

    def _unpacked_pieces(self) -> Iterator[bytes]:
        with blaming(self.file.name), self.file.unpacked() as (stream, _):
            yield from iter(lambda: stream.read(READ_BYTES), b"")


def _extend_tail(tail: bytes, text: bytes) -> bytes:
    """Return the last `TAIL_BYTES` of `tail` followed by `text`."""
    return (tail + text[-TAIL_BYTES:])[-TAIL_BYTES:]
