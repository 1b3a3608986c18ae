import io
import logging
import os
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_svmlight_file
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import ctr
from ctr.dataset.rows import Batch, offsets_of
from ctr.errors import DataError, SettingError
from ctr.export import export
from ctr.export.text import as_text

QUICK = {"search": False, "members": ["ftrl", "gbdt"], "gbdt.trees": 30}


def make_log(rows, seed):
    """Two columns of mostly rare ids, whose history is a leak, and a signal that only trees can find."""
    random = np.random.default_rng(seed)
    x, y = random.normal(size=(2, rows)).round(3)
    ids = {name: [f"id{n}" for n in random.zipf(1.15, rows) % 10**6] for name in ("user", "page")}
    log = pd.DataFrame({**ids, "x": x, "y": y, "tags": random.choice(["a|b", "c", "", "b|b|d"], rows)})
    return log.assign(click=(random.random(rows) < np.where((x > -0.5) ^ (y > 0.3), 0.5, 0.1)).astype(int))


def fit(log, **settings):
    crosses = {"features.crosses": [["user", "x"], ["page", "y"]], "columns.lists": ["tags"]}
    return ctr.train(log, QUICK | crosses | settings, label="click", threads=1)


@pytest.fixture(scope="module")
def case():
    train, test = make_log(6000, 0), make_log(3000, 1)
    return SimpleNamespace(train=train, test=test, model=fit(train))


def text(model, data, format="libsvm", **options):
    file = io.BytesIO()
    export(model, data, file, format, **options)
    return file.getvalue()


def matrix(model, data, **options):
    file = io.BytesIO()
    indices = export(model, data, file, "libsvm", **options).indices
    return load_svmlight_file(io.BytesIO(file.getvalue()), n_features=indices, zero_based=False)


def scikit_learn(case, folder, **options):
    peer = LogisticRegression(C=0.03, max_iter=300).fit(*matrix(case.model, case.train, **options))
    return log_loss(case.test["click"], peer.predict_proba(matrix(case.model, case.test, **options)[0]))


def vowpal_wabbit(case, folder, **options):
    from vowpalwabbit import Workspace

    (folder / "train.vw").write_bytes(text(case.model, case.train, "vw", **options))
    settings = ["--quiet", "--strict_parse", "--ftrl", "--ftrl_alpha=0.1", "--ftrl_beta=1", "-b", "20"]
    peer = Workspace(
        arg_list=[*settings, "--loss_function=logistic", "--link=logistic", "-d", str(folder / "train.vw")]
    )
    lines = text(case.model, case.test.drop(columns="click"), "vw", **options).decode().splitlines()
    return log_loss(case.test["click"], [peer.predict(line) for line in lines])


XLEARN = """
import xlearn
peer = xlearn.create_ffm()
peer.setTrain("train.ffm"), peer.setTest("test.ffm"), peer.setSigmoid(), peer.disableEarlyStop()
peer.fit({"task": "binary", "nthread": 1, "epoch": 3, "log": "log"}, "model")
peer.predict("model", "scores")
"""


def xlearn(case, folder, **options):
    for name, log in (("train", case.train), ("test", case.test.drop(columns="click"))):
        (folder / f"{name}.ffm").write_bytes(text(case.model, log, "libffm", **options))
    env = os.environ | {"USER": "test"}  # it aborts without one
    subprocess.run([sys.executable, "-c", XLEARN], cwd=folder, env=env, check=True, capture_output=True)
    return log_loss(case.test["click"], np.loadtxt(folder / "scores"))


def needs(module):
    return pytest.mark.skipif(not find_spec(module), reason=f"{module} is not installed")


@pytest.mark.parametrize(
    "peer",
    [
        scikit_learn,
        pytest.param(vowpal_wabbit, marks=needs("vowpalwabbit")),
        pytest.param(xlearn, marks=needs("xlearn")),
    ],
)
def test_a_peer_trained_on_the_export_gains_from_leaves_and_meets_no_leak(case, peer, tmp_path_factory):
    ways = ({}, {"leaves": False}, {"history": "frozen"})
    default, raw, leaky = (peer(case, tmp_path_factory.mktemp("peer"), **options) for options in ways)
    assert default < raw or peer is xlearn  # an FFM finds this log's interaction without trees
    assert default < 1.05 * log_loss(case.test["click"], case.model.predict(case.test))
    assert leaky > 1.3 * default


def test_new_rows_get_the_tokens_of_the_models_own_learner(case):
    (ensemble,), (rows,) = case.model.ensembles, case.model.read(case.test)
    batch = ensemble.inputs["ftrl"].batch(ensemble.transform(rows))
    exported, labels = matrix(case.model, case.test)
    expected = np.zeros(exported.shape, np.float32)
    np.add.at(expected, (np.repeat(np.arange(len(batch)), np.diff(batch.offsets)), batch.slot), batch.value)
    assert np.array_equal(exported.astype(np.float32).toarray(), expected)
    assert np.array_equal(labels, case.test["click"])


def test_no_rows_features_depend_on_its_own_label(case):
    def features(log):
        lines = text(case.model, log, history="out-of-fold").splitlines()
        return [line.partition(b" ")[2] for line in lines]

    usual = features(case.train)
    for at in range(5):
        flipped = case.train.copy()
        flipped.loc[at, "click"] ^= 1
        assert features(flipped)[at] == usual[at]


def treats_as_training(caplog, model, data):
    caplog.clear()
    log = logging.getLogger("ctr")
    with caplog.at_level(logging.INFO, "ctr"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(log, "propagate", True)
        patch.setattr(log, "handlers", [])
        text(model, data)
    return "count as training rows" in caplog.text


@pytest.mark.parametrize(
    ("choose", "expected"),
    [
        pytest.param(lambda c: c.train, True, id="training rows"),
        pytest.param(lambda c: c.train.sort_values("click"), True, id="sorted by label"),
        pytest.param(lambda c: c.train.sample(100, random_state=0), True, id="a few of them"),
        pytest.param(lambda c: pd.concat([c.train, make_log(20_000, 2)]), True, id="among many others"),
        pytest.param(lambda c: pd.concat([c.train[:3000], c.test[:1000]]), True, id="mostly"),
        pytest.param(lambda c: c.test, False, id="new rows"),
        pytest.param(lambda c: c.test[:1], False, id="one new row"),
        pytest.param(lambda c: c.test.assign(click=0), False, id="stand-in labels"),
        pytest.param(lambda c: make_log(40_000, 3), False, id="many new rows"),
    ],
)
def test_training_rows_are_recognised(case, caplog, choose, expected):
    assert treats_as_training(caplog, case.model, choose(case)) == expected


def after_a_stream(log):
    model = fit(log, half_life=20_000)
    model.learn(make_log(10_000, 4).assign(weight=1))
    return model


@pytest.mark.parametrize(
    "make",
    [
        after_a_stream,
        lambda log: ctr.train_folds(log, QUICK, label="click", folds=2, threads=1).model,
        lambda log: fit(log, **{"ftrl.inputs": "raw"}),
        lambda log: fit(log, **{"columns.weight": "weight"}),
    ],
    ids=["streamed", "folds", "no leaf trees", "weighted"],
)
def test_other_models_recognise_their_training_rows(case, caplog, make):
    train, test = (log.assign(weight=np.arange(len(log)) % 4 / 3) for log in (case.train, case.test))
    model = make(train)
    assert treats_as_training(caplog, model, train)
    assert not treats_as_training(caplog, model, test)


def test_the_text_is_the_same_for_any_chunks_and_threads_and_the_model_is_unchanged(case):
    before = case.model.predict(case.test)
    pieces = [case.train[:3], case.train[3:5000], case.train[5000:]]
    assert text(case.model, pieces, threads=2) == text(case.model, case.train)
    assert np.array_equal(case.model.predict(case.test), before)


def test_the_label_may_have_another_name(case):
    renamed = case.test.rename(columns={"click": "hit"})
    assert text(case.model, renamed, label="hit") == text(case.model, case.test)
    with pytest.raises(DataError, match="no label column 'z'"):
        text(case.model, renamed, label="z")


def test_what_would_leak_is_refused(case):
    with pytest.raises(DataError, match="give their labels away"):
        text(case.model, case.train.drop(columns="click"))
    with pytest.raises(DataError, match="Export the two kinds apart"):
        text(case.model, pd.concat([case.train[:300], case.test]))
    with pytest.raises(SettingError, match="negative_rate"):
        text(fit(case.train[:500], negative_rate=0.5), case.train)


def test_sparse_text_keeps_its_weights_and_may_lack_labels(tmp_path):
    heads = ["1 2.5", "-1 1", "-1 0.25"] * 40
    (tmp_path / "train.vw").write_text("".join(f"{h} |a x{at % 7} y:0.5\n" for at, h in enumerate(heads)))
    (tmp_path / "test.vw").write_text("|a x1\n|a\n")
    model = ctr.train(tmp_path / "train.vw", {"search": False, "members": ["ftrl"]}, threads=1)
    train, test = (
        text(model, tmp_path / name, "vw").decode().splitlines() for name in ("train.vw", "test.vw")
    )
    assert [line.partition(" |")[0] for line in train] == heads
    assert [line.partition(" |")[:2] for line in test] == [("", " |")] * 2


TOKENS = st.tuples(st.integers(0, 47), st.integers(0, 2**31 - 2), st.just(1.0) | st.floats(-1, 1, width=32))


@given(st.lists(st.lists(TOKENS, max_size=5), min_size=1, max_size=5))
def test_libffm_text_reads_back_exactly(rows):
    tokens = np.array([token for row in rows for token in row]).reshape(-1, 3)
    field, slot, value = (column.astype(t) for column, t in zip(tokens.T, ("i4", "i4", "f4"), strict=True))
    batch = Batch(offsets_of([len(row) for row in rows]), field, slot, value, np.ones(len(rows), "f4"))
    lines = [line.split(" ") for line in bytes(as_text(batch, "libffm")).decode().splitlines()]
    assert {line[0] for line in lines} == {"1"}
    words = [[word.split(":") for word in line[1:]] for line in lines]
    assert [[(int(f), int(i) - 1, float(np.float32(v))) for f, i, v in line] for line in words] == rows


def test_the_command_reads_a_pipe_and_harms_no_file(case, tmp_path):
    model, output = tmp_path / "model.ctr", tmp_path / "train.ffm"
    ctr.save(case.model, model)

    def run(*arguments, given=""):
        command = [sys.executable, "-m", "ctr", "export", model, "-", *arguments]
        return subprocess.run(command, input=given, capture_output=True, text=True)

    csv = case.train.to_csv(index=False)
    assert "6,000 rows with labels" in run("-o", output, given=csv).stderr
    expected = text(case.model, case.train, "libffm")
    assert output.read_bytes() == expected
    for failed, reason in (
        (run("-o", output, given=csv + "a,b,1,2,c,maybe\n"), "line 6002"),
        (run("-o", model, "--to", "vw", given=csv), "also an input"),
        (run(given=csv), "--to"),
    ):
        assert (failed.returncode, reason in failed.stderr) == (2, True), failed.stderr
    assert output.read_bytes() == expected
    assert set(tmp_path.iterdir()) == {model, output}


def test_a_model_with_no_fingerprint_must_be_told_which_rows_these_are(case):
    old = replace(case.model, fingerprint=None)
    with pytest.raises(SettingError, match="cannot recognise its training rows"):
        text(old, case.train)
    assert text(old, case.train, history="out-of-fold") == text(case.model, case.train)


def test_a_timed_logs_training_rows_get_leaves_from_earlier_rows_only(case):
    log = case.train.assign(ts=1_700_000_000 + 60 * np.arange(len(case.train)))
    model, changed = fit(log), log.assign(click=log.click ^ (np.arange(len(log)) >= 3000))

    def features(rows):
        lines = text(model, rows[::-1], history="out-of-fold").splitlines()[::-1]
        return np.array([line.partition(b" ")[2] for line in lines])

    is_same = features(log) == features(changed)
    assert is_same[:3001].all()
    assert is_same[3001:].mean() < 0.9


def test_a_line_that_libffm_would_split_is_refused():
    records = [{"click": n % 2, "tags": list(range(n % 2, 9000))} for n in range(4)]
    model = ctr.train(records, {"members": ["fm"], "search": False, "columns.lists": ["tags"]}, label="click")
    with pytest.raises(DataError, match="libffm would split"):
        export(model, records, io.BytesIO(), "libffm", leaves=False)


@pytest.mark.parametrize(
    ("format", "history", "hint"), [("libfm", "auto", "'libffm'"), ("vw", "out_of_fold", "'out-of-fold'")]
)
def test_a_misspelt_choice_is_refused_before_anything_is_written(format, history, hint):
    log, file = make_log(500, 0), io.BytesIO()
    with pytest.raises(SettingError, match=f"did you mean {hint}"):
        export(fit(log), log, file, format, history=history)
    assert not file.getvalue()
