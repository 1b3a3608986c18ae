"""`ctr blend` and `ctr.blend`, on synthetic scores whose best blend is known."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression

import ctr
from ctr.errors import DataError, SettingError


def world(rows, first_id, seed):
    """Two models each see one half of the true logit, so the best blend adds their logits."""
    random = np.random.default_rng(seed)
    a, b = random.normal(size=(2, rows))
    click = (random.random(rows) < expit(a + b)).astype(int)
    return pd.DataFrame({"id": np.arange(rows) + first_id, "click": click, "a": expit(a), "b": expit(b)})


TRAIN = world(20_000, 0, seed=0)
TEST = world(500, 10**6, seed=1)


def models(**changed):
    files = {name: (TRAIN[["id", name]], TEST[["id", name]]) for name in "ab"}
    return files | changed


def blended(files=None, train=TRAIN, **options):
    return ctr.blend(train, files or models(), label="click", id="id", **options)


def test_the_blend_is_that_of_a_logistic_regression_on_the_logits():
    peer = LogisticRegression(C=1e6).fit(logit(TRAIN[["a", "b"]]), TRAIN.click)
    result = blended()
    np.testing.assert_allclose(
        result.probability, peer.predict_proba(logit(TEST[["a", "b"]]))[:, 1], atol=0.01
    )
    assert [score.weight for score in result.summary.scores[:2]] == pytest.approx([1, 1], abs=0.06)
    assert result.ids.tolist() == TEST.id.astype(str).tolist()


def test_rows_are_matched_by_id_whatever_their_order_or_spelling():
    shuffled = tuple(each[["b", "id"]].sample(frac=1, random_state=0) for each in (TRAIN, TEST))
    as_floats = tuple(each.assign(id=each.id.map("{}.0".format)) for each in shuffled)
    for files in (shuffled, as_floats):
        np.testing.assert_array_equal(blended(models(b=files)).probability, blended().probability)


def test_a_weight_counts_as_so_many_rows():
    twice = TRAIN.assign(weight=np.where(TRAIN.click, 2, 1))
    shift = logit(blended(train=twice, weight="weight").probability) - logit(blended().probability)
    assert shift.mean() == pytest.approx(np.log(2), abs=0.05)


@pytest.mark.parametrize("shift", [-4, 3])
def test_a_model_that_learned_with_class_weights_loses_nothing(shift):
    shifted = tuple(each[["id"]].assign(b=expit(logit(each.b) + shift)) for each in (TRAIN, TEST))
    np.testing.assert_allclose(blended(models(b=shifted)).probability, blended().probability, atol=1e-4)


def test_files_as_pandas_saves_them_give_the_same_blend(tmp_path):
    known, new = models()["b"]
    known.to_csv(tmp_path / "oof.csv")
    new.sample(frac=1, random_state=0).to_parquet(tmp_path / "test.parquet")
    result = blended(models(b=(tmp_path / "oof.csv", tmp_path / "test.parquet")))
    np.testing.assert_allclose(result.probability, blended().probability, rtol=1e-12)


def test_test_scores_on_another_scale_get_a_warning(caplog):
    known, new = models()["b"]
    blended(models(b=(known, new.assign(b=new.b / 5))))
    assert "different scales" in caplog.text


def test_rows_that_folds_by_time_left_unscored_are_not_fitted_on():
    late = TRAIN.assign(b=TRAIN.b.where(TRAIN.index >= 5000))
    result = blended(models(b=(late[["id", "b"]], TEST[["id", "b"]])))
    assert (result.summary.rows, result.summary.held_out_rows) == (20_000, 15_000)


def test_scores_of_exactly_0_and_1_give_probabilities_between():
    hard = tuple(each.assign(b=each.b.round())[["id", "b"]] for each in (TRAIN, TEST))
    probability = blended(models(b=hard)).probability
    assert ((probability > 0) & (probability < 1)).all()


B_KNOWN, B_NEW = models()["b"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ((B_KNOWN[1:], B_NEW), "training rows have the id '0', which the out-of-fold scores of b lack"),
        ((B_KNOWN, B_NEW[5:]), "have 5 ids, such as '1000000', .* test scores of b lack"),
        ((pd.concat([B_KNOWN, B_KNOWN[7:8]]), B_NEW), "have the id '7' more than once"),
        ((B_KNOWN, pd.concat([B_NEW, B_NEW[:1]])), "have the id '1000000' more than once"),
        ((pd.concat([B_KNOWN, B_NEW]), B_NEW), "have 500 ids, .* which the training rows lack"),
        ((B_NEW, B_KNOWN), "have 20,000 ids"),
        ((B_KNOWN.assign(b=logit(B_KNOWN.b)), B_NEW), "must be from 0 to 1"),
        ((B_KNOWN, B_NEW.assign(b=np.nan)), "is not a number"),
        ((TRAIN, B_NEW), "which of .* holds the scores"),
        ((TRAIN[["id", "click"]], B_NEW), "are the labels themselves"),
        ((B_KNOWN[["b"]], B_NEW), "no id column 'id'"),
    ],
)
def test_files_that_do_not_match_are_refused(files, message):
    with pytest.raises(DataError, match=message):
        blended(models(b=files))


def test_the_scores_are_found_beside_a_fold_and_a_label_or_by_name():
    usual = blended().probability
    submission = B_NEW.rename(columns={"b": "click"})
    beside = TRAIN[["id", "click", "b"]].assign(fold=1)
    np.testing.assert_array_equal(blended(models(b=(beside, submission))).probability, usual)
    np.testing.assert_array_equal(blended(models(b=(TRAIN, TEST)), score="b").probability, usual)
    with pytest.raises(SettingError, match="no file has"):
        blended(score="c")
    with pytest.raises(DataError, match="only one model"):
        blended(models(b=(TRAIN, TEST)), score=["a", "b"])
    with pytest.raises(SettingError, match="metric"):
        blended(metric="accuracy")


def test_the_command_blends_our_own_folds_with_another_tools_files(ads, tmp_path):
    def run(*arguments):
        return subprocess.run(
            [sys.executable, "-m", "ctr", *arguments], cwd=tmp_path, capture_output=True, text=True
        )

    rows = ads[0].assign(id=[f"00{number}" for number in range(len(ads[0]))])
    rows[:3000].to_csv(tmp_path / "train.csv", index=False)
    rows[3000:].drop(columns="click").to_csv(tmp_path / "test.csv", index=False)
    for name, part in (("their-oof.csv", rows[:3000]), ("their-test.csv", rows[3000:])):
        part[["id"]].assign(guess=0.25)[::-1].to_csv(tmp_path / name, index=False, sep=";", decimal=",")
    folds = ["--members", "ftrl", "--folds", "2", "--oof", "oof.csv", "--id", "id"]
    assert run("train", "train.csv", "--label", "click", *folds, "-o", "m.ctr").returncode == 0
    assert (
        run("predict", "m.ctr", "test.csv", "--id", "id", "--name", "click", "-o", "ours.csv").returncode == 0
    )

    files = ["--oof", "oof.csv", "--test", "ours.csv", "--oof", "their-oof.csv", "--test", "their-test.csv"]
    command = ["blend", "train.csv", "--label", "click", "--id", "id", *files]
    done = run(*command, "--name", "click", "-o", "submission.csv")
    assert "their-oof.csv" in done.stdout, done.stderr
    submission, ours = (
        pd.read_csv(tmp_path / name, dtype={"id": str}) for name in ("submission.csv", "ours.csv")
    )
    assert submission.id.tolist() == ours.id.tolist()
    assert submission.click.rank().equals(ours.click.rank())
    assert run(*command, "-o", "ours.csv").returncode == 2
    assert "each model needs both" in run(*command[:-2], "-o", "other.csv").stderr
