"""Shuffles rows into a dataset on the workers' disks, as a sequence of rounds that are each cut into shards.

As on one machine, each row has a rank, which is its place in the training order. A round is a range of ranks,
and its rows are spread evenly over its shards. So every shard is a fair sample of its round, even if a file
holds only one class, and the rounds follow each other in training order.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from operator import itemgetter
from typing import Any

import numpy as np

from ctr.cluster.piles import Piles, WorkerSpill, load
from ctr.cluster.workers import Cluster, Future
from ctr.dataset.base import Carried, Dataset, Result, Scan
from ctr.dataset.order import uniform
from ctr.dataset.rows import Array, Rows

_SAMPLE = -1  # the number of the pile that collects the dataset's sample


@dataclass(frozen=True)
class ShufflePlan:
    """How rows are divided into rounds and shards."""

    bounds: Array
    """The rank at which each round but the first begins."""
    shards: int
    """The number of shards in each round."""
    sampled_share: float
    """The share of rows that are also copied to the sample that the client holds."""


@dataclass(frozen=True, eq=False)
class ShardedDataset(Dataset):
    """A dataset whose rows are on the workers' disks. The client holds only futures and a sample."""

    cluster: Cluster
    plan: ShufflePlan
    rounds: list[list[Future]]
    """For each round, the future of each shard's `WorkerSpill`. A round that has no rows has no shards."""
    sizes: list[int]
    """The number of rows in each round."""
    sample: Rows

    @property
    def size(self) -> int:  # type: ignore[override]
        return sum(self.sizes)

    def chunks(self) -> Iterator[Rows]:
        return (self.cluster.submit(load, *shards).result() for shards in self.rounds if shards)

    def map(self, function: Callable[[Rows], Result]) -> Iterator[Result]:
        calls = ((function, *shards) for shards in self.by_shard())
        return chain.from_iterable(
            self.cluster.results(self.cluster.submit_each(_map, calls), "Reading shards")
        )

    def by_shard(self) -> list[list[Future]]:
        """Return the first shard of every round, then the second of every round, and so on.

        Each of these lists is the work of one worker.
        """
        return [list(filter(None, shards)) for shards in zip_longest(*self.rounds)]

    def split(self, rank: float) -> tuple["ShardedDataset", "ShardedDataset"]:
        """Split at the boundary between rounds that is nearest to `rank`, counting in sampled rows."""
        bounds = self.plan.bounds
        ranks = self.sample.ranks
        rows_before = ranks.searchsorted(bounds)
        has_both_sides = (rows_before > 0) & (rows_before < len(ranks))
        distance = np.where(has_both_sides, abs(rows_before - ranks.searchsorted(rank)), np.inf)
        return self._split_after(int(distance.argmin()))

    def split_like(self, first: "ShardedDataset") -> tuple["ShardedDataset", "ShardedDataset"]:
        return self._split_after(len(first.rounds) - 1)

    def _split_after(self, cut: int) -> tuple["ShardedDataset", "ShardedDataset"]:
        """Return the rounds up to the one of this number, and the rest."""
        bounds = self.plan.bounds
        sampled = int(self.sample.ranks.searchsorted(bounds[cut]))

        def part(rounds: slice, part_bounds: Array, sample: Rows) -> "ShardedDataset":
            plan = replace(self.plan, bounds=part_bounds)
            return ShardedDataset(self.cluster, plan, self.rounds[rounds], self.sizes[rounds], sample)

        return (
            part(slice(cut + 1), bounds[:cut], self.sample.span(0, sampled)),
            part(slice(cut + 1, None), bounds[cut + 1 :], self.sample.span(sampled, len(self.sample))),
        )

    def reordered(self, change: Callable[[Rows], Rows]) -> "ShardedDataset":
        """Apply `change` to the rows, and shuffle them again into rounds with the same bounds."""
        return deal(self.cluster, self.plan, _changed, [(change, *shards) for shards in self.by_shard()])

    def scanned(self, scan: Scan[Carried], carried: Carried, log: Dataset) -> tuple[Dataset, Carried]:
        """Scan one round after another, each on one worker. `log` must have the same bounds."""
        assert isinstance(log, ShardedDataset)
        cluster = self.cluster
        handed_on = cluster.share(carried)
        spills = []
        for shards, log_shards in zip(self.rounds, log.rounds, strict=True):
            result = cluster.submit(_scan_round, scan, handed_on, shards, log_shards)
            handed_on = cluster.submit(itemgetter(0), result)
            spills.append(cluster.submit(itemgetter(1), result))
        dealt = deal(cluster, self.plan, iter, [(spill,) for spill in spills])
        return dealt, cluster.result(handed_on, "Reading shards")

    def accumulated(self, add: Callable[[Carried, Rows], object], carried: Carried) -> Carried:
        handed_on = self.cluster.share(carried)
        for shards in filter(None, self.rounds):
            handed_on = self.cluster.submit(_add_round, add, handed_on, *shards)
        return self.cluster.result(handed_on, "Reading shards")


def deal(
    cluster: Cluster, plan: ShufflePlan, read: Callable[..., Iterable[Rows]], calls: Sequence[Sequence[Any]]
) -> ShardedDataset:
    """Shuffle rows into a dataset. For each of `calls`, a worker gets ranked rows from `read(*call)`."""
    # First each reader sorts its rows by round.
    pieces = defaultdict(list)
    dealt = cluster.submit_each(
        _deal_rounds, ((plan, number, read, *call) for number, call in enumerate(calls))
    )
    for piles in _unpack(cluster, dealt, "Shuffling"):
        for pile, (spill, _) in piles.items():
            pieces[pile].append(spill)
    sample = cluster.result(cluster.submit(load, *pieces.pop(_SAMPLE)), "Sampling")

    # Then a task for each round collects that round's pieces and sorts them by shard.
    numbers = sorted(pieces)
    dealt = cluster.submit_each(_deal_shards, ((plan.shards, *pieces.pop(number)) for number in numbers))
    filled = dict(zip(numbers, _unpack(cluster, dealt, "Dealing rounds"), strict=True))
    rounds = [filled.get(number, {}).values() for number in range(len(plan.bounds) + 1)]
    spills = [[spill for spill, _ in shards] for shards in rounds]
    sizes = [sum(rows for _, rows in shards) for shards in rounds]
    return ShardedDataset(cluster, plan, spills, sizes, sample)


def _map(function: Callable[[Rows], Result], *shards: WorkerSpill) -> list[Result]:
    return [function(load(shard)) for shard in shards]


def _changed(change: Callable[[Rows], Rows], *shards: WorkerSpill) -> Iterator[Rows]:
    return (change(load(shard)) for shard in shards)


def _scan_round(
    scan: Scan[Carried], carried: Carried, shards: list[WorkerSpill], log: list[WorkerSpill]
) -> tuple[Carried, WorkerSpill]:
    carried = copy.deepcopy(carried)  # Dask may repeat the task
    spill = WorkerSpill()
    chunks, log_chunks = (iter([load(*spills)] if spills else []) for spills in (shards, log))
    for rows in scan(carried, chunks, log_chunks):
        spill.append(rows)
    return carried, spill


def _add_round(add: Callable[[Carried, Rows], object], carried: Carried, *shards: WorkerSpill) -> Carried:
    carried = copy.deepcopy(carried)
    add(carried, load(*shards))
    return carried


def _deal_rounds(
    plan: ShufflePlan, number: int, read: Callable[..., Iterable[Rows]], *arguments: Any
) -> Piles:
    """Read rows into a pile for each round and one for the sample, which the reader's `number` seeds."""
    piles = Piles()
    random = np.random.default_rng((number, 4))

    def sampled(chunks: Iterable[Rows]) -> Iterator[Rows]:
        for rows in chunks:
            piles.add(_SAMPLE, rows.where(random.random(len(rows)) < plan.sampled_share))
            yield rows

    piles.deal(sampled(read(*arguments)), lambda rows: np.searchsorted(plan.bounds, rows.ranks, side="right"))
    return piles


def _deal_shards(shards: int, *pieces: WorkerSpill) -> Piles:
    """Sort one round's rows into shards by a hash of the rank, so that rows of equal rank stay together."""
    piles = Piles()
    piles.deal(chain(*pieces), lambda rows: (uniform(rows.ranks, 2**31) * shards).astype(int))
    return piles


def _unpack(cluster: Cluster, dealt: list[Future], name: str) -> list[dict[int, tuple[Future, int]]]:
    """For each future of `Piles`, return a future and a row count for each of its piles.

    Each pile is taken out on the worker that holds it, so that it can later move without the others.
    """
    cluster.wait(dealt, name)
    holders = cluster.client.who_has(dealt)
    places = [(piles, holders.get(piles.key, ())) for piles in dealt]
    sizes = cluster.results([cluster.submit(Piles.sizes, piles, near=near) for piles, near in places], name)
    taken = [
        {pile: (cluster.submit(Piles.take, piles, pile, near=near), rows) for pile, rows in counts.items()}
        for (piles, near), counts in zip(places, sizes, strict=True)
    ]
    cluster.wait([spill for piles in taken for spill, _ in piles.values()], name)
    return taken
