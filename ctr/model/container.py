"""The bytes of a model file: a JSON header and raw arrays, with a version and a checksum."""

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

FORMAT_VERSION = 2
_MAGIC = b"\x89CTR\r\n\x1a\n"
_PREFIX = struct.Struct("<8sII")  # magic, format version, header bytes
_CHECKSUM = struct.Struct("<I")
_MOST_HEADER_BYTES = 64 << 20
_DAMAGED_HEADER = "the model file's header is damaged"
_Type = Literal["|b1", "|u1", "|i1", "<i4", "<u4", "<i8", "<u8", "<f4", "<f8"]


@dataclass(frozen=True)
class _Entry:
    name: str
    type: _Type
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * np.dtype(self.type).itemsize


@dataclass
class Contents:
    version: int
    header: dict[str, Any]
    arrays: State
    memory: mmap.mmap | None = None
    """The mapping that the arrays lie in, if they were not read."""


def write(file: BinaryIO, header: dict[str, Any], arrays: State) -> None:
    arrays = dict(sorted(arrays.items()))
    assert all(array.dtype.str in get_args(_Type) for array in arrays.values())
    entries = [{"name": name, "type": a.dtype.str, "shape": a.shape} for name, a in arrays.items()]
    text = json.dumps(header | {"arrays": entries}, allow_nan=False).encode()
    pieces: list[Any] = [_PREFIX.pack(_MAGIC, FORMAT_VERSION, len(text)), text]
    size, checksum = _PREFIX.size + len(text), 0
    for array in arrays.values():
        pieces += [bytes(-size % CACHE_LINE), _bytes_of(array)]
        size += -size % CACHE_LINE + array.nbytes
    for piece in pieces:
        file.write(piece)
        checksum = zlib.crc32(piece, checksum)
    file.write(_CHECKSUM.pack(checksum))


def read(file: BinaryIO) -> Contents:
    """Each array gets memory of its own."""
    contents, places = _outline(file)
    head, size = file.tell(), os.fstat(file.fileno()).st_size
    file.seek(0)
    checksum = zlib.crc32(file.read(head))
    for entry, start in places:
        checksum = zlib.crc32(file.read(start - file.tell()), checksum)
        array = contents.arrays[entry.name] = _shaped(aligned((entry.size,), np.uint8), entry)
        file.readinto(_bytes_of(array))  # type: ignore[attr-defined]
        checksum = zlib.crc32(_bytes_of(array), checksum)
    _check(checksum, file.read(size))
    return contents


def mapped(file: BinaryIO, is_verified: bool) -> Contents:
    """The arrays stay in the file, which must never change. `is_verified` skips the checksum."""
    contents, places = _outline(file)
    # Copy-on-write, since numba would compile every kernel again for read-only arrays.
    contents.memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    whole = np.frombuffer(contents.memory, np.uint8)
    if not is_verified:
        _check(zlib.crc32(whole[: -_CHECKSUM.size].data), whole[-_CHECKSUM.size :].tobytes())
    for entry, start in places:
        array = _shaped(whole[start : start + entry.size], entry)
        contents.arrays[entry.name] = np.require(array, requirements="A")  # version 1 has no padding
    return contents


def _outline(file: BinaryIO) -> tuple[Contents, list[tuple[_Entry, int]]]:
    """The header, and where each array starts. Leaves the file at the header's end."""
    prefix = file.read(_PREFIX.size)
    ensure(prefix and _MAGIC.startswith(prefix[: len(_MAGIC)]), "this is not a ctr model file")
    ensure(len(prefix) == _PREFIX.size, "the model file is truncated")
    _, version, header_bytes = _PREFIX.unpack(prefix)
    ensure(
        1 <= version <= FORMAT_VERSION,
        f"the model has format version {version}, and this release reads versions 1 to {FORMAT_VERSION}; "
        "if the file is newer, upgrade ctr-stack",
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

    places, end = [], _PREFIX.size + header_bytes
    for entry in entries:
        start = end + (-end % CACHE_LINE if version > 1 else 0)
        places.append((entry, start))
        end = start + entry.size
    size, declared = os.fstat(file.fileno()).st_size, end + _CHECKSUM.size
    ensure(size >= declared, f"the model file is truncated: it has {size:,} of {declared:,} bytes")
    ensure(size == declared, "the model file is damaged: it is longer than its header says")
    return Contents(version, header, {}), places


def _shaped(memory: np.ndarray, entry: _Entry) -> np.ndarray:
    try:
        return memory.view(entry.type).reshape(entry.shape)
    except ValueError as error:  # no elements, but too many along the other axes
        raise ModelFileError(_DAMAGED_HEADER) from error


def _check(checksum: int, stored: bytes) -> None:
    ensure(stored == _CHECKSUM.pack(checksum), "the model file is damaged: its checksum does not match")


def _bytes_of(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
