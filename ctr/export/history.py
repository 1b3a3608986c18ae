"""Leaves that do not give away their own row's label.

The trees read each id's target encoding, and the model's hold the labels of its training rows. For new rows
that is right. For the training rows themselves it is a leak, so these are recognised by the model's
fingerprint, and encoded as in training: from earlier rows if they have times or groups, and otherwise from
the other nine tenths.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Literal

import numpy as np

from ctr._core import progress
from ctr._core.threads import ordered_map
from ctr.dataset.base import Cursor
from ctr.dataset.batches import in_given_order
from ctr.dataset.fingerprint import Overlap
from ctr.dataset.order import ranked
from ctr.dataset.rows import KEY, NUMBER, SLOT, Array, Rows
from ctr.dataset.spill import Spill
from ctr.dataset.stored import Budget, StoredDataset
from ctr.errors import DataError, SettingError
from ctr.model.model import Model
from ctr.training.context import RowContext
from ctr.training.data.profile import Profile
from ctr.training.schedule import TARGET_FOLDS, EncodingSchedule, encode_pass, target_folds

History = Literal["auto", "frozen", "out-of-fold"]
Find = Callable[[Array], Array]
"""From the trees' matrix to their leaves."""

_log = logging.getLogger("ctr")
_NEARLY_ALL = 0.9


def leak_free_leaves(
    model: Model, chunks: Iterable[Rows], find: Find, history: History, threads: int
) -> Iterator[tuple[Rows, Array | None]]:
    """Yield each chunk in order with its leaves, or with None if the model's own encodings are right."""
    if history == "auto" and model.fingerprint is None:
        raise SettingError(
            "this model keeps no fingerprint, and cannot recognise its training rows. Give "
            "`history='out-of-fold'` for those, or `history='frozen'` for new rows"
        )
    spill = Spill()
    classes: set[float] = set()
    is_causal = False
    matcher = model.fingerprint and model.fingerprint.matcher()
    for rows in chunks:
        spill.append(rows)
        is_causal = rows.time is not None or rows.group is not None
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
    yield from (_from_earlier_rows if is_causal else _out_of_fold)(model, spill, find, threads)


def _are_training_rows(overlap: Overlap) -> bool:
    if overlap.verdict == "some" and overlap.coverage < _NEARLY_ALL:
        raise DataError(
            "some of these rows look like the model's training rows, whose leaves would give their labels "
            "away, and the others look new. Export the two kinds apart; or give `history='out-of-fold'` to "
            "train on them all, or `history='frozen'` if all are new"
        )
    return overlap.verdict != "none"


def _from_earlier_rows(model: Model, spill: Spill, find: Find, threads: int) -> Iterator[tuple[Rows, Array]]:
    """Encode the rows as training encodes a log with times or groups, and yield them in the given order."""
    ensemble = model.ensembles[0]
    settings = ensemble.settings
    encoder = ensemble.encoder.copy()
    random = np.random.default_rng(0)

    def numbered() -> Iterator[Rows]:
        """Once a row has its rank, its `group` is free to hold its place in the input."""
        done = 0
        for rows in spill:
            rows = ranked(ensemble.as_sampled(rows.as_read()), random.random(len(rows)))
            rows = _with_labels_dated(rows, model)
            yield replace(rows, group=np.arange(done, done := done + len(rows), dtype=KEY))

    data = StoredDataset.build(numbered(), Budget.for_sorting(settings.memory_bytes, threads))
    profile = Profile.of(encoder.context.schema, data.sample, encoder.context.base_rate, ())
    log, _ = RowContext.of(encoder).applied(data, profile, settings.seed)
    schedule = EncodingSchedule(log, profile, settings.features.lag, settings.seed)
    places = np.concatenate([np.asarray(rows.group) for rows in schedule.examples.chunks()])
    found = (_as_rows(find(piece.matrix)) for piece in encode_pass(encoder, schedule))
    in_order = Cursor(in_given_order(found, places, settings.memory_bytes).chunks())
    done = 0
    for rows in spill:
        done += len(rows)
        yield rows, Rows.concat(list(in_order.before(done))).keys.astype(SLOT)


def _with_labels_dated(rows: Rows, model: Model) -> Rows:
    """Weight and date the labels of conversions as training did, taking the base rate for every row's."""
    delay, conversions = model.delay, model.summary.conversions
    if not (delay and conversions) or rows.label_time is None:
        return rows
    rate = np.full(len(rows), model.ensembles[0].encoder.context.base_rate)
    weighted = delay.weighted(rows, conversions.as_of, rate)
    return replace(weighted, label_time=delay.label_times(rows, conversions.as_of))


def _out_of_fold(model: Model, spill: Spill, find: Find, threads: int) -> Iterator[tuple[Rows, Array]]:
    """Encode each row from the other folds, which are drawn at random over the whole input."""
    ensemble = model.ensembles[0]
    encoder = ensemble.encoder.copy()
    by_fold = [Spill() for _ in range(TARGET_FOLDS)]

    def leaves_of(rows: Rows) -> Rows:
        return _as_rows(find(encoder.transform(rows, counted=True).matrix))

    with progress.step("Finding leaves out of fold", TARGET_FOLDS) as advance:
        for number, found in enumerate(by_fold):
            encoder.reset(counted=True)
            for rows, fold in _with_folds(spill):
                encoder.update(ensemble.as_sampled(rows.where(fold != number)), counted=True)
            held_out = (rows.where(fold == number) for rows, fold in _with_folds(spill))
            for part in ordered_map(leaves_of, held_out, threads):
                found.append(part)
            advance(1)
    for (rows, fold), *parts in zip(_with_folds(spill), *by_fold, strict=True):
        leaves = np.empty((len(rows), parts[0].keys.shape[1]), SLOT)
        leaves[np.argsort(fold, kind="stable")] = np.concatenate([part.keys for part in parts])
        yield rows, leaves


def _as_rows(leaves: Array) -> Rows:
    """Leaves as keys, so that they can be spilled and sorted."""
    return Rows(leaves.astype(KEY), np.empty((len(leaves), 0), NUMBER))


def _with_folds(chunks: Iterable[Rows]) -> Iterator[tuple[Rows, Array]]:
    """Each chunk with each row's fold, the same on every pass and for any chunks."""
    random = target_folds(0)
    return ((rows, (random.random(len(rows)) * TARGET_FOLDS).astype(int)) for rows in chunks)
