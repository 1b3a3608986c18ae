"""Rows on a worker's disk, as results that Dask can own, move and make again."""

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

_BATCH_BYTES = 16 << 20
FOLDERS: dict[str, str] = {}
"""The folder of each worker in this process, which Dask clears even if the worker is killed."""


class WorkerSpill(Spill):
    """Its file has a name, since a worker has too many to keep open. Pickling sends what is in the file."""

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
        """Dask limits the bytes that it moves at once by this."""
        return self.nbytes

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        with (
            scratch_space(self.path.parent, "the worker's --local-directory or TMPDIR"),
            self.path.open("r+b") as file,
        ):
            yield file


class Piles:
    """Rows sorted into numbered spills, which later tasks take one by one."""

    def __init__(self) -> None:
        self._spills: dict[int, WorkerSpill] = {}
        self._rows: Counter[int] = Counter()

    def __sizeof__(self) -> int:
        """Enough for Dask to bring tasks to it, and too little to spill it, which would load it whole."""
        return 4 * _BATCH_BYTES

    def add(self, pile: int, rows: Rows) -> None:
        if len(rows):
            if pile not in self._spills:
                self._spills[pile] = WorkerSpill()
            self._spills[pile].append(rows)
            self._rows[pile] += len(rows)

    def deal(self, chunks: Iterable[Rows], piles_of: Callable[[Rows], Array]) -> None:
        """Add each row to its pile."""
        for rows in filter(len, regrouped(chunks, _BATCH_BYTES, attrgetter("nbytes"))):
            pile = piles_of(rows)
            order = np.argsort(pile.astype(np.min_scalar_type(pile.max())), kind="stable")
            for at, chosen in enumerate(np.split(order, np.cumsum(np.bincount(pile))[:-1])):
                if len(chosen):
                    self.add(at, rows.take(chosen))

    def sizes(self) -> dict[int, int]:
        """The rows in each pile, by its number."""
        return dict(sorted(self._rows.items()))

    def take(self, pile: int) -> WorkerSpill:
        return self._spills[pile]


def load(*spills: WorkerSpill) -> Rows:
    """The rows of spills, in memory and in order."""
    return Rows.in_rank_order([rows for spill in spills for rows in spill])
