"""Finds the column, such as a request or session id, whose values later rows will never share.

Ids that merely stand together are no proof, since a file may be sorted by its users. So a column must also
have such a name, unless its clicks exclude each other.
"""

import math
from collections.abc import Iterable

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Array
from ctr.readers.names import mentions, words

_LEAST_GROUPS, _LEAST_MEAN_ROWS, _MOST_MEAN_ROWS = 50, 1.2, 300
_SURE = 4  # standard errors
_ID_WORDS = {"id", "uid", "uuid", "guid", "key", "no", "nr", "number", "token", "hash", "idx", "index"}
_PASSING = r"(request|req|session|sess|impression|imp|auction|visit|pageview|pv)(id)?|sid"
# These also name things that recur, such as the text of a query, so their rows must stand together too.
_OFTEN_PASSING = r"(query|search|srch|display|slate|list|view|bid|group)(id)?|qid"
# In a timed log, a passing id's rows lie within this share of the time that the rows looked at span.
_BRIEF = 0.05


def find_group(ids: Iterable[tuple[str, Array]], label: Array, time: Array | None) -> str | None:
    """From the name and keys of each column of ids, and the labels and times of the same rows.

    Of a request and its session, it is the session. Clicks that exclude each other within a request also do
    within its user, so by that sign alone it is the finest column.
    """
    named, exclusive = {}, {}
    for name, keys in ids:
        filled = np.flatnonzero(keys != MISSING_KEY)
        # One sort of keys with their positions, which is several times as quick as `argsort`.
        packed = np.sort(keys[filled].astype(np.uint64) << np.uint64(32) | filled.astype(np.uint64))
        order, starts = packed.astype(np.uint32), np.flatnonzero(np.diff(packed >> np.uint64(32), prepend=0))
        is_sized = (
            len(starts) >= _LEAST_GROUPS and _LEAST_MEAN_ROWS <= len(order) / len(starts) <= _MOST_MEAN_ROWS
        )
        if (
            not is_sized
            or 2 * len(filled) < len(keys)
            or (time is not None and not _are_brief(time[order], starts))
        ):
            continue
        stand_together = np.count_nonzero(np.diff(keys[filled])) < 1.02 * len(starts)
        subject = next((word for word in reversed(words(name)) if word not in _ID_WORDS), "")
        if mentions(subject, _PASSING) or (stand_together and mentions(subject, _OFTEN_PASSING)):
            named[name] = len(starts)
        elif _clicks_exclude_each_other(label[order] > 0, starts):
            exclusive[name] = len(starts)
    return (
        min(named, key=named.__getitem__)
        if named
        else max(exclusive, key=exclusive.__getitem__, default=None)
    )


def _clicks_exclude_each_other(label: Array, starts: Array) -> bool:
    """Whether a click on one row makes a click on others of its id less likely, as within a request.

    The test is on the products of residuals over pairs of rows, which ids that recur make positive or 0.
    """
    rate, sizes = float(label.mean()), np.diff(starts, append=len(label))
    residual = label - rate
    products = (np.add.reduceat(residual, starts) ** 2 - np.add.reduceat(residual**2, starts)) / sizes
    return bool(products.sum() < -_SURE * rate * (1 - rate) * math.sqrt(2 * (1 - 1 / sizes).sum()) - 1e-3)


def _are_brief(time: Array, starts: Array) -> bool:
    time = np.nan_to_num(time, nan=np.nanmin(time, initial=np.finfo(float).max))
    spans = np.maximum.reduceat(time, starts) - np.minimum.reduceat(time, starts)
    return bool(np.quantile(spans[np.diff(starts, append=len(time)) > 1], 0.9) <= _BRIEF * np.ptp(time))
