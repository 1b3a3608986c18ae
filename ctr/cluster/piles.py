"""Rows stored on a worker's disk, wrapped as task results that Dask can track, move and recompute."""

import os
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ctr._core.output import scratch_space
from ctr.dataset.rows import Array, Rows, regrouped
from ctr.dataset.spill import Spill

_BATCH_BYTES = 16 << 20  # rows are sorted into piles about this many bytes at a time
FOLDERS: dict[str, str] = {}
"""The local directory of each worker in this process, by id. Dask clears it even if the worker is killed."""


class WorkerSpill(Spill):
    """A spill in a named file, which is opened only while in use, since a worker has too many to keep open.

    Pickling it sends the file's contents, so Dask can move it to another worker.
    """

    def __init__(self) -> None:
        super().__init__()
        handle, name = tempfile.mkstemp(".rows", "ctr-", next(iter(FOLDERS.values()), None))
        os.close(handle)
        self.path = Path(name)
        weakref.finalize(self, self.path.unlink, missing_ok=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerSpill, (), (self._blocks, np.fromfile(self.path, np.uint8))

    def __setstate__(self, state: tuple[Any, Array]) -> None:
        self._blocks, content = state
        with self._opened() as file:
            self.nbytes = file.write(content.data)

    def __sizeof__(self) -> int:
        """Report the file's size, which Dask uses to limit the bytes that it moves at once."""
        return self.nbytes

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        with (
            scratch_space(self.path.parent, "the worker's --local-directory or TMPDIR"),
            self.path.open("r+b") as file,
        ):
            yield file


class Piles:
    """Rows sorted into numbered spills ("piles"), which later tasks take one by one."""

    def __init__(self) -> None:
        self._spills: dict[int, WorkerSpill] = {}
        self._rows: Counter[int] = Counter()

    def __sizeof__(self) -> int:
        """Report a nominal size to Dask.

        It is large enough that Dask moves tasks to the piles, and not the piles to the tasks. It is too small
        for Dask to spill them to disk, which would load every pile into memory.
        """
        return 4 * _BATCH_BYTES

    def add(self, pile: int, rows: Rows) -> None:
        """Append rows to one pile."""
        if len(rows):
            if pile not in self._spills:
                self._spills[pile] = WorkerSpill()
            self._spills[pile].append(rows)
            self._rows[pile] += len(rows)

    def deal(self, chunks: Iterable[Rows], piles_of: Callable[[Rows], Array]) -> None:
        """Append each row to its pile. `piles_of` returns the pile number of each row of a chunk."""
        for rows in filter(len, regrouped(chunks, _BATCH_BYTES, attrgetter("nbytes"))):
            pile_numbers = piles_of(rows)
            order = np.argsort(pile_numbers.astype(np.min_scalar_type(pile_numbers.max())), kind="stable")
            for number, chosen in enumerate(np.split(order, np.cumsum(np.bincount(pile_numbers))[:-1])):
                if len(chosen):
                    self.add(number, rows.take(chosen))

    def sizes(self) -> dict[int, int]:
        """Return the number of rows in each pile, in the order of the piles' numbers."""
        return dict(sorted(self._rows.items()))

    def take(self, pile: int) -> WorkerSpill:
        return self._spills[pile]


def load(*spills: WorkerSpill) -> Rows:
    """Read spills into memory as one set of rows, in order of rank."""
    return Rows.in_rank_order([rows for spill in spills for rows in spill])
