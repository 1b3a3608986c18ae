import io
import subprocess
import sys
from copy import deepcopy

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.exceptions import NotFittedError

import ctr
from ctr import CTRClassifier

SMALL = {"search": False, "gbdt.trees": 10, "leaves.trees": 4}


def small(**options):
    return CTRClassifier(SMALL, n_jobs=1, **options)


def linear(**options):
    return CTRClassifier(members=["ftrl"], epochs=1, **options)


@pytest.fixture(scope="module")
def fitted(log):
    X, y = log
    return small().fit(X[:2500], y[:2500])


def test_is_the_model_that_train_gives(log, fitted):
    X, y = log
    model = ctr.train(X.assign(click=y)[:2500], SMALL, label="click")
    np.testing.assert_array_equal(fitted.predict_proba(X)[:, 1], model.predict(X))


def test_weights_act_as_a_weight_column_does(log):
    X, y = log
    weight = np.arange(len(y)) % 4
    model = ctr.train(X.assign(click=y, w=weight), SMALL | {"columns.weight": "w"}, label="click")
    np.testing.assert_array_equal(small().fit(X, y, weight).predict_proba(X)[:, 1], model.predict(X))


def test_first_partial_fit_is_a_fit(log, fitted):
    X, y = log
    started = small().partial_fit(X[:2500], y[:2500])
    np.testing.assert_array_equal(started.predict_proba(X), fitted.predict_proba(X))


@settings(max_examples=5)
@given(st.sets(st.integers(2502, 2999), max_size=5))
def test_later_pieces_of_any_size_give_the_same_model(log, fitted, cuts):
    X, y = log
    whole, pieces = deepcopy(fitted).partial_fit(X[2500:], y[2500:]), deepcopy(fitted)
    for rows in np.split(np.arange(2500, 3000), sorted(cut - 2500 for cut in {2501, *cuts})):
        pieces.partial_fit(X.iloc[rows], y.iloc[rows])
    np.testing.assert_array_equal(pieces.predict_proba(X), whole.predict_proba(X))
    assert (whole.predict_proba(X) != fitted.predict_proba(X)).any()


def test_saved_file_serves_load_and_the_command_line(log, fitted, tmp_path):
    X, y = log
    fitted.save(tmp_path / "m.ctr")
    X.to_csv(tmp_path / "rows.csv", index=False)
    command = [sys.executable, "-m", "ctr", "predict", "m.ctr", "rows.csv"]
    printed = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stdout
    np.testing.assert_allclose(pd.read_csv(io.BytesIO(printed)), fitted.predict_proba(X)[:, 1:], rtol=1e-5)
    loaded = ctr.load(tmp_path / "m.ctr")
    loaded.learn(X.assign(click=y)[2500:])
    learned = deepcopy(fitted).partial_fit(X[2500:], y[2500:])
    np.testing.assert_array_equal(loaded.predict(X), learned.predict_proba(X)[:, 1])


def test_columns_match_by_name_in_every_kind_of_table(log, fitted):
    X = log[0][:200]
    shuffled = X[X.columns[::-1]].assign(extra=1)
    for table in (shuffled, pl.from_pandas(shuffled), shuffled.to_dict("records")):
        np.testing.assert_array_equal(fitted.predict_proba(table), fitted.predict_proba(X))
    with pytest.warns(UserWarning, match="feature names"):
        np.testing.assert_array_equal(fitted.predict_proba(X.to_numpy()), fitted.predict_proba(X))
    needed = fitted.model_.schema.names("category")[0]
    with pytest.raises(ctr.DataError, match=needed):
        fitted.predict(X.drop(columns=needed))


def test_an_id_is_one_token_however_a_frame_holds_it():
    big = 2**60
    ids = np.tile([7, 8, big, big + 1], 100)
    classifier = linear().fit(pd.DataFrame({"user_id": ids}), (ids % 2 == 0) ^ (np.arange(400) % 9 == 0))
    expected = classifier.decision_function(pd.DataFrame({"user_id": ids[:4]}))
    assert expected[2] > 0 > expected[3]
    gaps = [pd.DataFrame({"user_id": [7, 8, None]}), pl.DataFrame({"user_id": [7, 8, big, big + 1, None]})]
    for frame in gaps:
        np.testing.assert_array_equal(classifier.decision_function(frame)[:-1], expected[: len(frame) - 1])


def test_dense_and_sparse_rows_score_alike_whichever_was_fitted():
    X = sparse.random_array((300, 6), density=0.4, rng=0).tocsr()
    y = X.sum(axis=1) > 1
    for seen in (X, X.toarray()):
        classifier = linear().fit(seen, y)
        np.testing.assert_array_equal(classifier.predict_proba(X), classifier.predict_proba(X.toarray()))


@pytest.mark.parametrize(("other", "click"), [(-1, 1), (False, True), ("no", "Yes"), ("a", "b"), (3, 7)])
def test_any_two_labels_give_the_same_model(log, other, click):
    X, y = log
    expected, found = linear().fit(X, y), linear().fit(X, np.where(y, click, other))
    column = found.classes_.tolist().index(click)
    np.testing.assert_array_equal(found.predict_proba(X)[:, column], expected.predict_proba(X)[:, 1])
    np.testing.assert_array_equal(found.model_.predict(X), expected.model_.predict(X))


def test_saving_says_which_of_two_arbitrary_labels_the_file_predicts(log, tmp_path, caplog):
    linear().fit(log[0], np.where(log[1], "bought", "left")).save(tmp_path / "m.ctr")
    assert "probability of 'left'" in caplog.text


def test_warns_of_a_column_that_gives_the_label_away(log):
    X, y = log
    leaky = X.assign(dwell=np.where(y, 3.5, np.nan))
    with pytest.warns(ctr.LeakWarning, match="dwell"):
        linear().fit(leaky, y)
    assert "dwell" in linear(ignore="dwell").fit(leaky, y).model_.schema.names("ignore")


def test_a_label_left_among_the_columns_is_no_feature(log):
    X, y = log
    with pytest.warns(ctr.LeakWarning, match="click"):
        classifier = linear().fit(X.assign(click=y), y)
    np.testing.assert_array_equal(classifier.predict_proba(X), linear().fit(X, y).predict_proba(X))


def test_a_feature_stays_when_the_label_was_computed_from_it(log):
    X = log[0]
    schema = linear().fit(X, X["price"] * np.arange(len(X)) % 2 > 1).model_.schema
    assert (schema.label, "price" in schema.names("number")) == ("label", True)


def test_a_refused_piece_teaches_nothing(log, fitted):
    X, y = log
    classifier, number = deepcopy(fitted), fitted.model_.schema.names("number")[0]
    with pytest.raises(ctr.DataError, match="row 3: the label 2"):
        classifier.partial_fit(X[:3], [0, 1, 2])
    with pytest.raises(ctr.DataError, match=number):
        classifier.partial_fit(X[:3].assign(**{number: ["1", "2", "dear"]}), y[:3])
    np.testing.assert_array_equal(classifier.predict_proba(X), fitted.predict_proba(X))


def test_options_override_a_spec_file(log, tmp_path):
    (tmp_path / "spec.toml").write_text("seed = 3\nmembers = ['fm']\n[ftrl]\nalpha = 0.25\n")
    spec = linear(spec=tmp_path / "spec.toml").fit(*log).model_.spec
    assert (spec.seed, spec.members, spec.ftrl.alpha) == (3, ("ftrl",), 0.25)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"spec": {"ftrl.alhpa": 1}}, "did you mean 'alpha'"),
        ({"spec": 3}, "spec must be"),
        ({"spec": {"columns.weight": "w"}}, "sample_weight"),
        ({"spec": {"reading.skip_bad_rows": True}}, "keeps every row"),
        ({"members": "gbdt,ftlr"}, "ftrl"),
        ({"epochs": 0}, "at least|from 1"),
        ({"n_jobs": 0}, "n_jobs"),
    ],
)
def test_bad_settings_are_refused(log, options, message):
    classifier = CTRClassifier(**options)
    with pytest.raises(ctr.SettingError, match=message):
        classifier.fit(*log)
    with pytest.raises(NotFittedError):
        classifier.save("unused")


@pytest.mark.parametrize("kind", ["gbdt", "forest", "adaboost"])
def test_every_kind_of_tree_is_a_member_and_a_source_of_leaves(log, kind, tmp_path):
    X, y = log
    spec = SMALL | {"leaves": {"kind": kind, "trees": 30}}
    spec |= {"forest.trees": 10, "adaboost.trees": 20, "ftrl.inputs": "leaves"}
    classifier = CTRClassifier(spec, members="gbdt,forest,adaboost,ftrl", n_jobs=1).fit(X, y)
    assert all(score.auc > 0.55 for score in classifier.model_.summary.scores)
    classifier.save(tmp_path / "m.ctr")
    np.testing.assert_array_equal(ctr.load(tmp_path / "m.ctr").predict(X), classifier.predict_proba(X)[:, 1])


def test_an_eval_set_validates_at_any_scale_of_weights(ads):
    (X, y), (new, new_y) = ((rows.drop(columns="click"), rows.click.map({0: "no", 1: "yes"})) for rows in ads)
    plain, weighted = (
        CTRClassifier(members=["gbdt", "ftrl"], epochs=1).fit(X, y, weight, eval_set=valid).model_
        for weight, valid in (
            (None, [(new, new_y)]),
            (np.full(len(y), 1024), (new, new_y, np.full(len(new), 0.5))),
        )
    )
    assert (plain.summary.rows, plain.summary.held_out_rows) == (len(X), len(new))
    assert plain.stack_weights == pytest.approx(weighted.stack_weights)
    with pytest.raises(ctr.SettingError, match="eval_set must be one"):
        CTRClassifier().fit(X, y, eval_set=[(new, new_y)] * 2)


def test_a_grid_may_set_any_setting_and_take_a_lazy_frame(ads):
    polars = pytest.importorskip("polars")
    X, y = ads[0].drop(columns="click"), ads[0].click
    classifier = CTRClassifier(members=["gbdt"]).set_params(
        **{"spec__gbdt.leaves": 3, "spec__gbdt__trees": 5}
    )
    assert classifier.fit(polars.from_pandas(X).lazy(), y).model_.spec.gbdt.leaves == 3
