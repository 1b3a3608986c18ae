"""Predicted against observed click rates: in bins of score, and as a test for any set of rows."""

import math

import numpy as np
from scipy import special

from ctr.metrics.entropy import EPSILON
from ctr.metrics.estimates import MIN_POSITIVES, Bin, Estimate
from ctr.metrics.intervals import Z, standard_error, two_sided
from ctr.metrics.losses import residuals
from ctr.metrics.outcomes import Outcomes, partition

# Scores are counted on a grid of logits, which needs no sort and tells apart odds that differ by 0.1%.
_STEPS = 1024
_REACH = 37  # beyond the logit of EPSILON
GRID = 2 * _REACH * _STEPS
_TOP_SHARES = (0.05, 0.02, 0.01, 0.003, 0.001)
_BOTTOM_SHARES = (0.03, 0.01)


def logits(score: np.ndarray) -> np.ndarray:
    odds = np.clip(score, EPSILON, 1 - EPSILON, dtype=np.float64)
    return np.log(odds / (1 - odds))


def grid_points(sample: Outcomes, score: np.ndarray) -> np.ndarray:
    """Each row's place on the grid, below `GRID`."""
    points = np.empty(len(sample), np.int32)
    for part in sample.chunks():
        points[part] = (logits(score[part]) + _REACH) * _STEPS
    return points


def reliability(sample: Outcomes, score: np.ndarray) -> tuple[tuple[Bin, ...], Estimate]:
    """The calibration bins, and the expected calibration error over them."""
    overall = effective_rows(sample, score) or sample.impressions
    bins, shares, sizes = [], [], []
    for _, rows in partition(_bin_codes(sample, score)):
        inside, scores = sample.take(rows), score[rows]
        shares.append(inside.mass / sample.mass)
        sizes.append(
            shares[-1] * overall if inside.too_few else effective_rows(inside, scores) or inside.impressions
        )
        bins.append(_bin(inside, scores, sizes[-1]))
    predicted, observed = np.array([(one.predicted, one.observed.value) for one in bins]).T
    error = float(np.abs(observed - predicted) @ shares)
    if sample.too_few:
        return tuple(bins), Estimate(error)
    return tuple(bins), _error_estimate(error, predicted, observed, np.array(shares), np.array(sizes))


def effective_rows(sample: Outcomes, score: np.ndarray) -> float:
    """How many plain coin flips would measure the gap between clicks and scores this well; 0 if unknown."""
    rate = sample.click_rate
    gap = sample.mean(lambda part: residuals(sample, score, part))
    error, _ = standard_error(sample, lambda part: (residuals(sample, score, part) - gap) / sample.mass)
    return rate * (1 - rate) / error**2 if error > 0 and sample.units >= MIN_POSITIVES else 0.0


def bias_p_value(sample: Outcomes, score: np.ndarray) -> float:
    """Tests that clicks match their predicted number, by likelihood ratio: Wald's test fails on few."""
    observed, predicted = sample.click_rate, min(sample.mean(lambda part: score[part]), 1.0)
    expected = min(predicted, 1 - predicted) * sample.impressions
    if sample.too_few and min(expected, sample.units) < MIN_POSITIVES:
        return math.nan
    divergence = special.rel_entr([observed, 1 - observed], [predicted, 1 - predicted]).sum()
    rows = _least_rows(sample) if sample.too_few else effective_rows(sample, score) or sample.impressions
    return two_sided(math.sqrt(2 * rows * max(divergence, 0.0)), sample.units - 1)


def _least_rows(sample: Outcomes) -> float:
    """Kish's effective size, as if a cluster's rows were one. Too few clicks cannot show that they are
    not."""
    if (cluster := sample.cluster) is not None:
        sizes = sample.totals(lambda part: cluster[part], sample.units)
    elif sample.weight is None or sample.are_counts:
        return sample.impressions
    else:
        sizes = sample.weight.astype(np.float64)
    return float(sizes.sum() ** 2 / np.square(sizes).sum())


def _bin_codes(sample: Outcomes, score: np.ndarray) -> np.ndarray:
    """Bins hold equal numbers of predicted clicks, so they are narrow where the clicks are.

    The outer bins are cut again for as long as the pieces can expect enough clicks.
    """
    points = grid_points(sample, score)
    expected = np.cumsum(sample.totals(lambda part: points[part], GRID, lambda part: score[part]))
    even = min(max(sample.positives // MIN_POSITIVES, 2), 10)
    least = MIN_POSITIVES / max(sample.positives, 1)
    shares = [
        *(share for share in _BOTTOM_SHARES if share >= least),
        *(np.arange(1, even) / even),
        *(1 - share for share in _TOP_SHARES if share >= least),
    ]
    # A score that straddles a cut goes to the side that holds most of it.
    middles = (expected + np.concatenate([[0.0], expected[:-1]])) / 2
    return np.searchsorted(np.sort(shares) * expected[-1], middles).astype(np.uint8)[points]


def _bin(sample: Outcomes, score: np.ndarray, size: float) -> Bin:
    """Wilson's interval, which holds for a bin with few clicks or none."""
    rate, prior = sample.click_rate, Z**2 / size
    centre = (rate + prior / 2) / (1 + prior)
    reach = math.sqrt(prior * rate * (1 - rate) + prior**2 / 4) / (1 + prior)
    observed = Estimate(rate, min(max(centre - reach, 0.0), rate), max(min(centre + reach, 1.0), rate))
    predicted = sample.mean(lambda part: score[part])
    return Bin(
        float(score.min()), float(score.max()), sample.impressions, sample.positives, predicted, observed
    )


def _error_estimate(
    error: float, predicted: np.ndarray, observed: np.ndarray, shares: np.ndarray, sizes: np.ndarray
) -> Estimate:
    """Noise alone gives a positive calibration error, so an interval around it would miss the truth.

    Instead, scale the observed gaps up and down, and keep each true error that could have produced the
    observed one. A bin's absolute gap is then a folded normal. A calibrated model's interval reaches 0.
    """
    noise = np.sqrt((np.maximum(observed, predicted) + 1 / sizes) / sizes)
    # A gap that is near 0 by chance would stay there at any scale, so none is taken as less than its noise.
    gaps = np.copysign(np.hypot(observed - predicted, noise), observed - predicted)
    reach = 5 * float(noise @ shares)
    truths = np.linspace(max(error - reach, 0.0), error + reach, 501)
    gaps = np.outer(truths, gaps / (np.abs(gaps) @ shares))
    rates = np.clip(predicted + gaps, EPSILON, 1 - EPSILON)
    variance = rates * (1 - rates) / sizes
    scaled = gaps / np.sqrt(2 * variance)
    means = np.sqrt(2 * variance / np.pi) * np.exp(-(scaled**2)) + gaps * special.erf(scaled)
    spread = np.sqrt(np.maximum(variance + gaps**2 - means**2, 0) @ shares**2)
    low = truths[np.argmax(means @ shares + Z * spread >= error)]
    high = truths[means @ shares - Z * spread <= error].max(initial=error)
    return Estimate(error, min(float(low), error), min(float(high), 1.0))
