"""Reads and writes the bytes of a model file.

In order, a file holds: magic bytes, the format version, the header's length, a JSON header that lists the
arrays, the raw arrays (each aligned to a cache line), and a CRC-32 of all that.
"""

import json
import math
import mmap
import os
import struct
import zlib
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal, get_args

import msgspec
import numpy as np

from ctr._core.memory import CACHE_LINE, aligned
from ctr._core.state import State, ensure
from ctr.errors import ModelFileError

FORMAT_VERSION = 3
_MAGIC = b"\x89CTR\r\n\x1a\n"
_PREFIX = struct.Struct("<8sII")  # magic, format version, header bytes
_CHECKSUM = struct.Struct("<I")
_MOST_HEADER_BYTES = 64 << 20
_DAMAGED_HEADER = "the model file's header is damaged"
_Type = Literal["|b1", "|u1", "|i1", "<i4", "<u4", "<i8", "<u8", "<f4", "<f8"]


class UnknownFormatError(ModelFileError):
    """A model file of a format version that this release does not know. It need not be damaged."""


@dataclass(frozen=True)
class _Entry:
    """The header's description of one array."""

    name: str
    type: _Type
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.type).itemsize


@dataclass
class Contents:
    """What a model file holds: its format version, its JSON header and its arrays by name."""

    version: int
    header: dict[str, Any]
    arrays: State
    memory: mmap.mmap | None = None
    """The memory map that the arrays are views of, if the file was opened by `mapped`."""


def write(file: BinaryIO, header: dict[str, Any], arrays: State) -> None:
    """Write a model file in the current format version."""
    arrays = dict(sorted(arrays.items()))
    assert all(array.dtype.str in get_args(_Type) for array in arrays.values())
    entries = [{"name": name, "type": a.dtype.str, "shape": a.shape} for name, a in arrays.items()]
    text = json.dumps(header | {"arrays": entries}, allow_nan=False).encode()
    pieces: list[Any] = [_PREFIX.pack(_MAGIC, FORMAT_VERSION, len(text)), text]
    size = _PREFIX.size + len(text)
    for array in arrays.values():
        pieces += [bytes(-size % CACHE_LINE), _bytes_of(array)]
        size += -size % CACHE_LINE + array.nbytes
    checksum = 0
    for piece in pieces:
        file.write(piece)
        checksum = zlib.crc32(piece, checksum)
    file.write(_CHECKSUM.pack(checksum))


def read(file: BinaryIO) -> Contents:
    """Read a whole model file into memory, and verify its checksum."""
    contents, places = _read_header(file)
    header_end = file.tell()
    size = os.fstat(file.fileno()).st_size
    file.seek(0)
    checksum = zlib.crc32(file.read(header_end))
    for entry, start in places:
        checksum = zlib.crc32(file.read(start - file.tell()), checksum)
        array = contents.arrays[entry.name] = _shaped(aligned((entry.nbytes,), np.uint8), entry)
        file.readinto(_bytes_of(array))  # type: ignore[attr-defined]
        checksum = zlib.crc32(_bytes_of(array), checksum)
    _verify_checksum(checksum, file.read(size))
    return contents


def mapped(file: BinaryIO, is_verified: bool) -> Contents:
    """Memory-map a model file, which must not change while its arrays are in use.

    `is_verified` says that the checksum has been checked already, so that it can be skipped.
    """
    contents, places = _read_header(file)
    # Copy-on-write, since numba would compile every kernel again for read-only arrays.
    contents.memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    whole = np.frombuffer(contents.memory, np.uint8)
    if not is_verified:
        body, stored = whole[: -_CHECKSUM.size], whole[-_CHECKSUM.size :]
        _verify_checksum(zlib.crc32(body.data), stored.tobytes())
    for entry, start in places:
        array = _shaped(whole[start : start + entry.nbytes], entry)
        contents.arrays[entry.name] = np.require(array, requirements="A")  # version 1 has no padding
    return contents


def _read_header(file: BinaryIO) -> tuple[Contents, list[tuple[_Entry, int]]]:
    """Return the validated header, with no arrays yet, and each array's entry and offset in the file.

    The file's position is left at the end of the header.
    """
    prefix = file.read(_PREFIX.size)
    ensure(prefix and _MAGIC.startswith(prefix[: len(_MAGIC)]), "this is not a ctr model file")
    ensure(len(prefix) == _PREFIX.size, "the model file is truncated")
    _, version, header_bytes = _PREFIX.unpack(prefix)
    if not 1 <= version <= FORMAT_VERSION:
        raise UnknownFormatError(
            f"the model has format version {version}, and this release reads versions 1 to {FORMAT_VERSION}; "
            "if the file is newer, upgrade ctr-stack"
        )
    ensure(header_bytes <= _MOST_HEADER_BYTES, _DAMAGED_HEADER)
    text = file.read(header_bytes)
    ensure(len(text) == header_bytes, "the model file is truncated")
    try:
        header = json.loads(text)
        entries = msgspec.convert(header["arrays"], list[_Entry])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ModelFileError(_DAMAGED_HEADER) from error
    ensure(all(len(e.shape) <= 4 and all(0 <= n < 2**31 for n in e.shape) for e in entries), _DAMAGED_HEADER)

    places = []
    end = _PREFIX.size + header_bytes
    for entry in entries:
        start = end + (-end % CACHE_LINE if version > 1 else 0)
        places.append((entry, start))
        end = start + entry.nbytes
    size = os.fstat(file.fileno()).st_size
    declared = end + _CHECKSUM.size
    ensure(size >= declared, f"the model file is truncated: it has {size:,} of {declared:,} bytes")
    ensure(size == declared, "the model file is damaged: it is longer than its header says")
    return Contents(version, header, {}), places


def _shaped(memory: np.ndarray, entry: _Entry) -> np.ndarray:
    try:
        return memory.view(entry.type).reshape(entry.shape)
    except ValueError as error:  # an empty array whose other axes are too long for numpy
        raise ModelFileError(_DAMAGED_HEADER) from error


def _verify_checksum(checksum: int, stored: bytes) -> None:
    ensure(stored == _CHECKSUM.pack(checksum), "the model file is damaged: its checksum does not match")


def _bytes_of(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
