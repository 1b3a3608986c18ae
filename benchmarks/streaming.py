"""`ctr stream` on synthetic logs: speed beside river, memory over time, and loss under drift."""

import csv
import json
import time
from dataclasses import replace
from itertools import islice, product
from pathlib import Path
from typing import Any

from benchmarks.harness import (
    Usage,
    datasets,
    evaluate,
    isolated,
    megabytes,
    run_ctr,
    scratch,
    simulated,
    table,
    warm_up,
)
from ctr.simulate import Simulation, write_events

_ACTIVITY = 'features.activity=[["ad_id"], ["user_id", "ad_id"]]'


def run(quick: bool) -> str:
    warm_up()
    return "\n\n".join(part(quick) for part in (_speed, _memory, _drift, _real_logs))


def _train(rows: Simulation | Path, folder: Path, *options: str) -> Path:
    run_ctr(
        "train",
        rows if isinstance(rows, Path) else simulated(rows),
        "--label",
        "click",
        "--epochs",
        1,
        *options,
        "-o",
        folder / "first.ctr",
    )
    return folder / "first.ctr"


def _stream(model: Path, source: Path, *options: object) -> tuple[dict[str, Any], list[dict], Usage]:
    """The summary, the other reports, and what the process took."""
    with scratch() as state:
        used = run_ctr("stream", model, source, "--state", state, "--json", *options)
    *reports, summary = map(json.loads, used.stdout.splitlines())
    if any(report["event"] == "hold" for report in reports) or summary["bad_events"] or summary["skipped"]:
        raise RuntimeError(f"not every row was learned: {summary}")
    return summary, reports, used


def river_seconds(path: Path, rows: int) -> float:
    """The time that river's FFM takes to predict and learn these rows, which are parsed beforehand."""
    from river import facto

    model = facto.FFMClassifier(n_factors=4, seed=0)
    with open(path) as file:
        records = [(int(record.pop("click")), record) for record in islice(csv.DictReader(file), rows)]
    started = time.perf_counter()
    for label, record in records:
        features = {name: value for name, value in record.items() if value}
        model.predict_proba_one(features)
        model.learn_one(features, label)
    return time.perf_counter() - started


def _speed(quick: bool) -> str:
    live = Simulation(5_000 if quick else 500_000, seed=1, shape="criteo")
    river_rows = 20 if quick else 200
    river_rate = river_rows / isolated(river_seconds, simulated(live), river_rows)[0]
    rows = [("river `FFMClassifier`, 4 factors", f"{river_rows:,}", f"{river_rate:,.0f}", "1")]
    with scratch() as folder:
        model = _train(Simulation(2_000 if quick else 20_000, shape="criteo"), folder)
        for name, options in (("defaults", ()), ("no refresh", ("--refresh-rows", 0))):
            rate = live.rows / _stream(model, simulated(live), *options)[2].wall
            rows.append(
                (f"`ctr stream`, {name}", f"{live.rows:,}", f"{rate:,.0f}", f"{rate / river_rate:,.0f}")
            )
    return (
        "Predict, then learn, on synthetic Criteo-shaped rows. `ctr stream` runs the default members, and is "
        "timed as a whole process, with parsing and checkpoints; river's time is that of its loop alone.\n\n"
    ) + table(("", "Rows", "Rows a second", "Times river"), rows)


def _memory(quick: bool) -> str:
    live, rows = Simulation(start=20_000, drift=1.0, rows_per_day=1_000_000), []
    with scratch() as folder:
        model = _train(replace(live, rows=2_000 if quick else 20_000, start=0), folder, "--set", _ACTIVITY)
        for impressions in (2_000, 10_000) if quick else (430_000, 4_300_000):
            write_events(replace(live, rows=impressions), folder / "events.jsonl")
            summary, _, used = _stream(model, folder / "events.jsonl", "--window", "30m", "--refresh-rows", 0)
            events = summary["events"]
            rows.append((f"{events:,}", f"{events / used.wall:,.0f}", megabytes(used.peak_memory)))
    return (
        "Joining and learning synthetic impressions and clicks, with `--window 30m --refresh-rows 0`, "
        "and recent activity for ads and for pairs of user and ad. "
        "Every request id is new, and the ids of users and ads turn over every 100,000 rows.\n\n"
    ) + table(("Events", "Events a second", "Peak memory"), rows, text_columns=0)


def _drift(quick: bool) -> str:
    trained, streamed, period = (2_000, 6_000, 2_000) if quick else (20_000, 100_000, 20_000)
    losses = []
    for shape, change in product(("ads", "criteo"), ("gradual", "sudden")):
        past = Simulation(trained, shape=shape, drift=float(change == "gradual"))
        log = simulated(replace(past, rows=streamed, start=trained, world=int(change == "sudden")))
        with scratch() as folder:
            model = _train(past, folder)
            frozen, online = evaluate(model, log), _stream(model, log, "--refresh-rows", 0)[0]
            refreshed, reports, _ = _stream(model, log, "--refresh-rows", period)
        swaps = [report["swapped"] for report in reports if report["event"] == "refresh"]
        figures = (f"{result['log_loss']:.5f}" for result in (frozen, online, refreshed))
        losses.append((shape, change, *figures, f"{sum(swaps)} of {len(swaps)}"))
    return (
        f"Log loss on {streamed:,} synthetic rows, after training on the {trained:,} before them. Each row "
        "is predicted, then learned. Under gradual drift, effects and ids turn over every 100,000 rows; "
        "in a sudden change, all effects are drawn anew where training ends.\n\n"
    ) + table(("Shape", "Drift", "Frozen", "Online", f"Refresh every {period:,} rows", "Swaps"), losses, 2)


def _real_logs(quick: bool) -> str:
    root, rows = datasets(), []
    for name in ("avazu",) if quick else ("avazu", "ebnerd"):
        if root and (root / name).is_dir():
            with scratch() as folder:
                model, both = _train(root / name / "train.csv", folder), folder / "log"
                both.mkdir()
                for at, part in enumerate(("train", "test")):
                    (both / f"{at}.csv").symlink_to(root / name / f"{part}.csv")
                printed = run_ctr("stream", model, both, "--state", folder / "state", "--json").stdout
            *reports, summary = map(json.loads, printed.splitlines())
            holds = sum(report["event"] == "hold" for report in reports)
            rows.append((name, f"{summary['skipped']:,}", f"{summary['rows']:,}", holds))
    return "Real logs, streamed from the first training row to the last test row.\n\n" + table(
        ("Data", "Skipped", "Learned", "Holds"), rows
    )
