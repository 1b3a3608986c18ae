"""K-fold training and tuning."""

import numpy as np
import pytest

import ctr
from ctr.errors import DataError, SettingError
from ctr.evaluation.metrics import auc, log_loss
from ctr.model.spec import Spec
from ctr.simulate import Simulation, frame
from ctr.training.tune import tune

LINEAR = {"members": ["ftrl"], "search": False, "columns.label": "click", "ftrl.alpha": 0.2}
TUNED = {"members": ["ftrl", "fm"], "columns.label": "click", "fm.factors": 4}


def test_stratified_folds_average_their_models(ads, tmp_path):
    log, test = ads
    result = ctr.train_folds(log, LINEAR, folds=3, threads=2)
    assert np.ptp(np.bincount(result.fold, log.click)) <= 1
    assert result.model.summary.scores[-1].log_loss == pytest.approx(log_loss(log.click, result.probability))
    ctr.save(result.model, tmp_path / "m")
    alone = [ctr.Model(result.model.schema, [each], result.model.summary) for each in result.model.ensembles]
    for fold, model in enumerate(alone):
        _, counts, rest = model.ensembles[0].encoder.blocks["columns"].vocabulary.slot_counts(3)
        assert counts.sum() + rest == (result.fold != fold).sum()
        assert np.array_equal(
            model.predict(log[result.fold == fold]), result.probability[result.fold == fold]
        )
    logits = np.mean([np.log(1 / model.predict(test) - 1) for model in alone], axis=0)
    np.testing.assert_allclose(ctr.load(tmp_path / "m").predict(test), 1 / (1 + np.exp(logits)))
    assert np.array_equal(ctr.train_folds(log, LINEAR, folds=3, threads=1).probability, result.probability)


def test_grouped_folds_do_not_reward_memorising_a_group(ads):
    shop = ads[0].id % 400
    liked = np.random.default_rng(0).random(400) < 0.5
    log = ads[0].assign(shop="s" + shop.astype(str), click=liked[shop] ^ (ads[0].id // 400 == 0))
    eager = LINEAR | {"ftrl.alpha": 0.5}
    mixed, grouped = (ctr.train_folds(log, eager, folds=3, by=by, threads=1) for by in ("label", "shop"))
    assert log.assign(fold=grouped.fold).groupby("shop").fold.nunique().max() == 1
    assert auc(log.click, grouped.probability) < 0.55 < 0.7 < auc(log.click, mixed.probability)


def test_time_folds_never_learn_from_the_future(ads):
    log = ads[0].sample(frac=1, random_state=0)
    result = ctr.train_folds(log, LINEAR, folds=3, by="time", threads=1)
    assert (np.diff(result.fold[np.argsort(log.timestamp.to_numpy())]) >= 0).all()
    assert np.array_equal(np.isnan(result.probability), result.fold == -1)
    changed = log.assign(click=np.where(result.fold == 2, 1 - log.click, log.click))
    again = ctr.train_folds(changed, LINEAR | {"columns.numeric": ["position", "age"]}, folds=3, by="time")
    same = ctr.train_folds(log, LINEAR | {"columns.numeric": ["position", "age"]}, folds=3, by="time")
    np.testing.assert_array_equal(again.probability, same.probability)
    assert result.model.summary.rows == len(log)


def test_impossible_folds(ads):
    with pytest.raises(DataError, match="too few values of 'device'"):
        ctr.train_folds(ads[0], LINEAR, folds=50, by="device")
    with pytest.raises(SettingError, match="time column"):
        ctr.train_folds(ads[0].drop(columns="timestamp"), LINEAR, by="time")


def test_tuning_resumes_and_its_spec_reproduces_its_loss(ads, tmp_path):
    log = ads[0][:1500]
    unbroken = tune(log, TUNED, trials=6, threads=1)
    assert tune(log, TUNED, trials=3, study=tmp_path / "my%20study?", threads=1).trials == 3
    resumed = tune(log, TUNED, trials=6, study=tmp_path / "my%20study?", threads=1)
    assert resumed == unbroken
    assert resumed.log_loss <= resumed.default_log_loss
    assert resumed.spec.fm.factors == 4
    (tmp_path / "best.toml").write_text(resumed.spec.to_toml(only_given=True))
    model = ctr.train(log, Spec.read(tmp_path / "best.toml"), threads=1)
    assert model.summary.scores[-1].log_loss == resumed.log_loss
    with pytest.raises(SettingError, match="other data"):
        tune(log[:1000], TUNED, trials=6, study=tmp_path / "my%20study?")


def test_a_spent_time_budget_leaves_the_defaults(ads):
    assert tune(ads[0][:500], TUNED, timeout=0).trials == 1


def test_tuning_leaves_open_what_training_will_race():
    """These 45,000 rows are more than 64MB holds, and sparse: the race chooses their epochs."""
    log, settings = frame(Simulation(rows=45_000)), {"members": ["ftrl"], "memory": "64MB"}
    spec = tune(log, settings, label="click", trials=1, threads=1).spec
    assert "ftrl.alpha" in spec.overrides
    assert "ftrl.epochs" not in spec.overrides
    model = ctr.train(log, spec, threads=1)
    assert (model.summary.plan.regime, model.spec.ftrl.alpha) == ("race", spec.ftrl.alpha)
