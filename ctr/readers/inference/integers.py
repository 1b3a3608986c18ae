"""Whether whole numbers measure something, or might be ids."""

import numpy as np

from ctr.dataset.rows import Array

_FEWEST_VALUES = 5
_BINS = 32
_MOST_SPIKES = 0.15
_SIGNIFICANT = 3.0  # standard deviations


def is_quantity(values: Array, labels: Array) -> bool:
    """True if neighbouring values are alike, both in how often they occur and in their click rate."""
    known = np.isfinite(values) & np.isfinite(labels)
    values = values[known]
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < _FEWEST_VALUES or _spikes(distinct, counts) > _MOST_SPIKES:
        return False
    clicked, clicked_counts = np.unique(values[labels[known] > 0], return_counts=True)
    clicks = np.zeros(len(distinct))
    clicks[np.searchsorted(distinct, clicked)] = clicked_counts
    return 0 < clicks.sum() < len(values) and _rate_is_smooth(counts, clicks)


def _spikes(distinct: Array, counts: Array) -> float:
    """The share of values that are far commoner than the next one or the one before."""
    adjacent = np.diff(distinct) == 1
    before, after = np.append(0, counts[:-1] * adjacent), np.append(counts[1:] * adjacent, 0)
    # The lowest and highest values have one side only, and counts often fall steeply from zero.
    before[0], after[-1] = counts[0], counts[-1]
    spike = (counts > 3 * np.maximum(before, after) + 10) | (counts > 12 * np.minimum(before, after) + 10)
    weight = np.sqrt(counts)
    return float(weight[spike].sum() / weight.sum())


def _rate_is_smooth(counts: Array, clicks: Array) -> bool:
    """Whether quantile bins tell the click rate, with little left for the exact values to add."""
    middle = (np.cumsum(counts) - counts / 2) / counts.sum()
    bins = np.unique((middle * _BINS).astype(int), return_inverse=True)[1]
    bin_counts, bin_clicks = np.bincount(bins, counts), np.bincount(bins, clicks)
    rate, rates = clicks.sum() / counts.sum(), bin_clicks / bin_counts
    variance = rate * (1 - rate)
    # Chi-squared statistics, less what chance alone would give.
    between = (bin_counts * (rates - rate) ** 2).sum() / variance - (len(rates) - 1)
    spread = np.maximum(rates * (1 - rates), variance / 10)[bins]
    freedom = len(counts) - len(rates)
    within = ((clicks - counts * rates[bins]) ** 2 / (counts * spread)).sum() - freedom
    pair_counts = 1 / (1 / bin_counts[1:] + 1 / bin_counts[:-1])
    steps = (pair_counts * np.diff(rates) ** 2).sum() / variance - (len(rates) - 1)
    noise = _SIGNIFICANT * np.sqrt(2 * len(rates))
    trend = between > noise and steps < (0.5 + 1.2 / len(rates)) * between
    return bool(trend and within < _SIGNIFICANT * np.sqrt(2 * freedom + 1) + 0.1 * between)
