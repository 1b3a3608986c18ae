import math
import subprocess
import sys

import numpy as np
import pytest
from sklearn import metrics as peer

from ctr.evaluation.metrics import auc, calibration, log_loss


@pytest.mark.parametrize("weighted", [False, True])
def test_point_metrics_match_scikit_learn(weighted):
    rng = np.random.default_rng(0)
    score = rng.random(500).round(1)  # ties, and exact zeros and ones
    label = (rng.random(500) < 0.1 + 0.6 * score).astype(np.uint8)
    weight = rng.random(500) if weighted else None
    rate = np.average(label, weights=weight)
    loss = peer.log_loss(label, score, sample_weight=weight)
    assert log_loss(label, score, weight) == pytest.approx(loss)
    assert auc(label, score, weight) == pytest.approx(peer.roc_auc_score(label, score, sample_weight=weight))
    assert calibration(label, score, weight) == pytest.approx(np.average(score, weights=weight) / rate)


def test_undefined_metrics_are_nan():
    for metric in (log_loss, auc, calibration):
        assert math.isnan(metric([], []))
    for metric in (auc, calibration):
        assert math.isnan(metric([0, 0], [0.1, 0.2]))
    assert math.isnan(auc([1, 1, 1], [0.1, 0.2, 0.3], [0.1, 0.2, 0.7]))


def test_importing_the_metrics_is_light():
    heavy = "{'pandas', 'scipy', 'sklearn', 'matplotlib', 'numba'}"
    code = f"import sys, ctr.evaluation.metrics; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
