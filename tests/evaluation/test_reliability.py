import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import binomtest

from ctr.evaluation import evaluate


def test_bins_resolve_the_top_tail_of_rare_clicks():
    rng = np.random.default_rng(0)
    score = expit(rng.normal(-9.5, 2.7, 40_000))
    label = rng.random(len(score)) < score
    assert label[score > np.quantile(score, 0.9)].sum() > 0.85 * label.sum()  # deciles would show nothing
    bins = evaluate(label, score).bins
    assert max(one.positives for one in bins) < 0.3 * label.sum()


def test_bins_describe_their_rows(log):
    result = evaluate(log.click, log.stale, weight=log.weight)
    error = 0
    for one in result.bins:
        rows = log[log.stale.between(one.lowest, one.highest)]
        assert (one.rows, one.positives) == (len(rows), rows.click.sum())
        assert one.predicted == pytest.approx(np.average(rows.stale, weights=rows.weight))
        assert one.observed.value == pytest.approx(np.average(rows.click, weights=rows.weight))
        error += abs((rows.click - rows.stale) @ rows.weight) / log.weight.sum()
    assert sum(one.rows for one in result.bins) == len(log)
    assert result.calibration_error == pytest.approx(error)


def test_a_constant_score_is_one_bin_with_wilsons_interval():
    (one,) = evaluate([1] * 30 + [0] * 970, [0.05] * 1000).bins
    wilson = binomtest(30, 1000).proportion_ci(method="wilson")
    assert (one.observed.low, one.observed.high) == pytest.approx(tuple(wilson), rel=1e-3)


def test_calibration_error_tells_noise_from_bias():
    rng = np.random.default_rng(0)
    truth = rng.beta(2, 18, 50_000)
    label = rng.random(len(truth)) < truth
    honest, halved = (evaluate(label, score).metrics["calibration_error"] for score in (truth, truth / 2))
    assert honest.low == 0 < honest.value
    assert 0.045 < halved.low < 0.05 < halved.high < 0.055
