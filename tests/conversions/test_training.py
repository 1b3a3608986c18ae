"""Training on times of conversions, through each interface, on synthetic logs with a known truth."""

import logging

import numpy as np
import pandas as pd
import pytest

import ctr
from ctr.errors import DataError, SettingError
from ctr.estimators import CTRClassifier
from ctr.evaluation.metrics import auc
from ctr.export import export
from ctr.training.folds import train_folds
from tests.conversions.logs import QUICK, TIMED, TRUTH, calibration, censored, clicks, labelled


@pytest.fixture(scope="module")
def final_calibration(later):
    """That of a model which has the final labels. The noise in those labels moves every model alike."""
    return calibration(ctr.train(labelled(clicks()), QUICK, label="sale"), later)


def test_the_model_aims_at_final_labels_where_a_naive_one_falls_short(
    conversion_model, later, final_calibration
):
    log = clicks()
    naive = ctr.train(labelled(censored(log)), QUICK | {"late_labels": False}, label="sale")
    assert calibration(naive, later) < 0.85
    assert calibration(conversion_model, later) == pytest.approx(final_calibration, abs=0.05)
    found = conversion_model.summary.conversions
    to_come = 1 - censored(log).converted_at.count() / log.converted_at.count()
    assert found.share_to_come == pytest.approx(to_come, abs=0.04)
    assert found.delay_columns == ("device",)


def test_each_member_is_calibrated_without_the_stacker(conversion_model, later):
    scores = np.concatenate([conversion_model.predict_members(rows) for rows in conversion_model.read(later)])
    assert scores.mean(axis=0) == pytest.approx(later[TRUTH].mean(), rel=0.1)


@pytest.mark.parametrize(
    "settings",
    [
        {"negative_rate": 0.5},
        {"features.activity": [["user_id"], ["site"]]},
        {"columns.group": "user_id"},
        {"bags": 2},
    ],
    ids=str,
)
def test_other_settings_keep_the_calibration(settings, later, final_calibration):
    model = ctr.train(censored(clicks()), TIMED | settings)
    assert calibration(model, later) == pytest.approx(final_calibration, abs=0.06)


def test_a_search_keeps_the_calibration(later):
    """It is held to the truth, since the model of final labels has had no search."""
    model = ctr.train(censored(clicks()), TIMED | {"search": True})
    assert calibration(model, later) == pytest.approx(1, abs=0.06)


def test_a_cluster_trains_such_a_model_too(cluster, later, tmp_path):
    from ctr.cluster import train

    censored(clicks()).to_csv(tmp_path / "log.csv", index=False)
    model = train(cluster, tmp_path / "log.csv", TIMED)
    assert calibration(model, later) == pytest.approx(1, abs=0.08)


def test_a_horizon_leaves_out_slower_conversions(later):
    model = ctr.train(censored(clicks()), TIMED | {"horizon": "6h"})
    in_time = later.converted_at - later.timestamp <= pd.Timedelta("6h")
    assert in_time.sum() < 0.6 * later.converted_at.count()
    # Three standard errors of the later rows' 450 conversions.
    assert model.predict(later).mean() == pytest.approx(in_time.mean(), rel=0.14)


def test_a_later_as_of_says_that_every_conversion_has_come(caplog):
    caplog.set_level(logging.INFO, "ctr")
    model = ctr.train(clicks(8000), TIMED | {"as_of": "2025-02-01"})
    assert model.summary.conversions.share_to_come == pytest.approx(0)
    assert "0.0% of the positives are yet to come" in caplog.text
    assert model.settings.as_of is None  # or its spec would refuse tomorrow's log


def test_a_label_column_and_other_spellings_change_nothing(conversion_model, later, tmp_path):
    log = censored(clicks())
    log = log.assign(sale=np.where(log.converted_at.notna(), "Yes", "no"))
    log["converted_at"] = (log.converted_at - pd.Timestamp(0, tz="UTC")).dt.total_seconds() * 1000
    log.rename(columns={"converted_at": "Converted_At"}).to_csv(tmp_path / "log.csv", sep=";", index=False)
    model = ctr.train(tmp_path / "log.csv", TIMED, label="sale", threads=2)
    features = later.drop(columns="converted_at")
    assert model.predict(features) == pytest.approx(conversion_model.predict(features), abs=1e-6)


def test_an_encoding_does_not_see_a_conversion_before_it_comes():
    """A user's rows share one label, but their conversions come only after the last of those rows."""
    random = np.random.default_rng(0)
    user = np.arange(12_000) // 8
    time = 1.7e9 + 60.0 * np.arange(len(user))
    converts = (random.random(len(user)) < 0.3)[user]
    log = pd.DataFrame(
        {"time": time, "user": [f"u{each}" for each in user], "noise": random.random(len(user))}
    )
    log["converted_at"] = np.where(converts, time + random.uniform(3600, 7200, len(user)), np.nan)
    settings = {"features.lag": 0, "columns.time": "time", "columns.group": ""}
    settings |= {"features.activity": [["user"]], "columns.categorical": ["user"]}
    timed = ctr.train(log, TIMED | settings)
    plain = ctr.train(labelled(log), QUICK | settings, label="sale")
    # To a model that has seen the labels early, a user's earlier rows give the label away.
    assert auc(converts, plain.predict(log)) > 0.9
    assert timed.predict(log).std() < 0.2 * plain.predict(log).std()


def test_the_stacker_restores_rates_that_rough_weights_draw_together():
    """No linear model sees these rates. With its weights alone, they come out near 0.45 and 0.08."""
    random = np.random.default_rng(0)
    log = pd.DataFrame({"time": 1.7e9 + 30.0 * np.arange(30_000)})
    log[["a", "b"]] = random.choice(["x", "y"], (len(log), 2))
    rate = np.where(log.a == log.b, 0.6, 0.05)
    converted = (log.time + random.uniform(0, 6 * 86_400, len(log))).where(random.random(len(log)) < rate)
    seen = log.assign(converted_at=converted.where(converted <= log.time.max()))
    model = ctr.train(seen, TIMED | {"features.crosses": [["a", "b"]]})
    assert 0.49 < model.predict(log[log.a == log.b]).mean() < 0.63
    assert model.predict(log[log.a != log.b]).mean() == pytest.approx(0.05, abs=0.015)


def test_validation_rows_and_folds_allow_for_their_ages(later):
    log = censored(clicks())
    model = ctr.train(log[:15_000], TIMED, valid=log[15_000:])
    assert calibration(model, later) == pytest.approx(1, abs=0.1)
    result = train_folds(log, TIMED, folds=2)
    assert calibration(result.model, later) == pytest.approx(1, abs=0.08)
    assert result.model.summary.scores[-1].calibration == pytest.approx(1, abs=0.08)
    assert result.model.delay is not None


def test_learning_a_young_log_keeps_the_calibration(conversion_model, later):
    conversion_model.learn(censored(later))
    assert calibration(conversion_model, clicks(4000, 30_000, truth=True)) == pytest.approx(1, abs=0.15)


def test_the_classifier_gives_the_same_model(conversion_model, later):
    log = censored(clicks())
    y = log.converted_at.notna()
    classifier = CTRClassifier(QUICK, converted_at="converted_at").fit(log, y)
    assert classifier.predict_proba(later)[:, 1] == pytest.approx(conversion_model.predict(later), abs=1e-6)
    with pytest.raises(DataError, match="row 1: y must be positive just where 'converted_at' has a time"):
        classifier.fit(log, ~y)


def test_the_training_rows_can_be_exported(conversion_model, tmp_path):
    log = censored(clicks())
    with open(tmp_path / "log.svm", "wb") as file:
        export(conversion_model, log, file, format="libsvm")
    labels = [line[0] == "1" for line in (tmp_path / "log.svm").read_text().splitlines()]
    assert labels == log.converted_at.notna().tolist()


def with_conversion(log, time):
    return log.assign(converted_at=log.converted_at.mask(log.index == 7, pd.Timestamp(time, tz="UTC")))


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda log: with_conversion(log, "2025-01-01"), {}, "row 8.*before the row's own 'timestamp'"),
        (lambda log: with_conversion(log, "2200-12-31"), {}, "the times jump from 2025-01-06 .* to 2200"),
        (
            lambda log: log.assign(converted_at=log.converted_at.astype(object).fillna("-").map(str)),
            {},
            "leave it empty",
        ),
        (lambda log: log, {"as_of": "2025-01-06T03:00"}, "is after `as_of`"),
        (lambda log: log, {"as_of": "soon"}, "`as_of` must be a time"),
        (lambda log: log, {"horizon": "30d"}, "`horizon` is 30 days, but the oldest row is only"),
        (lambda log: log.drop(columns="timestamp"), {}, "needs the time of each row"),
        (lambda log: log.assign(sale=log.index % 2), {"columns.label": "sale"}, "the label is"),
        (lambda log: [log.assign(sale=labelled(log).sale), labelled(log)], {"columns.label": "sale"}, "lack"),
    ],
)
def test_bad_input_is_refused_with_its_cause(change, settings, message):
    with pytest.raises((DataError, SettingError), match=message):
        ctr.train(change(censored(clicks(2000))), TIMED | settings)


def test_a_log_too_short_for_half_of_its_rows_to_convert_says_so():
    log = clicks(12_000)
    slow = log.assign(converted_at=log.converted_at.where(log.device == "phone"))
    with pytest.raises(DataError, match="convert too slowly for this log to show, add older rows"):
        ctr.train(censored(slow), TIMED)


def test_the_leak_check_offers_the_option():
    log = clicks(4000)
    with pytest.raises(DataError, match=r"give `columns.converted_at='converted_at'`"):
        ctr.train(log.assign(sale=labelled(log).sale), QUICK, label="sale")
    with pytest.raises(SettingError, match="`horizon` needs the times of the conversions"):
        ctr.train(labelled(log), QUICK | {"horizon": "1d"}, label="sale")
