import logging
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

import ctr
from ctr import cluster as on
from ctr.cluster import forests, shuffle
from ctr.cluster.spool import load
from ctr.cluster.training import _fit_encoder
from ctr.dataset.rows import Rows
from ctr.errors import DataError, SettingError
from ctr.features import Mode
from ctr.readers import open_source
from ctr.simulate import Simulation, frame
from ctr.training.leaks import LeakError
from ctr.training.schedule import as_spec
from ctr.training.tune import tune

STACK = {"members": ["gbdt", "ftrl", "ffm"], "search": False, "gbdt.trees": 30, "leaves.trees": 5}
LINEAR = {"members": ["ftrl"], "search": False}


@pytest.fixture(autouse=True)
def _few_rounds(monkeypatch):
    monkeypatch.setattr(shuffle, "_LEAST_ROUNDS", 4)
    monkeypatch.setattr(shuffle, "_USUAL_ROUNDS", 4)


@pytest.fixture(scope="module")
def unseen():
    return frame(Simulation(rows=10_000, seed=1))


def loss(model, rows):
    return log_loss(rows.click, model.predict(rows))


def dealt(cluster, data, settings, shards):
    spec, source = as_spec(settings, "click"), open_source(data)
    schema = source.infer(spec.columns)
    return schema, spec, shuffle.shuffle(cluster, source, schema, spec, shards)


def lessons_of(cluster, rows):
    return [[load(spool) for spool in lessons] for lessons in cluster.client.gather(rows.rounds)]


def test_files_of_one_class_give_an_ordinary_model_as_good_as_one_machines(cluster, log, unseen, tmp_path):
    for label, rows in pd.read_csv(log).groupby("click"):
        rows.to_csv(tmp_path / f"{label}.csv", index=False)
    untimed = STACK | {"columns.label": "click", "columns.ignore": ["timestamp"]}
    ctr.save(on.train(cluster, tmp_path / "*.csv", untimed, shards=4), tmp_path / "model.ctr")
    model, alone = ctr.load(tmp_path / "model.ctr"), ctr.train(log, untimed, threads=1)
    assert loss(model, unseen) < 1.01 * loss(alone, unseen)
    assert (model.summary.rows, model.summary.positives) == (6000, alone.summary.positives)

    rows = Rows.concat(list(model.read(log)))
    ours, theirs = (each.ensembles[0].encoder for each in (model, alone))
    for group, ids in ours.ids(rows).items():
        found = [each.tables[group].look_up(ids, Mode.FROZEN, None, None, 2)[1] for each in (ours, theirs)]
        np.testing.assert_array_equal(*found)
    assert np.isfinite(model.learn(unseen.head(50))).all()


def test_more_rows_than_the_sample_with_weights_and_sampled_negatives(cluster, unseen):
    rows = frame(Simulation(rows=40_000)).assign(w=7.0)
    settings = STACK | {"memory": "64MB", "negative_rate": 0.5, "columns.weight": "w", "ftrl.epochs": 2}
    model = on.train(cluster, rows, settings, label="click", shards=2)
    alone = ctr.train(rows, settings, label="click", threads=1)
    assert loss(model, unseen) < 1.02 * loss(alone, unseen)
    assert model.predict(unseen).mean() == pytest.approx(alone.predict(unseen).mean(), rel=0.1)


def test_no_label_reaches_its_own_features(cluster):
    """Each id comes twice, half of them with opposite labels: a rate shows only the other row's, or none."""
    pairs = {"click": [0, 1, 1, 0, 0, 0, 1, 1] * 500, "agree": ([0.5] * 4 + [1.5] * 4) * 500}
    rows = pd.DataFrame({"user": [f"u{n // 2}" for n in range(4000)], **pairs})
    schema, spec, rows = dealt(cluster, rows, STACK, 3)
    spec, encoder = _fit_encoder(cluster, schema, spec, rows)
    examples, fitted = forests.draw_examples(cluster, spec, encoder, rows).result(), encoder.result()
    towards_own = (examples.matrix[:, fitted.features.index(("user", "rate"))] - 0.5) * (examples.label - 0.5)
    towards_own = towards_own[examples.matrix[:, fitted.features.index(("agree", "value"))] < 1]
    assert towards_own.max() == 0
    assert (towards_own < 0).mean() > 0.3


def test_rounds_follow_time_whatever_the_order_of_the_rows(cluster, log):
    _, _, rows = dealt(
        cluster, pd.read_csv(log).sample(frac=1, random_state=0), {"columns.time": "timestamp"}, 3
    )
    times = [Rows.concat(lessons).time for lessons in lessons_of(cluster, rows)] + [rows.tail.result().time]
    assert sum(map(len, times)) == 6000
    assert all(early.max() < late.min() for early, late in pairwise(times))


def test_many_shards_are_shuffled_in_waves_and_lessons_stay_small(cluster, log, monkeypatch):
    monkeypatch.setattr(shuffle, "_SHARD_BYTES", log.stat().st_size // 6)
    monkeypatch.setattr(shuffle, "_WAVE_SHARDS", 2)
    monkeypatch.setattr(shuffle, "_LESSON_SHARE", 40_000 / 2**31)
    _, _, rows = dealt(cluster, log, {}, 2)
    lessons = [lesson for lessons in lessons_of(cluster, rows) for lesson in lessons]
    assert len(np.unique(Rows.concat([*lessons, rows.tail.result()]).time)) == 6000
    assert len(rows.rounds) > 4
    assert max(lesson.nbytes for lesson in lessons) < 50_000


@pytest.mark.parametrize("size", [2, 12])
def test_fewer_rows_than_lessons(cluster, size):
    rows = [{"site": f"s{n % 3}", "click": n % 2} for n in range(size)]
    model = on.train(cluster, rows, {"members": ["gbdt", "ftrl"], "ftrl.epochs": 1}, label="click", shards=8)
    assert model.summary.rows == size
    assert np.abs(model.predict(rows) - 0.5).max() < 0.4


def test_a_bad_row_is_named_or_counted(cluster, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("ctr.readers.source._SAMPLE_ROWS", 10)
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
    spec, source = as_spec(LINEAR, "click"), open_source(log)
    shard = shuffle._Shard(source, source.infer(spec.columns), spec, 0, 1)
    with pytest.raises(DataError, match="changed during training"):
        shard.deal(replace(shard.survey().tally, rows=5999), np.array([0.5]), 1.0, 0.1)


def test_folds_match_one_machine(cluster, log):
    here, there = (ctr.train_folds(log, LINEAR, label="click", folds=3, cluster=c) for c in (None, cluster))
    np.testing.assert_array_equal(here.probability, there.probability)


def test_trials_match_one_machine(cluster, log):
    rows, settings = pd.read_csv(log, nrows=1000), {"members": ["fm"], "columns.label": "click"}
    here, there = (tune(rows, settings, trials=3, jobs=2, threads=1, cluster=c) for c in (None, cluster))
    assert here == there


def test_few_rows_are_trained_as_on_one_machine(cluster, log):
    there, here = on.train(cluster, log, LINEAR, label="click"), ctr.train(log, LINEAR, label="click")
    assert there.summary.held_out_rows == here.summary.held_out_rows
    # Rows of the same second come in another order.
    np.testing.assert_allclose(there.predict(log), here.predict(log), atol=1e-3)
