"""A dataset that is learned as it is read, in its own order, and never kept."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ctr.dataset.base import Dataset
from ctr.dataset.rows import Rows


@dataclass(frozen=True, eq=False)
class ReadOnce(Dataset):
    """Rows that `read` yields a single time."""

    size: int
    """An estimate."""
    sample: Rows
    """The first rows."""
    read: Callable[[], Iterator[Rows]]
    held_back: int = 0
    """How many of the last rows `split` sets apart."""
    rereadable = False

    @property
    def in_memory(self) -> bool:
        return False

    def chunks(self) -> Iterator[Rows]:
        return self.read()

    def split(self, rank: float) -> tuple["ReadOnce", "ReadOnce"]:
        """Set apart the last rows, whatever `rank` is. They are known only once the others have been read."""
        last: deque[Rows] = deque()

        def all_but_last() -> Iterator[Rows]:
            for rows in self.read():
                last.append(rows)
                while sum(map(len, last)) - len(last[0]) >= self.held_back:
                    yield last.popleft()

        first = ReadOnce(self.size - self.held_back, self.sample, all_but_last)
        return first, ReadOnce(self.held_back, self.sample.span(0, 0), lambda: iter(last))

    def split_like(self, first: "ReadOnce") -> tuple[Dataset, Dataset]:
        raise TypeError("rows that are read once have no other order")

    def reordered(self, change: Callable[[Rows], Rows]) -> Dataset:
        raise TypeError("rows that are read once keep their order")
