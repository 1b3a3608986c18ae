"""Passes of the online members over training rows."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from ctr._core.threads import in_background, ordered_map, stop_if_abandoned
from ctr.dataset.rows import Array, Batch
from ctr.members import Member

# Smaller pieces than this are not worth a thread.
_LEAST_LOCK_FREE_ROWS = 512
_BLOCK_ROWS = 16_384


def fit_epoch(
    members: Mapping[str, Member],
    pieces: Iterable[Mapping[str, Batch]],
    threads: int = 1,
    lock_free: bool = False,
) -> None:
    """One pass. Each member learns its batch of a piece on a thread, while the next piece is made.

    With `lock_free`, several threads also update each member's tables at once.
    """

    def learn(job: tuple[Member, Batch]) -> None:
        member, batch = job
        size = max(-(-len(batch) // threads), _LEAST_LOCK_FREE_ROWS)
        if lock_free and size < len(batch):
            parts = (batch.span(start, start + size) for start in range(0, len(batch), size))
            list(ordered_map(member.update, parts, threads))
        else:
            member.update(batch)

    # The slowest starts first.
    names = sorted(
        members, key=lambda name: -members[name].token_cost(members[name].settings, members[name].layout)
    )
    for batches in in_background(pieces, threads):
        stop_if_abandoned()
        list(ordered_map(learn, ((members[name], batches[name]) for name in names), min(threads, len(names))))


def epoch_orders(rows: int, seed: int) -> Iterator[Array | None]:
    """For rows in memory, the order of each pass: `None` for as they stand, then a fresh shuffle each."""
    random = np.random.default_rng(seed)
    yield None
    while True:
        yield random.permutation(rows)


def in_order(batches: Mapping[str, Batch], order: Array | None) -> Iterator[Mapping[str, Batch]]:
    """The pieces of a pass. Shuffled rows are gathered a block at a time, so that they stay in the cache."""
    if order is None:
        yield batches
        return
    distinct = {id(batch): batch for batch in batches.values()}
    for start in range(0, len(order), _BLOCK_ROWS):
        taken = {key: batch.take(order[start : start + _BLOCK_ROWS]) for key, batch in distinct.items()}
        yield {name: taken[id(batch)] for name, batch in batches.items()}
