"""The `Dataset` interface, through which training reads its rows wherever they are kept."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Self, TypeVar

import numpy as np

from ctr.dataset.order import uniform
from ctr.dataset.rows import MISSING_KEY, Rows

Result = TypeVar("Result")
Carried = TypeVar("Carried")
Scan = Callable[[Carried, Iterator[Rows], Iterator[Rows]], Iterator[Rows]]


class Dataset(ABC):
    """Labelled rows in the order of `Rows.rank`. Rows of equal rank are always in the same chunk."""

    size: int
    sample: Rows
    """A uniform sample of the rows, in rank order. A small dataset's sample is all of its rows."""
    rereadable = True
    """Whether the rows can be read more than once."""

    @property
    def in_memory(self) -> bool:
        """Whether `sample` holds every row."""
        return len(self.sample) == self.size

    @abstractmethod
    def chunks(self) -> Iterator[Rows]:
        """Yield all the rows in rank order, a chunk at a time."""

    @abstractmethod
    def split(self, rank: float) -> tuple["Dataset", "Dataset"]:
        """Return two datasets: the rows ranked below about `rank`, and the rest."""

    @abstractmethod
    def split_like(self, first: Self) -> tuple["Dataset", "Dataset"]:
        """Split where `first` ends. That must be the first part of a split of these rows in another order."""

    @abstractmethod
    def reordered(self, change: Callable[[Rows], Rows]) -> "Dataset":
        """Return a dataset of `change(chunk)` for each chunk. `change` may give new ranks or drop rows."""

    def scanned(self, scan: "Scan[Carried]", carried: Carried, log: "Dataset") -> tuple["Dataset", Carried]:
        """Pass over the rows in rank order. Return a dataset of what `scan` yields, and what it carried.

        `scan(carried, chunks, log_chunks)` is called on one range of ranks after another, with the rows that
        this dataset and `log` have there. It may change `carried`, and give the rows new ranks.
        """
        raise NotImplementedError

    def accumulated(self, add: Callable[[Carried, Rows], object], carried: Carried) -> Carried:
        """Return `carried` after `add(carried, chunk)` has changed it for each chunk, in rank order."""
        for rows in self.chunks():
            add(carried, rows)
        return carried

    def map(self, function: Callable[[Rows], Result]) -> Iterator[Result]:
        """Yield `function(chunk)` for each chunk. The function runs on the machine that holds the chunk."""
        return map(function, self.chunks())

    def draw(self, rows: int) -> Rows:
        """Return an evenly spaced sample of about `rows` rows, or all the rows if there are fewer."""
        return Rows.concat(list(self.map(partial(evenly_spaced_sample, share=min(rows / self.size, 1)))))

    def draw_slates(self, rows: int) -> Rows:
        """Return about `rows` rows in rank order, drawn at random a whole `Rows.request` at a time."""
        return Rows.in_rank_order(list(self.map(partial(_whole_slates, share=rows / self.size))))


def _whole_slates(rows: Rows, share: float) -> Rows:
    assert rows.request is not None
    is_alone = rows.request == MISSING_KEY
    return rows.where(np.where(is_alone, uniform(rows.ranks, 3), uniform(rows.request, 3)) < share)


def evenly_spaced_sample(rows: Rows, share: float) -> Rows:
    """Return the given share of `rows`, evenly spaced. At least one row is kept, if there is one."""
    size = max(round(share * len(rows)), 1)
    return rows if size >= len(rows) else rows.take(np.arange(size) * len(rows) // size)


class Cursor:
    """A reader of rank-ordered chunks that advances to a given rank on each call."""

    def __init__(self, chunks: Iterable[Rows]) -> None:
        self._chunks = iter(chunks)
        self._chunk = next(self._chunks, None)
        self._rows_read = 0

    def before(self, rank: float) -> Iterator[Rows]:
        """Yield the rows ranked below `rank` that have not been read yet."""
        while self._chunk is not None:
            start = self._rows_read
            self._rows_read = max(int(self._chunk.ranks.searchsorted(rank)), start)
            if start < self._rows_read:
                yield self._chunk.span(start, self._rows_read)
            if self._rows_read < len(self._chunk):
                return
            self._chunk = next(self._chunks, None)
            self._rows_read = 0
