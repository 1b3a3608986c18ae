"""Finds the ids that never outlast a request, and the columns that vary within a slate."""

from dataclasses import replace

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Array, Rows
from ctr.readers.inference.groups import rows_by_key
from ctr.schema import Roles, Schema

_LEAST_REQUESTS = 50  # ids with several rows, to judge by
# The rows of one request may be logged this many seconds apart, if the log is a thousand times as long.
_REQUEST_SECONDS = 1.0
_MOST_OUTLASTING = 0.01  # the share of rows whose id lasts longer, as retries and collisions of hashes cause
_LEAST_VARYING = 0.05  # the share of neighbours within slates that must differ in a column
_MOST_COMPARED = 40


def find_request_ids(schema: Schema, roles: Roles, sample: Rows) -> tuple[str, ...]:
    """Return the columns whose ids are shared by rows of one moment and never come again, the finest first.

    `sample` must be drawn from the whole log, in order of time. A column that the user has declared is kept.
    """
    if sample.time is None:
        return ()
    sample = sample.where(np.isfinite(sample.time))
    time = np.asarray(sample.time)
    if not len(time):
        return ()
    moment = min(_REQUEST_SECONDS, np.ptp(time) / 1000)
    derived_from = {name for pair in schema.matches for name in pair}
    id_counts = {}
    # The values of a quantity, such as a price, may never recur either. Only a category is surely an id.
    for name in schema.names("category"):
        is_declared = name.casefold() in map(str.casefold, roles.categorical)
        if is_declared or name in derived_from or name in schema.item_names:
            continue
        sizes, spans = _sizes_and_spans(sample.keys[:, schema.key_names.index(name)], time)
        is_shared = sizes > 1
        outlasting = sizes[spans > moment].sum()
        if is_shared.sum() >= _LEAST_REQUESTS and outlasting <= _MOST_OUTLASTING * sizes[is_shared].sum():
            id_counts[name] = len(sizes)
    return tuple(sorted(id_counts, key=lambda name: -id_counts[name]))


def with_requests(schema: Schema, rows: Rows) -> Rows:
    """Return rows that were read before the schema had its `request_ids`, with their `Rows.request`."""
    if schema.request not in schema.request_ids:
        return rows
    return replace(rows, request=np.ascontiguousarray(rows.keys[:, schema.key_names.index(schema.request)]))


def columns_that_vary(schema: Schema, sample: Rows) -> tuple[str, ...]:
    """Return the columns of ids and plain numbers whose values differ within requests, most often first."""
    assert sample.request is not None
    order = np.argsort(sample.request, kind="stable")
    request = sample.request[order]
    pairs = np.flatnonzero((request[1:] == request[:-1]) & (request[1:] != MISSING_KEY))
    first, second = order[pairs], order[pairs + 1]
    shares: dict[str, float] = {}
    for names, values in (
        (schema.key_names, sample.keys),
        (schema.number_names, sample.numbers.view(np.uint32)),
    ):
        differing = (values[first] != values[second]).sum(axis=0) / max(len(pairs), 1)
        for name, share in zip(names, differing.tolist(), strict=True):
            for source in schema.sources(name):
                if source in schema.feature_names and source not in (schema.time, *schema.names("vector")):
                    shares[source] = max(share, shares.get(source, 0.0))
    varying = [name for name in shares if shares[name] >= _LEAST_VARYING]
    return tuple(sorted(varying, key=lambda name: -shares[name])[:_MOST_COMPARED])


def _sizes_and_spans(keys: Array, time: Array) -> tuple[Array, Array]:
    """Return each id's number of rows, and the seconds from its first row to its last."""
    order, starts = rows_by_key(keys, np.flatnonzero(keys != MISSING_KEY))
    sizes = np.diff(starts, append=len(order))
    return sizes, time[order[starts + sizes - 1]] - time[order[starts]]
