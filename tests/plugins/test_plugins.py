"""A member and a feature block from outside the package, through every front end."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ctr
from ctr import cluster as on
from ctr.evaluation.metrics import auc
from ctr.members import MEMBERS, Dimension, register_member
from ctr.members.ftrl import FTRL
from ctr.serving.calls import Call
from ctr.serving.published import MappedModel
from ctr.streaming import StreamSettings, stream
from tests.plugins import toy_plugin  # noqa: F401  # registers both

SPEC = {
    "members": ["dense", "ftrl"],
    "features.blocks": ["distance"],
    "ftrl.inputs": "raw",
    "features.auto_crosses": 0,
}


def log(size, seed):
    """Clicks lie near a point, which no linear model of the two numbers can find."""
    random = np.random.default_rng(seed)
    rows = pd.DataFrame(random.normal(size=(size, 2)).round(3), columns=["x", "y"])
    return rows.assign(click=(random.logistic(size=size) < 2 - 3 * np.hypot(rows.x, rows.y)).astype(int))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("plugins") / "model.ctr"
    ctr.save(ctr.train(log(1500, 0), SPEC, label="click", threads=1), path)
    return path


def dense_auc(model):
    rows = log(2000, 1)
    return auc(rows.click, model.predict_members(next(model.read(rows)))[:, 0])


def test_the_member_learns_from_the_block_and_both_are_saved(path):
    without = ctr.train(log(1500, 0), SPEC | {"features.blocks": []}, label="click", threads=1)
    assert dense_auc(without) < 0.6 < 0.8 < dense_auc(ctr.load(path))


def test_they_train_on_a_cluster(cluster):
    model = on.train(cluster, log(3000, 0), SPEC | {"search": False}, label="click", shards=2)
    assert dense_auc(model) > 0.8
    assert model.ensembles[0].encoder.blocks["distance"].sums[0] == model.summary.positives


def test_they_stream_across_a_restart(path, tmp_path):
    rows, expected = log(900, 2), ctr.load(path)
    for size in (400, 900):
        rows[:size].to_csv(tmp_path / "log.csv", index=False)
        stream(path, tmp_path / "log.csv", tmp_path / "state", StreamSettings(), threads=1)
    expected.learn(rows)
    np.testing.assert_array_equal(
        ctr.load(tmp_path / "state/model.ctr").predict(rows), expected.predict(rows)
    )
    assert not np.array_equal(expected.predict(rows), ctr.load(path).predict(rows))


def test_they_are_served(path):
    row = {"x": 0.1, "y": -0.2}
    with open(path, "rb") as file:
        served = MappedModel.of(file, 1, 0, is_verified=False).model
    expected = pytest.approx([ctr.load(path).predict_one(row)])
    for model in (served, ctr.compact(served)):
        assert Call([row]).score(model).probabilities == expected
        assert Call([{"y": -0.2}], {"x": 0.1}).score(model).probabilities == expected


def test_the_command_line_finds_an_installed_plugin_and_names_an_absent_one(path, tmp_path):
    log(5, 3).to_csv(tmp_path / "rows.csv", index=False)
    folders = [tmp_path, Path(__file__).parent, Path(ctr.__file__).parents[1]]

    def predict():
        command = [sys.executable, "-m", "ctr", "predict", path, tmp_path / "rows.csv"]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
        return subprocess.run(command, capture_output=True, text=True, env=env)

    absent = predict()
    assert absent.returncode == 2
    assert "no kind of member named 'dense'" in absent.stderr
    (installed := tmp_path / "toy-1.0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: toy\nVersion: 1.0\n")
    (installed / "entry_points.txt").write_text("[ctr.plugins]\ntoy = toy_plugin\n")
    assert list(map(float, predict().stdout.split()[1:])) == ctr.load(path).predict(log(5, 3)).tolist()


def test_two_members_of_one_kind_stack_under_their_own_names(ads, tmp_path):
    spec = {"members": ["ffm", "wide"], "wide": {"kind": "ffm", "factors": 12}, "search": False}
    ctr.save(ctr.train(ads[0], spec, label="click", threads=1), tmp_path / "model.ctr")
    model = ctr.load(tmp_path / "model.ctr")
    assert [score.name for score in model.summary.scores] == ["ffm", "wide", "stack"]
    assert [member.embeddings().shape[2] for member in model.ensembles[0].members.values()] == [4, 12]


def test_a_subclass_has_its_own_search_space_and_leaves_that_of_its_base_alone(monkeypatch):
    monkeypatch.setattr(MEMBERS, "add", lambda name, kind: None)
    usual = FTRL.tuning.search_space

    @register_member
    class Narrow(FTRL):
        search_space = (Dimension("l1", 0.1, 10.0, factor=2),)

    assert Narrow.tuning.search_space == Narrow.search_space
    assert Narrow.tuning.suits_one_pass
    assert FTRL.tuning.search_space == usual
