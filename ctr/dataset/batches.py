"""The order in which a trained model learns a further batch of rows."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from ctr.dataset.order import ranked, sorted_by_label
from ctr.dataset.rows import Array, Rows
from ctr.dataset.spill import Spill
from ctr.dataset.stored import Budget, StoredDataset


def in_learning_order(chunks: Iterable[Rows], memory: int, seed: int) -> tuple[Iterable[Rows], Array | slice]:
    """Read all of `chunks`. Return them in the order to learn them, and each row's place in that order."""
    held, spill, labels, room = [], Spill(), [np.empty(0, bool)], Budget.for_sorting(memory).block_bytes
    for rows in chunks:
        labels.append(rows.labels > 0)
        room -= rows.nbytes
        if room > 0:
            held.append(rows)
        else:
            spill.append(rows)
    if not sorted_by_label(np.concatenate(labels)):
        return chain(held, spill), slice(None)
    random = np.random.default_rng(seed)
    ranks = np.concatenate([ranked(rows, random.random(len(rows))).ranks for rows in chain(held, spill)])
    places = np.argsort(np.argsort(ranks, kind="stable"))
    return at_places(chain(held, spill), places, memory).chunks(), places


def at_places(chunks: Iterable[Rows], places: Array, memory: int) -> StoredDataset:
    """A dataset in which each row's rank is its entry in `places`."""

    def placed() -> Iterator[Rows]:
        done = 0
        for rows in chunks:
            yield replace(rows, rank=places[done : done + len(rows)].astype(np.float64))
            done += len(rows)

    return StoredDataset.build(placed(), Budget.for_sorting(memory))
