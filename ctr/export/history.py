"""Leaves that do not give away their own row's label.

The trees read each id's click rate, and the model's rates hold the labels of its training rows. For new
rows that is right. For the training rows themselves it is a leak, so these are recognised by the model's
counts, and each gets the history of the other nine tenths, much as when the trees were grown.
"""

import logging
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from ctr._core import progress
from ctr._core.output import scratch_space
from ctr._core.threads import ordered_map
from ctr.dataset.rows import Array, Rows
from ctr.errors import DataError
from ctr.export.overlap import Overlap, remember
from ctr.features import Encoder, Mode
from ctr.model.ensemble import Ensemble

History = Literal["auto", "frozen", "out-of-fold"]

_log = logging.getLogger("ctr")
_FOLDS = 10


def leak_free_leaves(
    ensemble: Ensemble, chunks: Iterable[Rows], find: Callable[[Array], Array], history: History, threads: int
) -> Iterator[tuple[Rows, Array | None]]:
    """The rows in order, each chunk with its leaves, or with None if the model's own history is right."""
    overlap = Overlap(ensemble)
    with ExitStack() as stack:
        spool = _Spool(stack)
        for rows in chunks:
            overlap.add(rows)
            spool.add(rows)
        contained = overlap.is_contained()
        if history == "auto" and not (contained or overlap.is_large()):
            if overlap.is_partial():
                raise DataError(
                    "some of these rows look like the model's training rows, whose leaves would give their "
                    "labels away, and the others look new. Export the two kinds apart; or give --history "
                    "out-of-fold to train on them all, or --history frozen if all are new"
                )
            _log.info("These rows look new to the model, so their leaves use all its history.")
            yield from ((rows, None) for rows in spool)
            return
        if not contained and not 0 < overlap.clicks < overlap.rows:
            raise DataError(
                "these look like the model's training rows, whose leaves would give their labels away unless "
                "the data has those labels. Add them, or give --no-leaves; "
                "if the rows are new, give --history frozen"
                if history == "auto"
                else "--history out-of-fold needs labelled rows of both classes"
            )
        _log.info("These count as training rows, so each row's leaves use history without its own label.")
        whole = ensemble.encoder if contained else overlap.recounted
        folds = _leaves_by_fold(ensemble, whole, spool, find, stack, threads)
        for (rows, members), *parts in zip(_with_folds(spool), *folds, strict=True):
            leaves = np.empty((len(rows), parts[0].shape[1]), parts[0].dtype)
            leaves[np.concatenate(members)] = np.concatenate(parts)
            yield rows, leaves


def _leaves_by_fold(
    ensemble: Ensemble,
    whole: Encoder,
    spool: "_Spool",
    find: Callable[[Array], Array],
    stack: ExitStack,
    threads: int,
) -> list["_Spool"]:
    """For each fold, its share of every chunk's leaves. The folds span the input, whatever its order."""
    folds, leaves = ([_Spool(stack) for _ in range(_FOLDS)] for _ in range(2))
    for rows, members in _with_folds(spool):
        for fold, chosen in zip(folds, members, strict=True):
            fold.add(ensemble.as_sampled(rows.take(chosen)))
    with progress.step("Finding leaves out of fold", _FOLDS) as advance:
        for fold, found in zip(folds, leaves, strict=True):
            others = deepcopy(whole)
            for rows in fold:
                remember(others, rows, -rows.weights)

            def read(rows: Rows, others: Encoder = others) -> Array:
                # With no weight, a row is read as one of those counted, and leaves the history as it is.
                return find(others.encode(replace(rows, weight=0 * rows.weights), Mode.COUNTED).matrix)

            for part in ordered_map(read, fold, threads):
                found.add(part)
            advance(1)
    return leaves


def _with_folds(chunks: Iterable[Rows]) -> Iterator[tuple[Rows, list[Array]]]:
    """Each chunk with the positions of each fold's rows, the same on every pass."""
    random = np.random.default_rng(0x5EED)  # not a seed that users draw their ids with
    for rows in chunks:
        folds = (random.random(len(rows)) * _FOLDS).astype(int)
        yield rows, [np.flatnonzero(folds == fold) for fold in range(_FOLDS)]


class _Spool:
    """A list on disk, in a file with no name, so that nothing else reads it and nothing is left behind."""

    def __init__(self, stack: ExitStack) -> None:
        self.file = stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        self.length = 0

    def add(self, item: object) -> None:
        with scratch_space():
            remaining = memoryview(pickle.dumps(item, pickle.HIGHEST_PROTOCOL))
            while remaining:
                remaining = remaining[self.file.write(remaining) :]
        self.length += 1

    def __iter__(self) -> Iterator[Any]:
        self.file.seek(0)
        return (pickle.load(self.file) for _ in range(self.length))
