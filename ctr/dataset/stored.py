"""A dataset on this machine, kept in memory as far as its budget allows and on disk beyond that.

This is an external sort. Rows are gathered into blocks as they arrive, and each block is sorted by rank.
A range of ranks is then one slice of every block, and merging those slices gives a chunk.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from ctr._core.threads import in_background, ordered_map
from ctr.dataset.base import Carried, Dataset, Result, Scan
from ctr.dataset.rows import Array, Rows
from ctr.dataset.spill import Spill

_BLOCKS_IN_MEMORY = 16  # the number of blocks into which the memory budget is divided
_MANY_BLOCKS = 64  # beyond this number, each new block is larger than the last


@dataclass(frozen=True)
class Budget:
    """The memory and threads that a `StoredDataset` may use.

    Attributes:
        block_bytes: The total size of the blocks that may stay in memory. Further blocks go to disk.
        sample_rows: The most rows in the dataset's sample.
        threads: The threads available for sorting and reading blocks.
    """

    block_bytes: int
    sample_rows: int
    threads: int = 1

    @staticmethod
    def for_sorting(memory: int, threads: int = 1) -> "Budget":
        """Return a budget for rows that are only being reordered, beside a model of `memory` bytes."""
        return Budget(memory // 10, 10_000, threads)


@dataclass(frozen=True, eq=False)
class StoredDataset(Dataset):
    """A dataset of sorted blocks, each in memory or on disk. Make one with `build` or `of`.

    Attributes:
        size: The number of rows.
        sample: A uniform sample of the rows, in rank order.
        budget: The memory and threads that the dataset may use.
        blocks: For each block, its rows or its number in `spill`. Empty if `sample` holds every row.
        spill: The file of the blocks that are not in memory.
        low: The lowest rank that belongs to this dataset. The two halves of a `split` share their blocks.
        high: The rank at which this dataset ends, exclusive.
        on_reading: A function that is applied to rows whenever they are read from a block.
    """

    size: int
    sample: Rows
    budget: Budget = Budget(0, 0)
    blocks: tuple[Rows | int, ...] = ()
    spill: Spill | None = field(default=None, repr=False)
    low: float = -np.inf
    high: float = np.inf
    on_reading: Callable[[Rows], Rows] | None = None

    @staticmethod
    def of(rows: Rows) -> "StoredDataset":
        """Return a dataset of rows that are already in memory and in rank order."""
        return StoredDataset(len(rows), rows)

    @staticmethod
    def build(chunks: Iterable[Rows], budget: Budget, used_bytes: int = 0) -> "StoredDataset":
        """Return a dataset of `chunks`, which must have ranks and hold at least one row.

        `used_bytes` is the part of the budget that is already taken.
        """
        sampler = _BottomK(budget.sample_rows)
        spill = Spill()

        def gather() -> Iterator[tuple[list[Rows], bool]]:
            """Yield the chunks of each block, and whether that block fits in memory."""
            parts = []
            pending_bytes = 0
            total_bytes = used_bytes
            block_count = 0
            for rows in filter(len, chunks):
                sampler.add(rows)
                parts.append(rows)
                pending_bytes += rows.nbytes
                total_bytes += rows.nbytes
                # A pass reads a slice of each block for each chunk, so later blocks grow to keep them few.
                growth = max(block_count / _MANY_BLOCKS, 1)
                if pending_bytes >= budget.block_bytes // _BLOCKS_IN_MEMORY * growth:
                    yield parts, total_bytes <= budget.block_bytes
                    parts = []
                    pending_bytes = 0
                    block_count += 1
            if parts and sampler.seen > budget.sample_rows:
                yield parts, total_bytes <= budget.block_bytes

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
        """Return a dataset of the same rows that passes each chunk through `change` as it is read."""
        assert self.on_reading is None
        return replace(self, sample=change(self.sample), on_reading=change)

    def chunks(self) -> Iterator[Rows]:
        if not self.blocks:
            return iter([self.sample])
        # Chunks hold from half a block to a block. After a split, the sample shows how much of each is left.
        chunks_if_unsplit = len(self.blocks) + min(len(self.blocks), _MANY_BLOCKS)
        chunk_count = max(chunks_if_unsplit * len(self.sample) // self.budget.sample_rows, 1)
        quantiles = self.sample.ranks[np.arange(1, chunk_count) * len(self.sample) // chunk_count]
        cuts = self._cuts([self.low, *quantiles, self.high])

        def load(chunk: int) -> Rows:
            slices = [(block, cut[chunk], cut[chunk + 1]) for block, cut in enumerate(cuts)]
            nonempty = [(block, start, stop) for block, start, stop in slices if start < stop]
            # If all are empty, one is still read, because merging needs at least one part.
            return Rows.in_rank_order([self._read(*block_slice) for block_slice in nonempty or slices[:1]])

        return filter(len, ordered_map(load, range(chunk_count), min(self.budget.threads, 2), ahead=1))

    def map(self, function: Callable[[Rows], Result]) -> Iterator[Result]:
        """Yield `function(block)` for each block rather than each chunk, which saves merging them."""
        if not self.blocks:
            return super().map(function)
        cuts = enumerate(self._cuts([self.low, self.high]))
        blocks = (self._read(block, start, stop) for block, (start, stop) in cuts if start < stop)
        return map(function, in_background(blocks, self.budget.threads))

    def split(self, rank: float) -> tuple["StoredDataset", "StoredDataset"]:
        cut = int(self.sample.ranks.searchsorted(rank))
        size = sum(int(stop - start) for start, stop in self._cuts([self.low, rank])) if self.blocks else cut
        before = replace(self, size=size, sample=self.sample.span(0, cut), high=rank)
        after = replace(self, size=self.size - size, sample=self.sample.span(cut, len(self.sample)), low=rank)
        return before, after

    def split_like(self, first: "StoredDataset") -> tuple["StoredDataset", "StoredDataset"]:
        return self.split(first.high)

    def reordered(self, change: Callable[[Rows], Rows]) -> "StoredDataset":
        return self._rebuilt(map(change, self.chunks()))

    def scanned(self, scan: Scan[Carried], carried: Carried, log: Dataset) -> tuple[Dataset, Carried]:
        return self._rebuilt(scan(carried, self.chunks(), log.chunks())), carried

    def _rebuilt(self, chunks: Iterable[Rows]) -> "StoredDataset":
        """Return a dataset of these ranked rows, within what is left of this one's budget."""
        if not self.blocks:
            return StoredDataset.of(Rows.in_rank_order(list(chunks)))
        used_bytes = sum(block.nbytes for block in self.blocks if isinstance(block, Rows))
        return StoredDataset.build(chunks, self.budget, used_bytes)

    def _cuts(self, ranks: list[float]) -> list[Array]:
        """Return, for each block, the number of its rows that are ranked below each of `ranks`."""
        assert self.spill
        cuts = []
        for block in self.blocks:
            block_ranks = block.ranks if isinstance(block, Rows) else self.spill.ranks(block)
            cuts.append(block_ranks.searchsorted(ranks))
        return cuts

    def _read(self, index: int, start: int, stop: int) -> Rows:
        assert self.spill
        block = self.blocks[index]
        rows = block.span(start, stop) if isinstance(block, Rows) else self.spill.read(block, start, stop)
        return self.on_reading(rows) if self.on_reading else rows


class _BottomK:
    """A uniform sample of `size` rows: each row draws a random ticket, and the lowest tickets are kept."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.seen = 0
        self._random = np.random.default_rng(0x5A3B1E)  # must differ from the seeds that draw ranks
        self._kept: list[tuple[Rows, Array]] = []
        self._kept_rows = 0

    def add(self, rows: Rows) -> None:
        self.seen += len(rows)
        # Keep the rows that may end in the sample: up to eight standard deviations above its last ticket.
        limit = (self.size + 8 * self.size**0.5) / self.seen
        self._kept.append(_below(rows, self._random.random(len(rows)), limit))
        self._kept_rows += len(self._kept[-1][0])
        if self._kept_rows > 4 * self.size:
            self._kept = [_below(kept, tickets, limit) for kept, tickets in self._kept]
            self._kept_rows = sum(len(kept) for kept, _ in self._kept)

    def sample(self) -> Rows:
        """Return the sampled rows in rank order."""
        # The extra ticket of 1 is above all the others, so it keeps every row when there are too few.
        all_tickets = np.sort(np.concatenate([*(tickets for _, tickets in self._kept), [1.0]]))
        limit = all_tickets[min(self.size, len(all_tickets) - 1)]
        return Rows.in_rank_order([_below(kept, tickets, limit)[0] for kept, tickets in self._kept])


def _below(rows: Rows, tickets: Array, limit: float) -> tuple[Rows, Array]:
    """Return the rows whose tickets are below `limit`, and those tickets."""
    return rows.where(tickets < limit), tickets[tickets < limit]
