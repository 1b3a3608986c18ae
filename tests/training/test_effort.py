"""The levels of effort, and what they add. The logs are synthetic."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit

import ctr
from ctr.errors import SettingError
from ctr.evaluation.metrics import log_loss
from ctr.simulate import Simulation, frame
from ctr.training.backend import LocalBackend
from ctr.training.data.loading import Log, load
from ctr.training.job import Job
from ctr.training.plan import LogFacts, make_plan
from ctr.training.train import train_log
from ctr.training.tune import tune
from tests.training.planned import job_of, train_under

ROWS = frame(Simulation(rows=5000)).drop(columns="timestamp")
LATER = frame(Simulation(rows=20_000, start=5000))


def loss(model):
    return log_loss(LATER.click, model.predict(LATER))


@pytest.fixture(scope="module")
def high():
    return ctr.train(ROWS, {"effort": "high"}, label="click", threads=2)


@pytest.fixture(scope="module")
def usual_loss():
    return loss(ctr.train(ROWS, label="click"))


def test_high_effort_scores_every_row_out_of_fold_and_selects_among_more_members(high, usual_loss):
    assert high.summary.held_out_rows == len(ROWS)
    assert set(high.stack_weights) & set(high.summary.plan.added_members)
    assert loss(high) < 1.003 * usual_loss


def test_a_model_of_high_effort_is_an_ordinary_model(high, tmp_path):
    ctr.save(high, tmp_path / "model.ctr")
    model, rows = ctr.load(tmp_path / "model.ctr"), LATER[:200]
    scores = model.predict(rows)
    np.testing.assert_array_equal(scores, high.predict(rows))
    records = rows.to_dict("records")
    assert model.predict_one(records[0]) == pytest.approx(scores[0], rel=1e-6)
    np.testing.assert_allclose(model.rank({}, records), scores, rtol=1e-4)
    assert loss(ctr.compact(model)) == pytest.approx(loss(model), rel=0.003)
    parts = model.explain(rows).drop(columns="probability")
    np.testing.assert_allclose(parts.sum(axis=1), logit(scores), atol=1e-4)
    assert log_loss(LATER.click, model.learn(LATER)) < loss(high)


def test_the_spec_of_a_model_of_high_effort_trains_its_members_again(high):
    again = ctr.train(ROWS, high.spec, threads=1)
    assert again.settings.members == high.settings.members
    # The stack's weights may differ, since the folds now take the spec's crosses and do not choose their own.
    rows = next(high.read(LATER))
    np.testing.assert_array_equal(again.predict_members(rows)[:, :-1], high.predict_members(rows)[:, :-1])


@pytest.mark.parametrize("cells_to_hold_out", [1, 10**9])
def test_quick_effort_loses_little_and_repeats(usual_loss, cells_to_hold_out):
    job = job_of({"effort": "quick"}, least_cells_to_hold_out=cells_to_hold_out)
    one, two = (train_log(Log.open(ROWS, job.settings), job, LocalBackend(threads)) for threads in (1, 2))
    assert one.summary.plan.regime == ("hold-out" if cells_to_hold_out == 1 else "in memory")
    assert one.summary.plan.search_tokens == 0
    assert loss(one) == loss(two) < 1.015 * usual_loss


def test_effort_keeps_what_the_user_gave():
    given = {"members": ["gbdt", "ftrl"], "gbdt.learning_rate": 0.05, "ftrl.epochs": 7}
    settings = train_under(ROWS, given | {"effort": "quick"}, least_cells_to_hold_out=1).settings
    assert (settings.value("gbdt.learning_rate"), settings.value("ftrl.epochs")) == (0.05, 7)
    assert not make_plan(LogFacts(5000, 5000, 50_000), Job.of(given | {"effort": "high"})).added_members


def test_an_effort_that_cannot_apply_is_refused():
    with pytest.raises(SettingError, match="effort"):
        ctr.Spec(effort="huge")
    with pytest.raises(SettingError, match="effort is set, but"):
        ctr.CTRClassifier(effort="high", epochs=1).fit(ROWS.drop(columns="click"), ROWS.click)
    with pytest.raises(SettingError, match="tuning is a search"):
        tune(ROWS, {"effort": "quick"}, label="click", trials=1)


def test_a_table_that_just_counts_as_large_is_validated_on_as_many_rows_as_a_fold():
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(58_000, 29))).add_prefix("price")
    words = random.integers(2000, size=(len(table), 3))
    table["model"] = [f"w{first} w{second} w{third}" for first, second, third in words]
    table["click"] = random.integers(2, size=len(table))
    job = Job.of({"columns.text": ["model"]}, "click")
    plan = make_plan(load(Log.open(table, job.settings), job, 1).facts(job), job)
    assert (plan.regime, plan.held_out_share, plan.refits) == ("race", 0.2, True)


def test_after_a_race_the_trees_learn_the_held_out_rows_too():
    random = np.random.default_rng(0)
    log = pd.DataFrame({"price": random.random(8000), "time": 1_700_000_000 + 60 * np.arange(8000)})
    log.loc[7200:, "price"] += 1  # prices that only the latest rows have, of which the middle ones sell
    log["click"] = random.random(8000) < np.where(log.price.between(1.3, 1.7), 0.9, 0.3 * (log.price % 1))
    settings = {"members": ["gbdt", "ftrl"], "columns.time": "time", "trend": False}
    model = train_under(log, settings, most_rows_in_memory=4000)
    assert model.summary.plan.regime == "race"
    (ensemble,) = model.ensembles
    price = ensemble.encoder.features.index(("price", "value"))
    forest = ensemble.members["gbdt"].forest
    assert (forest.threshold[forest.feature == price] > 1.2).any()


def test_a_quick_run_does_without_leaves_and_fm_unless_they_are_given_settings():
    lean = ctr.train(ROWS, {"effort": "quick"}, label="click").settings
    assert not lean.uses_leaves
    assert "fm" not in lean.members
    assert ctr.train(ROWS, {"effort": "quick", "leaves.trees": 5}, label="click").settings.uses_leaves
    assert "fm" in ctr.train(ROWS, {"effort": "quick", "fm.factors": 4}, label="click").settings.members


def test_only_a_dense_log_without_further_members_gets_the_longer_search():
    def plan(rows):
        return make_plan(LogFacts(rows, rows, 8 * rows, dense_ids=("user", "film")), Job.of({}, "click"))

    small, large = plan(30_000), plan(60_000)
    assert (small.added_members, large.added_members) == ((), ("fm_ids", "net"))
    assert small.search_tokens > large.search_tokens > 0
