"""Leaves out the training rows that `ctr.dataset.copies` finds to be copies of others."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ctr.dataset.base import Dataset
from ctr.dataset.copies import copied_classes, lowest_hashes, originals
from ctr.dataset.hashing import row_hashes
from ctr.dataset.order import ranked, spread_like, uniform
from ctr.dataset.rows import Array, Rows
from ctr.training.data.loading import Loaded
from ctr.training.job import Job

_MOST_HASHES = 2_000_000


def without_copies(load: Callable[[Job], Loaded], job: Job, is_pipe: bool) -> Loaded:
    """Load a log with `load`. If it has copies, identical rows that share one label count once.

    Negatives must be sampled after that, since a copied row would have several chances to be kept. So a
    file with copies is read again whole, and a pipe is read whole from the start.
    """
    rate = job.settings.negative_rate
    unsampled = job.fixing({"negative_rate": 1.0})
    is_sampled = rate < 1 and not is_pipe
    loaded = load(job if is_sampled else unsampled)
    if classes := copied_classes(*_whole_sets(loaded.data), loaded.data.sample, loaded.schema):
        if is_sampled:
            loaded = load(unsampled)
            is_sampled = False
        ranks = loaded.data.sample.ranks
        data = loaded.data.reordered(partial(_ranked_by_content, places=ranks, seed=job.settings.seed))
        data = data.reordered(partial(_distinct, classes=classes))
        loaded = replace(loaded.with_rows(data), copies=loaded.data.size - data.size)
        logging.getLogger("ctr").info(f"{loaded.copies:,} rows are copies of others, and are left out.")
    if rate < 1 and not is_sampled:
        loaded = loaded.with_rows(loaded.data.reordered(partial(_down_sampled, rate=rate)))
    return loaded


def _whole_sets(data: Dataset) -> tuple[Array, Array]:
    """Return the hashes and labels of a sample of the rows, with all the copies of each."""
    hashes, labels = zip(*data.map(partial(lowest_hashes, share=_MOST_HASHES / data.size)), strict=True)
    return np.concatenate(hashes), np.concatenate(labels)


def _ranked_by_content(rows: Rows, places: Array, seed: int) -> Rows:
    """Identical rows get the same rank. Without times, ranks are spread as the sampled `places` are."""
    rows = ranked(rows, uniform(row_hashes(rows), seed), seed)
    if rows.time is not None:
        return rows
    return replace(rows, rank=spread_like(places, rows.ranks))


def _distinct(rows: Rows, classes: tuple[int, ...]) -> Rows:
    return rows.where(originals(row_hashes(rows), rows.labels, classes))


def _down_sampled(rows: Rows, rate: float) -> Rows:
    random_key = np.random.default_rng(rows.ranks[:1].view(np.uint64)).random(len(rows))
    return rows.where((rows.labels > 0) | (random_key < rate))
