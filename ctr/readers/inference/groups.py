"""Finds the group column: an id, such as that of a request or session, that later rows will never share.

Only time or the clicks can show that. Consecutive rows cannot, since a file may be sorted by keyword.
"""

import math

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Array
from ctr.readers.inference.names import Hint
from ctr.schema import Decision

_LEAST_GROUPS = 50
_LEAST_MEAN_ROWS = 1.2  # of a group
_MOST_MEAN_ROWS = 300
_LARGEST_GROUP_SHARE = 0.1  # of all rows
_SIGNIFICANT = 4  # standard errors
# An id with more clicks than this is no request. It is a user whose negatives were sampled in proportion.
_MOST_MEAN_CLICKS = 5
# A brief id lasts at most this share of the log's time, and at most this many seconds.
_BRIEF_SHARE = 0.05
_BRIEF_SECONDS = 6 * 3600
_MOST_OUTLASTING = 0.1  # the share of a group column's recurring ids that may last longer


def find_group(
    id_columns: dict[str, Array], label: Array, time: Array | None, sampled_share: float | None
) -> Decision | None:
    """Return the decision on which column groups the rows, or None if none does.

    Among brief ids the coarsest wins: a session rather than its requests. Failing those, the finest id whose
    clicks exclude each other wins, because clicks that exclude each other within a request also do so within
    its user.

    Args:
        id_columns: The keys of each column of ids in a sample of the log, by name.
        label: The labels of the same rows.
        time: Their epoch seconds, if the log is timed.
        sampled_share: The share of the log that the rows are, if that is known.
    """
    # Both map the name of a column to its number of groups.
    brief = {}
    exclusive = {}
    for name, keys in id_columns.items():
        order, starts = rows_by_key(keys, np.flatnonzero(keys != MISSING_KEY))
        if not could_be_groups(np.diff(starts, append=len(order)), len(keys)):
            continue
        if time is not None:
            outlasting = _outlasting_share(time[order], starts)
            if outlasting > _MOST_OUTLASTING:
                continue
            # A sample misses most of an id's later returns, and the first rows of a log miss all of them.
            is_proved = sampled_share is not None and outlasting <= _MOST_OUTLASTING * sampled_share
            if is_proved or Hint.REQUEST.is_in(name):
                brief[name] = len(starts)
        if clicks_exclude_each_other(label[order] > 0, starts):
            exclusive[name] = len(starts)
    if brief:
        return Decision(
            "group by", min(brief, key=brief.__getitem__), "its ids last only briefly", "`columns.group`"
        )
    if exclusive:
        evidence = "the clicks of an id's rows exclude each other"
        return Decision("group by", max(exclusive, key=exclusive.__getitem__), evidence, "`columns.group`")
    return None


def rows_by_key(keys: Array, rows: Array) -> tuple[Array, Array]:
    """Return these rows in the order of their keys, and where each key's rows start in that order."""
    # Sorting keys and rows packed into one integer is several times as quick as `argsort`.
    packed = np.sort(keys[rows].astype(np.uint64) << np.uint64(32) | rows.astype(np.uint64))
    starts = np.flatnonzero(np.diff(packed >> np.uint64(32), prepend=0))
    return packed.astype(np.uint32), starts


def could_be_groups(sizes: Array, rows: int) -> bool:
    """Return whether ids with these numbers of rows are many and small enough, and cover half the rows."""
    if len(sizes) < _LEAST_GROUPS or 2 * sizes.sum() < rows or sizes.max() > _LARGEST_GROUP_SHARE * rows:
        return False
    return bool(_LEAST_MEAN_ROWS <= sizes.mean() <= _MOST_MEAN_ROWS)


def clicks_exclude_each_other(label: Array, starts: Array) -> bool:
    """Return whether a click on one row makes a click on the id's other rows less likely, as in a request.

    The test sums the products of residuals over pairs of rows with the same id. For an id that recurs, such
    as a user's, that sum is positive or 0.
    """
    rate = float(label.mean())
    sizes = np.diff(starts, append=len(label))
    if min(rate, 1 - rate) * sizes.mean() > _MOST_MEAN_CLICKS:
        return False
    residual = label - rate
    products = (np.add.reduceat(residual, starts) ** 2 - np.add.reduceat(residual**2, starts)) / sizes
    threshold = -_SIGNIFICANT * rate * (1 - rate) * math.sqrt(2 * (1 - 1 / sizes).sum())
    return bool(products.sum() < threshold - 1e-3)


def _outlasting_share(time: Array, starts: Array) -> float:
    """Return the share of the ids with several rows that are not brief."""
    time = np.nan_to_num(time, nan=np.nanmin(time, initial=np.finfo(float).max))
    spans = np.maximum.reduceat(time, starts) - np.minimum.reduceat(time, starts)
    has_several_rows = np.diff(starts, append=len(time)) > 1
    return float(np.mean(spans[has_several_rows] > min(_BRIEF_SHARE * np.ptp(time), _BRIEF_SECONDS)))
