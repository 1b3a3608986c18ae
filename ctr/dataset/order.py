"""The order in which rows are learned: by time if they have one, and otherwise at random."""

from dataclasses import replace

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Array, Rows

NO_TIME = -1e10
"""A row with no time counts as older than any other."""
# Rows of the same instant are shuffled within this many seconds, in case the log is sorted by label.
_JITTER = 0.01
# Labels that change this many times less often than chance would have them were sorted. Sessions and
# bursts of clicks in real logs stay within a factor of a few.
_SORTED = 20


def ranked(rows: Rows, luck: Array, seed: int = 0) -> Rows:
    """Rows with their ranks, given a number from 0 to 1 for each. A group shares one such number."""
    if rows.group is not None:
        luck = np.where(rows.group == MISSING_KEY, luck, uniform(rows.group, seed))
    return replace(rows, rank=luck if rows.time is None else instants(rows) + _JITTER * luck)


def instants(rows: Rows) -> Array:
    """The times of timed rows, with NO_TIME where there is none."""
    assert rows.time is not None
    return np.nan_to_num(rows.time, nan=NO_TIME)


def uniform(values: Array, seed: int = 0) -> Array:
    """For each key, hash or rank, a number from 0 to 1 that depends on it alone (SplitMix64)."""
    bits = values.view(np.uint64) if values.dtype == np.float64 else values.astype(np.uint64)
    bits = (bits + np.uint64(seed * 0xD1342543DE82EF95 % 2**64)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return (bits >> np.uint64(11)) / 2.0**53


def learning_order(label: Array, seed: int) -> Array:
    """For a further batch with no times: its own order, unless it is sorted by label."""
    return (
        np.random.default_rng(seed).permutation(len(label))
        if sorted_by_label(label)
        else np.arange(len(label))
    )


def sorted_by_label(label: Array) -> bool:
    """Whether labels come in runs far longer than any log's own order gives. One class is not sorted."""
    clicks = int(np.count_nonzero(label))
    expected_changes = 2 * clicks * (len(label) - clicks) / max(len(label), 1)
    return bool(_SORTED * np.count_nonzero(label[1:] != label[:-1]) < expected_changes)
