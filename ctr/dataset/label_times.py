"""Puts labels at the times when they became known, for a log whose rows have a `Rows.label_time`."""

from dataclasses import replace

import numpy as np

from ctr.dataset.base import Dataset
from ctr.dataset.rows import KEY, NUMBER, Rows


def in_order_of_labels(log: Dataset) -> Dataset:
    """Return the rows dated and ranked by their labels' times; or `log` itself, if labels come at once."""
    return log if log.sample.label_time is None else log.reordered(_at_label_time)


def with_labels_apart(log: Dataset) -> Dataset:
    """Return each row twice: at its own time with a weight of 0, and as only a label at its label's time.

    If labels come at once, `log` itself is returned.
    """
    return log if log.sample.label_time is None else log.reordered(_impressions_and_labels)


def labels_known_until(train: Rows, valid: Rows) -> float:
    """Return the rank from which the labels of `train` come too late to reach the features of `valid`.

    That is where `valid` begins, if it follows `train` and labels come late. Otherwise it is infinite.
    """
    if train.label_time is None:
        return np.inf
    start = float(valid.ranks.min(initial=np.inf))
    return start if start >= train.ranks[-1] else np.inf


def _at_label_time(rows: Rows) -> Rows:
    assert rows.label_time is not None
    assert rows.time is not None
    delay = np.nan_to_num(rows.label_time - rows.time)  # A row with no time keeps its place.
    return replace(rows.as_read(), time=rows.time + delay, rank=rows.ranks + delay, label_time=None)


def _impressions_and_labels(rows: Rows) -> Rows:
    impressions = replace(rows.as_read(), weight=np.zeros(len(rows), NUMBER), label_time=None)
    labels = replace(_at_label_time(rows), is_label_only=np.ones(len(rows), KEY))
    return Rows.concat([impressions, labels])
