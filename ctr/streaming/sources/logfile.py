"""One open file of a stream, as plain bytes, which may grow or change while it is read."""

import json
import os
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import Self

from ctr.errors import DataError
from ctr.readers.block import blaming
from ctr.readers.files import File
from ctr.streaming.sources.text import HEAD_BYTES, READ_BYTES

_TAIL_BYTES = 4096
_PARQUET_ROWS = 4096
Place = tuple[int, int]  # an offset, and the checksum of the bytes just before it


class LogFile:
    """Reading runs ahead of the place, which moves only as the text is `used`."""

    def __init__(self, file: File) -> None:
        self.file, self._is_parquet = file, file.suffix in (".parquet", ".pq")
        self.is_plain = not (file.compression or self._is_parquet)
        unpacked = b"" if self.is_plain else next(self._unpacked(), b"")
        self._descriptor = os.open(file.path, os.O_RDONLY)
        self.head = os.pread(self._descriptor, HEAD_BYTES, 0) if self.is_plain else unpacked[:HEAD_BYTES]
        self._offset, self._tail = 0, b""
        self._pieces: Iterator[bytes | None] = iter(())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def skip_to(self, offset: int) -> Place:
        """Go to this offset, or to the end if that comes first."""
        self._offset, self._tail = 0, b""
        if self.is_plain:
            self._offset = max(offset - _TAIL_BYTES, 0)
            place = self.used(os.pread(self._descriptor, offset - self._offset, self._offset))
            self._pieces = self._appended(self._offset, self._tail)
            return place
        self._pieces = pieces = self._unpacked()
        for piece in pieces:
            wanted = offset - self._offset
            self.used(piece[:wanted])
            if len(piece) > wanted:
                self._pieces = chain([piece[wanted:]], pieces)
                break
        return self.used(b"")

    def read(self) -> bytes | None:
        """More text: none at the end, for now, and `None` if what was read is no longer there."""
        return next(self._pieces, b"")

    def used(self, text: bytes) -> Place:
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
        with blaming(self.file.name):
            if self._is_parquet:
                yield from _as_json_lines(self.file.path)
                return
            with self.file.unpacked() as (stream, _):
                yield from iter(lambda: stream.read(READ_BYTES), b"")


def _tail(tail: bytes, text: bytes) -> bytes:
    return (tail + text[-_TAIL_BYTES:])[-_TAIL_BYTES:]


def _as_json_lines(path: str) -> Iterator[bytes]:
    """Parquet has no records of its own to set aside or count through, so its rows are spelt out."""
    import pyarrow as pa
    import pyarrow.parquet

    from ctr.readers.columnar import python_values

    spell = json.JSONEncoder(ensure_ascii=False, default=str).encode
    try:
        with pyarrow.parquet.ParquetFile(path) as table:
            for batch in filter(len, table.iter_batches(_PARQUET_ROWS)):
                rows = zip(*map(python_values, batch.columns), strict=True)
                yield "".join(
                    spell(dict(zip(batch.schema.names, row, strict=True))) + "\n" for row in rows
                ).encode()
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"it cannot be read as Parquet: {error}") from error
