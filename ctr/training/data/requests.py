"""Finds the ids that never outlast a request, and the columns that vary within a slate."""

from dataclasses import replace

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Rows
from ctr.model.settings import Settings
from ctr.readers.inference.description import report
from ctr.readers.inference.groups import rows_by_key
from ctr.readers.inference.integers import size_matters
from ctr.schema import Decision, Schema

_LEAST_REQUESTS = 50  # ids with several rows, to judge by
# The rows of one request may be logged this many seconds apart, if the log is a thousand times as long.
_REQUEST_SECONDS = 1.0
_MOST_OUTLASTING = 0.01  # the share of rows whose id lasts longer, as retries and collisions of hashes cause
_LEAST_VARYING = 0.05  # the share of neighbours within slates that must differ in a column
_MOST_COMPARED = 40


def without_request_ids(schema: Schema, sample: Rows, settings: Settings) -> Schema:
    """Return the schema with the ids of requests ignored. Only a `sample` of the whole log can show those."""
    found = _request_ids(schema, settings, sample)
    if not found or set(found) == set(schema.feature_names):
        return schema
    evidence = "its values never outlast a request"
    decisions = [Decision("ignore", name, evidence, "`columns.categorical`") for name in found]
    report(decisions)
    columns = tuple(each.without_own_ids() if each.name in found else each for each in schema.columns)
    return replace(schema, columns=columns, request_ids=found).with_decisions(decisions)


def named_in_features(schema: Schema, settings: Settings) -> set[str]:
    """Return the columns that matches, the user's crosses or the user's keys of activity are made from."""
    features = settings.features
    return {
        name for names in (*schema.matches, *features.crosses, *(features.activity or ())) for name in names
    }


def _request_ids(schema: Schema, settings: Settings, sample: Rows) -> tuple[str, ...]:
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
    in_use = named_in_features(schema, settings)
    id_counts = {}
    for name in schema.names("category", "integer"):
        is_declared = name.casefold() in map(str.casefold, settings.columns.categorical)
        if is_declared or name in in_use or name in schema.item_names:
            continue
        keys = sample.keys[:, schema.key_names.index(name)]
        order, starts = rows_by_key(keys, np.flatnonzero(keys != MISSING_KEY))
        sizes = np.diff(starts, append=len(order))
        first_rows = order[starts]
        outlasting = sizes[time[order[starts + sizes - 1]] - time[first_rows] > moment].sum()
        if (
            np.count_nonzero(sizes > 1) < _LEAST_REQUESTS
            or outlasting > _MOST_OUTLASTING * sizes[sizes > 1].sum()
        ):
            continue
        # The values of an amount, such as the age of an account in seconds, may never recur either.
        if name in schema.number_names and size_matters(
            sample.numbers[order, schema.number_names.index(name)], sample.labels[order]
        ):
            continue
        id_counts[name] = len(sizes)
    return tuple(sorted(id_counts, key=lambda name: -id_counts[name]))


def columns_that_vary(schema: Schema, sample: Rows) -> tuple[str, ...]:
    """Return the columns of ids and plain numbers whose values differ within requests, most often first.

    Monotone numbers are left out, because the members must not see them.
    """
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
                if source not in (schema.time, *schema.names("vector"), *schema.monotone_names):
                    shares[source] = max(share, shares.get(source, 0.0))
    varying = [name for name in shares if shares[name] >= _LEAST_VARYING]
    return tuple(sorted(varying, key=lambda name: -shares[name])[:_MOST_COMPARED])
