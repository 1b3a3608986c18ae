"""Training on conversions that come late: accuracy beside naive and final labels, and what it costs."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import ctr
from benchmarks.harness import datasets, in_turns, run_ctr, scratch, table, warm_up
from ctr.evaluation.metrics import log_loss
from ctr.simulate import Simulation, frame

DAY = 86_400
DAYS = 14
TRUTH = "true_conversion_probability"
# The mean delays, in days, that leave about 5%, 20% and 50% of a fortnight's positives yet to come.
MEAN_DELAYS = (0.75, 3.3, 8.2)
LONGEST_DELAY = 13 * DAY
WORLDS = (0, 1, 2)
TIMED = {"columns.converted_at": "converted_at"}


def run(quick: bool) -> str:
    rows_per_day = 10_000 if quick else 40_000
    logs = [
        Simulation(
            rows=(2 if quick else DAYS) * rows_per_day, rows_per_day=rows_per_day, click_rate=0.5, truth=True,
            conversion_rate=0.1, conversion_delay=days * DAY, longest_conversion_delay=LONGEST_DELAY,
        )
        for days in MEAN_DELAYS[: 1 if quick else None]
    ]  # fmt: skip
    header = ("Yet to come", "Estimated", "Calibration, naive", "`--converted-at`", "Final labels")
    lines = [_accuracy(replace(log, world=world)) for log in logs for world in WORLDS[: 1 if quick else None]]
    parts = ["Synthetic clicks. A row for each world.", table((*header, "Gap closed"), lines, 0)]
    if not quick and (root := datasets()) and (root / "criteo-delayed").is_dir():
        parts.append(_real(root))
    return "\n\n".join([*parts, _training_time(logs[-1])])


def clicks(simulation: Simulation) -> pd.DataFrame:
    """The log's clicked rows, with their times of conversion and their true chances of it."""
    return frame(simulation).query("click == 1").drop(columns=["click", "true_probability"])


def labelled(log: pd.DataFrame) -> pd.DataFrame:
    """The same rows with a plain label, `sale`, in place of the times of conversions."""
    return log.assign(sale=log.converted_at.notna().astype(int)).drop(columns="converted_at")


def expected_loss(truth: np.ndarray, probability: np.ndarray) -> float:
    """The log loss that rows with these true chances have on average. Labels would add noise."""
    return float(-np.mean(truth * np.log(probability) + (1 - truth) * np.log1p(-probability)))


def _accuracy(simulation: Simulation) -> list[str]:
    final = clicks(simulation).drop(columns=TRUTH)
    seen = clicks(replace(simulation, censored=True)).drop(columns=TRUTH)
    later = clicks(replace(simulation, start=simulation.rows, rows=2 * simulation.rows_per_day))
    models = [
        ctr.train(labelled(seen), label="sale"),
        ctr.train(seen, TIMED),
        ctr.train(labelled(final), label="sale"),
    ]
    scores = [model.predict(later) for model in models]
    naive, ours, best = (expected_loss(later[TRUTH].to_numpy(), each) for each in scores)
    return [
        f"{1 - seen.converted_at.count() / final.converted_at.count():.1%}",
        f"{models[1].summary.conversions.share_to_come:.1%}",
        *(f"{each.mean() / later[TRUTH].mean():.3f}" for each in scores),
        f"{(naive - ours) / (naive - best):.0%} of {naive / best - 1:.2%}",
    ]


def _real(root: Path) -> str:
    test = root / "criteo-search/test.csv"
    labels = pd.read_csv(test).Sale
    delayed = root / "criteo-delayed/train.csv"
    models = {
        "`criteo-search`, final labels": ctr.train(root / "criteo-search/train.csv", label="Sale"),
        "`criteo-delayed`, naive": ctr.train(delayed, {"columns.ignore": ["sale_timestamp"]}, label="Sale"),
        "`criteo-delayed`, `--converted-at`": ctr.train(
            delayed, {"columns.converted_at": "sale_timestamp"}, label="Sale"
        ),
    }
    scores = {name: model.predict(test) for name, model in models.items()}
    lines = [(name, f"{each.mean():.5f}", f"{log_loss(labels, each):.5f}") for name, each in scores.items()]
    return table(("Trained on", "Mean score", "Test log loss"), lines)


def _training_time(simulation: Simulation) -> str:
    warm_up()
    lines = []
    for share in (0.05, 1, 6):
        sized = replace(simulation, rows=round(share * simulation.rows), censored=True)
        sized = replace(sized, rows_per_day=round(max(share, 1) * simulation.rows_per_day))
        with scratch() as folder:
            log = clicks(sized).drop(columns=TRUTH)
            log.to_csv(folder / "timed.csv", index=False)
            labelled(clicks(replace(sized, censored=False)).drop(columns=TRUTH)).to_csv(
                folder / "plain.csv", index=False
            )
            train = partial(run_ctr, "train", "-o", folder / "model.ctr")
            plain, timed = in_turns(
                3,
                partial(train, folder / "plain.csv", "--label", "sale"),
                partial(train, folder / "timed.csv", "--converted-at", "converted_at"),
            )
        lines.append((f"{len(log):,}", f"{plain.wall:.1f} s", f"{timed.wall / plain.wall:.2f}"))
    return table(("Rows", "`ctr train`, final labels", "`--converted-at`, as a ratio"), lines, 0)
