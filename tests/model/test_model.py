"""What a trained model promises when it scores and goes on learning."""

import pickle
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ctr
from ctr.errors import DataError
from ctr.evaluation.metrics import log_loss


@pytest.fixture
def model(stack_file):
    return ctr.load(stack_file)


def same_state(left, right):
    ours, theirs = left.ensembles[0].state(), right.ensembles[0].state()
    return ours.keys() == theirs.keys() and all(np.array_equal(ours[k], theirs[k]) for k in ours)


def test_a_row_scores_the_same_alone_and_in_any_batch(model, ads):
    test = ads[1].head(200)
    scores = model.predict(test)
    assert [model.predict_one(row) for row in test.to_dict("records")] == scores.tolist()
    assert np.array_equal(model.predict(ads[1], threads=3)[:200], scores)
    assert np.array_equal(model.predict(test[::-1])[::-1], scores)


def test_every_format_gives_the_same_scores(model, ads, tmp_path):
    test = ads[1].head(500)
    test.to_csv(tmp_path / "t.csv", index=False)
    test.to_csv(tmp_path / "t.tsv.gz", index=False, sep="\t")
    test.to_parquet(tmp_path / "t.parquet")
    test.to_json(tmp_path / "t.jsonl", orient="records", lines=True, date_format="iso", double_precision=15)
    for path in tmp_path.iterdir():
        assert np.array_equal(model.predict(path), model.predict(test)), path.name


def test_columns_match_by_name(model, ads):
    test = ads[1].head(50)
    shuffled = test[test.columns[::-1]].assign(extra=1).drop(columns=["click", "id"])
    assert np.array_equal(model.predict(shuffled), model.predict(test))
    with pytest.raises(DataError, match="campaign"):
        model.predict(test.drop(columns="campaign"))


def test_no_rows_get_no_scores(model, ads):
    assert model.predict(ads[1].head(0)).shape == (0,)


def test_strange_values_get_probabilities(model, ads):
    row = ads[1].iloc[0].to_dict()
    strange = [{"price": value} for value in (1e30, -1e300, np.inf, None, "NA")]
    strange += [dict.fromkeys(row), {"user_id": "never seen", "interests": "a,b,c"}]
    scores = np.array([model.predict_one(row | change) for change in strange])
    assert ((scores > 0.001) & (scores < 0.999)).all()


def test_a_huge_number_barely_moves_other_rows(stack_file, ads):
    calm, wild, (lesson, test) = ctr.load(stack_file), ctr.load(stack_file), (ads[1][:500], ads[1][500:900])
    calm.learn(lesson)
    wild.learn(lesson.assign(price=[np.inf, 1e30, *lesson.price[2:]]))
    assert np.abs(calm.predict(test) - wild.predict(test)).max() < 0.02


def test_predicting_changes_nothing(model, stack_file, ads):
    model.predict(ads[1])
    assert same_state(model, ctr.load(stack_file))


def test_learn_returns_the_score_from_before_each_row(model, ads):
    for at in range(30):
        row = ads[1][at : at + 1]
        assert model.predict(row) == model.learn(row)


@settings(max_examples=5)
@given(cuts=st.lists(st.integers(1, 5999), max_size=4, unique=True))
def test_pieces_with_saves_between_equal_one_unbroken_run(stack_file, ads, tmp_path_factory, cuts):
    whole, pieces, path = ctr.load(stack_file), ctr.load(stack_file), tmp_path_factory.mktemp("m") / "m.ctr"
    scores = []
    for start, stop in pairwise([0, *sorted(cuts), 6000]):
        scores.append(pieces.learn(ads[1][start:stop]))
        ctr.save(pieces, path)
        pieces = ctr.load(path)
    is_alone = ~ads[1].timestamp.duplicated(keep=False)  # a cut through an instant changes its scores
    assert np.array_equal(np.concatenate(scores)[is_alone], whole.learn(ads[1])[is_alone])
    assert same_state(pieces, whole)


def test_a_pickled_model_goes_on_learning(model, ads):
    copy = pickle.loads(pickle.dumps(model))
    assert np.array_equal(copy.learn(ads[1][:300]), model.learn(ads[1][:300]))


def test_learning_beats_standing_still(model, ads):
    frozen = model.predict(ads[1])
    assert log_loss(ads[1].click, model.learn(ads[1])) < log_loss(ads[1].click, frozen)


def test_a_new_id_is_learned_even_from_one_class(model, ads):
    new = ads[1][:1000].assign(campaign=["loved", "hated"] * 500, click=[1, 0] * 500)
    model.learn(new[:1])
    model.learn(new)
    later = ads[1][1000:1200]
    assert (
        model.predict(later.assign(campaign="loved")).mean()
        > model.predict(later.assign(campaign="hated")).mean() + 0.3
    )


def test_ever_new_ids_are_learned_in_fixed_memory():
    def log(start, size):
        ids = np.arange(start, start + size) // 20
        return pd.DataFrame({"ad": [f"a{n}" for n in ids], "click": ids % 2})

    settings = {"members": ["ftrl"], "search": False, "ftrl.alpha": 1, "half_life": 20_000}
    model = ctr.train(log(0, 2000), settings | {"columns.categorical": ["ad"]}, label="click", threads=1)
    size = len(pickle.dumps(model.ensembles))
    stream = log(2000, 30 * model.ensembles[0].members["ftrl"].layout.slots)
    scores = model.learn(stream)
    assert log_loss(stream.click[-5000:], scores[-5000:]) < 0.5
    assert len(pickle.dumps(model.ensembles)) < 1.01 * size


def test_uncertainty_shrinks_with_evidence(model, ads):
    before = model.uncertainty(ads[1][:100])
    model.learn(ads[1])
    assert (before > 0).all()
    assert model.uncertainty(ads[1][:100]).mean() < before.mean()


def test_a_recalibrated_model_that_goes_on_learning_is_not_corrected_twice(model, ads):
    def fewer_clicks(log):
        return log.assign(click=log.click * (log.id % 2))

    model = ctr.evaluation.recalibrate(model, fewer_clicks(ads[1][:2000]), "platt")
    later = fewer_clicks(ads[1][2000:])
    assert model.learn(later)[-2000:].mean() == pytest.approx(later.click[-2000:].mean(), rel=0.2)


@pytest.mark.parametrize("memory", ["2GB", "64MB"])
def test_a_bad_row_leaves_the_model_as_it_was(model, stack_file, ads, memory):
    model.ensembles[0].settings = model.settings.changed({"memory": memory})
    rows = pd.concat([ads[1]] * 12).astype({"click": object})
    rows.iloc[-1, rows.columns.get_loc("click")] = "maybe"
    with pytest.raises(DataError, match="maybe"):
        model.learn(rows)
    assert same_state(model, ctr.load(stack_file))


@pytest.mark.parametrize("timed", [True, False])
def test_a_batch_sorted_by_label_is_learned_as_well_as_any(ads, timed):
    past, (today, later) = ads[0], (ads[1][:3000], ads[1][3000:])
    model = ctr.train(past if timed else past.drop(columns="timestamp"), {"search": False}, label="click")
    plain, by_label, rows = model.copy(), model.copy(), today.sort_values("click", kind="stable")
    usual, scores = plain.learn(today), by_label.learn(rows)
    assert log_loss(later.click, by_label.predict(later)) < 1.005 * log_loss(
        later.click, plain.predict(later)
    )
    assert np.corrcoef(scores, usual[rows.index])[0, 1] > 0.8, "scores are not in the order of the input"


def test_rows_with_no_weight_count_as_typical_ones(ads):
    X, y = ads[0].drop(columns="click"), ads[0].click
    scores = []
    for weight in (1, 2**-12):
        fitted = ctr.CTRClassifier(members=["gbdt", "ftrl"], epochs=1).fit(X, y, np.full(len(y), weight))
        scores.append(fitted.model_.learn(ads[1]))
    np.testing.assert_array_equal(*scores)
