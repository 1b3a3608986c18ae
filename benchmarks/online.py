"""What recent activity, slates and online learning gain on real timed logs."""

import json
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import ctr
from benchmarks.harness import datasets, run_ctr, scratch, table

# The set, its label, and further options for training.
RUNS = (
    ("ebnerd", "click", ()),
    ("ebnerd", "click", ("--slate", "impression_id")),
    ("kuairand", "is_click", ()),
    ("avazu", "click", ()),
)
DELAY = ("--delay", "10m")


def run(quick: bool) -> str:
    root = datasets()
    if quick or root is None or not (root / "ebnerd").is_dir():
        return "Skipped: this needs `ebnerd` in CTR_DATASETS (see data/README.md), and has no quick form."
    with scratch() as folder:
        rows = [
            _losses(root / name, label, options, folder)
            for name, label, options in RUNS
            if (root / name).is_dir()
        ]
        header = ("Data", "Frozen", "`--live`", "Replayed", "Its calibration", "Its AUC in requests")
        test = pd.read_csv(root / "ebnerd/test.csv", dtype=str, keep_default_na=False)
        model = folder / "ebnerd.ctr"
        return "\n\n".join(
            [
                "Test log loss. A replay learns each label ten minutes late.",
                table(header, rows),
                _next_days(test, model, folder),
                _shuffled_clicks(test, model, folder),
            ]
        )


def _json(*arguments: object) -> dict[str, Any]:
    return json.loads(run_ctr(*arguments, "--json").stdout)


def _losses(data: Path, label: str, options: tuple[str, ...], folder: Path) -> list[str]:
    name = " ".join((data.name, *options))
    model, test = folder / f"{name}.ctr", data / "test.csv"
    run_ctr("train", data / "train.csv", "--label", label, *options, "-o", model)
    replay = _json("replay", model, test, *DELAY)
    online = replay["online"]
    live = _json("evaluate", model, test, "--live")
    return [
        name,
        *(f"{result['log_loss']:.5f}" for result in (replay["frozen"], live, online)),
        f"{online['calibration']:.3f}",
        f"{online['grouped_auc']:.3f}" if "grouped_auc" in online else "",
    ]


def _next_days(test: pd.DataFrame, model: Path, folder: Path) -> str:
    times = pd.to_datetime(test.time)
    days = [rows for _, rows in test.groupby((times - times[0]).dt.days)]
    (folder / "days").mkdir()
    frozen = ctr.load(model)
    rows = []
    for number, (day, following) in enumerate(pairwise(days), 1):
        day.to_csv(folder / f"days/{number}.csv", index=False)
        printed = run_ctr("stream", model, folder / "days", "--state", folder / "state", "--json").stdout
        summary = json.loads(printed.splitlines()[-1])
        published = ctr.load(folder / "state/model.ctr")
        before, after = (
            ctr.evaluate(following.click.astype(int), each.predict(following)) for each in (frozen, published)
        )
        losses = (f"{result.log_loss:.5f}" for result in (before, after))
        rows.append((number, *losses, f"{after.calibration:.3f}", f"{summary['withheld']:,}"))
    return (
        "ebnerd's test week through `ctr stream`, a day at a time. The published model then scores the whole "
        "next day with no new counts.\n\n"
    ) + table(("Days streamed", "Frozen", "Published", "Its calibration", "Rows withheld"), rows, 0)


def _shuffled_clicks(test: pd.DataFrame, model: Path, folder: Path) -> str:
    random = np.random.default_rng(0)
    clicks = test.groupby("impression_id").click.transform(lambda own: random.permutation(own.to_numpy()))
    test.assign(click=clicks).to_csv(folder / "shuffled.csv", index=False)
    prompt, late = (
        _json("replay", model, folder / "shuffled.csv", *delay)["online"]["grouped_auc"]
        for delay in ((), DELAY)
    )
    return (
        "With the clicks shuffled within each request, a replay's AUC in requests is "
        f"{prompt:.3f} with no delay, and {late:.3f} with ten minutes."
    )
