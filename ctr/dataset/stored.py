"""A dataset on this machine: in memory as far as its budget goes, and beyond that on disk.

Blocks of rows are sorted by rank as they arrive. A range of ranks is then one slice of every block.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from ctr._core.threads import in_background, ordered_map
from ctr.dataset.base import Dataset, Result
from ctr.dataset.rows import Array, Rows
from ctr.dataset.spill import Spill

_BLOCKS_IN_MEMORY, _MANY_BLOCKS = 16, 64


@dataclass(frozen=True)
class Budget:
    """What a dataset may hold in memory."""

    block_bytes: int
    sample_rows: int
    threads: int = 1

    @staticmethod
    def for_sorting(memory: int, threads: int = 1) -> "Budget":
        """For rows that are only to be read back in another order, beside a model of this `memory`."""
        return Budget(memory // 10, 10_000, threads)


@dataclass(frozen=True, eq=False)
class StoredDataset(Dataset):
    size: int
    sample: Rows
    budget: Budget = Budget(0, 0)
    blocks: tuple[Rows | int, ...] = ()
    """Each is in memory, or is a number in `spill`. There are none if the sample is all the rows."""
    spill: Spill | None = field(default=None, repr=False)
    low: float = -np.inf
    high: float = np.inf
    """The blocks' rows from rank `low` up to `high` belong to this dataset."""
    on_reading: Callable[[Rows], Rows] | None = None

    @staticmethod
    def of(rows: Rows) -> "StoredDataset":
        """Rows that are already in memory and in order."""
        return StoredDataset(len(rows), rows)

    @staticmethod
    def build(chunks: Iterable[Rows], budget: Budget, held: int = 0) -> "StoredDataset":
        """Take in rows that have ranks; there must be some. `held` bytes of the budget are already used."""
        sampler, spill = _BottomK(budget.sample_rows), Spill()

        def gather() -> Iterator[tuple[list[Rows], bool]]:
            parts, size, blocks, total = [], 0, 0, held
            for rows in filter(len, chunks):
                sampler.add(rows)
                parts.append(rows)
                size, total = size + rows.nbytes, total + rows.nbytes
                # A pass reads a slice of each block for each chunk, so later blocks grow to keep them few.
                if size >= budget.block_bytes // _BLOCKS_IN_MEMORY * max(blocks / _MANY_BLOCKS, 1):
                    yield parts, total <= budget.block_bytes
                    parts, size, blocks = [], 0, blocks + 1
            if parts and sampler.seen > budget.sample_rows:
                yield parts, total <= budget.block_bytes

        def store(block: tuple[list[Rows], bool]) -> Rows | int:
            parts, stays_in_memory = block
            rows = Rows.in_rank_order(parts)
            return rows if stays_in_memory else spill.append(rows)

        blocks = tuple(ordered_map(store, gather(), min(budget.threads, 2), ahead=1))
        sample = sampler.sample()
        if len(sample) == sampler.seen:
            return StoredDataset.of(sample)
        return StoredDataset(sampler.seen, sample, budget, blocks, spill)

    def mapped(self, change: Callable[[Rows], Rows]) -> "StoredDataset":
        """The same rows, each chunk of which passes through `change` when it is read."""
        assert self.on_reading is None
        return replace(self, sample=change(self.sample), on_reading=change)

    def chunks(self) -> Iterator[Rows]:
        if not self.blocks:
            return iter([self.sample])
        # Chunks are of about a block's size, or half that.
        blocks = len(self.blocks) + min(len(self.blocks), _MANY_BLOCKS)
        count = max(blocks * len(self.sample) // self.budget.sample_rows, 1)
        inner = self.sample.ranks[np.arange(1, count) * len(self.sample) // count]
        cuts = self._cuts([self.low, *inner, self.high])

        def load(part: tuple[int, int]) -> Rows:
            low, high = part
            filled = [at for at, cut in enumerate(cuts) if cut[low] < cut[high]] or [0]
            return Rows.in_rank_order([self._read(at, cuts[at][low], cuts[at][high]) for at in filled])

        parts = pairwise(range(count + 1))
        return filter(len, ordered_map(load, parts, min(self.budget.threads, 2), ahead=1))

    def map(self, function: Callable[[Rows], Result]) -> Iterator[Result]:
        """Block by block, which saves sorting."""
        if not self.blocks:
            return super().map(function)
        cuts = enumerate(self._cuts([self.low, self.high]))
        blocks = (self._read(at, start, stop) for at, (start, stop) in cuts if start < stop)
        return map(function, in_background(blocks, self.budget.threads))

    def split(self, rank: float) -> tuple["StoredDataset", "StoredDataset"]:
        cut = int(self.sample.ranks.searchsorted(rank))
        size = sum(int(stop - start) for start, stop in self._cuts([self.low, rank])) if self.blocks else cut
        before, after = self.sample.span(0, cut), self.sample.span(cut, len(self.sample))
        return (
            replace(self, size=size, sample=before, high=rank),
            replace(self, size=self.size - size, sample=after, low=rank),
        )

    def reordered(self, change: Callable[[Rows], Rows]) -> "StoredDataset":
        if not self.blocks:
            return StoredDataset.of(Rows.in_rank_order([change(self.sample)]))
        held = sum(block.nbytes for block in self.blocks if isinstance(block, Rows))
        return StoredDataset.build(map(change, self.chunks()), self.budget, held)

    def _cuts(self, ranks: list[float]) -> list[Array]:
        """For each block, where each of these ranks would stand in it."""
        assert self.spill
        own = (b.ranks if isinstance(b, Rows) else self.spill.ranks(b) for b in self.blocks)
        return [each.searchsorted(ranks) for each in own]

    def _read(self, at: int, start: int, stop: int) -> Rows:
        assert self.spill
        block = self.blocks[at]
        rows = block.span(start, stop) if isinstance(block, Rows) else self.spill.read(block, start, stop)
        return self.on_reading(rows) if self.on_reading else rows


class _BottomK:
    """A bottom-k sample: each row draws a random ticket, and the rows with the lowest are kept."""

    def __init__(self, size: int) -> None:
        self.size, self.seen = size, 0
        self._random = np.random.default_rng(0x5A3B1E)  # not a seed that ranks are drawn with
        self._kept: list[tuple[Rows, Array]] = []
        self._kept_rows = 0

    def add(self, rows: Rows) -> None:
        self.seen += len(rows)
        chance = (self.size + 8 * self.size**0.5) / self.seen  # eight deviations above the k-th ticket
        self._kept.append(_below(rows, self._random.random(len(rows)), chance))
        self._kept_rows += len(self._kept[-1][0])
        if self._kept_rows > 4 * self.size:
            self._kept = [_below(*each, chance) for each in self._kept]
            self._kept_rows = sum(len(rows) for rows, _ in self._kept)

    def sample(self) -> Rows:
        tickets = np.sort(np.concatenate([*(tickets for _, tickets in self._kept), [1.0]]))
        cut = tickets[min(self.size, len(tickets) - 1)]
        return Rows.in_rank_order([_below(*each, cut)[0] for each in self._kept])


def _below(rows: Rows, tickets: Array, limit: float) -> tuple[Rows, Array]:
    return rows.where(tickets < limit), tickets[tickets < limit]
