import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

import ctr
from ctr.dataset.rows import Rows
from ctr.errors import DataError
from ctr.evaluation import evaluate, evaluate_model, evaluate_scores, recalibrate, replay
from ctr.evaluation.reading import ExtraColumns
from ctr.evaluation.scoring import Scores, score_source
from ctr.readers import open_source
from ctr.schema import ReadOptions


def test_a_model_is_measured_as_its_predictions_are(model, rival, fresh):
    options = {"by": ["device", "country"], "group": "user_id", "k": 3, "weight": "w", "every": "1h"}
    found = evaluate_model(model, fresh, against=rival, unit="site", **options).to_dict()
    scored = fresh.assign(model=model.predict(fresh), baseline=rival.predict(fresh))
    expected = evaluate(
        "click", "model", data=scored, against="baseline", unit="site", time="timestamp", **options
    ).to_dict()
    for part in expected.keys() - {"members", "importance", "shift", "notes"}:
        assert found[part] == expected[part], part
    assert found["auc"] == pytest.approx(roc_auc_score(fresh.click, scored.model, sample_weight=fresh.w))


def test_members_importance_and_shift(model, fresh):
    result = evaluate_model(model, fresh)
    alone = model.predict_members(Rows.concat(list(model.read(fresh))))[:, :-1]
    assert {one.name: one.log_loss for one in result.members} == pytest.approx(
        {name: log_loss(fresh.click, own) for name, own in zip(model.spec.members, alone.T, strict=True)}
    )
    assert sum(result.importance.values()) == pytest.approx(1)
    shift = {one.column: one for one in result.shift}
    assert (shift["device"].unseen, shift["device"].training_unseen) == (0.1, 0)
    assert shift["age"].missing == fresh.age.isna().mean() > 3 * shift["age"].training_missing > 0


def test_fold_models_are_measured_as_they_predict(past, fresh):
    spec = {"members": ["ftrl", "fm"], "search": False, "columns.label": "click"}
    model = ctr.train_folds(past, spec, folds=2, threads=1).model
    assert evaluate_model(model, fresh).log_loss == pytest.approx(log_loss(fresh.click, model.predict(fresh)))


def test_the_models_weights_are_used_where_they_are_present(rival, fresh):
    weighted, plain = (log_loss(fresh.click, rival.predict(fresh), sample_weight=w) for w in (fresh.w, None))
    present, absent = evaluate_model(rival, fresh), evaluate_model(rival, fresh.drop(columns="w"))
    assert (present.log_loss, absent.log_loss) == pytest.approx((weighted, plain))
    assert "weighted by 'w'" in present.notes[-1]
    assert "is absent" in absent.notes[-1]
    assert evaluate_model(rival, fresh, unweighted=True).log_loss == absent.log_loss


def test_a_label_under_another_name(rival, fresh):
    renamed = fresh.rename(columns={"click": "bought"})
    assert evaluate_model(rival, renamed, label="bought").auc == evaluate_model(rival, fresh).auc
    assert replay(rival, renamed, label="bought").gain == replay(rival, fresh).gain
    assert (
        recalibrate(rival, renamed, label="bought").calibration == recalibrate(rival, fresh).calibration
    ).all()
    with pytest.raises(DataError, match="no label column 'click'"):
        evaluate_model(rival, renamed)


def test_a_row_that_one_model_cannot_read_is_skipped_for_both(model, rival, fresh):
    damaged = fresh.assign(price=fresh.price.astype(str).where(fresh.index != 5, "dear"))
    skipping = evaluate_model(rival, damaged, against=model, reading=ReadOptions(skip_bad_rows=True))
    assert skipping.to_json() == evaluate_model(rival, fresh.drop(5), against=model).to_json()


def test_shards_join_into_the_whole(model, rival, files):
    source = open_source(files / "fresh.csv")
    columns = ExtraColumns("click", "w", "timestamp", by=("country",), identities=("user_id",))
    jobs = [pickle.loads(pickle.dumps((score_source, shard, columns))) for shard in source.shards(3)]
    parts = [pickle.dumps(work(shard, [model, rival], wanted)) for work, shard, wanted in jobs]
    joined = Scores.concat([None, *map(pickle.loads, parts)])
    whole = score_source(source, [model, rival], columns, threads=2)
    assert len(parts) == 3
    for field in vars(whole).keys() - {"by", "matchers"}:
        np.testing.assert_equal(getattr(joined, field), getattr(whole, field))
    assert joined.matchers[0].overlap() == whole.matchers[0].overlap()
    assert joined.by["country"].equals(whole.by["country"])


SPELLINGS = {"7": "7", "7.0": "7", " 7 ": "7", "007": "007", "True": "true", "true": "true", "é": "é"}
SPELLINGS |= {"": "(missing)", "NA": "(missing)", "null": "(missing)"}


@given(st.lists(st.lists(st.sampled_from(list(SPELLINGS)), min_size=1), min_size=1, max_size=3))
def test_values_are_told_apart_as_a_model_would(parts):
    data = [[{"y": 1, "p": 0.5, "value": value} for value in part] for part in parts]
    result = evaluate_scores(data, "y", "p", by="value", group="value")
    counts = pd.Series([SPELLINGS[value] for part in parts for value in part]).value_counts().to_dict()
    assert {one.value: one.rows for one in result.slices["value"]} == counts
    assert result.groups == counts.pop("(missing)", 0) + len(counts)


def test_a_list_is_no_slice():
    with pytest.raises(DataError, match="one value, not a list"):
        evaluate_scores([{"y": 1, "p": 0.5, "tags": ["a", "b"]}], "y", "p", by="tags")


def test_score_files_keep_every_digit(log, tmp_path):
    close = log.assign(good=0.5 + log.good * 1e-13)
    close.to_csv(tmp_path / "scores.csv", index=False, sep=";", decimal=",")
    found = evaluate_scores(tmp_path / "scores.csv", "click", "good", time="time", every="1d")
    assert found.auc == pytest.approx(roc_auc_score(close.click, close.good), abs=1e-12)
    assert [one.rows for one in found.windows] == log.groupby(log.time.dt.date).size().tolist()


def test_sparse_text_with_weights_and_queries(tmp_path):
    rng = np.random.default_rng(0)
    feature, weight = rng.integers(0, 10, 600), rng.integers(1, 4, 600)
    label = (rng.random(600) < feature / 10).astype(int)
    path = tmp_path / "rows.svm"
    path.write_text("".join(f"{label[at]} qid:{at // 6} {feature[at]}:1\n" for at in range(600)))
    np.savetxt(f"{path}.weight", weight)
    model = ctr.train(path, {"members": ["ftrl"], "search": False}, threads=1)
    result = evaluate_model(model, path, group="qid")
    assert result.groups == 100
    assert result.log_loss == pytest.approx(log_loss(label, model.predict(path), sample_weight=weight))
    model.fingerprint = None  # so that it learns its training rows again, as the replay does
    online = replay(model, path).online.log_loss
    assert online == pytest.approx(log_loss(label, model.learn(path), sample_weight=weight))


@pytest.mark.parametrize("method", ["platt", "isotonic"])
def test_recalibration_replaces_an_earlier_one(model, fresh, method):
    thinned = fresh[(fresh.click == 1) | (fresh.index % 3 == 0)]
    once = recalibrate(model, thinned, method)
    assert evaluate_model(model, thinned).calibration < 0.7
    assert evaluate_model(once, thinned).calibration == pytest.approx(1, abs=0.03)
    assert evaluate_model(once, fresh).auc == pytest.approx(evaluate_model(model, fresh).auc)
    again = recalibrate(once, fresh, method)
    np.testing.assert_array_equal(again.calibration, recalibrate(model, fresh, method).calibration)
    assert model.calibration is None


def test_intervals_keep_to_the_models_sessions_and_ranking_to_its_requests():
    random = np.random.default_rng(0)
    row = np.arange(12_000)
    log = pd.DataFrame({"ts": 1_700_000_000 + row // 5 * 60, "x": random.random(len(row))})
    log = log.assign(a=[f"r{n}" for n in row // 5], b=[f"s{n}" for n in row // 20])
    log["click"] = random.logistic(size=len(row)) < random.normal(-1, 1.5, 600)[row // 20]
    model = ctr.train(log[:6000], {"members": ["ftrl"], "search": False}, label="click", threads=1)
    result = evaluate_model(model, log[6000:])
    assert (result.groups, result.clusters) == (1200, 300)
