"""Measures how much the ids of each column differ, which `ctr.model.uncertainty` starts from.

Legend, for one id:
    g   the sum over its rows of weight x (label - probability)
    h   the sum over its rows of weight x probability x (1 - probability)

If effects have variance V, the products of two different rows' terms of g are on average V times those of h.
"""

import numpy as np

from ctr.dataset.base import evenly_spaced_sample
from ctr.dataset.rows import Array, Rows
from ctr.metrics.entropy import log_odds
from ctr.model.stacker import sigmoid
from ctr.model.uncertainty import USUAL_VARIANCE
from ctr.training.data.loading import click_rate

_MOST_CELLS = 1_000_000  # which take about a twentieth of a second
_PRIOR_WEIGHT = 2 / USUAL_VARIANCE**2  # a prior whose standard deviation is as large as its mean
_VARIANCE_RANGE = (0.01, 4.0)  # Even where ids seem alike, one that was never seen is the less certain.


def id_variances(sample: Rows) -> Array:
    """Return the variance of the ids' effects on the logit, for each column of `Rows.keys`.

    Columns of fewer ids go first and have their effects taken out, so ads are compared within campaigns.
    """
    rows = evenly_spaced_sample(sample, _MOST_CELLS / max(sample.keys.size, 1))
    codes = [np.unique(keys, return_inverse=True)[1] for keys in rows.keys.T]
    rate = click_rate(rows)
    logit = np.full(len(rows), log_odds(rate))
    variances = np.empty(len(codes))
    for column in np.argsort([each.max() for each in codes], kind="stable"):
        probability = sigmoid(logit)
        g, g_products = _sums_and_products(codes[column], rows.weights * (rows.labels - probability))
        h, h_products = _sums_and_products(codes[column], rows.weights * probability * (1 - probability))
        trust = (1 + USUAL_VARIANCE * h) ** -2  # or the commonest few ids would decide alone
        evidence = (trust * g_products).sum() + _PRIOR_WEIGHT * USUAL_VARIANCE
        variances[column] = np.clip(evidence / ((trust * h_products).sum() + _PRIOR_WEIGHT), *_VARIANCE_RANGE)
        newton_step = np.clip(g / (h + 1 / variances[column]), -2, 2)
        logit += newton_step[codes[column]]
    return variances


def _sums_and_products(code: Array, terms: Array) -> tuple[Array, Array]:
    """Return for each id the sum of its rows' terms, and the sum of the products of two different ones."""
    sums = np.bincount(code, terms)
    return sums, sums**2 - np.bincount(code, terms**2)
