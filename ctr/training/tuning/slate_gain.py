"""Tells the user when validation shows that comparing the rows of each request would pay."""

import logging
from dataclasses import replace

import numpy as np

from ctr.dataset.rows import MISSING_KEY
from ctr.features.slates import MOST_SLATE_ROWS, Comparisons
from ctr.model.applicability import obstacle_to_slates
from ctr.model.settings import Settings
from ctr.model.stacker import Stacker, sigmoid
from ctr.schema import Schema
from ctr.training.data.requests import columns_that_vary
from ctr.training.stacking import Predictions, group_codes
from ctr.training.tuning.residuals import Residuals

_LEAST_GAIN = 0.005  # of the loss


def suggest_slates(schema: Schema, predictions: Predictions, stacker: Stacker, settings: Settings) -> None:
    """Log the gain of correcting the stack's logits by each row's comparisons, if it is clear."""
    rows = predictions.rows
    if schema.slate or rows.request is None or obstacle_to_slates(settings):
        return
    logits = stacker.predict(np.column_stack([predictions.logits[name] for name in settings.members]))
    if predictions.has_live_copies:
        rows, logits = rows.take(np.arange(1, len(rows), 2)), logits[1::2]
    requests = np.asarray(rows.request)
    if np.unique(requests[requests != MISSING_KEY], return_counts=True)[1].max(initial=0) > MOST_SLATE_ROWS:
        return
    compared = columns_that_vary(schema, rows)
    keys = settings.features.activity or ()
    comparisons = Comparisons(replace(schema, slate=schema.request), compared, keys).of(rows)
    # Where rows compete for a click, the clicks expected of the whole request tell against each of them.
    request = group_codes(requests)
    expected_clicks = np.bincount(request, sigmoid(logits))[request]
    before = Residuals(rows, logits)
    after = before.linearly_corrected(np.column_stack((comparisons, np.log(expected_clicks))))
    gain = after.gain_over(before)
    if gain >= _LEAST_GAIN:
        logging.getLogger("ctr").info(
            f"Comparing the rows of each {schema.request!r} saves {gain:.1%} of the validation loss or more. "
            "If you score lists of candidates like those that were logged, name it with `columns.slate`.",
            extra={"names_settings": True},
        )
