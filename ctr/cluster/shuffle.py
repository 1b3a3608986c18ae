"""A dataset on a cluster: rounds of shards, which lie on the workers' disks.

As on one machine, each row has a rank. A round is a range of ranks, and its shards share its rows evenly. So
every shard is a fair sample of its round, even if a file holds one class only, and no round is earlier than
the one before.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from typing import Any

import numpy as np

from ctr.cluster.piles import Piles, WorkerSpill, load
from ctr.cluster.workers import Cluster, Future
from ctr.dataset.base import Dataset, Result
from ctr.dataset.order import uniform
from ctr.dataset.rows import Array, Rows

_SAMPLE = -1  # the number of its pile


@dataclass(frozen=True)
class ShufflePlan:
    """How rows are dealt."""

    bounds: Array
    """The rank at which each round but the first begins."""
    shards: int
    sampled_share: float


@dataclass(frozen=True, eq=False)
class ShardedDataset(Dataset):
    cluster: Cluster
    plan: ShufflePlan
    rounds: list[list[Future]]
    """A `WorkerSpill` for each shard. A round that has no rows has no shards."""
    sizes: list[int]
    sample: Rows

    @property
    def size(self) -> int:  # type: ignore[override]
        return sum(self.sizes)

    def chunks(self) -> Iterator[Rows]:
        return (self.cluster.submit(load, *shards).result() for shards in self.rounds if shards)

    def map(self, function: Callable[[Rows], Result]) -> Iterator[Result]:
        calls = ((function, *shards) for shards in self.by_shard())
        return chain.from_iterable(self.cluster.results(self.cluster.each(_map, calls), "Reading shards"))

    def by_shard(self) -> list[list[Future]]:
        """The first shard of every round, then the second, and so on: what lies on one worker."""
        return [list(filter(None, shards)) for shards in zip_longest(*self.rounds)]

    def split(self, rank: float) -> tuple["ShardedDataset", "ShardedDataset"]:
        """Between the two rounds that are nearest."""
        bounds, ranks = self.plan.bounds, self.sample.ranks
        before = ranks.searchsorted(bounds)
        distance = np.where(
            (before > 0) & (before < len(ranks)), abs(before - ranks.searchsorted(rank)), np.inf
        )
        at = int(distance.argmin())

        def part(rounds: slice, own_bounds: Array, sample: Rows) -> "ShardedDataset":
            plan = replace(self.plan, bounds=own_bounds)
            return ShardedDataset(self.cluster, plan, self.rounds[rounds], self.sizes[rounds], sample)

        return (
            part(slice(at + 1), bounds[:at], self.sample.span(0, before[at])),
            part(slice(at + 1, None), bounds[at + 1 :], self.sample.span(before[at], len(ranks))),
        )

    def reordered(self, change: Callable[[Rows], Rows]) -> "ShardedDataset":
        """The rounds keep their bounds."""
        return deal(self.cluster, self.plan, _changed, [(change, *shards) for shards in self.by_shard()])


def deal(
    cluster: Cluster, plan: ShufflePlan, read: Callable[..., Iterable[Rows]], calls: Sequence[Sequence[Any]]
) -> ShardedDataset:
    """A dataset of the ranked rows that `read(*call)` gives for each call, on the workers."""
    pieces = defaultdict(list)
    dealt = cluster.each(_deal_rounds, ((plan, number, read, *call) for number, call in enumerate(calls)))
    for piles in _unpack(cluster, dealt, "Shuffling"):
        for pile, (spill, _) in piles.items():
            pieces[pile].append(spill)
    sample = cluster.result(cluster.submit(load, *pieces.pop(_SAMPLE)), "Sampling")
    numbers = sorted(pieces)
    dealt = cluster.each(_deal_shards, ((plan.shards, *pieces.pop(number)) for number in numbers))
    filled = dict(zip(numbers, _unpack(cluster, dealt, "Dealing rounds"), strict=True))
    rounds = [filled.get(number, {}).values() for number in range(len(plan.bounds) + 1)]
    spills = [[spill for spill, _ in shards] for shards in rounds]
    return ShardedDataset(
        cluster, plan, spills, [sum(rows for _, rows in shards) for shards in rounds], sample
    )


def _map(function: Callable[[Rows], Result], *shards: WorkerSpill) -> list[Result]:
    return [function(load(shard)) for shard in shards]


def _changed(change: Callable[[Rows], Rows], *shards: WorkerSpill) -> Iterator[Rows]:
    return (change(load(shard)) for shard in shards)


def _deal_rounds(
    plan: ShufflePlan, number: int, read: Callable[..., Iterable[Rows]], *arguments: Any
) -> Piles:
    piles, random = Piles(), np.random.default_rng((number, 4))

    def sampled(chunks: Iterable[Rows]) -> Iterator[Rows]:
        for rows in chunks:
            piles.add(_SAMPLE, rows.where(random.random(len(rows)) < plan.sampled_share))
            yield rows

    piles.deal(sampled(read(*arguments)), lambda rows: np.searchsorted(plan.bounds, rows.ranks, side="right"))
    return piles


def _deal_shards(shards: int, *pieces: WorkerSpill) -> Piles:
    """By a hash of the rank, so that rows of equal rank stay together."""
    piles = Piles()
    piles.deal(chain(*pieces), lambda rows: (uniform(rows.ranks, 2**31) * shards).astype(int))
    return piles


def _unpack(cluster: Cluster, dealt: list[Future], name: str) -> list[dict[int, tuple[Future, int]]]:
    """Each pile as a result of its own, made where it lies so that it can travel alone; and its rows."""
    cluster.wait(dealt, name)
    holders = cluster.client.who_has(dealt)
    places = [(piles, holders.get(piles.key, ())) for piles in dealt]
    sizes = cluster.results([cluster.submit(Piles.sizes, piles, near=near) for piles, near in places], name)
    taken = [
        {pile: (cluster.submit(Piles.take, piles, pile, near=near), rows) for pile, rows in own.items()}
        for (piles, near), own in zip(places, sizes, strict=True)
    ]
    cluster.wait([spill for piles in taken for spill, _ in piles.values()], name)
    return taken
