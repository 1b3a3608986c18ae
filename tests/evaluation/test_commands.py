import json
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score
from typer.testing import CliRunner

import ctr
from ctr.cli import app
from ctr.errors import CTRError

SCORES = "evaluate --scores scores.csv --label y --score p"


@pytest.fixture
def run(files, tmp_path, monkeypatch):
    for file in files.iterdir():
        (tmp_path / file.name).symlink_to(file)
    (tmp_path / "scores.csv").write_text("y,p,q\n1,0.9,0.5\n0,0.2,0.5\n")
    monkeypatch.chdir(tmp_path)

    def run(command, status=0):
        result = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.stdout

    return run


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_metrics_equal_those_of_the_written_predictions(run, fresh):
    run("predict model.ctr fresh.csv --id click -o p.csv")
    written = pd.read_csv("p.csv")
    own = strict(run("evaluate model.ctr fresh.csv --json"))
    other = strict(run("evaluate --scores p.csv --label click --score probability --json"))
    assert (own["rows"], own["positives"]) == (len(fresh), fresh.click.sum())
    assert own["log_loss"] == other["log_loss"] == pytest.approx(log_loss(fresh.click, written.probability))
    assert own["auc"] == other["auc"] == pytest.approx(roc_auc_score(fresh.click, written.probability))


def test_two_schemas_from_a_pipe_with_a_failing_gate(run, files):
    command = "evaluate rival.ctr {} --against model.ctr --by device,country --json --require not-worse"
    piped = subprocess.run(
        [sys.executable, "-m", "ctr", *command.format("-").split()],
        input=(files / "fresh.csv").read_text(),
        capture_output=True,
        text=True,
    )
    assert (piped.returncode, piped.stdout) == (1, run(command.format("fresh.csv"), status=1))
    assert "the verdict is 'worse'" in piped.stderr


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("evaluate model.ctr fresh.csv --against rival.ctr --require better", 0),
        ("evaluate model.ctr fresh.csv --against model.ctr --require not-worse", 0),
        ("evaluate model.ctr fresh.csv --against model.ctr --require better", 1),
        ("evaluate rival.ctr fresh.csv --against model.ctr", 0),
        (f"{SCORES} --score q --require not-worse", 1),  # too few rows show nothing
    ],
)
def test_the_gate(run, command, status):
    assert "Log loss" in run(command, status)


def test_a_report_of_a_model_has_every_section(run):
    run("evaluate model.ctr fresh.csv --by device --report out.html")
    page = Path("out.html").read_text("utf-8")
    for section in ("verdict", "curves", "time", "slices", "members", "importance", "shift"):
        assert f'<section id="{section}"' in page


def test_replay(run):
    before = Path("model.ctr").read_bytes()
    result = strict(run("replay model.ctr fresh.csv --time timestamp --delay 30m --json --report out.html"))
    evaluated = strict(run("evaluate model.ctr fresh.csv --json"))
    assert result["online"].keys() == result["frozen"].keys() == evaluated.keys()
    assert result["frozen"]["log_loss"] == evaluated["log_loss"]
    gap = result["difference"]
    assert gap["low"] < result["online"]["log_loss"] - evaluated["log_loss"] < gap["high"]
    assert sum(age["rows"] for age in result["decay"]) == evaluated["rows"]
    assert "Evaluation of online" in Path("out.html").read_text("utf-8")
    assert Path("model.ctr").read_bytes() == before
    assert "Rows replayed" in run("replay rival.ctr fresh.csv")


def test_recalibrate(run, fresh):
    run("recalibrate model.ctr fresh.csv -o new.ctr --method platt")
    assert ctr.load("new.ctr").predict(fresh).mean() == pytest.approx(fresh.click.mean(), rel=0.005)


def test_one_class_gives_valid_json(run):
    Path("scores.csv").write_text("y,p\n0,0.1\n0,0.3\n")
    result = strict(run(f"{SCORES} --json"))
    assert result["auc"] is None
    assert "Every row is negative" in result["notes"][0]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,0.5\n\n0,1.5\n", "scores.csv, line 4: column 'p': '1.5' is not from 0 to 1"),
        ("1,-2\n", "line 2: .* not logits"),
        ("1,0.5\n0,NaN\n", "scores.csv, line 3: column 'p': 'NaN' is not a number"),
        ("1,0.5\n0,inf\n", "line 3"),
        ("1,0.5\n2,0.5\n", "line 3: column 'y'"),
        ("", "scores.csv: there are no rows"),
    ],
)
def test_bad_scores_are_located(run, rows, message):
    Path("scores.csv").write_text("y,p\n" + rows)
    with pytest.raises(CTRError, match=message):
        run(SCORES)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("evaluate model.ctr", "give MODEL DATA"),
        ("evaluate model.ctr fresh.csv --score p", "--score names a column of --scores"),
        ("evaluate model.ctr fresh.csv --require better", "needs a comparison"),
        ("evaluate model.ctr fresh.csv --k 5", "needs a group"),
        ("evaluate model.ctr fresh.csv --by devise", "did you mean 'device'"),
        ("evaluate model.ctr fresh.csv --time device", "line 2: .* is not a time"),
        ("evaluate model.ctr fresh.csv --weight w --unweighted", "not both"),
        ("evaluate model.ctr fresh.csv --report model.ctr", "also an input"),
        ("evaluate rival.ctr fresh.csv --every 1h", "needs a time column"),
        ("evaluate --scores scores.csv --score p", "needs --label"),
        (f"{SCORES} model.ctr", "MODEL does not go with --scores"),
        (f"{SCORES} --against model.ctr", "give a second --score"),
        (f"{SCORES} --score q --score p", "not 3"),
        (f"{SCORES} --score y", "both the label and a score"),
        ("replay rival.ctr fresh.csv --delay 30m", "needs a time column"),
        ("replay model.ctr fresh.csv --delay soon", "not a length of time"),
        ("replay model.ctr fresh.csv --time when", "no column 'when'"),
        ("recalibrate model.ctr fresh.csv -o model.ctr", "also an input"),
    ],
)
def test_mistakes(run, command, message):
    with pytest.raises(CTRError, match=message):
        run(command)


def test_the_recipe(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["run.py", "--rows", "4000", "--out", str(tmp_path)])
    status = runpy.run_path(Path(__file__).parents[2] / "pipelines/offline_evaluation/run.py")["main"]()
    result = strict((tmp_path / "comparison.json").read_text())
    assert result["rows"] == 1200
    assert (
        (result["comparison"]["verdict"] == "better")
        == (status == 0)
        == (tmp_path / "candidate.ctr").exists()
    )
    assert {page.name for page in tmp_path.glob("*.html")} == {"comparison.html", "replay.html"}
    assert "Online against frozen" in capsys.readouterr().out
