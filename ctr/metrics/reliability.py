"""Compares predicted and observed click rates: calibration bins, calibration error, and a test for bias."""

import math
from collections.abc import Callable

import numpy as np
from scipy import special

from ctr.metrics.entropy import EPSILON
from ctr.metrics.estimates import MIN_POSITIVES, CalibrationBin, Estimate
from ctr.metrics.intervals import Z, standard_error, two_sided_p_value
from ctr.metrics.losses import residuals
from ctr.metrics.outcomes import Outcomes, partition

# Scores are counted on a grid of logits, which needs no sort and tells apart odds that differ by 0.1%.
_POINTS_PER_LOGIT = 1024
_MAX_LOGIT = 37  # just beyond the logit of 1 - EPSILON
GRID_SIZE = 2 * _MAX_LOGIT * _POINTS_PER_LOGIT
# Extra bin edges in the tails, as shares of the predicted clicks counted from that end.
_TOP_SHARES = (0.05, 0.02, 0.01, 0.003, 0.001)
_BOTTOM_SHARES = (0.03, 0.01)


def logits(score: np.ndarray) -> np.ndarray:
    """Return the log odds of probabilities, clipped so that 0 and 1 give finite values."""
    clipped = np.clip(score, EPSILON, 1 - EPSILON, dtype=np.float64)
    return np.log(clipped / (1 - clipped))


def grid_points(outcomes: Outcomes, score: np.ndarray) -> np.ndarray:
    """Return each row's position on the grid of logits, from 0 to `GRID_SIZE - 1`."""
    points = np.empty(len(outcomes), np.int32)
    for chunk in outcomes.chunks():
        points[chunk] = (logits(score[chunk]) + _MAX_LOGIT) * _POINTS_PER_LOGIT
    return points


def reliability(outcomes: Outcomes, score: np.ndarray) -> tuple[tuple[CalibrationBin, ...], Estimate]:
    """Return the calibration bins, and the expected calibration error over those bins."""
    overall_size = _effective_size(outcomes, score)
    bins = []
    shares = []
    sizes = []
    for _, rows in partition(_bin_codes(outcomes, score)):
        bin_outcomes = outcomes.take(rows)
        bin_score = score[rows]
        share = bin_outcomes.total_weight / outcomes.total_weight
        size = share * overall_size if bin_outcomes.too_few else _effective_size(bin_outcomes, bin_score)
        bins.append(_measure_bin(bin_outcomes, bin_score, size))
        shares.append(share)
        sizes.append(size)
    predicted, observed = np.array([(bin_.predicted, bin_.observed.value) for bin_ in bins]).T
    error = float(np.abs(observed - predicted) @ shares)
    if outcomes.too_few:
        return tuple(bins), Estimate(error)
    return tuple(bins), _error_with_interval(error, predicted, observed, np.array(shares), np.array(sizes))


def bias_p_value(outcomes: Outcomes, score: np.ndarray) -> float:
    """Return the p-value of the hypothesis that the scores predict the right number of clicks.

    This is a likelihood ratio test, because Wald's test fails when there are few clicks. The result is NaN
    if there is too little data, both observed and predicted.
    """
    observed = outcomes.click_rate
    predicted = min(outcomes.mean(lambda chunk: score[chunk]), 1.0)
    expected_in_rarer_class = min(predicted, 1 - predicted) * outcomes.impressions
    if outcomes.too_few and min(expected_in_rarer_class, outcomes.units) < MIN_POSITIVES:
        return math.nan
    divergence = special.rel_entr([observed, 1 - observed], [predicted, 1 - predicted]).sum()
    size = _kish_size(outcomes) if outcomes.too_few else _effective_size(outcomes, score)
    return two_sided_p_value(math.sqrt(2 * size * max(divergence, 0.0)), outcomes.units - 1)


def calibrating_shift(logit: np.ndarray, weight: np.ndarray, rate: float) -> float:
    """Return what must be added to every `logit` to make the weighted mean probability equal `rate`."""
    from scipy.optimize import brentq

    widest = 3 * _MAX_LOGIT
    return brentq(
        lambda shift: np.average(special.expit(logit + shift), weights=weight) - rate, -widest, widest
    )


def overall_corrections(outcomes: Outcomes, score: np.ndarray) -> list[Callable[[np.ndarray], np.ndarray]]:
    """Return two functions of scores, each of which makes the predicted clicks equal the observed in total.

    One multiplies every probability alike, which suits clicks that were lost at random. The other multiplies
    all the odds, which suits a changed base rate. Both classes must be present.
    """
    rate = outcomes.click_rate
    factor = rate / max(outcomes.mean(lambda chunk: score[chunk]), EPSILON)
    points = grid_points(outcomes, score)
    weights = outcomes.totals(lambda chunk: points[chunk], GRID_SIZE)
    (filled,) = weights.nonzero()
    grid = (filled + 0.5) / _POINTS_PER_LOGIT - _MAX_LOGIT
    shift = calibrating_shift(grid, weights[filled], rate)
    return [
        lambda scores: np.minimum(factor * scores, 1),
        lambda scores: special.expit(logits(scores) + shift),
    ]


def _effective_size(outcomes: Outcomes, score: np.ndarray) -> float:
    """Return how many independent, unweighted rows would measure the mean residual as precisely as these.

    If that cannot be estimated, return the number of impressions.
    """
    rate = outcomes.click_rate
    mean_residual = outcomes.mean(lambda chunk: residuals(outcomes, score, chunk))
    error, _ = standard_error(
        outcomes, lambda chunk: (residuals(outcomes, score, chunk) - mean_residual) / outcomes.total_weight
    )
    size = rate * (1 - rate) / error**2 if error > 0 and outcomes.units >= MIN_POSITIVES else 0.0
    return size or outcomes.impressions


def _kish_size(outcomes: Outcomes) -> float:
    """Return Kish's effective sample size, counting each cluster as a single observation.

    That is the cautious choice when there are too few clicks to estimate the dependence within clusters.
    """
    cluster = outcomes.cluster
    if cluster is not None:
        weights = outcomes.totals(lambda chunk: cluster[chunk], outcomes.units)
    elif outcomes.weight is None or outcomes.are_counts:
        return outcomes.impressions
    else:
        weights = outcomes.weight.astype(np.float64)
    return float(weights.sum() ** 2 / np.square(weights).sum())


def _bin_codes(outcomes: Outcomes, score: np.ndarray) -> np.ndarray:
    """Return the number of each row's calibration bin.

    Bins hold equal numbers of predicted clicks, so they are narrow where the clicks are. The outer bins are
    divided further, as long as the outermost piece can expect enough clicks.
    """
    points = grid_points(outcomes, score)
    cumulative = np.cumsum(
        outcomes.totals(lambda chunk: points[chunk], GRID_SIZE, lambda chunk: score[chunk])
    )
    equal_bins = min(max(outcomes.positives // MIN_POSITIVES, 2), 10)
    min_share = MIN_POSITIVES / max(outcomes.positives, 1)
    edges = [
        *(share for share in _BOTTOM_SHARES if share >= min_share),
        *(np.arange(1, equal_bins) / equal_bins),
        *(1 - share for share in _TOP_SHARES if share >= min_share),
    ]
    # A grid point that straddles an edge goes to the side that holds most of its predicted clicks.
    middles = (cumulative + np.concatenate([[0.0], cumulative[:-1]])) / 2
    return np.searchsorted(np.sort(edges) * cumulative[-1], middles).astype(np.uint8)[points]


def _measure_bin(outcomes: Outcomes, score: np.ndarray, effective_size: float) -> CalibrationBin:
    """Summarise one bin. Its click rate gets Wilson's interval, which holds with few clicks or none."""
    rate = outcomes.click_rate
    prior = Z**2 / effective_size
    centre = (rate + prior / 2) / (1 + prior)
    margin = math.sqrt(prior * rate * (1 - rate) + prior**2 / 4) / (1 + prior)
    low = min(max(centre - margin, 0.0), rate)
    high = max(min(centre + margin, 1.0), rate)
    return CalibrationBin(
        lowest=float(score.min()),
        highest=float(score.max()),
        rows=outcomes.impressions,
        positives=outcomes.positives,
        predicted=outcomes.mean(lambda chunk: score[chunk]),
        observed=Estimate(rate, low, high),
    )


def _error_with_interval(
    error: float, predicted: np.ndarray, observed: np.ndarray, shares: np.ndarray, sizes: np.ndarray
) -> Estimate:
    """Return the calibration error with its interval. Each array has one value for each bin.

    Noise alone gives a positive calibration error, so an interval centred on it would miss the truth.
    Instead, scale the observed gaps up and down, and keep each true error that could have produced the
    observed one. A bin's absolute gap is then a folded normal. A calibrated model's interval reaches 0.
    """
    noise = np.sqrt((np.maximum(observed, predicted) + 1 / sizes) / sizes)
    # A gap that is near 0 by chance would stay there at any scale, so none is taken as less than its noise.
    gaps = np.copysign(np.hypot(observed - predicted, noise), observed - predicted)
    search_radius = 5 * float(noise @ shares)
    true_errors = np.linspace(max(error - search_radius, 0.0), error + search_radius, 501)
    true_gaps = np.outer(true_errors, gaps / (np.abs(gaps) @ shares))  # (true errors, bins)
    true_rates = np.clip(predicted + true_gaps, EPSILON, 1 - EPSILON)
    variance = true_rates * (1 - true_rates) / sizes
    scaled = true_gaps / np.sqrt(2 * variance)
    folded_means = np.sqrt(2 * variance / np.pi) * np.exp(-(scaled**2)) + true_gaps * special.erf(scaled)
    # The mean and standard deviation of the error that would be observed, given each true error.
    mean = folded_means @ shares
    deviation = np.sqrt(np.maximum(variance + true_gaps**2 - folded_means**2, 0) @ shares**2)
    low = true_errors[np.argmax(mean + Z * deviation >= error)]
    high = true_errors[mean - Z * deviation <= error].max(initial=error)
    return Estimate(error, min(float(low), error), min(float(high), 1.0))
