"""The three levels of `--effort` on every real set, beside AutoGluon for as long as `high` takes."""

import os
import sys
from pathlib import Path

from sklearn.metrics import log_loss

import ctr
from benchmarks import peers
from benchmarks.accuracy import DATASETS
from benchmarks.harness import datasets, evaluate, isolated, megabytes, run_ctr, scratch, table
from benchmarks.peers import Dataset

EFFORTS = ("quick", "normal", "high")
LEAST_SECONDS = 30  # in less, AutoGluon may finish no model


def run(quick: bool) -> str:
    root = datasets()
    if root is None:
        return "Skipped: set CTR_DATASETS to a folder of real data sets (see data/README.md)."
    run_ctr("compile")
    present = [dataset for dataset in DATASETS if (root / dataset.name).is_dir()]
    if quick:
        present = [min(present, key=lambda dataset: (root / dataset.name / "train.csv").stat().st_size)]
    losses, costs = zip(*(_compare(dataset, root / dataset.name) for dataset in present), strict=True)
    changes = ("`quick` against `normal`", "`high` against `normal`", "`high` against AutoGluon")
    seconds = [f"`{effort}`, s" for effort in EFFORTS]
    return "\n\n".join(
        [
            "Test log loss. AutoGluon has `best_quality` without stacking, and the time that `high` took, or "
            f"at least {LEAST_SECONDS} s. It needs CTR_AUTOGLUON_PYTHON, which `make bench` sets.",
            table(("Data", *(f"`{effort}`" for effort in EFFORTS), "AutoGluon", *changes), losses),
            "Training, as a whole process from file to saved model.",
            table(
                ("Data", "Members of `high`", *seconds, "Its peak memory", "Its file"), costs, text_columns=2
            ),
        ]
    )


def _compare(dataset: Dataset, source: Path) -> tuple[list[str], list[str]]:
    """This set's row in each table."""
    train, test = source / "train.csv", source / "test.csv"
    losses, usages = [], []
    with scratch() as folder:
        model = folder / "model.ctr"
        for effort in EFFORTS:
            usages.append(run_ctr("train", train, "--label", dataset.label, "--effort", effort, "-o", model))
            losses.append(evaluate(model, test)["log_loss"])
        members = ", ".join(ctr.load(model).stack_weights)
        size = model.stat().st_size
    quick, normal, high = losses
    theirs = against_theirs = ""
    if python := os.environ.get("CTR_AUTOGLUON_PYTHON"):
        limit = max(usages[-1].wall, LEAST_SECONDS)
        scores, _ = isolated(peers.fit_autogluon, dataset, train, test, limit, python=python)
        their_loss = log_loss(dataset.read(test)[1], scores)
        theirs, against_theirs = f"{their_loss:.5f}", f"{high / their_loss - 1:+.2%}"
    changes = [f"{quick / normal - 1:+.2%}", f"{high / normal - 1:+.2%}", against_theirs]
    seconds = [f"{usage.wall:.1f}" for usage in usages]
    rows = (
        [dataset.name, *(f"{loss:.5f}" for loss in losses), theirs, *changes],
        [dataset.name, members, *seconds, megabytes(usages[-1].peak_memory), megabytes(size)],
    )
    print(*rows, file=sys.stderr, flush=True)  # the whole takes over half an hour
    return rows
