"""Finding leaves on one thread, beside LightGBM's `pred_leaf` on the same trees. The rows are synthetic."""

import timeit
from collections.abc import Callable
from functools import partial
from time import process_time

import lightgbm
import numpy as np

from ctr.members.trees import flatten

FEATURES = 65  # Criteo's 13 numbers, and a count and a click rate for each of its 26 categories
TRAINING_ROWS = 10_000


def run(quick: bool) -> str:
    X, y = _rows(TRAINING_ROWS if quick else 200_000)
    lines = [
        "| Trees | Leaves a tree | Rows a call | Ours, µs a row | LightGBM, µs a row | Ratio |",
        "|--:|--:|--:|--:|--:|--:|",
    ]
    for trees, leaves in ((30, 16), (300, 16), (100, 127)):
        settings = {"objective": "binary", "num_leaves": leaves, "num_threads": 1, "verbosity": -1}
        booster = lightgbm.train(settings, lightgbm.Dataset(X[:TRAINING_ROWS], y[:TRAINING_ROWS]), trees)
        ours, theirs = flatten(booster).leaves, partial(booster.predict, pred_leaf=True, num_threads=1)
        for batches in (X[None], X[:2000, None]):
            np.testing.assert_array_equal(ours(batches[0]), theirs(batches[0]))
            our_time, their_time = (_microseconds_a_row(find, batches) for find in (ours, theirs))
            lines.append(
                f"| {trees} | {leaves} | {batches.shape[1]:,} | {our_time:.2f} | {their_time:.2f} "
                f"| {their_time / our_time:.1f} |"
            )
    return "\n".join(lines)


def _rows(count: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    X = random.standard_normal((count, FEATURES), np.float32)
    logit = X @ random.normal(0, 0.15, FEATURES) + X[:, 0] * X[:, 1] - 1
    X[:, :13][random.random((count, 13)) < 0.2] = np.nan
    return X, random.logistic(size=count) < logit


def _microseconds_a_row(find: Callable[[np.ndarray], np.ndarray], batches: np.ndarray) -> float:
    seconds = min(timeit.repeat(lambda: list(map(find, batches)), timer=process_time, number=1, repeat=3))
    return 1e6 * seconds / (batches.shape[0] * batches.shape[1])


if __name__ == "__main__":
    print(run(quick=False))
