"""Passes of the online members over training rows."""

from collections.abc import Iterable, Iterator, Mapping
from typing import cast

import numpy as np

from ctr._core.threads import in_background, ordered_map, stop_if_abandoned
from ctr.dataset.rows import Array, Batch
from ctr.members import Member, OnlineLearner
from ctr.members.learner import Learner

_LEAST_LOCK_FREE_ROWS = 512  # fewer are not worth a thread
BLOCK_ROWS = 16_384
"""About as many rows as stay in the processor's cache."""


def fit_epoch(
    members: Mapping[str, Member],
    pieces: Iterable[Mapping[str, Batch]],
    threads: int = 1,
    lock_free: bool = False,
) -> None:
    """Make one pass. Each member learns its batch of a piece on a thread, while the next piece is made.

    With `lock_free`, several threads also update each member's tables at once.
    """

    def learn(member: Member, batch: Batch) -> None:
        update = member.update if isinstance(member, Learner) else cast(OnlineLearner, member).learn
        size = max(-(-len(batch) // threads), _LEAST_LOCK_FREE_ROWS)
        if lock_free and size < len(batch):
            parts = (batch.span(start, start + size) for start in range(0, len(batch), size))
            list(ordered_map(update, parts, threads))
        else:
            update(batch)

    costs = {
        name: member.tuning.token_cost(member.settings, member.layout) for name, member in members.items()
    }
    slowest_first = sorted(members, key=lambda name: -costs[name])
    for batches in in_background(pieces, threads):
        stop_if_abandoned()
        work = ((members[name], batches[name]) for name in slowest_first)
        list(ordered_map(lambda pair: learn(*pair), work, min(threads, len(members))))


def epoch_orders(rows: int, seed: int) -> Iterator[Array | None]:
    """Yield the order of each pass over rows in memory: `None` for as they stand, and then shuffles."""
    random = np.random.default_rng(seed)
    yield None
    while True:
        yield random.permutation(rows)


def in_order(batches: Mapping[str, Batch], order: Array | None) -> Iterator[Mapping[str, Batch]]:
    """Yield the pieces of a pass. Shuffled rows are gathered a block at a time, to stay in the cache."""
    if order is None:
        yield batches
        return
    distinct = {id(batch): batch for batch in batches.values()}
    for start in range(0, len(order), BLOCK_ROWS):
        taken = {key: batch.take(order[start : start + BLOCK_ROWS]) for key, batch in distinct.items()}
        yield {name: taken[id(batch)] for name, batch in batches.items()}
