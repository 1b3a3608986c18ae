"""Evidence of whether whole numbers are ids or amounts. None depends on their unit or on the rows' order."""

import numpy as np

from ctr.dataset.rows import Array

_FEWEST_VALUES = 5
_BINS = 32  # the quantile bins in which click rates are compared
_MOST_SPIKES = 0.15  # the largest `spike_share` that a quantity may have
_SIGNIFICANT = 3.0  # standard deviations
# Among measurements, this many adjacent values would come with equal ones too, all but once in 20,000 times.
_ADJACENT_IN_A_COUNTER = 20


def is_quantity(values: Array, labels: Array) -> bool:
    """Return whether neighbouring values are alike, both in how often they occur and in their click rate."""
    rates = _RatesBySize.of(values, labels)
    return bool(rates and rates.spike_share() <= _MOST_SPIKES and rates.bins_differ() and rates.is_smooth())


def size_matters(values: Array, labels: Array) -> bool:
    """Return whether the size of the values tells of the click rate, beyond what each tells as an id."""
    rates = _RatesBySize.of(values, labels)
    return bool(rates and rates.bins_differ_beyond_values())


def values_matter(values: Array, labels: Array) -> bool:
    """Return whether the exact values tell of the click rate, beyond what their size does."""
    rates = _RatesBySize.of(values, labels)
    return bool(rates and rates.values_differ_within_bins())


def is_counter(values: Array) -> bool:
    """Return whether many values are adjacent although none is repeated, as only numbering gives."""
    gaps = np.diff(np.sort(values))
    return bool(gaps.all() and np.count_nonzero(gaps == 1) > _ADJACENT_IN_A_COUNTER)


def grows_with_time(values: Array, time: Array) -> bool:
    """Return whether most of the latest values exceed nearly all those of the earlier half of the rows.

    Ids that are given out in turn do. Their size is then only a clock, and later rows all lie beyond it.
    """
    known = np.isfinite(values + time)
    if not known.any():
        return False
    values, time = values[known], time[known]
    middle, late = np.quantile(time, (0.5, 0.9))
    return bool(middle < late and np.median(values[time >= late]) > np.quantile(values[time <= middle], 0.99))


class _RatesBySize:
    """The rows and the clicks of each distinct value, in rising order, and of their quantile bins."""

    def __init__(self, distinct: Array, counts: Array, clicks: Array) -> None:
        self.distinct = distinct
        self.counts = counts
        self.clicks = clicks
        quantiles = (np.cumsum(counts) - counts / 2) / counts.sum()
        _, self.bins = np.unique((quantiles * _BINS).astype(int), return_inverse=True)
        self.bin_counts = np.bincount(self.bins, counts)
        self.bin_rates = np.bincount(self.bins, clicks) / self.bin_counts
        rate = clicks.sum() / counts.sum()
        self.variance = rate * (1 - rate)
        self.bin_chi_squared = self.bin_counts * (self.bin_rates - rate) ** 2 / self.variance
        # Two chi-squared statistics, each less the degrees of freedom that chance alone would give: for the
        # differences between the bins, and between the values within a bin.
        self.between = self.bin_chi_squared.sum() - (len(self) - 1)
        rates = self.bin_rates[self.bins]
        variances = np.maximum(rates * (1 - rates), self.variance / 10)
        freedom = len(counts) - len(self)
        self.within = ((clicks - counts * rates) ** 2 / (counts * variances)).sum() - freedom
        self.within_by_chance = _SIGNIFICANT * np.sqrt(2 * freedom + 1)

    @staticmethod
    def of(values: Array, labels: Array) -> "_RatesBySize | None":
        """Return the rates of some rows, or None if they have too few values or only one class."""
        known = np.isfinite(values) & np.isfinite(labels)
        distinct, place, counts = np.unique(values[known], return_inverse=True, return_counts=True)
        clicks = np.bincount(place, labels[known] > 0)
        if len(distinct) < _FEWEST_VALUES or not 0 < clicks.sum() < counts.sum():
            return None
        return _RatesBySize(distinct, counts, clicks)

    def __len__(self) -> int:
        return len(self.bin_counts)

    def bins_differ(self) -> bool:
        return bool(self.between > _SIGNIFICANT * np.sqrt(2 * len(self)))

    def bins_differ_beyond_values(self) -> bool:
        """Return whether the bins differ by more than if the values were dealt to them at random."""
        rows_of_value = np.bincount(self.bins, self.counts**2) / self.bin_counts  # for a bin's average row
        correlation = max(self.within, 0) / max((self.bin_counts - rows_of_value).sum(), 1)
        chi_squared = (self.bin_chi_squared / (1 + correlation * rows_of_value)).sum()
        return bool(chi_squared - len(self) > _SIGNIFICANT * np.sqrt(2 * len(self)))

    def values_differ_within_bins(self) -> bool:
        return bool(self.within >= self.within_by_chance + 0.1 * self.between)

    def is_smooth(self) -> bool:
        """Return whether neighbouring bins have like rates, to which the exact values add little."""
        pair_counts = 1 / (1 / self.bin_counts[1:] + 1 / self.bin_counts[:-1])
        neighbours = pair_counts @ np.diff(self.bin_rates) ** 2 / self.variance - (len(self) - 1)
        neighbours_are_alike = neighbours < (0.25 + 1.2 / len(self)) * self.between
        return bool(neighbours_are_alike and not self.values_differ_within_bins())

    def spike_share(self) -> float:
        """Return the share of distinct values that are far commoner than the value a step above or below.

        Each value is weighted by the square root of its count.
        """
        counts = self.counts
        gaps = np.diff(self.distinct)
        adjacent = gaps < 1.5 * gaps.min()
        before = np.append(0, counts[:-1] * adjacent)
        after = np.append(counts[1:] * adjacent, 0)
        # The lowest and highest values have one side only, and counts often fall steeply from zero.
        before[0] = counts[0]
        after[-1] = counts[-1]
        spike = (counts > 3 * np.maximum(before, after) + 10) | (counts > 12 * np.minimum(before, after) + 10)
        weight = np.sqrt(counts)
        return float(weight[spike].sum() / weight.sum())
