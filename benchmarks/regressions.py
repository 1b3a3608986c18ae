"""Our defaults on every real set, beside those of the last release: test loss, and the time to train."""

import json
import sys
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np

import ctr
from benchmarks.harness import (
    LAST_RELEASE,
    Usage,
    datasets,
    in_turns,
    isolated,
    measure,
    ours_and_released,
    scratch,
    table,
)

RUNS = 3


@dataclass(frozen=True)
class ClickLog:
    """A real set that `ctr train` takes. `files` is its path, with {} for "train" or "test"."""

    name: str
    options: str = ""
    files: str = ""

    def path(self, root: Path, part: str) -> Path:
        return root / (self.files or f"{self.name}/{{}}.csv").format(part)


LOGS = (
    ClickLog("criteo", "--label click"),
    ClickLog("avazu", "--label click"),
    ClickLog("amazon", "--label ACTION"),
    ClickLog("open-bandit", "--label click"),
    ClickLog("ipinyou", "--label IsClick"),
    ClickLog("ebnerd", "--label click"),
    ClickLog("ml-1m", "--label Label"),
    ClickLog("kuairand", "--label is_click"),
    ClickLog("criteo-search", "--label Sale"),
    ClickLog("criteo-delayed", "--label Sale --ignore sale_timestamp"),
    ClickLog("hillstrom", "--label visit"),
    ClickLog("hillstrom-funnel", "--label conversion --ignore visit"),
    ClickLog("formats: rcv1", files="formats/rcv1-{}.vw"),
    ClickLog("formats: agaricus", files="formats/agaricus-{}.libsvm"),
    ClickLog("formats: xlearn", files="formats/xlearn-{}.ffm"),
)


@cache
def run(quick: bool) -> str:
    """Return the table. It is measured once in a run, since the accuracy benchmark ends with it too."""
    root = datasets()
    if root is None:
        return "Skipped: set CTR_DATASETS to a folder of real data sets (see data/README.md)."
    sides = ours_and_released()
    runs = 1 if quick else RUNS
    logs = [log for log in LOGS if log.path(root, "train").exists()]
    if quick:
        logs = [min(logs, key=lambda log: log.path(root, "train").stat().st_size)]
    for side in sides:
        _ctr(side, "compile")
    rows = [_compare_training(log, root, sides, runs) for log in logs]
    if (root / "ranking").is_dir():
        rows.append(_compare_ranking(root / "ranking", sides, runs))
    header = ("Data", "Test loss", LAST_RELEASE, "Change", "Seconds", LAST_RELEASE, "Ratio")
    return (
        f"Against release {LAST_RELEASE}. The loss is log loss, or for `ranking` 1 - NDCG@10 of a "
        f"`LeafEncoder`. Each side runs {runs} times, taking turns. Log loss is the mean over as many seeds, "
        "and times are the median of whole processes.\n\n"
    ) + table(header, rows)


def _ctr(side: dict[str, str], *arguments: object) -> Usage:
    return measure(sys.executable, "-m", "ctr", *arguments, env=side)


def _compare_training(log: ClickLog, root: Path, sides: list[dict[str, str]], runs: int) -> list[str]:
    """Each run has another seed, since a small set's loss moves by up to 0.5% from one seed to the next."""
    losses: list[list[float]] = [[] for _ in sides]

    def train(side: dict[str, str], losses_so_far: list[float]) -> Usage:
        with scratch() as folder:
            model = folder / "model.ctr"
            options = (*log.options.split(), "--set", f"seed={len(losses_so_far)}")
            usage = _ctr(side, "train", log.path(root, "train"), *options, "-o", model)
            report = _ctr(side, "evaluate", model, log.path(root, "test"), "--json").stdout
        losses_so_far.append(json.loads(report)["log_loss"])
        return usage

    usages = in_turns(runs, *(partial(train, *pair) for pair in zip(sides, losses, strict=True)))
    return _row(log.name, np.mean(losses, axis=1).tolist(), usages)


def _compare_ranking(folder: Path, sides: list[dict[str, str]], runs: int) -> list[str]:
    def fit(side: dict[str, str]) -> tuple[float, Usage]:
        return isolated(_ranking_loss, folder, env=side)

    losses = [fit(side)[0] for side in sides]
    return _row("ranking", losses, in_turns(runs, *(lambda side=side: fit(side)[1] for side in sides)))


def _ranking_loss(folder: Path) -> float:
    from sklearn.datasets import load_svmlight_files

    def queries(part: str) -> np.ndarray:
        sizes = np.loadtxt(folder / f"rank.{part}.query", int)
        return np.arange(len(sizes)).repeat(sizes)

    train, grades, test, test_grades = load_svmlight_files([folder / "rank.train", folder / "rank.test"])
    ranker = ctr.LeafEncoder(trees=100).fit(train, grades, groups=queries("train"))
    return 1 - ctr.ndcg(test_grades, ranker.predict(test), queries("test"))


def _row(name: str, losses: list[float], usages: list[Usage]) -> list[str]:
    loss, released_loss = losses
    seconds, released_seconds = (usage.wall for usage in usages)
    return [
        name,
        f"{loss:.5f}",
        f"{released_loss:.5f}",
        f"{loss / released_loss - 1:+.2%}",
        f"{seconds:.1f}",
        f"{released_seconds:.1f}",
        f"{seconds / released_seconds:.2f}",
    ]
