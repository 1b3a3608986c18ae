"""What training needs of its rows, wherever they are kept."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

import numpy as np

from ctr.dataset.rows import Rows

Result = TypeVar("Result")


class Dataset(ABC):
    """Labelled rows in the order of `Rows.rank`. Rows of equal rank are always in the same chunk."""

    size: int
    sample: Rows
    """An even sample, in order. It is all the rows, if they are few."""
    rereadable = True

    @property
    def in_memory(self) -> bool:
        return len(self.sample) == self.size

    @abstractmethod
    def chunks(self) -> Iterator[Rows]:
        """All the rows, in order."""

    @abstractmethod
    def split(self, rank: float) -> tuple["Dataset", "Dataset"]:
        """The rows before about this rank, and the rest."""

    @abstractmethod
    def reordered(self, change: Callable[[Rows], Rows]) -> "Dataset":
        """The rows that `change` makes of each chunk, which may have other ranks or be fewer."""

    def map(self, function: Callable[[Rows], Result]) -> Iterator[Result]:
        """`function` of each chunk, called where the chunk is kept."""
        return map(function, self.chunks())

    def draw(self, rows: int) -> Rows:
        """An even sample of about this many rows, or all of them if there are no more."""
        return Rows.concat(list(self.map(partial(thinned, share=min(rows / self.size, 1)))))


def thinned(rows: Rows, share: float) -> Rows:
    """This share of some rows, evenly spaced; at least one."""
    size = max(round(share * len(rows)), 1)
    return rows if size >= len(rows) else rows.take(np.arange(size) * len(rows) // size)


class Cursor:
    """Reads ordered chunks a stretch at a time."""

    def __init__(self, chunks: Iterable[Rows]) -> None:
        self._chunks = iter(chunks)
        self._rows, self._start = next(self._chunks, None), 0

    def before(self, rank: float) -> Iterator[Rows]:
        """The rows of lower rank that have not been read yet."""
        while self._rows is not None:
            start, self._start = self._start, max(int(self._rows.ranks.searchsorted(rank)), self._start)
            if start < self._start:
                yield self._rows.span(start, self._start)
            if self._start < len(self._rows):
                return
            self._rows, self._start = next(self._chunks, None), 0
