"""Rows that are copies of others, as when a file is loaded twice or its clicks are oversampled.

Duplicates on both sides of a split leak labels. But identical rows may also be separate impressions, in a
log of a few coarse columns or in one user's burst. Their labels differ about as often as chance would have
it, and those of copies never do. Below, a "set" is all the rows that have the same features and time.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ctr.dataset.base import Dataset
from ctr.dataset.hashing import row_hashes
from ctr.dataset.order import ranked, uniform
from ctr.dataset.rows import Array, Rows
from ctr.training.data.loading import Loaded
from ctr.training.job import Job

# Among sets that hold the rarer label, the share that hold both may be at most this part of what chance would
# give. Separate impressions stay above it until a row's own click rate nears 90%.
_MOST_MIXED = 0.25
_SURE = 5  # standard errors
# Identical rows must be this many times as common as they are once each column is shuffled on its own.
_BEYOND_CHANCE = 2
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
    if classes := copied_classes(*_whole_sets(loaded.data), loaded.data.sample):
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


def copied_classes(hashes: Array, label: Array, sample: Rows) -> tuple[int, ...]:
    """Return the labels whose identical rows are copies.

    `hashes` and `label` must hold whole sets. `sample` is a random sample of the log.
    """
    _, sets, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    if sizes.max(initial=1) == 1:
        return ()
    clicks = np.bincount(sets, label)
    rate = float(np.mean(clicks / sizes))  # each distinct row counts once
    rare, rare_rate = (1, rate) if rate < 0.5 else (0, 1 - rate)
    size = sizes[sizes > 1]
    rare_rows = (clicks if rare else sizes - clicks)[sizes > 1]
    only_rare = np.count_nonzero(rare_rows == size)
    only_common = np.count_nonzero(rare_rows == 0)
    mixed = len(size) - only_rare - only_common
    only_rare_by_chance = (rare_rate**size).sum()
    any_rare_by_chance = (1 - (1 - rare_rate) ** size).sum()
    if only_rare < only_rare_by_chance + _SURE * only_rare_by_chance**0.5 + _SURE:
        return ()
    if mixed / (mixed + only_rare) > _MOST_MIXED * (1 - only_rare_by_chance / any_rare_by_chance):
        return ()
    if _is_coarse(sample):
        return ()
    # Separate impressions that gave so many mixed sets would give about this many of the common label alone.
    expected = (mixed + 1) * (1 - rare_rate) / (2 * rare_rate)
    return (0, 1) if only_common > 2 * expected else (rare,)


def originals(hashes: Array, label: Array, classes: tuple[int, ...]) -> Array:
    """Return which rows count: one of each set that has only one of these labels, and all other rows."""
    _, first, sets, sizes = np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)
    is_copied = np.isin(np.bincount(sets, label) / sizes, classes)
    return ~is_copied[sets] | (first[sets] == np.arange(len(hashes)))


def _whole_sets(data: Dataset) -> tuple[Array, Array]:
    """Return the hashes and labels of a sample drawn by hash, since a random one would split most sets."""
    hashes, labels = zip(*data.map(partial(_lowest_hashes, share=_MOST_HASHES / data.size)), strict=True)
    return np.concatenate(hashes), np.concatenate(labels)


def _lowest_hashes(rows: Rows, share: float) -> tuple[Array, Array]:
    hashes = row_hashes(rows)
    chosen = np.flatnonzero(hashes < share * 2.0**64)
    chosen = chosen[: int(4 * share * len(rows)) + 100]  # in a coarse log, one row may be much of it
    return hashes[chosen], rows.labels[chosen]


def _is_coarse(rows: Rows) -> bool:
    """Whether the columns have so few values that rows had to repeat, whatever their labels."""
    random = np.random.default_rng(0)
    keys = random.permuted(rows.keys, axis=0)
    shuffled = replace(rows, keys=keys, numbers=random.permuted(rows.numbers, axis=0))
    if items := rows.items:
        places = np.argsort(items.column, kind="stable")
        drawn = np.lexsort((random.random(len(items.key)), items.column))
        key, value = items.key.copy(), items.value.copy()
        key[places], value[places] = items.key[drawn], items.value[drawn]
        shuffled = replace(shuffled, items=replace(items, key=key, value=value))
    repeats, by_chance = (len(rows) - len(np.unique(row_hashes(each))) for each in (rows, shuffled))
    return by_chance > 0 and repeats <= _BEYOND_CHANCE * by_chance


def _ranked_by_content(rows: Rows, places: Array, seed: int) -> Rows:
    """Identical rows get the same rank. Without times, ranks are spread as the sampled `places` are."""
    rows = ranked(rows, uniform(row_hashes(rows), seed), seed)
    if rows.time is not None:
        return rows
    return replace(rows, rank=np.interp(rows.ranks, np.linspace(0, 1, len(places)), places))


def _distinct(rows: Rows, classes: tuple[int, ...]) -> Rows:
    return rows.where(originals(row_hashes(rows), rows.labels, classes))


def _down_sampled(rows: Rows, rate: float) -> Rows:
    random_key = np.random.default_rng(rows.ranks[:1].view(np.uint64)).random(len(rows))
    return rows.where((rows.labels > 0) | (random_key < rate))
