"""Rows that are copies of others, as when a file is loaded twice or its clicks are oversampled.

Duplicates on both sides of a split leak labels. But identical rows may also be separate impressions, in a
log of a few coarse columns or in one user's burst. Their labels differ about as often as chance would have
it, and those of copies never do. Below, a "set" is all the rows that have the same features and time.
"""

from dataclasses import replace

import numpy as np

from ctr.dataset.hashing import row_hashes
from ctr.dataset.rows import Array, Rows
from ctr.schema import Schema

# Among sets that hold the rarer label, the share that hold both may be at most this part of what chance would
# give. Separate impressions stay above it until a row's own click rate nears 90%.
_MOST_MIXED = 0.25
_SURE = 5  # standard errors
# Identical rows must be this many times as common as they are once each column is shuffled on its own.
_BEYOND_CHANCE = 2


def copied_classes(hashes: Array, label: Array, sample: Rows, schema: Schema) -> tuple[int, ...]:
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
    if _is_coarse(sample, schema):
        return ()
    # Separate impressions that gave so many mixed sets would give about this many of the common label alone.
    expected = (mixed + 1) * (1 - rare_rate) / (2 * rare_rate)
    return (0, 1) if only_common > 2 * expected else (rare,)


def originals(hashes: Array, label: Array, classes: tuple[int, ...]) -> Array:
    """Return which rows count: one of each set that has only one of these labels, and all other rows."""
    _, first, sets, sizes = np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)
    is_copied = np.isin(np.bincount(sets, label) / sizes, classes)
    return ~is_copied[sets] | (first[sets] == np.arange(len(hashes)))


def lowest_hashes(rows: Rows, share: float) -> tuple[Array, Array]:
    """Return the hashes and labels of a share of the rows, drawn by hash so that no set is split."""
    hashes = row_hashes(rows)
    chosen = np.flatnonzero(hashes < share * 2.0**64)
    chosen = chosen[: int(4 * share * len(rows)) + 100]  # in a coarse log, one row may be much of it
    return hashes[chosen], rows.labels[chosen]


def _is_coarse(rows: Rows, schema: Schema) -> bool:
    """Whether the columns have so few values that rows had to repeat, whatever their labels."""
    random = np.random.default_rng(0)
    shuffled = replace(rows, keys=rows.keys.copy(), numbers=rows.numbers.copy())
    # A column that is both a category and a number keeps the two together.
    seeds = {name: seed for seed, name in enumerate((*schema.key_names, *schema.number_names))}
    for names, values in ((schema.key_names, shuffled.keys), (schema.number_names, shuffled.numbers)):
        for name, column in zip(names, values.T, strict=True):
            np.random.default_rng(seeds[name] + 1).shuffle(column)
    if items := rows.items:
        places = np.argsort(items.column, kind="stable")
        drawn = np.lexsort((random.random(len(items.key)), items.column))
        key, value = items.key.copy(), items.value.copy()
        key[places], value[places] = items.key[drawn], items.value[drawn]
        shuffled = replace(shuffled, items=replace(items, key=key, value=value))
    repeats, by_chance = (len(rows) - len(np.unique(row_hashes(each))) for each in (rows, shuffled))
    return by_chance > 0 and repeats <= _BEYOND_CHANCE * by_chance
