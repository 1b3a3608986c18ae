"""Recent activity in training, in files and in further learning."""

import io
import logging
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

import ctr
from ctr.cluster.backend import DaskBackend
from ctr.dataset.rows import Rows
from ctr.errors import SettingError
from ctr.evaluation import evaluate_model, replay
from ctr.evaluation.report.wording import findings, headline
from ctr.export import export
from ctr.features.activity import shown_width
from ctr.simulate import Simulation, frame
from ctr.training import train_folds
from ctr.training.backend import LocalBackend
from ctr.training.context import with_context
from ctr.training.data.loading import Log
from ctr.training.train import load_checked
from tests.online.news import KEYS, SHOWN, SMALL, news
from tests.streaming.running import assert_same
from tests.training.planned import job_of

MEMBERS = {"members": ["gbdt", "ftrl"]}


def test_training_finds_the_keys_that_pay_whatever_their_names(past, caplog):
    caplog.set_level(logging.INFO, "ctr")
    names = {"request": "a", "user": "session", "article": "request"}
    model = ctr.train(past.rename(columns=names), MEMBERS, label="click")
    assert {frozenset(key) for key in model.settings.features.activity} == {
        frozenset({"request"}),
        frozenset({"request", "session"}),
    }
    assert model.schema.request_ids == ("a",)
    assert model.schema.slate is None
    assert "Comparing the rows of each 'a' saves" in caplog.text
    assert model.summary.held_out_rows < len(past) / 2  # each validation row is reported once
    assert 0.5 < model.summary.scores[-1].grouped_auc < 0.7


def test_a_log_in_which_nothing_changes_gets_no_counters():
    model = ctr.train(frame(Simulation(rows=8000)), MEMBERS, label="click")
    assert model.settings.features.activity == ()
    assert model.ensembles[0].encoder.activity is None


def test_an_id_that_comes_again_later_stays_a_feature(past):
    late = past.assign(request=[f"r{row // SHOWN % 3000}" for row in range(len(past))])
    assert ctr.train(late, SMALL, label="click").schema.request_ids == ()
    assert (
        ctr.train(past, SMALL | {"columns.categorical": ["request"]}, label="click").schema.request_ids == ()
    )


@pytest.mark.parametrize("numbering", ["counted", "random", "an amount"])
def test_whole_numbers_are_request_ids_unless_their_size_tells(past, future, numbering):
    random = np.random.default_rng(0)
    count = len(past) // SHOWN
    numbers = np.arange(count) if numbering == "counted" else random.integers(10**8, 10**9, count)
    rows = past.drop(columns="request").assign(x=numbers.repeat(SHOWN))
    if numbering == "an amount":
        rows["click"] *= (random.random(count) < numbers / numbers.max()).repeat(SHOWN)
    model = ctr.train(rows, SMALL, label="click")
    assert ("x" in model.schema.feature_names) == (numbering == "an amount")
    if numbering != "an amount":
        np.testing.assert_array_equal(model.predict(future), model.predict(future.assign(x=7)))


def test_callers_need_not_send_the_request_id(model, future, tmp_path):
    rows = future[:SHOWN]
    expected = model.predict(rows)
    bare = rows.drop(columns=["request", "click"])
    bare.to_csv(tmp_path / "bare.csv", index=False)
    records = bare.to_dict("records")
    np.testing.assert_array_equal(model.predict(tmp_path / "bare.csv"), expected)
    np.testing.assert_allclose([model.predict_one(row) for row in records], expected, rtol=1e-6)
    context = {name: records[0][name] for name in ("time", "user")}
    np.testing.assert_allclose(
        model.rank(context, bare[["article", "price"]].to_dict("records")), expected, 1e-6
    )
    assert "request" not in model.explain(bare).columns


def test_each_fresher_way_to_serve_is_better(model, future):
    frozen = evaluate_model(model, future)
    live = evaluate_model(model, future, live=True)
    replayed = replay(model, future, delay="1m").online
    assert replayed.log_loss < live.log_loss < 0.93 * frozen.log_loss
    assert live.log_loss == pytest.approx(log_loss(future.click, model.predict(future, live=True)))
    assert 0.9 < replayed.calibration < 1.1
    assert f"AUC within groups is {live.grouped_auc:.3f}" in headline(live).reason
    assert [any("hardly ranks" in line.text for line in findings(each)) for each in (frozen, live)] == [
        True,
        False,
    ]


def test_a_frozen_score_is_the_same_in_any_batch(model, future):
    np.testing.assert_array_equal(model.predict(future[777:]), model.predict(future)[777:])


def test_live_scores_see_only_earlier_impressions_and_change_nothing(model, model_file, future):
    live = model.predict(future.drop(columns="click"), live=True)
    np.testing.assert_array_equal(model.predict(future[:1002], live=True), live[:1002])
    shuffled = future.sample(frac=1, random_state=0)
    parts = [shuffled[:999], shuffled[999:]]
    np.testing.assert_array_equal(model.predict(parts, live=True), live[shuffled.index - future.index[0]])
    assert_same(model, ctr.load(model_file))


def test_live_does_not_count_the_training_rows_again(model, log, future):
    np.testing.assert_array_equal(
        model.predict(log, live=True)[-len(future) :], model.predict(future, live=True)
    )


def test_shuffled_clicks_cannot_be_ranked_in_a_replay(model, future):
    random = np.random.default_rng(0)
    clicks = random.permuted(future.click.to_numpy().reshape(-1, SHOWN), axis=1).ravel()
    for delay in (None, "1m"):
        assert replay(model, future.assign(click=clicks), delay=delay).online.grouped_auc < 0.53


@pytest.mark.parametrize("timed", [True, False])
def test_learn_never_scores_a_row_with_a_label_of_its_own_request(past, future, timed):
    columns = [name for name in past if timed or name != "time"]
    model = ctr.train(past[columns], SMALL | {"columns.group": "request"}, label="click")
    rows = future[columns][:1500].sample(frac=1, random_state=0)
    last = rows.request == rows.request.drop_duplicates().iloc[-1]
    flipped = rows.assign(click=rows.click ^ last)
    np.testing.assert_array_equal(model.copy().learn(rows), model.copy().learn(flipped))


def test_learning_in_pieces_through_a_file_gives_the_same_model(model, model_file, future, tmp_path):
    model.learn(future)
    pieces = ctr.load(model_file)
    for start, stop in pairwise([0, 1, 3, 128, 131, 4099, len(future)]):
        pieces.learn(future[start:stop])
        ctr.save(pieces, tmp_path / "m.ctr")
        pieces = ctr.load(tmp_path / "m.ctr")
    assert_same(model, pieces)


def annotated(data, backend, settings=None, **thresholds):
    job = job_of(SMALL | {"features.activity": KEYS} | (settings or {}), **thresholds)
    loaded, _, _ = with_context(load_checked(Log.open(data, job.settings), job, backend), job)
    rows = Rows.concat(list(loaded.data.chunks()))
    return rows.take(np.lexsort((rows.keys[:, 1], rows.time))), loaded.activity


def test_training_rows_have_the_features_that_serving_gives(past):
    """Each row's two tables equal those of counters that have been fed the log up to some earlier second."""
    rows, final = annotated(past, LocalBackend(1))
    split = shown_width(len(KEYS))
    is_fresh = rows.activity[:, 0] < 60
    assert 0.6 < is_fresh.mean() < 0.75
    assert 0.25 < (rows.activity[:, split] < 1000).mean() < 0.45
    for row in range(5000, len(rows), 997):
        for part, staleness in (
            (slice(split), rows.activity[row, 0]),
            (slice(split, None), rows.activity[row, split]),
        ):
            counters = final.emptied()
            counters.features(rows.where(rows.time <= rows.time[row] - staleness), True, True)
            served = counters.features(rows.span(row, row + 1))[0]
            np.testing.assert_allclose(rows.activity[row, part], served[part], rtol=1e-5)


def test_a_log_on_disk_and_a_cluster_give_the_same_features(past, cluster, tmp_path):
    past.to_csv(tmp_path / "log.csv", index=False)
    slates = {"columns.slate": "request"}
    expected, counters = annotated(tmp_path / "log.csv", LocalBackend(1), slates)
    small = {"most_rows_in_memory": 3000, "stored_share": 0.002}
    for backend in (LocalBackend(2), DaskBackend(cluster, 3)):
        rows, others = annotated(tmp_path / "log.csv", backend, slates, **small)
        # The half-lives follow the span of a sample, and a few ids share a bucket in tables of another size.
        for name in ("activity", "comparisons"):
            assert np.isclose(getattr(rows, name), getattr(expected, name), 0.02, 0.02, True).mean() > 0.97
        assert others.last_shown == counters.last_shown


def test_the_counters_stay_within_their_share_of_memory():
    log = news(14_000).assign(user=lambda rows: [f"u{row // 2}" for row in rows.index])
    settings = SMALL | {"features.activity": [["user", "article"]], "columns.categorical": ["user"]}
    state = ctr.train(log, settings, label="click").ensembles[0].encoder.activity.state()
    assert 0.04 < sum(array.nbytes for array in state.values()) / (64 << 20) < 0.051


def test_compact_and_explained_scores_have_the_same_activity(model, future):
    rows = future[:200]
    np.testing.assert_allclose(
        ctr.compact(model).predict(rows, live=True), model.predict(rows, live=True), 1e-4
    )
    np.testing.assert_allclose(model.explain(rows).probability, model.predict(rows), 1e-6)


def test_rows_with_no_time_or_an_early_one_are_scored_as_stale(model, future):
    scores = model.predict(future[:2].assign(time=[None, "2001-01-01 00:00:00"]), live=True)
    assert ((scores > 0.02) & (scores < 0.6)).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"features.activity": [["artcle"]]}, "not an id to count.*'article'"),
        ({"features.activity": [["user", "user"]]}, "different columns"),
        ({"features.activity": KEYS, "columns.ignore": ["time"]}, "needs a time column"),
        ({"features.activity": KEYS, "negative_rate": 0.5}, "needs every impression"),
        ({"columns.slate": "request", "negative_rate": 0.5}, "needs every impression"),
        ({"features.compared": ["price"]}, "needs `columns.slate`"),
        ({"columns.slate": "request", "features.compared": ["prize"]}, "cannot be compared.*'price'"),
    ],
)
def test_settings_that_cannot_apply_are_refused(past, settings, message):
    with pytest.raises(SettingError, match=message):
        ctr.train(past[:3000], SMALL | settings, label="click")


def test_live_needs_a_time_and_random_folds_count_no_activity(past):
    with pytest.raises(SettingError, match="no time column"):
        ctr.train(past[:2000].drop(columns="time"), SMALL, label="click").predict(past[:5], live=True)
    with pytest.raises(SettingError, match="by time"):
        train_folds(past, SMALL | {"features.activity": KEYS}, label="click", folds=2)


def test_trees_correct_their_leaves_as_adagrad_does(model, future):
    (rows,) = model.read(future[:300], labelled=True)
    ensemble = model.ensembles[0]
    batch = ensemble.inputs["gbdt"].batch(ensemble.transform(rows))
    trees = ensemble.members["gbdt"]
    frozen = trees.predict(batch)
    leaves = trees.forest.leaves(batch.matrix) + trees.forest.leaf_offsets[:-1]
    weights, squares = np.zeros((2, trees.forest.n_leaves))
    expected = []
    for logit, reached, label in zip(frozen, leaves, rows.labels, strict=True):
        expected.append(logit + weights[reached].sum())
        gradient = 1 / (1 + np.exp(-expected[-1])) - label
        squares[reached] += gradient**2
        weights[reached] -= 0.05 / len(reached) ** 0.5 * gradient / np.sqrt(1 + squares[reached])
    np.testing.assert_allclose(trees.copy().learn(replace(batch, weight=None)), expected, atol=1e-9)
    np.testing.assert_array_equal(trees.predict(batch), frozen)


def test_a_classifier_keeps_the_activity(past, future):
    classifier = ctr.CTRClassifier(SMALL | {"features.activity": KEYS}).fit(
        past.drop(columns="click"), past.click
    )
    rows = pd.DataFrame(future[:50].drop(columns="click"))
    np.testing.assert_allclose(classifier.predict_proba(rows)[:, 1], classifier.model_.predict(rows))


def test_the_exported_leaves_of_a_training_row_do_not_depend_on_its_label(model, past):
    exports = []
    for rows in (past, past.assign(click=past.click ^ (past.index >= len(past) - SHOWN))):
        export(model, rows, file := io.BytesIO(), "libsvm", history="out-of-fold")
        exports.append([line.split()[1:] for line in file.getvalue().splitlines()])
    assert exports[0] == exports[1]
    export(model, past, file := io.BytesIO(), "libsvm", history="frozen")
    assert exports[0] != [line.split()[1:] for line in file.getvalue().splitlines()]


def test_a_mood_that_a_request_shares_does_not_mislead_the_stacker():
    """Row by row, FTRL would read the mood from a request's first rows, and win the stack's trust."""
    random = np.random.default_rng(0)
    request = np.arange(6000).repeat(10)
    ad = random.integers(50, size=len(request))
    logit = np.sin(ad) - 2 + random.normal(0, 1.8, 6000)[request]
    log = pd.DataFrame({"ts": 1_700_000_000 + 30 * request, "ad": ad})
    log["user"] = [f"u{user}" for user in random.integers(1500, size=6000)[request]]
    log["click"] = (random.logistic(size=len(log)) < logit).astype(int)
    model = ctr.train(log[:20_000], {"search": False}, label="click")
    assert -0.005 < replay(model, log[20_000:]).gain < 0.01  # other seeds move it by about 0.005


def test_a_misdated_training_row_does_not_stop_live_counts(model, past, future):
    misdated = past.assign(time=past.time.where(past.index % 9000 != 5000, "2026-01-06 10:00:00"))
    other = ctr.train(misdated, SMALL | {"features.activity": KEYS}, label="click")
    assert other.last_shown == model.last_shown
    live, expected = (log_loss(future.click, each.predict(future, live=True)) for each in (other, model))
    assert live == pytest.approx(expected, rel=0.01)


def test_training_rows_are_recognised_without_their_request_ids(model, past, future):
    assert evaluate_model(model, past.drop(columns="request")).training_rows
    valid = future.drop(columns="request")
    assert ctr.train(past, SMALL, label="click", valid=valid).schema.request_ids == ("request",)


def test_a_request_that_crosses_a_second_sees_none_of_its_labels(past, future):
    model = ctr.train(past, SMALL | {"features.activity": [["user"]]}, label="click")
    times = pd.Timestamp(future.time.iloc[0]) + pd.to_timedelta([996, 998, 1000, 1002, 1004], unit="ms")
    rows = future[:SHOWN].assign(time=times.astype(str))
    scores = [model.copy().learn(rows.assign(click=[first, first, 0, 0, 0])) for first in (0, 1)]
    np.testing.assert_array_equal(*scores)


def test_inspect_shows_the_keys(either_file, future, tmp_path):
    future[:500].to_csv(tmp_path / "rows.csv", index=False)
    command = [sys.executable, "-m", "ctr", "inspect", either_file, tmp_path / "rows.csv"]
    printed = subprocess.check_output([*command, "--report", tmp_path / "model.html"], text=True)
    assert "user x article" in printed
