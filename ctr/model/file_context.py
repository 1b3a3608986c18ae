"""Gives the rows of a file the features that depend on its other rows, in whatever order they stand."""

import copy
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from ctr.dataset.base import Cursor
from ctr.dataset.batches import in_given_order
from ctr.dataset.requests import outline, serving_order, whole_requests
from ctr.dataset.rows import Array, Rows
from ctr.errors import SettingError
from ctr.features import Encoder


def needs_whole_file(encoder: Encoder, live: bool) -> bool:
    """Return whether a row's features depend on the file's other rows. Refuse `live` if it cannot apply."""
    schema = encoder.context.schema
    if live and not schema.time:
        raise SettingError("`live` lets counts run on in time, and this model has no time column")
    if live and not encoder.activity:
        logging.getLogger("ctr").warning("This model counts no recent activity, so `live` changes nothing.")
    return bool(schema.slate or (live and encoder.activity))


def with_file_context(
    encoder: Encoder, read: Callable[[], Iterable[Rows]], live: bool, memory: int
) -> Iterator[Rows]:
    """Yield the chunks of `read()`, which is called several times, with their activity and comparisons.

    With `live`, each row sees the impressions before it in time. The encoder is not changed.
    """
    size, time, request = outline(read())
    is_later = time is not None and encoder.activity and (np.floor(time) > encoder.activity.last_shown).any()
    if live and encoder.activity and size and not is_later:
        logging.getLogger("ctr").warning("No row is later than the model's own, so `live` counts none.")
    order = serving_order(size, time if live else None, request if encoder.context.schema.slate else None)
    is_in_order = bool((np.diff(order) > 0).all())

    chunks: Iterable[Rows] = (replace(rows, items=None, text={}) for rows in read())
    if not is_in_order:
        chunks = in_given_order(chunks, np.argsort(order), memory).chunks()
    features = _features(encoder, whole_requests(chunks), live, order)
    cursor = Cursor(features if is_in_order else in_given_order(features, order, memory).chunks())
    done = 0
    for rows in read():
        done += len(rows)
        found = Rows.concat(list(cursor.before(done)))
        yield replace(rows, activity=found.activity, comparisons=found.comparisons)


def _features(encoder: Encoder, chunks: Iterable[Rows], live: bool, places: Array) -> Iterator[Rows]:
    """Yield rows that hold nothing but the features, ranked by their `places` in the file."""
    counters = copy.deepcopy(encoder.activity) if live else None
    counted_until = counters.last_shown if counters else 0.0
    done = 0
    for rows in chunks:
        if counters:
            rows = replace(rows, activity=counters.features(rows, counting=rows.later_than(counted_until)))
        rows = encoder.with_context(rows)
        rank = places[done : done + len(rows)].astype(np.float64)
        done += len(rows)
        yield Rows(
            rows.keys[:, :0].copy(), rows.numbers[:, :0].copy(), rank=rank,
            activity=rows.activity, comparisons=rows.comparisons,
        )  # fmt: skip
