"""A temporary file for parsed rows that do not fit in memory."""

import math
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import numpy as np

from ctr._core.output import scratch_space
from ctr.dataset.rows import Array, Rows

_OFFSETS = "items.offsets"


class _Extent(NamedTuple):
    """Where one array lies in the file."""

    start: int
    dtype: str
    shape: tuple[int, ...]


class Spill:
    """A list of blocks of rows, kept in a temporary file.

    The file has no name, so not even a killed process leaves it behind. Threads may append and read at the
    same time. `Rows.text` is not kept.
    """

    def __init__(self) -> None:
        self.nbytes = 0
        self._blocks: list[dict[str, _Extent]] = []
        self._file: BinaryIO | None = None
        self._lock = threading.Lock()

    def append(self, rows: Rows) -> int:
        """Write a block, and return its number."""
        block = {}
        with self._lock, self._opened() as file:
            file.seek(self.nbytes)
            for name, array in rows.state().items():
                block[name] = _Extent(self.nbytes, array.dtype.str, array.shape)
                self.nbytes += file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            file.flush()
            self._blocks.append(block)
            return len(self._blocks) - 1

    def __iter__(self) -> Iterator[Rows]:
        return map(self.read, range(len(self._blocks)))

    def read(self, block: int, start: int = 0, stop: int | None = None) -> Rows:
        """Return the rows from `start` up to `stop` of one block; by default, the whole block."""
        extents = self._blocks[block]
        stop = extents["keys"].shape[0] if stop is None else stop
        state = {}
        item_range = (0, 0)
        with self._lock, self._opened() as file:
            if _OFFSETS in extents:
                offsets = _read(file, extents[_OFFSETS], start, stop + 1)
                state[_OFFSETS] = offsets - offsets[0]
                item_range = (offsets[0], offsets[-1])
            for name in extents.keys() - {_OFFSETS}:
                bounds = item_range if name.startswith("items.") else (start, stop)
                state[name] = _read(file, extents[name], *bounds)
        return Rows.from_state(state)

    def ranks(self, block: int) -> Array:
        """Return the ranks of a block's rows, without reading its other arrays."""
        extent = self._blocks[block]["rank"]
        with self._lock, self._opened() as file:
            return _read(file, extent, 0, extent.shape[0])

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        """Yield the file, creating it on first use. A disk error inside the block becomes a `CTRError`."""
        with scratch_space():
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115  # it lasts as long as this object
                weakref.finalize(self, self._file.raw.close)
            yield self._file


def _read(file: BinaryIO, extent: _Extent, start: int, stop: int) -> Array:
    """Read `array[start:stop]` of the array that is stored at `extent`."""
    array = np.empty((stop - start, *extent.shape[1:]), extent.dtype)
    file.seek(extent.start + start * array.itemsize * math.prod(extent.shape[1:]))
    file.readinto(array.reshape(-1).view(np.uint8).data)  # type: ignore[attr-defined]
    return array
