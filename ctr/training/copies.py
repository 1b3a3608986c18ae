"""Rows that are copies of others, as when a file is loaded twice or its clicks are oversampled.

A copy tells its original its label. But identical rows may also be separate impressions, in a log of a few
coarse columns or in one user's burst. Those differ in their labels about as often as chance has it, and
copies never do.
"""

import logging
from dataclasses import replace
from functools import partial

import numpy as np

from ctr.dataset.hashing import row_hashes
from ctr.dataset.order import ranked, uniform
from ctr.dataset.rows import Array, Rows
from ctr.model.spec import Spec
from ctr.training.backend import Backend
from ctr.training.loading import Loaded, Log

# Of the sets of identical rows that hold the rarer label, this share must hold no other.
_LEAST_UNANIMOUS = 0.75
_SURE = 5  # standard errors
# Identical rows must be this many times as common as they are once each column is shuffled on its own.
_BEYOND_CHANCE = 2


def copied_classes(sample: Rows) -> tuple[int, ...]:
    """The labels whose identical rows are copies, judged by a sample of the log."""
    hashes = row_hashes(sample)
    _, sets, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    if sizes.max() == 1:
        return ()
    clicks = np.bincount(sets, sample.labels)
    rate = float(np.mean(clicks / sizes))  # each distinct row counts once
    rare, rare_rate = (1, rate) if rate < 0.5 else (0, 1 - rate)
    size, of_rare = sizes[sizes > 1], (clicks if rare else sizes - clicks)[sizes > 1]
    only_rare, only_common = np.count_nonzero(of_rare == size), np.count_nonzero(of_rare == 0)
    mixed = len(size) - only_rare - only_common
    by_chance = (rare_rate**size).sum()
    is_unanimous = only_rare >= _LEAST_UNANIMOUS * (only_rare + mixed)
    if not is_unanimous or only_rare + only_common < _SURE**2 / 2:
        return ()
    if only_rare < 2 * by_chance + _SURE * by_chance**0.5 + _SURE or not _repeat_beyond_chance(
        sample, len(sizes)
    ):
        return ()
    # Separate impressions that gave so many mixed sets would give about this many of the common label alone.
    expected = (mixed + 1) * (1 - rare_rate) / (2 * rare_rate)
    return (0, 1) if only_common > 2 * expected else (rare,)


def without_copies(log: Log, spec: Spec, backend: Backend) -> Loaded:
    """Load a log. If it has copies, each set of identical rows with one and the same label counts once."""
    loaded = backend.load(log, spec)
    if not (classes := copied_classes(loaded.data.sample)):
        return loaded
    if spec.negative_rate < 1:  # a copied row has had several chances to be kept
        loaded = backend.load(log, replace(spec, negative_rate=1.0))
    data = loaded.data.reordered(partial(_ranked_by_content, places=loaded.data.sample.ranks, seed=spec.seed))
    data = data.reordered(partial(_distinct, classes=classes))
    copies = loaded.data.size - data.size
    logging.getLogger("ctr").info(f"{copies:,} rows are copies of others, and are left out.")
    if spec.negative_rate < 1:
        data = data.reordered(partial(_down_sampled, rate=spec.negative_rate))
    weight, click_weight = np.sum(list(data.map(_weights)), axis=0).tolist()
    return replace(loaded, data=data, base_rate=(click_weight + 0.5) / (weight + 1), copies=copies)


def _repeat_beyond_chance(rows: Rows, distinct: int) -> bool:
    """False where the columns are so coarse that rows had to repeat, whatever their labels."""
    random = np.random.default_rng(0)
    shuffled = replace(
        rows, keys=random.permuted(rows.keys, axis=0), numbers=random.permuted(rows.numbers, axis=0)
    )
    if items := rows.items:
        places, drawn = (
            np.argsort(items.column, kind="stable"),
            np.lexsort((random.random(len(items.key)), items.column)),
        )
        key, value = items.key.copy(), items.value.copy()
        key[places], value[places] = items.key[drawn], items.value[drawn]
        shuffled = replace(shuffled, items=replace(items, key=key, value=value))
    return len(rows) - distinct > _BEYOND_CHANCE * (len(rows) - len(np.unique(row_hashes(shuffled))))


def _ranked_by_content(rows: Rows, places: Array, seed: int) -> Rows:
    """Identical rows get the same rank. Without times, ranks are spread as the sampled `places` are."""
    rows = ranked(rows, uniform(row_hashes(rows), seed), seed)
    if rows.time is not None:
        return rows
    return replace(rows, rank=np.interp(rows.ranks, np.linspace(0, 1, len(places)), places))


def _distinct(rows: Rows, classes: tuple[int, ...]) -> Rows:
    _, first, sets, sizes = np.unique(row_hashes(rows), True, True, True)
    shares = np.bincount(sets, rows.labels) / sizes
    return rows.where(~np.isin(shares, classes)[sets] | (first[sets] == np.arange(len(rows))))


def _down_sampled(rows: Rows, rate: float) -> Rows:
    luck = np.random.default_rng(rows.ranks[:1].view(np.uint64)).random(len(rows))
    return rows.where((rows.labels > 0) | (luck < rate))


def _weights(rows: Rows) -> tuple[float, float]:
    return float(rows.weights.sum(dtype=np.float64)), float(
        (rows.weights * rows.labels).sum(dtype=np.float64)
    )
