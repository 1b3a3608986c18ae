"""Finds where requests begin among consecutive rows, and cuts rows into steps that split no request.

Neighbouring rows count as one request if they share a time or a `Rows.request`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ctr._core.jit import kernel
from ctr.dataset.rows import MISSING_KEY, Array, Rows

STEP_ROWS = 128
"""A step has at least this many rows. With 64, a replay of a video feed was 0.02% better, and slower."""
MOST_REQUEST_ROWS = 100_000
"""A longer run, as a clock that counts days gives, is cut after this many rows, so that memory is bounded."""


def request_starts(rows: Rows, previous: Rows | None = None) -> Array:
    """Return whether each row begins a request. `previous` ends with the row before the first, if any."""
    continues = np.zeros(len(rows), bool)
    for name, missing in (("time", np.nan), ("request", MISSING_KEY)):
        values = getattr(rows, name)
        if values is not None and len(rows):
            earlier = getattr(previous, name) if previous else None
            before = np.append(missing if earlier is None else earlier[-1], values[:-1])
            continues |= (values == before) & (values != missing)
    return ~continues


def alone_in_request(is_first: Array) -> Array:
    """Return whether each row is the only one of its request, given which rows begin one."""
    return is_first & np.append(is_first[1:], True)[: len(is_first)]


def step_starts(may_start: Array, rows_in_step: int, least_rows: int = STEP_ROWS) -> list[int]:
    """Return the rows at which steps begin, given those that `may_start` one and the open step's rows."""
    is_start = may_start.copy()
    _keep_step_starts(is_start, rows_in_step, least_rows, MOST_REQUEST_ROWS)
    return np.flatnonzero(is_start).tolist()


@kernel
def _keep_step_starts(is_start: Array, rows_in_step: int, least_rows: int, most_rows: int) -> None:
    for row in range(len(is_start)):
        is_start[row] = (is_start[row] and rows_in_step >= least_rows) or rows_in_step >= most_rows
        rows_in_step = 1 if is_start[row] else rows_in_step + 1


def last_request_start(rows: Rows) -> int:
    """Return the row at which the last request begins, or the number of rows if it is too long to keep."""
    # An instant that is too long is cut between two of its requests.
    for known in (rows, replace(rows, time=None)):
        start = int(np.flatnonzero(request_starts(known))[-1]) if len(rows) else 0
        if len(rows) - start < MOST_REQUEST_ROWS and known.has_requests:
            return start
    return len(rows)


def whole_requests(chunks: Iterable[Rows]) -> Iterator[Rows]:
    """Yield the same rows in chunks that end where requests do."""
    unfinished = None
    for chunk in chunks:
        rows = Rows.concat([unfinished, chunk]) if unfinished else chunk
        start = last_request_start(rows)
        if start:
            yield rows.span(0, start)
        unfinished = rows.span(start, len(rows))
    if unfinished:
        yield unfinished


def outline(chunks: Iterable[Rows]) -> tuple[int, Array | None, Array | None]:
    """Return the number of rows in all the chunks, and their times and requests if they have any."""
    parts = [
        Rows(rows.keys[:, :0].copy(), rows.numbers[:, :0].copy(), time=rows.time, request=rows.request)
        for rows in chunks
    ]
    if not parts:
        return 0, None, None
    whole = Rows.concat(parts)
    return len(whole), whole.time, whole.request


def serving_order(size: int, time: Array | None, request: Array | None) -> Array:
    """Return the positions of `size` rows in order of `time`, with each request's rows moved up to its first.

    Rows with no time come last. Where neither array decides, the rows keep their order.
    """
    order = np.arange(size) if time is None else np.argsort(time, kind="stable")
    if request is None:
        return order
    keys = request[order]
    _, first, number = np.unique(keys, return_index=True, return_inverse=True)
    return order[np.argsort(np.where(keys == MISSING_KEY, np.arange(size), first[number]), kind="stable")]
