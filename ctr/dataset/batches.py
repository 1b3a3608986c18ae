"""The order in which a trained model learns a further batch of rows."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from ctr.dataset.order import ranked, sorted_by_label
from ctr.dataset.requests import outline, serving_order
from ctr.dataset.rows import Array, Rows
from ctr.dataset.spill import Spill
from ctr.dataset.stored import Budget, StoredDataset


def in_learning_order(
    chunks: Iterable[Rows], memory: int, seed: int, gathers_requests: bool
) -> tuple[Iterable[Rows], Array | slice]:
    """Read all of `chunks`, and return them in learning order, with each row's place in that order.

    Rows keep their given order unless it is sorted by label. Then they are put in order of time, or
    shuffled if they have no time. With `gathers_requests`, the rows of a request then move up to its first.
    Rows beyond a share of `memory` bytes wait on disk.
    """
    in_memory = []
    spill = Spill()
    clicked = [np.empty(0, bool)]
    bytes_left = Budget.for_sorting(memory).block_bytes
    for rows in chunks:
        clicked.append(rows.labels > 0)
        bytes_left -= rows.nbytes
        if bytes_left > 0:
            in_memory.append(rows)
        else:
            spill.append(rows)
    labels = np.concatenate(clicked)
    ranks = None
    if sorted_by_label(labels):
        random = np.random.default_rng(seed)
        ranks = np.concatenate(
            [ranked(rows, random.random(len(rows))).ranks for rows in chain(in_memory, spill)]
        )
    request = outline(chain(in_memory, spill))[2] if gathers_requests else None
    order = serving_order(len(labels), ranks, request)
    if (np.diff(order) > 0).all():
        return chain(in_memory, spill), slice(None)
    places = np.argsort(order)
    return in_given_order(chain(in_memory, spill), places, memory).chunks(), places


def in_given_order(chunks: Iterable[Rows], places: Array, memory: int) -> StoredDataset:
    """Return a dataset of the rows of `chunks`, in which row i has the rank `places[i]`."""

    def ranked_chunks() -> Iterator[Rows]:
        start = 0
        for rows in chunks:
            yield replace(rows, rank=places[start : start + len(rows)].astype(np.float64))
            start += len(rows)

    return StoredDataset.build(ranked_chunks(), Budget.for_sorting(memory))
