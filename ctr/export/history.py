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

from ctr import progress
from ctr.ensemble import Ensemble
from ctr.errors import DataError
from ctr.features import Encoder, Mode
from ctr.features.ids import Ids, IdTable
from ctr.output import scratch_space
from ctr.rows import NUMBER, Array, Rows
from ctr.threads import ordered_map

History = Literal["auto", "frozen", "out-of-fold"]

_log = logging.getLogger("ctr")
_FOLDS = 10
_LEAST_EVIDENCE = 10
# One label hardly moves the rate of a commoner id, and its float32 sums are too coarse to compare.
_RARE_COUNT = 100
# In a region fuller than this, ids of the training rows may have been pushed out.
_ROOMY_LOAD = 0.55


def leak_free_leaves(
    ensemble: Ensemble, chunks: Iterable[Rows], find: Callable[[Array], Array], history: History, threads: int
) -> Iterator[tuple[Rows, Array | None]]:
    """The rows in order, each chunk with its leaves, or with None if the model's own history is right."""
    overlap = _Overlap(ensemble)
    with ExitStack() as stack:
        spool = _Spool(stack)
        for rows in chunks:
            overlap.add(rows)
            spool.add(rows)
        contained = overlap.is_contained()
        if history == "auto" and not (contained or overlap.is_large()):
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
                _remember(others, rows, -rows.weights)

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


def _remember(encoder: Encoder, rows: Rows, weight: Array) -> None:
    """Add the rows' labels to the history of the ids that the model has."""
    for group, ids in encoder.ids(rows).items():
        encoder.tables[group].look_up(ids, Mode.COUNTED, rows.labels, weight, 0)


class _Overlap:
    """Evidence of whether some rows are those that a model has learned from."""

    def __init__(self, ensemble: Ensemble) -> None:
        self.ensemble, self.recounted = ensemble, deepcopy(ensemble.encoder)
        self.recounted.forget_labels()
        self.novelty = {group: _novelty(table) for group, table in ensemble.encoder.tables.items()}
        self.rows = self.clicks = self.unseen = 0
        self.expected_unseen = 0.0

    def add(self, rows: Rows) -> None:
        rows = rows if rows.weights.all() else rows.take(np.flatnonzero(rows.weights))
        self.rows += len(rows)
        for group, ids in self.recounted.ids(rows).items():
            table = self.recounted.tables[group]
            novelty = self.novelty[group][_columns(ids, table)]
            counts = table.look_up(ids, Mode.FROZEN, None, None, 0)[1][:, 0]
            self.unseen += int(np.count_nonzero((counts == 0) & ~np.isnan(novelty)))
            self.expected_unseen += float(np.nansum(novelty))
        if rows.label is not None:
            self.clicks += int(np.count_nonzero(rows.label))
            _remember(self.recounted, rows, self.ensemble.as_sampled(rows).weights)

    def is_contained(self) -> bool:
        """Whether all are training rows: they use up the history of some ids, and overdraw that of none."""
        surplus = self._surplus(_RARE_COUNT)
        used_up = np.count_nonzero(~surplus.any(axis=1))
        familiar = self.unseen <= self.expected_unseen / 100  # even a roomy table loses the odd id
        return bool(familiar and surplus.max(initial=0) <= 0 and used_up >= _LEAST_EVIDENCE)

    def is_large(self) -> bool:
        """Whether most are training rows, or nearly all the training rows are among them."""
        if self.expected_unseen >= 2 * _LEAST_EVIDENCE and self.unseen < self.expected_unseen / 2:
            return True
        covered = self._surplus(2).min(axis=1) >= 0
        return len(covered) >= 2 * _LEAST_EVIDENCE and covered.mean() > 0.98

    def _surplus(self, most: int) -> Array:
        """For each id counted at most so often: these rows' clicks and non-clicks, less the model's."""
        parts = []
        for group, table in self.ensemble.encoder.tables.items():
            rare = (table.counts > 0) & (table.counts <= most)
            given, known = (each.outcomes(rare) for each in (self.recounted.tables[group], table))
            rounding = 1e-4 * known.sum(axis=1, keepdims=True)
            parts.append(np.where(abs(given - known) <= rounding, 0, given - known))
        return np.concatenate(parts)


def _novelty(table: IdTable) -> Array:
    """For each column, Good and Turing's chance that a new row's id is unseen; NaN if it may be forgotten."""
    chances = np.full(table.columns, np.nan, NUMBER)
    for column in range(table.columns):
        counts = table.counts[table.starts[column] : table.starts[column + 1]]
        if 0 < np.count_nonzero(counts) < _ROOMY_LOAD * len(counts):
            chances[column] = counts[counts <= 1].sum() / counts.sum()
    return chances


def _columns(ids: Ids, table: IdTable) -> Array:
    return np.tile(np.arange(table.columns), len(ids.offsets) - 1) if ids.column is None else ids.column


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
