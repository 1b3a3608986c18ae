"""The recipes for ensembles and ranking."""

import runpy
from pathlib import Path

import numpy as np
from sklearn.datasets import dump_svmlight_file

import ctr

ROOT = Path(__file__).parents[2]


def first_figures(recipe, capsys, *arguments):
    runpy.run_path(ROOT / "pipelines" / recipe / "run.py")["main"](*map(str, arguments))
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines()[2:]]
    return {row[1].strip(): float(row[2]) for row in rows}


def test_ensembles_beat_the_base_rate(log, tmp_path, capsys):
    rows, train, test = log[0].assign(click=log[1]), tmp_path / "train.csv", tmp_path / "test.csv"
    rows[:2000].to_csv(train, index=False)
    rows[2000:].to_csv(test, index=False)
    losses = first_figures("ensembles", capsys, train, test, "click")
    base = ctr.evaluate(log[1][2000:], np.full(1000, log[1][:2000].mean())).log_loss
    assert len(losses) == 5
    assert losses["stacking"] < base
    assert max(losses.values()) < 1.05 * base


def test_ranking_on_synthetic_queries(tmp_path, capsys):
    random = np.random.default_rng(0)
    for name in ("train", "test"):
        X = random.random((600, 3))
        dump_svmlight_file(X, (4 * X[:, 0]).astype(int), str(tmp_path / name), query_id=np.arange(600) // 20)
    ndcg = first_figures("ranking", capsys, tmp_path / "train", tmp_path / "test", 30)
    assert ndcg.pop("random order") < 0.6 < 0.9 < min(ndcg.values())


def test_ranking_on_real_queries(datasets, capsys):
    ndcg = first_figures("ranking", capsys, datasets / "ranking/rank.train", datasets / "ranking/rank.test")
    assert min(ndcg["gbrank"], ndcg["lambdarank"]) >= 0.73
