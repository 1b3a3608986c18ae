"""Rows that are copies of others, as when a file is loaded twice or its clicks are oversampled.

A copy tells its original its label. But identical rows may also be separate impressions, in a log of a few
coarse columns or in one user's burst. Those differ in their labels about as often as chance has it, and
copies never do.
"""

import logging
from dataclasses import replace
from functools import partial

import numpy as np

from ctr.dataset.base import Dataset
from ctr.dataset.hashing import row_hashes
from ctr.dataset.order import ranked, uniform
from ctr.dataset.rows import Array, Rows
from ctr.model.spec import Spec
from ctr.training.backend import Backend
from ctr.training.loading import Loaded, Log

# Sets of identical rows that hold the rarer label may hold the other too at most this share as often as
# chance has it. Separate impressions stay above it until a row's own click rate nears 90%.
_MOST_MIXED = 0.25
_SURE = 5  # standard errors
# Identical rows must be this many times as common as they are once each column is shuffled on its own.
_BEYOND_CHANCE = 2
_MOST_HASHES = 2_000_000


def without_copies(log: Log, spec: Spec, backend: Backend) -> Loaded:
    """Load a log. If it has copies, each set of identical rows with one and the same label counts once.

    Down-sampling must come after that, since a copied row would have several chances to be kept.
    """
    unsampled = replace(spec, negative_rate=1.0)
    read_with = unsampled if log.source.has_pipe else spec
    loaded = backend.load(log, read_with)
    if classes := copied_classes(*_whole_sets(loaded.data), loaded.data.sample):
        loaded = loaded if read_with.negative_rate == 1 else backend.load(log, read_with := unsampled)
        data = loaded.data.reordered(
            partial(_ranked_by_content, places=loaded.data.sample.ranks, seed=spec.seed)
        )
        data = data.reordered(partial(_distinct, classes=classes))
        loaded = replace(loaded.with_rows(data), copies=loaded.data.size - data.size)
        logging.getLogger("ctr").info(f"{loaded.copies:,} rows are copies of others, and are left out.")
    if read_with.negative_rate != spec.negative_rate:
        loaded = loaded.with_rows(loaded.data.reordered(partial(_down_sampled, rate=spec.negative_rate)))
    return loaded


def copied_classes(hashes: Array, label: Array, sample: Rows) -> tuple[int, ...]:
    """The labels whose identical rows are copies.

    `hashes` and `label` are of rows among which identical ones are complete, and `sample` is a random one.
    """
    _, sets, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    if sizes.max(initial=1) == 1:
        return ()
    clicks = np.bincount(sets, label)
    rate = float(np.mean(clicks / sizes))  # each distinct row counts once
    rare, rare_rate = (1, rate) if rate < 0.5 else (0, 1 - rate)
    size, of_rare = sizes[sizes > 1], (clicks if rare else sizes - clicks)[sizes > 1]
    only_rare, only_common = np.count_nonzero(of_rare == size), np.count_nonzero(of_rare == 0)
    mixed = len(size) - only_rare - only_common
    only_rare_by_chance, any_rare_by_chance = (rare_rate**size).sum(), (1 - (1 - rare_rate) ** size).sum()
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
    """Which rows count: the first of each set that has only one of these labels, and all of other sets."""
    _, first, sets, sizes = np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)
    is_copied = np.isin(np.bincount(sets, label) / sizes, classes)
    return ~is_copied[sets] | (first[sets] == np.arange(len(hashes)))


def _whole_sets(data: Dataset) -> tuple[Array, Array]:
    """The hashes and labels of a sample that is drawn by hash. A random one would part most copies."""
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
    keys, numbers = random.permuted(rows.keys, axis=0), random.permuted(rows.numbers, axis=0)
    shuffled = replace(rows, keys=keys, numbers=numbers)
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
    luck = np.random.default_rng(rows.ranks[:1].view(np.uint64)).random(len(rows))
    return rows.where((rows.labels > 0) | (luck < rate))
