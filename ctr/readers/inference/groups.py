"""Finds the group column: an id, such as that of a request or session, that later rows will never share.

That the rows of each id are consecutive is no proof, since the file may be sorted by that id or list its
rows user by user. docs/data.md gives the rules in short.
"""

import logging
import math
from collections.abc import Callable, Iterable

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Array
from ctr.readers.inference.names import mentions, words

# Words in the names of ids that are used briefly and never again.
SHORT_LIVED_WORDS = r"(request|req|session|sess|impression|imp|auction|visit|pageview|pv)(id)?|sid"
# These also name things that recur, such as the text of a query, so their rows must be consecutive too.
_OFTEN_SHORT_LIVED_WORDS = r"(query|search|srch|display|slate|list|view|load|bid|group)(id)?|qid"
# Words in the names of ids that recur in later rows.
LONG_LIVED_WORDS = (
    r"(u|user|cust|customer|member|visitor|person|client|account|device|cookie|ip|item|product|article|movie"
    r"|video|ad|creative|campaign|advertiser|publisher|site|app|domain|url|zip|city)(id)?"
)
# Words that say that a column is an id, but not of what.
_ID_WORDS = {"id", "uid", "uuid", "guid", "key", "no", "nr", "number", "token", "hash", "idx", "index"}

_LEAST_GROUPS = 50
_LEAST_MEAN_ROWS = 1.2  # of a group
_MOST_MEAN_ROWS = 300
_LARGEST_GROUP_SHARE = 0.1  # of all rows
_SIGNIFICANT = 4  # standard errors
# An id with more clicks than this is no request. It is a user whose negatives were sampled in proportion.
_MOST_MEAN_CLICKS = 5
# In a timed log, the rows of a group lie within this share of the time that the sample spans.
_BRIEF_SHARE = 0.05


def find_group(
    id_columns: Iterable[tuple[str, Array]],
    label: Array,
    time: Array | None,
    is_sorted: Callable[[str], bool],
) -> str | None:
    """Return the name of the column that groups the rows, or None.

    Among ids that are short-lived by their name or their order, the coarsest wins: a session rather than its
    requests. Failing those, the finest id whose clicks exclude each other wins, because clicks that exclude
    each other within a request also do so within its user.

    Args:
        id_columns: The name and the keys of each column of ids.
        label: The labels of the same rows.
        time: Their epoch seconds, if the log is timed.
        is_sorted: Tells whether the column of a given name is in order.
    """
    # The first two map the name of a column to its number of groups.
    short_lived = {}
    exclusive = {}
    doubtful = []
    for name, keys in id_columns:
        filled = np.flatnonzero(keys != MISSING_KEY)
        order, starts = rows_by_key(keys, filled)
        if not _could_be_groups(np.diff(starts, append=len(order)), len(keys)):
            continue
        if time is not None and not _are_brief(time[order], starts):
            continue
        subject = next((word for word in reversed(words(name)) if word not in _ID_WORDS), "")
        is_consecutive = np.count_nonzero(np.diff(keys[filled])) < 1.02 * len(starts)
        has_telling_runs = is_consecutive and not mentions(name, LONG_LIVED_WORDS)
        if mentions(subject, SHORT_LIVED_WORDS) or (
            has_telling_runs and (mentions(subject, _OFTEN_SHORT_LIVED_WORDS) or not is_sorted(name))
        ):
            short_lived[name] = len(starts)
        elif _clicks_exclude_each_other(label[order] > 0, starts):
            exclusive[name] = len(starts)
        elif has_telling_runs and time is None:
            doubtful.append(name)
    if short_lived:
        return min(short_lived, key=short_lived.__getitem__)
    if exclusive:
        return max(exclusive, key=exclusive.__getitem__)
    if doubtful:
        logging.getLogger("ctr").warning(
            f"The rows are sorted by {doubtful[0]!r}. If later rows will never share its values, as with a "
            "session's, name it with `columns.group`, or validation will flatter the model."
        )
    return None


def rows_by_key(keys: Array, rows: Array) -> tuple[Array, Array]:
    """Return these rows in the order of their keys, and where each key's rows start in that order."""
    # Sorting keys and rows packed into one integer is several times as quick as `argsort`.
    packed = np.sort(keys[rows].astype(np.uint64) << np.uint64(32) | rows.astype(np.uint64))
    starts = np.flatnonzero(np.diff(packed >> np.uint64(32), prepend=0))
    return packed.astype(np.uint32), starts


def _could_be_groups(sizes: Array, rows: int) -> bool:
    """Return whether ids with these numbers of rows are many and small enough, and cover half the rows."""
    if len(sizes) < _LEAST_GROUPS or 2 * sizes.sum() < rows or sizes.max() > _LARGEST_GROUP_SHARE * rows:
        return False
    return bool(_LEAST_MEAN_ROWS <= sizes.mean() <= _MOST_MEAN_ROWS)


def _clicks_exclude_each_other(label: Array, starts: Array) -> bool:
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


def _are_brief(time: Array, starts: Array) -> bool:
    """Return whether nine in ten of the ids that have several rows last only briefly."""
    time = np.nan_to_num(time, nan=np.nanmin(time, initial=np.finfo(float).max))
    spans = np.maximum.reduceat(time, starts) - np.minimum.reduceat(time, starts)
    has_several_rows = np.diff(starts, append=len(time)) > 1
    return bool(np.quantile(spans[has_several_rows], 0.9) <= _BRIEF_SHARE * np.ptp(time))
