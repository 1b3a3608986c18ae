"""Models that compare the rows of a slate."""

import io

import numpy as np
import pytest
from sklearn.metrics import log_loss

import ctr
from ctr.cluster import predict
from ctr.errors import DataError, SettingError
from ctr.evaluation import evaluate_model, replay
from ctr.export import export
from ctr.serving.calls import Call
from ctr.training import train_folds
from tests.online.news import SHOWN, SMALL

SLATES = SMALL | {"columns.slate": "request"}


@pytest.mark.parametrize("dropped", [[], ["time"]])
def test_comparing_finds_the_cheapest_of_each_slate(past, future, dropped):
    rows = past.drop(columns=dropped).sample(frac=1, random_state=0)
    plain, comparing = (ctr.train(rows, settings, label="click") for settings in (SMALL, SLATES))
    assert "price" in comparing.settings.features.compared
    assert "user" not in comparing.settings.features.compared
    assert log_loss(future.click, comparing.predict(future)) < 0.97 * log_loss(
        future.click, plain.predict(future)
    )


def test_a_slate_has_the_same_scores_through_every_door(slate_model, future):
    expected = slate_model.predict(future)
    shuffled = future.sample(frac=1, random_state=0)
    scores = slate_model.predict([shuffled[:4001], shuffled[4001:]])
    np.testing.assert_array_equal(scores, expected[shuffled.index - future.index[0]])
    assert evaluate_model(slate_model, shuffled).log_loss == pytest.approx(log_loss(future.click, expected))
    np.testing.assert_allclose(slate_model.explain(shuffled).probability, scores, 1e-6)
    records = future[: 2 * SHOWN].to_dict("records")
    assert len(Call([], context={}).score(slate_model).probabilities) == 0
    np.testing.assert_allclose(Call(records).score(slate_model).probabilities, expected[: 2 * SHOWN], 1e-6)
    context = {name: records[0][name] for name in ("time", "user")}
    ranked = slate_model.rank(context, future[:SHOWN][["article", "price"]].to_dict("records"))
    np.testing.assert_allclose(ranked, expected[:SHOWN], 1e-6)


def test_a_replay_and_learn_find_whole_slates_in_a_shuffled_file(slate_model, future):
    rows = future[:2000]
    shuffled = rows.sample(frac=1, random_state=0)
    in_order, mixed = (replay(slate_model, each, delay="1m").online.log_loss for each in (rows, shuffled))
    assert mixed == pytest.approx(in_order, rel=1e-3)
    first = shuffled.request == shuffled.request.iloc[0]
    learned = slate_model.copy().learn(shuffled)
    np.testing.assert_allclose(learned[first], slate_model.predict(shuffled)[first], 1e-6)


def test_folds_a_classifier_and_an_export_keep_slates_whole(past, future, slate_model):
    rows = past.drop(columns="time").sample(frac=1, random_state=0)
    result = train_folds(rows, SLATES, label="click", folds=2)
    classifier = ctr.CTRClassifier(SMALL, slate="request").fit(rows.drop(columns="click"), rows.click)
    test = future.drop(columns=["time", "click"])
    loss = log_loss(future.click, classifier.predict_proba(test)[:, 1])
    assert log_loss(rows.click, result.probability) == pytest.approx(loss, rel=0.06)
    assert log_loss(future.click, result.model.predict(test)) == pytest.approx(loss, rel=0.03)
    lines = []
    for order in (future, future[::-1]):
        export(slate_model, [order[:4001], order[4001:]], file := io.BytesIO(), "libsvm")
        lines.append(file.getvalue().splitlines())
    assert lines[0] == lines[1][::-1]


def test_scoring_without_whole_slates_is_refused(slate_model, future, cluster):
    with pytest.raises(DataError, match="'request'"):
        slate_model.predict(future.drop(columns="request"))
    with pytest.raises(SettingError, match="without `cluster`"):
        predict(cluster, slate_model, future)
    with pytest.raises(SettingError, match="needs trees"):
        ctr.train(future, {"members": ["ftrl"], "columns.slate": "request"}, label="click")


def test_a_long_instant_is_cut_between_slates(slate_model, future, monkeypatch):
    rows = future.assign(time=future.time.iloc[0])
    expected = slate_model.predict(rows)
    monkeypatch.setattr("ctr.dataset.requests.MOST_REQUEST_ROWS", 1000)
    np.testing.assert_array_equal(slate_model.predict([rows[:2002], rows[2002:]]), expected)
