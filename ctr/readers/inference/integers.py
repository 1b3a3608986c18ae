"""Tests whether a column of whole numbers measures something, or might be ids."""

import numpy as np

from ctr.dataset.rows import Array

_FEWEST_VALUES = 5
_BINS = 32  # the quantile bins in which click rates are compared
_MOST_SPIKES = 0.15  # the largest `_spike_share` that a quantity may have
_SIGNIFICANT = 3.0  # standard deviations


def is_quantity(values: Array, labels: Array) -> bool:
    """Return whether neighbouring values are alike, both in how often they occur and in their click rate."""
    known = np.isfinite(values) & np.isfinite(labels)
    values = values[known]
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < _FEWEST_VALUES or _spike_share(distinct, counts) > _MOST_SPIKES:
        return False
    clicked, clicked_counts = np.unique(values[labels[known] > 0], return_counts=True)
    clicks = np.zeros(len(distinct))
    clicks[np.searchsorted(distinct, clicked)] = clicked_counts
    return 0 < clicks.sum() < len(values) and _rate_is_smooth(counts, clicks)


def _spike_share(distinct: Array, counts: Array) -> float:
    """Return the share of distinct values that are far commoner than the value 1 above or below.

    Each value is weighted by the square root of its count.
    """
    adjacent = np.diff(distinct) == 1
    before = np.append(0, counts[:-1] * adjacent)
    after = np.append(counts[1:] * adjacent, 0)
    # The lowest and highest values have one side only, and counts often fall steeply from zero.
    before[0] = counts[0]
    after[-1] = counts[-1]
    spike = (counts > 3 * np.maximum(before, after) + 10) | (counts > 12 * np.minimum(before, after) + 10)
    weight = np.sqrt(counts)
    return float(weight[spike].sum() / weight.sum())


def _rate_is_smooth(counts: Array, clicks: Array) -> bool:
    """Return whether the click rate follows a trend over quantile bins, to which exact values add little.

    `counts` and `clicks` have the rows and the clicks of each distinct value, in rising order of value.
    """
    quantiles = (np.cumsum(counts) - counts / 2) / counts.sum()
    _, bins = np.unique((quantiles * _BINS).astype(int), return_inverse=True)
    bin_counts = np.bincount(bins, counts)
    bin_rates = np.bincount(bins, clicks) / bin_counts
    bin_total = len(bin_rates)
    rate = clicks.sum() / counts.sum()
    variance = rate * (1 - rate)

    # Three chi-squared statistics, each less the degrees of freedom that chance alone would give: for the
    # differences between bins, between the values within a bin, and between neighbouring bins.
    between = (bin_counts * (bin_rates - rate) ** 2).sum() / variance - (bin_total - 1)
    value_variances = np.maximum(bin_rates * (1 - bin_rates), variance / 10)[bins]
    freedom = len(counts) - bin_total
    within = ((clicks - counts * bin_rates[bins]) ** 2 / (counts * value_variances)).sum() - freedom
    pair_counts = 1 / (1 / bin_counts[1:] + 1 / bin_counts[:-1])
    neighbours = (pair_counts * np.diff(bin_rates) ** 2).sum() / variance - (bin_total - 1)

    bins_differ = between > _SIGNIFICANT * np.sqrt(2 * bin_total)
    neighbours_are_alike = neighbours < (0.5 + 1.2 / bin_total) * between
    values_add_little = within < _SIGNIFICANT * np.sqrt(2 * freedom + 1) + 0.1 * between
    return bool(bins_differ and neighbours_are_alike and values_add_little)
