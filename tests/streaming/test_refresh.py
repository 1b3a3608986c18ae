from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

import ctr
from ctr.errors import CTRError
from ctr.simulate import Simulation, frame, write
from tests.streaming.running import SMALL, assert_same, taught


def world(rows, signal, seed):
    """Clicks that depend on two numbers together, beside ids that come twice and say nothing."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.random((rows, 4)).round(3), columns=list("abcd"))
    table["user"] = [f"u{seed}-{at}" for at in random.integers(0, rows // 2, rows)]
    hot = (table[signal[0]] > 0.3) ^ (table[signal[1]] > 0.6)
    return table.assign(click=(random.random(rows) < np.where(hot, 0.55, 0.1)).astype(int))


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    path = tmp_path_factory.mktemp("refresh") / "first.ctr"
    spec = SMALL | {"gbdt.trees": 60, "gbdt.column_sample": 1, "leaves.column_sample": 1, "leaves.leaves": 6}
    ctr.save(ctr.train(world(12_000, "ab", 0), spec, label="click", threads=1), path)
    return path


def test_better_trees_are_swapped_in_and_no_row_is_learned_twice(stream, first, tmp_path):
    world(5000, "cd", 1).to_csv(tmp_path / "log.csv", index=False)
    run, plain = (
        stream(tmp_path / "log.csv", model=first, refresh_rows=5000),
        taught(first, tmp_path / "log.csv"),
    )
    (report,) = run.reports("refresh")
    assert (report["swapped"], report["rows"]) == (True, 1000)
    later = world(4000, "cd", 2)
    rows = next(plain.read(later))
    new, old = (
        [log_loss(later.click, member) for member in model.predict_members(rows)[:, :-1].T]
        for model in (run.model, plain)
    )
    # The truth scores 0.52. Trees that had read labels from the users' history would be far from it.
    assert new[0] < 0.55 < 0.6 < old[0]
    assert new[1] < 0.95 * old[1], "FTRL has not learned the new leaves"
    mine, theirs = run.model.ensembles[0].state(), plain.ensembles[0].state()
    assert all(
        np.array_equal(mine[name], theirs[name]) for name in mine if name.startswith(("encoder", "ffm"))
    )


def test_worse_trees_leave_no_trace(stream, first, tmp_path):
    # The trees are regrown on a passing fashion, and tried when it is over.
    pd.concat([world(1600, "cd", 1), world(400, "ab", 2)]).to_csv(tmp_path / "log.csv", index=False)
    run = stream(tmp_path / "log.csv", model=first, refresh_rows=2000)
    assert [report["swapped"] for report in run.reports("refresh")] == [False]
    assert_same(run.model, taught(first, tmp_path / "log.csv"))


def test_each_fold_gets_new_trees_across_a_restart(stream, tmp_path):
    folds = ctr.train_folds(world(1500, "ab", 0), SMALL | {"columns.label": "click"}, folds=2, threads=1)
    ctr.save(folds.model, model := tmp_path / "folds.ctr")
    for rows in (2700, 3000):
        world(3000, "cd", 1)[:rows].to_csv(tmp_path / "log.csv", index=False)
        run = stream(tmp_path / "log.csv", model=model, refresh_rows=3000)
    assert_same(run.model, stream(tmp_path / "log.csv", "whole", model=model, refresh_rows=3000).model)
    for new, old in zip(run.model.ensembles, folds.model.ensembles, strict=True):
        assert not np.array_equal(new.members["gbdt"].forest.values, old.members["gbdt"].forest.values)


def test_rows_of_one_class_grow_no_trees(stream, first, tmp_path):
    world(1000, "ab", 1).assign(click=0).to_csv(tmp_path / "log.csv", index=False)
    run = stream(tmp_path / "log.csv", model=first, refresh_rows=1000, guard=False)
    assert "lack a class" in run.reports("refresh")[0]["message"]


def test_a_model_without_trees_has_none_to_refresh(stream, tmp_path):
    world(500, "ab", 0).to_csv(path := tmp_path / "log.csv", index=False)
    ctr.save(ctr.train(path, {"search": False, "members": ["ftrl"]}, label="click"), tmp_path / "m.ctr")
    with pytest.raises(CTRError, match="has none"):
        stream(path, model=tmp_path / "m.ctr", refresh_rows=1000)


@pytest.mark.parametrize(("drift", "least_gain"), [(1.0, 0.002), (0.0, 0.0)])
def test_the_half_life_follows_the_drift(drift, least_gain, stream, tmp_path):
    past, spec = Simulation(rows=20_000, drift=drift), {"members": ["ftrl", "fm"], "memory": "64MB"}
    ctr.save(ctr.train(frame(past), spec, label="click", threads=1), model := tmp_path / "m.ctr")
    write(replace(past, rows=170_000, start=20_000), tmp_path / "log.csv")
    free, fixed = (stream(tmp_path / "log.csv", str(n), model=model, refresh_rows=n) for n in (None, 0))
    assert fixed.summary["log_loss"] - free.summary["log_loss"] >= least_gain
    assert fixed.model.spec.half_life == 1_000_000
