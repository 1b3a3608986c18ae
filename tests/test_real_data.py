"""Defaults on real logs, with nothing given but the label, against the peers' scores on the same files."""

import numpy as np
import pytest

import ctr
from benchmarks import sparse_accuracy
from ctr.evaluation.metrics import log_loss


def held_out_loss(model, path):
    label = np.concatenate([rows.label for rows in model.read(path, labelled=True)])
    return log_loss(label, model.predict(path))


@pytest.mark.parametrize(
    ("name", "label", "most"),
    [
        ("criteo", "click", 0.4641),
        ("avazu", "click", 0.4047),
        ("amazon", "ACTION", 0.1412),
        ("open-bandit", "click", 0.0331),
    ],
)
def test_defaults_meet_their_targets(datasets, tmp_path, name, label, most):
    ctr.save(ctr.train(datasets / name / "train.csv", label=label), tmp_path / "model.ctr")
    assert (tmp_path / "model.ctr").stat().st_size < 50e6
    assert held_out_loss(ctr.load(tmp_path / "model.ctr"), datasets / name / "test.csv") <= most


@pytest.mark.parametrize("name", sparse_accuracy.FILES)
def test_sparse_files_score_no_worse_than_with_vowpal_wabbit(datasets, name):
    pytest.importorskip("vowpalwabbit")
    ours, theirs = sparse_accuracy.losses(datasets, name)
    assert ours <= theirs
