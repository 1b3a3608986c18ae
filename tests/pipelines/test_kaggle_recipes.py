"""The Kaggle recipes, the paper's comparison and the news recipe, each on a small input."""

import re
import sys

import pandas as pd

from ctr.evaluation.metrics import auc
from ctr.simulate import Simulation, frame
from tests.online.news import news
from tests.pipelines.running import RECIPES, run

QUICK = ["--epochs", "2", "--threads", "1", "--set", "gbdt.trees=40"]


def test_criteo_on_synthetic_rows_in_kaggles_layout(tmp_path):
    log = frame(Simulation(rows=4000, shape="criteo"))
    log[:3000].to_csv(tmp_path / "train.txt", sep="\t", header=False, index=False)
    log[3000:].drop(columns="click").to_csv(tmp_path / "test.txt", sep="\t", header=False, index=False)
    run(
        RECIPES / "criteo/run.sh", tmp_path / "train.txt", tmp_path / "test.txt", tmp_path / "out.csv", *QUICK
    )
    submission = pd.read_csv(tmp_path / "out.csv")
    assert submission.columns.tolist() == ["Id", "Predicted"]
    assert submission.Id.tolist() == list(range(60_000_000, 60_001_000))
    assert auc(log.click[3000:], submission.Predicted) > 0.55


def test_criteo_on_kaggles_own_files(datasets, tmp_path):
    train, test = (datasets / "criteo" / f"kaggle-{part}.txt" for part in ("train", "test"))
    run(RECIPES / "criteo/run.sh", train, test, tmp_path / "out.csv", *QUICK)
    assert len(pd.read_csv(tmp_path / "out.csv")) == len(test.read_text().splitlines())


def test_avazu(datasets, tmp_path):
    train, test = (datasets / "avazu" / f"{part}.csv" for part in ("train", "test"))
    run(RECIPES / "avazu/run.sh", train, test, tmp_path / "out.csv", *QUICK)
    submission, truth = (pd.read_csv(path, dtype={"id": str}) for path in (tmp_path / "out.csv", test))
    assert submission.columns.tolist() == ["id", "click"]
    assert submission.id.equals(truth.id)
    assert auc(truth.click, submission.click) > 0.65


def test_he_et_al(tmp_path):
    log = frame(Simulation(rows=10_000))
    log[:6000].to_csv(tmp_path / "train.csv", index=False)
    log[6000:].to_csv(tmp_path / "test.csv", index=False)
    table = run(
        sys.executable, RECIPES / "he_et_al/run.py", tmp_path / "train.csv", tmp_path / "test.csv", "click"
    )
    entropies = [float(line.split("|")[2]) for line in table.splitlines()[2:]]
    assert len(entropies) == 5
    assert all(0.8 < entropy < 1 for entropy in entropies)


def test_news(tmp_path):
    log = news(3000)
    log[:10_000].to_csv(tmp_path / "train.csv", index=False)
    log[10_000:].to_csv(tmp_path / "test.csv", index=False)
    files = (tmp_path / name for name in ("train.csv", "test.csv", "model.ctr"))
    printed = run(RECIPES / "news/run.sh", *files, "--members", "gbdt,ftrl")
    frozen, live, replayed = map(float, re.findall(r"AUC within groups is (0.\d+)", printed))
    assert frozen + 0.1 < live < replayed
