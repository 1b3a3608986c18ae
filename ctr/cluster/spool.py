"""Rows on a worker's disk, as results that Dask can own, move and make again."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ctr._core.output import scratch_space
from ctr.dataset.rows import Array, Rows

_BATCH_BYTES = 16 << 20
FOLDERS: dict[str, str] = {}
"""The folder of each worker in this process, which Dask clears even if the worker is killed."""


class Spool:
    """A file of rows that lasts as long as this object. Pickling sends what is in the file."""

    def __init__(self, content: Array | None = None) -> None:
        handle, name = tempfile.mkstemp(".rows", "ctr-", next(iter(FOLDERS.values()), None))
        os.close(handle)
        self.path, self.size = Path(name), 0
        weakref.finalize(self, self.path.unlink, missing_ok=True)
        if content is not None:
            self._write(content.data)

    def __reduce__(self) -> tuple[Any, ...]:
        return Spool, (np.fromfile(self.path, np.uint8),)

    def __sizeof__(self) -> int:
        """Dask limits the bytes that it moves at once by this."""
        return self.size

    def append(self, rows: Rows) -> None:
        self._write(pickle.dumps(rows, pickle.HIGHEST_PROTOCOL))

    def __iter__(self) -> Iterator[Rows]:
        with self.path.open("rb") as file:
            while file.tell() < self.size:
                yield pickle.load(file)

    def _write(self, data: Any) -> None:
        with (
            scratch_space(self.path.parent, "the worker's --local-directory or TMPDIR"),
            self.path.open("ab") as file,
        ):
            self.size += file.write(data)


class Piles:
    """Rows sorted into numbered spools, which later tasks take one by one."""

    def __init__(self) -> None:
        self.spools: dict[int, Spool] = {}

    def __sizeof__(self) -> int:
        """Enough for Dask to bring tasks to it, and too little to spill it, which would load it whole."""
        return 4 * _BATCH_BYTES

    def add(self, pile: int, rows: Rows) -> None:
        if len(rows):
            if pile not in self.spools:
                self.spools[pile] = Spool()
            self.spools[pile].append(rows)

    def deal(self, chunks: Iterable[Rows], piles_of: Callable[[Rows], Array]) -> None:
        """Add each row to its pile."""
        for rows in _batches(chunks):
            pile = piles_of(rows)
            order = np.argsort(pile.astype(np.min_scalar_type(pile.max())), kind="stable")
            for at, chosen in enumerate(np.split(order, np.cumsum(np.bincount(pile))[:-1])):
                if len(chosen):
                    self.add(at, rows.take(chosen))

    def numbers(self) -> list[int]:
        return sorted(self.spools)

    def take(self, pile: int) -> Spool:
        return self.spools[pile]


def load(*spools: Spool) -> Rows:
    """The rows of spools, in memory and in training order."""
    return Rows.in_time_order([rows for spool in spools for rows in spool])


def _batches(chunks: Iterable[Rows]) -> Iterator[Rows]:
    parts, size = [], 0
    for rows in chunks:
        parts.append(rows)
        size += rows.nbytes
        if size >= _BATCH_BYTES:
            yield Rows.concat(parts)
            parts, size = [], 0
    if parts:
        yield Rows.concat(parts)
