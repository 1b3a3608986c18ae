"""Training on conversions that come late: accuracy beside naive and final labels, and what it costs."""

from collections.abc import Iterator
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
MEAN_DELAYS = (0.55, 2.4, 6.8)
LONGEST_DELAY = 13 * DAY
TIMED = {"columns.converted_at": "converted_at"}


def run(quick: bool) -> str:
    rows_per_day = 10_000 if quick else 40_000
    log = Simulation(
        rows=(2 if quick else DAYS) * rows_per_day, rows_per_day=rows_per_day, click_rate=0.5, truth=True,
        conversion_rate=0.1, conversion_delay=MEAN_DELAYS[1] * DAY, longest_conversion_delay=LONGEST_DELAY,
    )  # fmt: skip
    parts = [_accuracy([replace(log, world=world, seed=world) for world in range(1 if quick else 3)])]
    if not quick and (root := datasets()) and (root / "criteo-delayed").is_dir():
        parts.append(_real(root))
    return "\n\n".join([*parts, _training_time(log, quick)])


def clicks(simulation: Simulation) -> pd.DataFrame:
    """The log's clicked rows, with their times of conversion and their true chances of it."""
    return frame(simulation).query("click == 1").drop(columns=["click", "true_probability"])


def labelled(log: pd.DataFrame) -> pd.DataFrame:
    """The same rows with a plain label, `sale`, in place of the times of conversions."""
    return log.assign(sale=log.converted_at.notna().astype(int)).drop(columns="converted_at")


def expected_loss(truth: np.ndarray, probability: np.ndarray) -> float:
    """The log loss that rows with these true chances have on average. Labels would add noise."""
    return float(-np.mean(truth * np.log(probability) + (1 - truth) * np.log1p(-probability)))


def _accuracy(worlds: list[Simulation]) -> str:
    figures = pd.DataFrame([line for world in worlds for line in _figures_by_delay(world)])
    lines = []
    for _, same_delay in figures.groupby("mean_delay"):
        mean = same_delay.mean()
        gap = mean.naive_loss - mean.final_loss
        calibrations = (same_delay[f"{name}_calibration"] for name in ("naive", "ours", "final"))
        lines.append((
            f"{mean.to_come:.1%}", f"{mean.estimated:.1%}",
            *(f"{each.min():.2f} to {each.max():.2f}" for each in calibrations),
            f"{gap / mean.final_loss:.1%}",
            *(f"{(mean.naive_loss - loss) / gap:.0%}" for loss in (mean.ours_loss, mean.thinned_loss)),
        ))  # fmt: skip
    header = (
        "Yet to come", "Estimated", "Calibration, naive", "`--converted-at`", "Final labels",
        "Gap in log loss", "Closed", "Closed by as many final positives",
    )  # fmt: skip
    return f"Synthetic clicks, in {len(worlds)} worlds.\n\n{table(header, lines, 0)}"


def _figures_by_delay(world: Simulation) -> Iterator[dict[str, float]]:
    final = labelled(clicks(world).drop(columns=TRUTH))  # whether a row converts does not depend on the delay
    final_model = ctr.train(final, label="sale")
    later = clicks(replace(world, start=world.rows, rows=2 * world.rows_per_day))
    truth = later[TRUTH].to_numpy()
    for days in MEAN_DELAYS:
        seen = clicks(replace(world, conversion_delay=days * DAY, censored=True)).drop(columns=TRUTH)
        share_seen = seen.converted_at.count() / final.sale.sum()
        models = {
            "naive": ctr.train(labelled(seen), label="sale"),
            "ours": ctr.train(seen, TIMED),
            "final": final_model,
            # No method can use the positives that have not come. This shows what the lack of them costs.
            "thinned": ctr.train(final.sample(frac=share_seen, random_state=0).sort_index(), label="sale"),
        }
        estimated = models["ours"].summary.conversions.share_to_come
        figures = {"mean_delay": days, "to_come": 1 - share_seen, "estimated": estimated}
        for name, model in models.items():
            probability = model.predict(later)
            figures[f"{name}_loss"] = expected_loss(truth, probability)
            figures[f"{name}_calibration"] = probability.mean() / truth.mean()
        yield figures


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


def _training_time(simulation: Simulation, quick: bool) -> str:
    warm_up()
    lines = []
    for days, rows_per_day in ((3, 10_000), (DAYS, 40_000), (DAYS, 240_000))[: 1 if quick else None]:
        sized = replace(simulation, rows=days * rows_per_day, rows_per_day=rows_per_day, censored=True)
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
