"""Tells which rows of a batch a model has yet to learn, so that none counts twice."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ctr._core.rereading import Rereadable
from ctr.dataset.copies import copied_classes, originals
from ctr.dataset.fingerprint import Fingerprint
from ctr.dataset.hashing import row_hashes
from ctr.dataset.known import KnownRows
from ctr.dataset.rows import Array, Rows
from ctr.schema import Schema


def which_are_new(chunks: Rereadable[Rows], fingerprint: Fingerprint | None, schema: Schema) -> Array:
    """Return whether each row is neither one that the fingerprint recognises nor a copy of an earlier one."""
    first = next(iter(chunks), None)
    if first is None:
        return np.empty(0, bool)
    labels = np.concatenate([rows.labels for rows in chunks])
    is_new = np.ones(len(labels), bool)
    # With no time, next month's export has the same rows as this month's, but for their counts.
    if fingerprint and (schema.time or not schema.impressions):
        is_new = _are_unknown(chunks, fingerprint, len(labels))
    if not schema.impressions:
        hashes = np.concatenate([row_hashes(rows) for rows in chunks])
        if classes := copied_classes(hashes, labels, first, schema):
            is_new &= originals(hashes, labels, classes)
    return is_new


def _are_unknown(chunks: Iterable[Rows], fingerprint: Fingerprint, size: int) -> Array:
    if all(rows.later_than(fingerprint.last_time).all() for rows in chunks):  # the usual case
        return np.ones(size, bool)
    known = KnownRows(fingerprint, {})
    matcher = fingerprint.matcher()
    is_unknown = np.zeros(size, bool)
    done = 0
    for rows in chunks:
        matcher.add(rows)
        for admitted in known.admit(replace(rows, place=np.arange(done, done + len(rows)))):
            if isinstance(admitted, Rows):
                is_unknown[admitted.place] = True
        done += len(rows)
    if waiting := known.presumed_new():
        is_unknown[waiting.place] = True
    # The same users may well be shown the same ads again. Then their labels differ.
    return is_unknown | matcher.labels_differ()
