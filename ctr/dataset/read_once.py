"""A dataset that is learned as it is read, in its own order, and never kept."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ctr.dataset.base import Dataset
from ctr.dataset.rows import Rows

_HELD_BACK_ROWS = 50_000


@dataclass(frozen=True, eq=False)
class ReadOnce(Dataset):
    size: int
    """An estimate."""
    sample: Rows
    """The first rows."""
    read: Callable[[], Iterator[Rows]]
    rereadable = False

    @property
    def in_memory(self) -> bool:
        return False

    def chunks(self) -> Iterator[Rows]:
        return self.read()

    def split(self, rank: float) -> tuple["ReadOnce", "ReadOnce"]:
        """The second part is the last rows, whatever `rank`. It fills as the first part is read."""
        last: deque[Rows] = deque()

        def all_but_last() -> Iterator[Rows]:
            for rows in self.read():
                last.append(rows)
                while sum(map(len, last)) - len(last[0]) >= _HELD_BACK_ROWS:
                    yield last.popleft()

        first = ReadOnce(self.size - _HELD_BACK_ROWS, self.sample, all_but_last)
        return first, ReadOnce(_HELD_BACK_ROWS, self.sample.span(0, 0), lambda: iter(last))

    def reordered(self, change: Callable[[Rows], Rows]) -> Dataset:
        raise TypeError("rows that are read once keep their order")
