"""Finds the column, such as a request or session id, whose values later rows will never share.

Rows that stand together by an id are no proof, since the file may be sorted by it or listed user by user.
"""

import logging
import math
from collections.abc import Callable, Iterable

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Array
from ctr.readers.inference.names import mentions, words

_LEAST_GROUPS, _LEAST_MEAN_ROWS, _MOST_MEAN_ROWS = 50, 1.2, 300
_SURE = 4  # standard errors
_ID_WORDS = {"id", "uid", "uuid", "guid", "key", "no", "nr", "number", "token", "hash", "idx", "index"}
PASSING = r"(request|req|session|sess|impression|imp|auction|visit|pageview|pv)(id)?|sid"
# These also name things that recur, such as the text of a query, so their rows must stand together too.
_OFTEN_PASSING = r"(query|search|srch|display|slate|list|view|load|bid|group)(id)?|qid"
LASTING = (
    r"(u|user|cust|customer|member|visitor|person|client|account|device|cookie|ip|item|product|article|movie"
    r"|video|ad|creative|campaign|advertiser|publisher|site|app|domain|url|zip|city)(id)?"
)
_MOST_OF_A_GROUP = 0.1
# An id with more clicks than this is no request. It is a user whose negatives were sampled in proportion.
_MOST_MEAN_CLICKS = 5
# In a timed log, a passing id's rows lie within this share of the time that the rows looked at span.
_BRIEF = 0.05


def find_group(
    ids: Iterable[tuple[str, Array]], label: Array, time: Array | None, is_sorted: Callable[[str], bool]
) -> str | None:
    """From the name and keys of each column of ids, and the labels and times of the same rows.

    Of a request and its session, it is the session. Clicks that exclude each other within a request also do
    within its user, so by that sign alone it is the finest column.
    """
    passing, exclusive, doubtful = {}, {}, []
    for name, keys in ids:
        filled = np.flatnonzero(keys != MISSING_KEY)
        # One sort of keys with their positions, which is several times as quick as `argsort`.
        packed = np.sort(keys[filled].astype(np.uint64) << np.uint64(32) | filled.astype(np.uint64))
        order, starts = packed.astype(np.uint32), np.flatnonzero(np.diff(packed >> np.uint64(32), prepend=0))
        if not _could_be_groups(np.diff(starts, append=len(order)), len(keys)):
            continue
        if time is not None and not _are_brief(time[order], starts):
            continue
        subject = next((word for word in reversed(words(name)) if word not in _ID_WORDS), "")
        stand_together = np.count_nonzero(np.diff(keys[filled])) < 1.02 * len(starts)
        in_runs = stand_together and not mentions(name, LASTING)
        if mentions(subject, PASSING) or (
            in_runs and (mentions(subject, _OFTEN_PASSING) or not is_sorted(name))
        ):
            passing[name] = len(starts)
        elif _clicks_exclude_each_other(label[order] > 0, starts):
            exclusive[name] = len(starts)
        elif in_runs and time is None:
            doubtful.append(name)
    if passing:
        return min(passing, key=passing.__getitem__)
    if doubtful and not exclusive:
        logging.getLogger("ctr").warning(
            f"The rows are sorted by {doubtful[0]!r}. If later rows will never share its values, as with a "
            "session's, name it with `columns.group`, or validation will flatter the model."
        )
    return max(exclusive, key=exclusive.__getitem__, default=None)


def _could_be_groups(sizes: Array, rows: int) -> bool:
    if len(sizes) < _LEAST_GROUPS or 2 * sizes.sum() < rows or sizes.max() > _MOST_OF_A_GROUP * rows:
        return False
    return bool(_LEAST_MEAN_ROWS <= sizes.mean() <= _MOST_MEAN_ROWS)


def _clicks_exclude_each_other(label: Array, starts: Array) -> bool:
    """Whether a click on one row makes a click on others of its id less likely, as within a request.

    The test is on the products of residuals over pairs of rows, which ids that recur make positive or 0.
    """
    rate, sizes = float(label.mean()), np.diff(starts, append=len(label))
    if min(rate, 1 - rate) * sizes.mean() > _MOST_MEAN_CLICKS:
        return False
    residual = label - rate
    products = (np.add.reduceat(residual, starts) ** 2 - np.add.reduceat(residual**2, starts)) / sizes
    return bool(products.sum() < -_SURE * rate * (1 - rate) * math.sqrt(2 * (1 - 1 / sizes).sum()) - 1e-3)


def _are_brief(time: Array, starts: Array) -> bool:
    time = np.nan_to_num(time, nan=np.nanmin(time, initial=np.finfo(float).max))
    spans = np.maximum.reduceat(time, starts) - np.minimum.reduceat(time, starts)
    return bool(np.quantile(spans[np.diff(starts, append=len(time)) > 1], 0.9) <= _BRIEF * np.ptp(time))
