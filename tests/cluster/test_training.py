import logging
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

import ctr
from ctr import cluster as on
from ctr.cluster import loading
from ctr.cluster.backend import DaskBackend
from ctr.cluster.piles import load
from ctr.dataset.rows import Rows
from ctr.errors import DataError, SettingError
from ctr.simulate import Simulation, frame
from ctr.training.checks.leaks import LeakError
from ctr.training.data.loading import Log
from ctr.training.job import Job
from ctr.training.tune import tune
from tests.training.planned import train_under

STACK = {"members": ["gbdt", "ftrl", "ffm"], "search": False, "gbdt.trees": 30, "leaves.trees": 5}
LINEAR = {"members": ["ftrl"], "search": False}
FEW_ROUNDS = loading.RoundLimits(least_rounds=4, usual_rounds=4)


def train_in_few_rounds(cluster, data, settings, shards):
    return train_under(data, settings, DaskBackend(cluster, shards, FEW_ROUNDS))


@pytest.fixture(scope="module")
def unseen():
    return frame(Simulation(rows=10_000, seed=1))


def loss(model, rows):
    return log_loss(rows.click, model.predict(rows))


def dealt(cluster, data, settings, shards, limits=FEW_ROUNDS):
    """The rows of each shard of each round."""
    job = Job.of(settings, "click")
    rounds = loading.load(cluster, Log.open(data, job.settings), job, shards, limits).data.rounds
    return [[load(spill) for spill in own] for own in cluster.client.gather(rounds)]


def test_files_of_one_class_give_an_ordinary_model_as_good_as_one_machines(cluster, log, unseen, tmp_path):
    for label, rows in pd.read_csv(log).groupby("click"):
        rows.to_csv(tmp_path / f"{label}.csv", index=False)
    untimed = STACK | {"columns.label": "click", "columns.ignore": ["timestamp"]}
    ctr.save(train_in_few_rounds(cluster, tmp_path / "*.csv", untimed, 4), tmp_path / "model.ctr")
    model, alone = ctr.load(tmp_path / "model.ctr"), ctr.train(log, untimed, threads=1)
    assert loss(model, unseen) < 1.01 * loss(alone, unseen)
    assert (model.summary.rows, model.summary.positives) == (6000, alone.summary.positives)

    rows = Rows.concat(list(model.read(log)))
    for ours, theirs in zip(*(each.ensembles[0].encoder.id_blocks for each in (model, alone)), strict=True):
        np.testing.assert_array_equal(
            *(each.vocabulary.look_up(ours.ids(rows))[1] for each in (ours, theirs))
        )
    assert np.isfinite(model.learn(unseen.head(50))).all()


def test_more_rows_than_the_sample_with_weights_and_sampled_negatives(cluster, unseen):
    rows = frame(Simulation(rows=40_000)).assign(w=7.0)
    settings = STACK | {"memory": "64MB", "negative_rate": 0.5, "columns.weight": "w", "ftrl.epochs": 2}
    model = train_in_few_rounds(cluster, rows, settings, 2)
    alone = ctr.train(rows, settings, label="click", threads=1)
    assert loss(model, unseen) < 1.02 * loss(alone, unseen)
    assert model.predict(unseen).mean() == pytest.approx(alone.predict(unseen).mean(), rel=0.1)


def test_rounds_follow_time_whatever_the_order_of_the_rows(cluster, log):
    rounds = dealt(cluster, pd.read_csv(log).sample(frac=1, random_state=0), {"columns.time": "timestamp"}, 3)
    times = [Rows.concat(shards).time for shards in rounds]
    assert sum(map(len, times)) == 6000
    assert all(early.max() <= late.min() for early, late in pairwise(times))


def test_a_large_input_is_shuffled_in_waves_and_shards_stay_small(cluster, log, tmp_path):
    pd.read_csv(log).drop(columns="timestamp").to_csv(path := tmp_path / "untimed.csv", index=False)
    limits = replace(
        FEW_ROUNDS, range_bytes=path.stat().st_size // 6, ranges_per_wave=2, shard_share=40_000 / 2**31
    )
    rounds = dealt(cluster, path, {}, 2, limits)
    shards = [shard for own in rounds for shard in own]
    assert len(np.unique(Rows.concat(shards).ranks)) == 6000
    assert Rows.concat(shards).ranks.max() > 3
    assert len(rounds) > 4
    assert max(shard.nbytes for shard in shards) < 50_000


def test_the_saved_spec_counts_the_trees_of_one_bag(cluster):
    settings = {"members": ["gbdt"], "bags": 3, "gbdt.trees": 10, "memory": "64MB"}
    model = train_in_few_rounds(cluster, frame(Simulation(rows=30_000)), settings, 2)
    assert (model.spec.bags, model.spec.gbdt.trees, len(model.ensembles[0].members["gbdt"].forest)) == (
        3,
        10,
        30,
    )


@pytest.mark.parametrize("size", [2, 12])
def test_fewer_rows_than_shards(cluster, size):
    rows = [{"site": f"s{n % 3}", "click": n % 2} for n in range(size)]
    model = on.train(cluster, rows, {"members": ["gbdt", "ftrl"], "ftrl.epochs": 1}, label="click", shards=8)
    assert model.summary.rows == size
    assert np.abs(model.predict(rows) - 0.5).max() < 0.4


def test_a_bad_row_is_named_or_counted(cluster, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("ctr.readers.inference.sampler._MOST_PASSED_ROWS", 10)
    monkeypatch.setattr(logging.getLogger("ctr"), "propagate", True)
    lines = ["site,click", *(f"s{n % 7},{n % 2}" for n in range(400))]
    (tmp_path / "a.csv").write_text("\n".join(lines))
    (tmp_path / "b.csv").write_text("\n".join([*lines[:350], "s1,maybe", *lines[350:]]))
    with pytest.raises(DataError, match=r"b\.csv, line 351.*maybe"):
        on.train(cluster, tmp_path, LINEAR, label="click", shards=4)
    model = on.train(cluster, tmp_path, LINEAR | {"reading.skip_bad_rows": True}, label="click", shards=4)
    assert model.summary.rows == 800
    said = [message for message in caplog.messages if message.startswith("Skip")]
    assert len(said) == 2
    assert "line 351" in said[0]
    assert said[1] == "Skipped 1 bad row."


def test_what_one_machine_refuses_is_refused(cluster, log):
    rows = pd.read_csv(log, nrows=500)
    with pytest.raises(DataError, match="one class"):
        on.train(cluster, rows.assign(click=1), LINEAR, label="click", shards=2)
    with pytest.raises(LeakError, match="paid"):
        on.train(cluster, rows.assign(paid=rows.click * 0.5), LINEAR, label="click", shards=2)
    with pytest.raises(SettingError, match="lock_free"):
        on.train(cluster, rows, LINEAR | {"lock_free": True}, label="click")


def test_data_that_changes_between_readings_is_refused(log):
    job = Job.of(LINEAR, "click")
    stretch = loading._InputRange(Log.open(log, job.settings), job, 0, 1)
    with pytest.raises(DataError, match="changed during training"):
        list(stretch.read_again((5999, stretch.survey().statistics.positives), 1.0))


def test_folds_match_one_machine(cluster, log):
    here, there = (ctr.train_folds(log, LINEAR, label="click", folds=3, cluster=c) for c in (None, cluster))
    np.testing.assert_array_equal(here.probability, there.probability)


def test_trials_match_one_machine(cluster, log):
    rows, settings = pd.read_csv(log, nrows=1000), {"members": ["fm"], "columns.label": "click"}
    here, there = (tune(rows, settings, trials=3, jobs=2, threads=1, cluster=c) for c in (None, cluster))
    assert here == there


def test_few_rows_are_trained_as_on_one_machine(cluster, log, unseen):
    there, here = on.train(cluster, log, LINEAR, label="click"), ctr.train(log, LINEAR, label="click")
    assert there.summary.held_out_rows == here.summary.held_out_rows
    assert there.summary.validation == here.summary.validation
    assert loss(there, unseen) == pytest.approx(loss(here, unseen), rel=0.003)  # rows draw other lags
