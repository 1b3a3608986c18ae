"""One text file of a stream, as plain bytes, which may grow or change while it is read."""

import os
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain

from ctr.readers import LineParser
from ctr.readers.io.files import File
from ctr.readers.parts import blaming
from ctr.streaming.sources.base import Records
from ctr.streaming.sources.logfile import TAIL_BYTES, LogFile, Mark
from ctr.streaming.sources.text import HEAD_BYTES, READ_BYTES, Cutter

Place = tuple[int, int]  # an offset, and the checksum of the bytes just before it


class TextLog(LogFile):
    """Reading runs ahead of the place, which moves only as the text is used."""

    def __init__(self, file: File, make_parser: Callable[[bytes, str], LineParser], follow: bool) -> None:
        self.file, self._make_parser, self._is_plain = file, make_parser, not file.compression
        self.growing = follow and self._is_plain
        unpacked = b"" if self._is_plain else next(self._unpacked(), b"")
        self._descriptor = os.open(file.path, os.O_RDONLY)
        self.head = os.pread(self._descriptor, HEAD_BYTES, 0) if self._is_plain else unpacked[:HEAD_BYTES]
        self._offset, self._tail = 0, b""
        self._pieces: Iterator[bytes | None] = iter(())

    def close(self) -> None:
        os.close(self._descriptor)

    def head_crc(self, size: int) -> int:
        return zlib.crc32(self.head[:size])

    def go_to(self, mark: Mark) -> bool:
        return self._skip_to(mark.offset) == (mark.offset, mark.tail_crc)

    def ends_before(self, mark: Mark) -> bool:
        return self._skip_to(mark.offset)[0] < mark.offset

    def records(self, mark: Mark | None, name: str, size: int) -> Iterator[tuple[Records, Mark]]:
        if not self.head.strip():
            return
        parser = self._make_parser(self.head[: mark.head_bytes] if mark else self.head, name)
        if mark is None:
            line = 1 + self.head.count(b"\n", 0, parser.header_bytes)
            mark = Mark(len(self.head), zlib.crc32(self.head), line=line)
            self._skip_to(parser.header_bytes)
        cutter, text = Cutter(parser, mark.line), None
        # No bytes are the end, for now; `None` says that what was read is no longer there.
        while text != b"" and (text := next(self._pieces, b"")) is not None:
            for records, used in cutter.batches(text, not (text or self.growing), size):
                offset, tail_crc = self._used(used)
                yield records, replace(mark, offset=offset, tail_crc=tail_crc, line=cutter.line)

    def _skip_to(self, offset: int) -> Place:
        """Go to this offset, or to the end if that comes first."""
        self._offset, self._tail = 0, b""
        if self._is_plain:
            self._offset = max(offset - TAIL_BYTES, 0)
            place = self._used(os.pread(self._descriptor, offset - self._offset, self._offset))
            self._pieces = self._appended(self._offset, self._tail)
            return place
        self._pieces = pieces = self._unpacked()
        for piece in pieces:
            wanted = offset - self._offset
            self._used(piece[:wanted])
            if len(piece) > wanted:
                self._pieces = chain([piece[wanted:]], pieces)
                break
        return self._used(b"")

    def _used(self, text: bytes) -> Place:
        self._offset, self._tail = self._offset + len(text), _tail(self._tail, text)
        return self._offset, zlib.crc32(self._tail)

    def _appended(self, offset: int, tail: bytes) -> Iterator[bytes | None]:
        # Each read overlaps the last, which shows a file that was truncated and has grown again.
        while (text := os.pread(self._descriptor, len(tail) + READ_BYTES, offset - len(tail))).startswith(
            tail
        ):
            text = text[len(tail) :]
            offset, tail = offset + len(text), _tail(tail, text)
            yield text
        yield None

    def _unpacked(self) -> Iterator[bytes]:
        with blaming(self.file.name), self.file.unpacked() as (stream, _):
            yield from iter(lambda: stream.read(READ_BYTES), b"")


def _tail(tail: bytes, text: bytes) -> bytes:
    return (tail + text[-TAIL_BYTES:])[-TAIL_BYTES:]
