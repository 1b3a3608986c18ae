"""Serves rows while the labels of earlier ones arrive, with few calls however often the two take turns."""

from dataclasses import replace

import numpy as np

from ctr.dataset.backlog import Backlog
from ctr.dataset.order import order_within_requests
from ctr.dataset.rows import Array, Rows
from ctr.features.slates import without_oversized_slates
from ctr.model.model import Model
from ctr.model.stacker import sigmoid


def serve_while_learning(model: Model, rows: Rows, waiting: Backlog, known: Array) -> Array:
    """Do what `Model.serve` and `Model.learn_requests` would do in turns.

    Args:
        model: The model, which is changed.
        rows: Labelled rows with times, in order of arrival. They hold whole slates.
        waiting: The rows that earlier calls have served and not learned. `rows` join them at the end, and
            those that are learned leave from the front.
        known: For each of `rows`, how many rows this call has learned before that one is served.

    Returns:
        The probability that each row was served with.
    """
    if model.schema.slate:
        rows = without_oversized_slates(rows)
    earlier = [waiting.pop(count)] if (count := min(known[-1], len(waiting))) else []
    own_count = known[-1] - count  # of `rows`, which are both served and learned now
    due = Rows.concat([*(part.as_read() for part in earlier), rows.span(0, own_count)])
    order = order_within_requests(due, is_cut=np.isin(np.arange(len(due)), known))

    rows = _with_context(model, rows, due.reordered(order), known)
    due = Rows.concat([*earlier, rows.span(0, own_count)]).reordered(order)
    waiting.append(rows.span(own_count, len(rows)))
    logits = [each.predict_while_learning(rows, due, known, model.calibration) for each in model.ensembles]
    return sigmoid(model.combine_logits(logits))


def _with_context(model: Model, rows: Rows, due: Rows, known: Array) -> Rows:
    """Give `rows` their activity and comparisons, and add them and the labels of `due` to the activity."""
    first = model.ensembles[0]  # A model of several folds has no activity.
    if activity := first.encoder.activity:
        features = activity.features_while_learning(rows, first.in_training_units(due), known)
        rows = replace(rows, activity=features)
    return first.encoder.with_context(rows)
