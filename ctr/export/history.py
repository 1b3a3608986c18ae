"""Leaves that do not give away their own row's label.

The trees read each id's target encoding, and the model's hold the labels of its training rows. For new rows
that is right. For the training rows themselves it is a leak, so these are recognised by the model's
fingerprint, and each is encoded from the other nine tenths, much as when the trees were grown.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

import numpy as np

from ctr._core import progress
from ctr._core.threads import ordered_map
from ctr.dataset.fingerprint import Overlap
from ctr.dataset.rows import KEY, NUMBER, SLOT, Array, Rows
from ctr.dataset.spill import Spill
from ctr.errors import DataError, SettingError
from ctr.model.ensemble import Ensemble
from ctr.model.model import Model
from ctr.training.rehearsal import TARGET_FOLDS, target_folds

History = Literal["auto", "frozen", "out-of-fold"]

_log = logging.getLogger("ctr")
_NEARLY_ALL = 0.9


def leak_free_leaves(
    model: Model, chunks: Iterable[Rows], find: Callable[[Array], Array], history: History, threads: int
) -> Iterator[tuple[Rows, Array | None]]:
    """The rows in order, each chunk with its leaves, or with None if the model's own encodings are right."""
    if history == "auto" and model.fingerprint is None:
        raise SettingError(
            "this model is of format version 1, and cannot recognise its training rows. Give "
            "`history='out-of-fold'` for those, or `history='frozen'` for new rows"
        )
    spill, classes = Spill(), set[float]()
    matcher = model.fingerprint and model.fingerprint.matcher()
    for rows in chunks:
        spill.append(rows)
        classes |= set() if rows.label is None else set(np.unique(rows.label).tolist())
        if matcher:
            matcher.add(rows)
    if history == "auto" and matcher and not _are_training_rows(matcher.overlap()):
        _log.info("These rows look new to the model, so their leaves use all that it has counted.")
        yield from ((rows, None) for rows in spill)
        return
    if len(classes) < 2:
        raise DataError(
            "these look like the model's training rows, whose leaves would give their labels away unless "
            "the data has those labels. Add them, or give `leaves=False`; "
            "if the rows are new, give `history='frozen'`"
            if history == "auto"
            else "`history='out-of-fold'` needs labelled rows of both classes"
        )
    _log.info("These count as training rows, so each row's leaves are found without its own label.")
    by_fold = _leaves_by_fold(model.ensembles[0], spill, find, threads)
    for (rows, fold), *parts in zip(_with_folds(spill), *by_fold, strict=True):
        leaves = np.empty((len(rows), parts[0].keys.shape[1]), SLOT)
        leaves[np.argsort(fold, kind="stable")] = np.concatenate([part.keys for part in parts])
        yield rows, leaves


def _are_training_rows(overlap: Overlap) -> bool:
    if overlap.verdict == "some" and overlap.coverage < _NEARLY_ALL:
        raise DataError(
            "some of these rows look like the model's training rows, whose leaves would give their labels "
            "away, and the others look new. Export the two kinds apart; or give `history='out-of-fold'` to "
            "train on them all, or `history='frozen'` if all are new"
        )
    return overlap.verdict != "none"


def _leaves_by_fold(
    ensemble: Ensemble, spill: Spill, find: Callable[[Array], Array], threads: int
) -> list[Spill]:
    """For each fold, its share of every chunk's leaves, as keys. The folds span the input, in any order."""
    encoder, by_fold = ensemble.encoder.copy(), []

    def leaves_of(rows: Rows) -> Rows:
        leaves = find(encoder.transform(rows, counted=True).matrix)
        return Rows(leaves.astype(KEY), np.empty((len(rows), 0), NUMBER))

    with progress.step("Finding leaves out of fold", TARGET_FOLDS) as advance:
        for own in range(TARGET_FOLDS):
            encoder.reset(counted=True)
            for rows, fold in _with_folds(spill):
                encoder.update(ensemble.as_sampled(rows.where(fold != own)), counted=True)
            by_fold.append(Spill())
            for found in ordered_map(
                leaves_of, (rows.where(fold == own) for rows, fold in _with_folds(spill)), threads
            ):
                by_fold[-1].append(found)
            advance(1)
    return by_fold


def _with_folds(chunks: Iterable[Rows]) -> Iterator[tuple[Rows, Array]]:
    """Each chunk with each row's fold, the same on every pass and for any chunks."""
    random = target_folds(0)
    return ((rows, (random.random(len(rows)) * TARGET_FOLDS).astype(int)) for rows in chunks)
