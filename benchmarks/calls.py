"""Everyday calls on a real log: scoring beside LightGBM, start-up beside CatBoost, and a delayed replay."""

import sys
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import lightgbm
import pandas as pd

import ctr
from benchmarks.accuracy import DATASETS
from benchmarks.harness import datasets, in_turns, measure, run_ctr, scratch, table, warm_up

KUAIRAND = next(dataset for dataset in DATASETS if dataset.name == "kuairand")
TREES, ROUNDS = 300, 5
ROWS_OF_COMMAND = 100


def run(quick: bool) -> str:
    root = datasets()
    if quick or root is None or not (root / KUAIRAND.name).is_dir():
        return "Skipped: this needs `kuairand` in CTR_DATASETS (see data/README.md), and has no quick form."
    warm_up()
    train, test = root / KUAIRAND.name / "train.csv", root / KUAIRAND.name / "test.csv"
    frame = pd.read_csv(test)
    with scratch() as folder:
        path, few = folder / "model.ctr", folder / "few.csv"
        run_ctr("train", train, "--label", KUAIRAND.label, "-o", path)
        frame[:ROWS_OF_COMMAND].to_csv(few, index=False)
        ours, theirs = in_turns(
            ROUNDS,
            partial(run_ctr, "predict", path, few, "-o", folder / "scores.csv"),
            partial(measure, sys.executable, "-c", "import catboost"),
        )
        replay = partial(run_ctr, "replay", path, test)
        at_once, delayed = in_turns(3, replay, partial(replay, "--delay", "1s"))
        model = ctr.load(path)
        booster, prepared = _lightgbm(train, test)
        rows = [_compare(model, frame[:size], booster, prepared[:size]) for size in (1, 100, len(frame))]
    return "\n\n".join(
        [
            f"Milliseconds for a call, best of {ROUNDS} rounds. LightGBM has {TREES} trees, and a frame "
            "of numbers, in which the categories have been coded beforehand.",
            table(("Rows", "ctr, frame", "ctr, dicts", "LightGBM, frame", "Its time over our frame's"), rows),
            f"`ctr predict` takes {ours.wall:.2f} s on {ROWS_OF_COMMAND} rows, and `import catboost` alone "
            f"takes {theirs.wall:.2f} s: a ratio of {theirs.wall / ours.wall:.2f}.",
            f"`ctr replay --delay 1s` takes {delayed.wall:.1f} s, which is {delayed.wall / at_once.wall:.2f} "
            "times as long as with no delay.",
        ]
    )


def _lightgbm(train: Path, test: Path) -> tuple[lightgbm.Booster, pd.DataFrame]:
    """A booster with default trees, and the test rows as codes, which it takes far quicker than text."""
    rows, labels, categories = KUAIRAND.read(train)
    later = KUAIRAND.read(test)[0]
    for name in categories:
        rows[name], values = pd.factorize(rows[name])
        later[name] = values.get_indexer(later[name])
    training_set = lightgbm.Dataset(rows, labels, categorical_feature=categories)
    return lightgbm.train({"objective": "binary", "verbosity": -1}, training_set, TREES), later.copy()


def _compare(
    model: ctr.Model, frame: pd.DataFrame, booster: lightgbm.Booster, prepared: pd.DataFrame
) -> list[str]:
    """This size's row in the table."""
    ours, from_dicts, theirs = _best_seconds(
        1 if len(frame) > 1000 else 50,
        partial(model.predict, frame),
        partial(model.predict, frame.to_dict("records")),
        partial(booster.predict, prepared),
    )
    times = [f"{1000 * seconds:,.1f}" for seconds in (ours, from_dicts, theirs)]
    return [f"{len(frame):,}", *times, f"{theirs / ours:.1f}"]


def _best_seconds(repeats: int, *calls: Callable[[], object]) -> list[float]:
    """Each call's best time. They take turns, so that a slow spell of the machine hits all."""
    rounds = [[timeit.timeit(call, number=repeats) / repeats for call in calls] for _ in range(ROUNDS)]
    return [min(own) for own in zip(*rounds, strict=True)]
