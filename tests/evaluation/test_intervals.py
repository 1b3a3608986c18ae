import numpy as np
import pytest
from scipy.special import expit

from benchmarks.evaluation import SETTINGS, tally, trial, true_metrics
from ctr.evaluation import evaluate
from ctr.metrics import losses
from ctr.metrics.intervals import holm, standard_error
from ctr.metrics.outcomes import Outcomes
from ctr.metrics.ranking import Ranking

STATISTICS = {
    "log_loss": losses.log_loss,
    "normalized_entropy": lambda outcomes, score: losses.normalized_entropy(losses.log_loss(outcomes, score)),
    "brier": losses.brier,
    "calibration": losses.calibration,
    "auc": lambda outcomes, score: Ranking(outcomes, score).auc(),
    "pr_auc": lambda outcomes, score: Ranking(outcomes, score).pr_auc(),
}


@pytest.mark.parametrize("name", STATISTICS)
def test_influence_is_the_derivative_by_a_rows_weight(name):
    rng, rows, step = np.random.default_rng(0), 60, 1e-6
    score = rng.uniform(0.05, 0.9, rows).round(2)
    label, weight = rng.random(rows) < score, rng.uniform(0.5, 2, rows)
    statistic = STATISTICS[name](Outcomes(label, weight), score)
    nudged = np.array(
        [STATISTICS[name](Outcomes(label, weight + d), score).value for d in step * np.eye(rows)]
    )
    np.testing.assert_allclose(statistic.influence(slice(None)), (nudged - statistic.value) / step, atol=1e-7)


def test_auc_error_is_delongs(log):
    label, score = log.click.to_numpy(bool)[:3000], log.good.to_numpy().round(2)[:3000]
    wins = (np.sign(score[label][:, None] - score[~label]) + 1) / 2
    delong = np.sqrt(wins.mean(1).var(ddof=1) / label.sum() + wins.mean(0).var(ddof=1) / (~label).sum())
    outcomes = Outcomes(label)
    error, _ = standard_error(outcomes, Ranking(outcomes, score).auc().influence)
    assert error == pytest.approx(delong, rel=0.005)


def test_copies_of_a_row_add_no_certainty_once_clustered(log):
    rows = log[:3000]
    copied = rows.loc[rows.index.repeat(4)]
    once = evaluate("click", "good", data=rows, against="stale")
    clustered = evaluate("click", "good", data=copied, against="stale", unit=copied.index)
    for name in STATISTICS:
        for found in (lambda result: result.metrics, lambda result: result.comparison.differences):
            assert vars(found(clustered)[name]) == pytest.approx(vars(found(once)[name]), rel=1e-4, abs=1e-6)


def test_a_few_clusters_support_no_claim(log):
    result = evaluate("click", "good", data=log, against="stale", unit="device")
    assert result.comparison.verdict == "too few"


@pytest.mark.parametrize(("rate", "rows"), [("20%", 2_000), ("0.5%", 16_000)])
def test_intervals_cover_and_equal_models_tie(rate, rows):
    # 200 trials tell 95% from 88%. The benchmark runs enough for a closer figure.
    intercept = SETTINGS[rate][0]
    truth = true_metrics(intercept, population=1_000_000)
    shares = tally([trial(intercept, rows, truth, number) for number in range(200)])
    covered = [share for name, share in shares.items() if name.endswith("covered")]
    assert min(covered) >= 0.88
    assert 0.93 <= np.mean(covered) <= 0.97
    assert 0.01 <= shares["Equal models called different"] <= 0.1


def test_down_sampled_negatives_keep_their_coverage():
    rng, hits = np.random.default_rng(0), []
    for _ in range(200):
        score = expit(rng.normal(-5, 1, 20_000))
        label = rng.random(len(score)) < score
        kept = label | (rng.random(len(score)) < 0.05)
        found = evaluate(label[kept], score[kept], weight=np.where(label, 1, 20)[kept]).metrics
        hits.append(
            (found["calibration"].low <= 1 <= found["calibration"].high, found["calibration_error"].low == 0)
        )
    ratio, error = np.mean(hits, axis=0)
    assert 0.91 <= ratio <= 0.99
    assert error >= 0.92


def test_holm():
    np.testing.assert_allclose(holm([0.01, 0.04, 0.03, 0.005, np.nan]), [0.04, 0.09, 0.09, 0.025, 1])
