"""The command line, run as users run it."""

import csv
import json
import os
import pty
import re
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest

import ctr

CTR = [sys.executable, "-m", "ctr"]
QUICK = ["--label", "click", "--members", "ftrl", "--epochs", "1"]


@pytest.fixture
def run(tmp_path):
    def run(*arguments, status=0, **options):
        done = subprocess.run(
            [*CTR, *map(str, arguments)], cwd=tmp_path, capture_output=True, text=True, **options
        )
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run


@pytest.fixture
def log(ads, tmp_path):
    ads[0].to_csv(tmp_path / "log.csv", index=False)
    return tmp_path / "log.csv"


def test_from_a_log_to_a_submission(run, tmp_path):
    run("simulate", "--rows", 3000, "-o", "train.csv.gz")
    run("simulate", "--rows", 500, "--seed", 1, "-o", "test.csv")
    trained = run("train", "train.csv.gz", "--label", "click", "--epochs", 2, "--threads", 1, "-o", "m.ctr")
    assert "user_id" in trained.stderr
    members = [line.split()[0] for line in trained.stdout.splitlines()[2:]]
    assert members == ["gbdt", "ftrl", "fm", "ffm", "stack"]
    run("predict", "m.ctr", "test.csv", "--id", "id", "--name", "click", "-o", "submission.csv")
    test = pd.read_csv(tmp_path / "test.csv")
    submission = pd.read_csv(tmp_path / "submission.csv", converters={"click": float})
    assert submission.columns.tolist() == ["id", "click"]
    assert submission.id.equals(test.id)
    assert np.array_equal(submission.click, ctr.load(tmp_path / "m.ctr").predict(test))
    recomputed = -np.log(np.where(test.click, submission.click, 1 - submission.click)).mean()
    assert json.loads(run("evaluate", "m.ctr", "test.csv", "--json").stdout)["log_loss"] == pytest.approx(
        recomputed
    )


def test_ids_are_echoed_exactly_but_formulas_stay_text(run, stack_file, ads):
    exact = ["00123456", "12345e67", "18446744073709551615", "7.0", "-5", "-Ab_c", "@me", 'a,"b"', "é"]
    formulas = ["=1+1", "@SUM(A1)", "-2+cmd|x!A0"]
    text = ads[1][: len(exact + formulas)].assign(id=exact + formulas).to_csv(index=False)
    done = run("predict", stack_file, "-", "--id", "id", "--uncertainty", input=text)
    header, *rows = csv.reader(done.stdout.splitlines())
    assert header == ["id", "probability", "uncertainty"]
    assert [row[0] for row in rows] == exact + [f"'{formula}" for formula in formulas]
    assert "formula" in done.stderr


def test_folds_write_out_of_fold_predictions(run, log, ads, tmp_path):
    folds = ["--folds", 3, "--fold-by", "time"]
    run("train", log, *QUICK, *folds, "--oof", "oof.csv", "--id", "id", "-o", "m.ctr")
    oof = pd.read_csv(tmp_path / "oof.csv")
    assert oof.id.tolist() == ads[0].id.tolist()
    assert oof.fold.isna().equals(oof.probability.isna())
    assert set(oof.fold.dropna()) == {0, 1, 2}


def test_tune_then_train_from_its_spec(run, log):
    tuned = run("tune", log, "--label", "click", "--members", "ftrl", "--trials", 3, "-o", "best.toml")
    trained = run("train", log, "--spec", "best.toml", "-o", "m.ctr")
    assert trained.stdout.splitlines()[-1].split()[1] == tuned.stdout.splitlines()[0].split()[-1]


def test_inspect(run, stack_file, log, tmp_path):
    text = run("inspect", stack_file).stdout
    assert all(
        part in text for part in ("user_id", "Stack weights", "alpha=", "Importance", "pairs", "sparsity")
    )
    found = json.loads(run("inspect", stack_file, "--json").stdout)
    assert sum(found["importance"].values()) == pytest.approx(1)
    (tmp_path / "spec.toml").write_text(run("inspect", stack_file, "--toml").stdout)
    assert ctr.Spec.read(tmp_path / "spec.toml") == ctr.load(stack_file).spec


@pytest.mark.parametrize(
    ("arguments", "line", "message"),
    [
        (["absent.csv", *QUICK], None, ["absent.csv"]),
        (["log.csv", "--label", "clik"], None, ["log.csv", "'clik'", "'click'"]),
        (["log.csv"], None, ["--label"]),
        (["log.csv", *QUICK], "1,2,3", ["log.csv, line 3001", "3"]),
        (["log.csv", *QUICK], "maybe", ["log.csv, line 3001", "maybe"]),
        (["log.csv", *QUICK, "--set", "ftrl.alhpa=1"], None, ["did you mean 'alpha'"]),
        (["log.csv", *QUICK, "--oof", "oof.csv"], None, ["--folds"]),
        (["log.csv", "model.ctr", *QUICK], None, ["also an input"]),
    ],
)
def test_a_mistake_exits_2_and_harms_nothing(run, log, ads, tmp_path, arguments, line, message):
    lines = log.read_text().splitlines()
    if line == "maybe":
        line = ads[0][:1].assign(click="maybe").to_csv(index=False, header=False).strip()
    lines[3000] = line or lines[3000]
    log.write_text("\n".join(lines))
    (tmp_path / "model.ctr").write_text("precious")
    done = run("train", *arguments, "-o", "model.ctr", status=2)
    assert all(part in done.stderr.splitlines()[-1] for part in message), done.stderr
    assert not done.stdout
    assert {path.name for path in tmp_path.iterdir()} == {"log.csv", "model.ctr"}
    assert (tmp_path / "model.ctr").read_text() == "precious"


@pytest.mark.parametrize(
    ("rows", "message"), [(4000, "model.ctr: cannot write"), (200_000, "cannot keep the rows")]
)
def test_a_full_disk_harms_nothing(run, tmp_path, rows, message):
    """A limit on file size stands in for the full disk."""
    run("simulate", "--rows", rows, "--shape", "criteo", "-o", "log.tsv")
    arguments = ("train", "log.tsv", *QUICK, "--memory", "64MB", "-o", "model.ctr")
    run(*arguments)  # so that no kernel is left to be cached
    before = (tmp_path / "model.ctr").read_bytes()
    limits = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))}
    assert message in run(*arguments, status=2, env=os.environ | {"TMPDIR": str(tmp_path)}, **limits).stderr
    assert {path.name for path in tmp_path.iterdir()} == {"log.tsv", "model.ctr"}
    assert (tmp_path / "model.ctr").read_bytes() == before


@pytest.mark.parametrize(("number", "word"), [(signal.SIGINT, "Interrupted"), (signal.SIGTERM, "Terminated")])
def test_a_signal_leaves_nothing_behind(log, tmp_path, number, word):
    slow = ["--members", "fm,ffm", "--set", "ffm.factors=256", "--epochs", "10000"]
    command = [*CTR, "train", log, "--label", "click", *slow, "-o", "model.ctr", "--threads", "2"]
    default = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, **default) as process:
        next(line for line in process.stderr if line.startswith("label"))
        time.sleep(2)  # into the epochs, which would take many minutes to finish
        process.send_signal(number)
        process.wait(120)
        assert word in process.stderr.read()
    assert process.returncode == 128 + number
    assert list(tmp_path.iterdir()) == [log]


def test_progress_bars_show_only_on_a_terminal(run, log, tmp_path):
    assert "Reading" not in run("train", log, *QUICK, "-o", "m.ctr").stderr
    screen, terminal = pty.openpty()
    command = [*CTR, "train", log, *QUICK, "-o", tmp_path / "m.ctr"]
    with subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}):
        shown = b""
        while b"Wrote" not in shown and b"rror" not in shown:
            shown += os.read(screen, 65536)
    os.close(screen)
    os.close(terminal)
    assert re.search(rb"Reading.*\d%", shown)


def test_valid_and_group_and_a_model_that_finds_nothing(run, ads, tmp_path):
    for name, rows in zip(("train.csv", "valid.csv"), ads, strict=True):
        rows.assign(click=np.random.default_rng(0).permutation(rows.click)).to_csv(
            tmp_path / name, index=False
        )
    command = ("train", "train.csv", "--label", "click", "--members", "ftrl", "-o", "m.ctr")
    title = run(*command, "--valid", "valid.csv").stdout.splitlines()[0]
    assert "No better than the base rate, within chance, on 6,000 held-out rows" in title
    assert "keeping each 'user_id' whole" in run(*command, "--group", "user_id").stdout


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_has_another_status_than_a_mistake(run, log, tmp_path):
    run("train", log, *QUICK, "-o", "model.ctr")
    assert "No space left" in run("predict", "model.ctr", log, "-o", "/dev/full", status=4).stderr
    run("predict", "model.ctr", log, "-o", "absent/scores.csv", status=2)
    # A stream, on a disk that is found to be full whenever a file is flushed to it.
    script = "import os, ctr.cli as c; os.fsync = lambda _: open('/dev/full', 'wb', 0).write(b'x'); c.main()"
    command = [sys.executable, "-c", script, "stream", "model.ctr", log, "--state", "state"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "No space left" in done.stderr) == (4, True)
