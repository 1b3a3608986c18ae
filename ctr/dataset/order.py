"""The order in which rows are learned: by time if they have one, and otherwise at random."""

from dataclasses import replace

import numpy as np

from ctr.dataset.hashing import row_hashes
from ctr.dataset.requests import request_starts
from ctr.dataset.rows import MISSING_KEY, Array, Rows

NO_TIME = -1e10
"""The time given to a row whose time is missing, which makes it older than any other."""
# Rows of the same instant are shuffled within this many seconds, in case the log is sorted by label.
_JITTER_SECONDS = 0.01
# Labels count as sorted if they change from row to row this many times less often than in a random order.
# Sessions and bursts of clicks in real logs stay within a factor of a few.
_SORTED_RATIO = 20
CLOCK_EVENTS = 31
"""A stream's time is the median of this many latest events, so that a few absurd times do not move it."""


def stream_time(times: Array | None) -> float | None:
    """Return the time that a stream has reached, given its events' `times`; or None if they have none."""
    latest = np.empty(0) if times is None else times[np.isfinite(times)][-CLOCK_EVENTS:]
    return float(np.median(latest)) if len(latest) else None


def ranked(rows: Rows, random_key: Array, seed: int = 0) -> Rows:
    """Return `rows` with ranks: their times if they have any, and otherwise `random_key`.

    `random_key` holds a number from 0 to 1 for each row, and also breaks ties in time. The rows of a group
    instead share one key, made from the group and `seed`, so that they stay together.
    """
    if rows.group is not None:
        random_key = np.where(rows.group == MISSING_KEY, random_key, uniform(rows.group, seed))
    if rows.time is None:
        return replace(rows, rank=random_key)
    return replace(rows, rank=event_times(rows) + _JITTER_SECONDS * random_key)


def shuffled(rows: Rows, seed: int) -> Rows:
    """Return a whole log with ranks that depend on its rows and `seed`, but not on the order they came in.

    The rows are sorted by their cells, numbers first, and then draw their random keys. Unlike a hash of each
    row, this parts identical rows, and gives the same order whatever the numbers' units.
    """
    cells = (
        rows.numbers,
        rows.keys,
        rows.time,
        rows.group,
        rows.request,
        rows.position,
        rows.label,
        rows.weight,
        rows.label_time,
    )
    # The hash stands for the row's list items. Big-endian bytes sort as the values do.
    parts = [
        part.astype(part.dtype.newbyteorder(">")).reshape(len(rows), -1).view(np.uint8)
        for part in (*cells, row_hashes(rows))
        if part is not None
    ]
    content = np.hstack(parts)
    by_content = content.view(f"S{content.shape[1]}").ravel().argsort()
    return ranked(rows.take(by_content), shuffling(seed).random(len(rows)), seed)


def shuffling(seed: int) -> np.random.Generator:
    """Return the generator of random keys, which is independent of any that a user made with this seed."""
    return np.random.default_rng(seed).spawn(1)[0]


def spread_like(ranks: Array, random_key: Array) -> Array:
    """Turn keys from 0 to 1 into ranks that are spread as the sorted `ranks` are, to keep shards even."""
    return np.interp(random_key, np.linspace(0, 1, len(ranks)), ranks)


def event_times(rows: Rows) -> Array:
    """Return the times of rows that have a time column, with `NO_TIME` for each missing one."""
    assert rows.time is not None
    return np.nan_to_num(rows.time, nan=NO_TIME)


def uniform(values: Array, seed: int = 0) -> Array:
    """Hash each key, hash or rank to a number from 0 to 1 that depends only on it and `seed` (SplitMix64)."""
    bits = values.view(np.uint64) if values.dtype == np.float64 else values.astype(np.uint64)
    bits = (bits + np.uint64(seed * 0xD1342543DE82EF95 % 2**64)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return (bits >> np.uint64(11)) / 2.0**53


def learning_order(label: Array, seed: int) -> Array:
    """Return the order in which to learn a batch with no times: as given, or shuffled if sorted by label."""
    if sorted_by_label(label):
        return np.random.default_rng(seed).permutation(len(label))
    return np.arange(len(label))


def order_within_requests(rows: Rows, is_cut: Array | bool = False) -> Array:
    """Return the order in which to learn whole requests or instants: the `mixed_order` of each.

    A request is taken as two where `is_cut` marks one of its rows.
    """
    order = np.arange(len(rows))
    bounds = np.append(np.flatnonzero(request_starts(rows) | is_cut), len(rows))
    for long in np.flatnonzero(np.diff(bounds) > _SORTED_RATIO):  # No shorter one can count as sorted.
        start, stop = bounds[long : long + 2]
        order[start:stop] = start + mixed_order(rows.labels[start:stop])
    return order


def mixed_order(label: Array) -> Array:
    """Return the given order; or if that is sorted by label, one with the clicks spread evenly through it.

    A model that learned long runs of one label would swing with each. Each class keeps its own order.
    """
    if not sorted_by_label(label):
        return np.arange(len(label))
    share_before = np.empty(len(label))
    for is_in_class in (label > 0, label <= 0):
        size = np.count_nonzero(is_in_class)
        share_before[is_in_class] = (np.arange(size) + 0.5) / size
    return np.argsort(share_before, kind="stable")


def sorted_by_label(label: Array) -> bool:
    """Return whether the labels come in far longer runs than a log's natural order gives.

    Labels that are all of one class do not count as sorted.
    """
    clicks = int(np.count_nonzero(label))
    expected_changes = 2 * clicks * (len(label) - clicks) / max(len(label), 1)
    return bool(_SORTED_RATIO * np.count_nonzero(label[1:] != label[:-1]) < expected_changes)
