"""Dense logs, the choice of members, and the metric. The logs are synthetic, with known effects."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import ctr
from ctr.cluster.backend import DaskBackend
from ctr.errors import SettingError
from ctr.evaluation.metrics import log_loss
from ctr.features.dependence import determined
from ctr.model.stacker import Stacker
from ctr.training.backend import LocalBackend
from ctr.training.data.loading import Log, load
from ctr.training.job import Job
from ctr.training.tuning.member_selection import without_member
from ctr.training.tuning.trials import Scorer
from tests.training.planned import job_of, train_under, train_with_plan


def ratings(size, seed=1):
    """Tastes of 300 users for 200 films. A user's id determines their age."""
    world, random = np.random.default_rng(0), np.random.default_rng(seed)
    users, films = world.normal(size=(300, 4)), world.normal(size=(200, 4))
    user, film = random.integers(300, size=size), random.integers(200, size=size)
    truth = expit((users[user] * films[film]).sum(axis=1))
    rows = pd.DataFrame({"user_id": user, "age": [f"a{n % 5}" for n in user], "film_id": film})
    return rows.assign(click=(random.random(size) < truth).astype(int)), truth


def dense_ids(rows):
    job = job_of({})
    return load(Log.open(rows, job.settings), job, 1).facts(job).dense_ids


@pytest.mark.parametrize("way", ["in memory", "out of core", "on a cluster"])
def test_defaults_find_tastes_that_a_sample_cannot_show(way, request, tmp_path):
    (rows, _), (later, truth) = ratings(30_000), ratings(10_000, 2)
    limits = {"least_rows_for_dense_members": 10_000} | (
        {} if way == "in memory" else {"most_rows_in_memory": 2500}
    )
    if way == "on a cluster":
        job = job_of({"members": ["fm", "net"], "net.epochs": 2, "fm.epochs": 6}, **limits)
        model = train_with_plan(
            rows, job, DaskBackend(request.getfixturevalue("cluster"), 2), folds=1, race_heats=1
        )
    else:
        model = train_with_plan(rows, job_of({}, **limits), LocalBackend(1), folds=1)
        assert not {"gbdt", "ftrl"} <= model.stack_weights.keys()
        assert min(model.stack_weights.values()) > 0
    assert log_loss(later.click, model.predict(later)) < 1.2 * log_loss(later.click, truth) < 0.62
    assert {"user_id", "age"} not in map(set, model.spec.features.crosses)

    ctr.save(model, tmp_path / "model.ctr")
    np.testing.assert_array_equal(ctr.load(tmp_path / "model.ctr").learn(later), model.learn(later))
    (tmp_path / "spec.toml").write_text(model.spec.to_toml())
    assert Job.of(ctr.Spec.read(tmp_path / "spec.toml")).settings.members == model.spec.members


def test_a_race_keeps_given_settings_and_members_on_any_threads():
    (rows, _), spec = ratings(20_000), {"members": ["ftrl", "fm"], "fm.factors": 8}
    one, two = (
        train_under(rows, spec, LocalBackend(threads), most_rows_in_memory=2500) for threads in (1, 2)
    )
    assert (one.spec.members, one.spec.fm.factors) == (("ftrl", "fm"), 8)
    assert one.spec.fm.epochs > 3
    np.testing.assert_array_equal(one.predict(rows), two.predict(rows))


def test_a_member_that_is_needed_cannot_be_left_out():
    raw = {"ftrl.inputs": "raw", "fm.inputs": "raw"}
    job = Job.of({})
    assert without_member("gbdt", job.settings.changed(raw | {"bags": 3}), job.overrides).bags == 1
    for job in map(Job.of, ({}, raw | {"gbdt.leaves": 4}, raw | {"bags": 3})):
        assert without_member("gbdt", job.settings, job.overrides) is None


def test_folds_may_differ_in_their_members(ads, tmp_path):
    one, other = (
        ctr.train(ads[0], {"members": m, "search": False}, label="click") for m in (["fm"], ["ftrl"])
    )
    ctr.save(ctr.Model(one.schema, one.ensembles + other.ensembles, one.summary), tmp_path / "model.ctr")
    both, (rows,) = ctr.load(tmp_path / "model.ctr"), one.read(ads[1])
    assert both.stack_weights == {"fm": one.stack_weights["fm"] / 2, "ftrl": other.stack_weights["ftrl"] / 2}
    np.testing.assert_array_equal(both.predict_members(rows)[:, 1], other.predict_members(rows)[:, 0])


def test_dense_ids_recur_last_and_follow_from_no_others():
    rows, place = ratings(20_000)[0], np.arange(20_000)
    assert dense_ids(rows.assign(zip_id=rows.user_id // 2)) == ("user_id", "film_id")
    assert not dense_ids(rows.assign(film_id=place % 9000))
    assert not dense_ids(rows.assign(film_id=place // 100, ts=1_700_000_000 + 60 * place))


def test_a_user_with_as_many_sampled_negatives_as_clicks_is_no_request():
    rows = ratings(12_000)[0]
    rows["click"] = rows.groupby("user_id").cumcount() % 2
    assert dense_ids(rows) == ("user_id", "film_id")


def test_a_nearly_constant_column_is_not_taken_to_be_determined():
    random = np.random.default_rng(0)
    user = random.integers(100, size=5000)
    columns = np.array([user % 7, random.random(5000) < 0.003, random.integers(7, size=5000)])
    assert determined(user[None], columns).tolist() == [True, False, False]


def test_an_unknown_column_cannot_interact():
    with pytest.raises(SettingError, match=r"'film' .* 'film_id'"):
        ctr.train(ratings(500)[0], {"members": ["fm"], "fm.columns": ["user_id", "film"]}, label="click")


def test_auc_scorer_agrees_with_scikit_learn():
    random = np.random.default_rng(0)
    label, weight = random.integers(2, size=500), random.random(500)
    logits = (label + random.normal(size=500)).round(1)
    trial = Scorer(label, weight, "auc").trial(None, logits)
    assert trial.loss == pytest.approx(1 - roc_auc_score(label, logits, sample_weight=weight), abs=1e-6)
    assert not Scorer(label, weight, "auc").trial(None, logits / 3).beats(trial, errors=0)


def test_a_stacker_for_auc_trusts_a_good_ranker_with_wild_logits():
    random = np.random.default_rng(0)
    truth = random.normal(size=40_000)
    label, weight = (random.logistic(size=len(truth)) < 2 * truth).astype(float), np.ones(len(truth))
    logits = np.column_stack(
        (2 * truth + 25 * (random.random(len(truth)) < 0.02), truth + random.normal(size=len(truth)))
    )
    likely, ranking = (
        fit(logits, label, weight, 0.0).predict(logits) for fit in (Stacker.fit, Stacker.fit_for_auc)
    )
    assert roc_auc_score(label, ranking) > roc_auc_score(label, likely) + 0.01
    assert expit(ranking).mean() == pytest.approx(label.mean(), rel=0.05)


def test_the_metric_steers_training(ads):
    settings = {"members": ["gbdt", "ftrl"], "features.auto_crosses": 0, "bags": 1}
    likely, ranking = (
        ctr.train(ads[0], settings | {"metric": m}, label="click") for m in ("log_loss", "auc")
    )
    assert ranking.spec.metric == "auc"
    assert ranking.stack_weights != likely.stack_weights
    aucs = [roc_auc_score(ads[1].click, model.predict(ads[1])) for model in (likely, ranking)]
    assert aucs[1] > aucs[0] - 0.01
    with pytest.raises(SettingError, match="metric"):
        ctr.train(ads[0], {"metric": "f1"}, label="click")
