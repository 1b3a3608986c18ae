"""What recent activity, slates and online learning gain on real timed logs, beside the last release."""

import json
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import ctr
from benchmarks.harness import LAST_RELEASE, datasets, isolated, measure, ours_and_released, scratch, table

# The set, its label, and further options for training. The release has none of those.
RUNS = (
    ("ebnerd", "click", ()),
    ("ebnerd", "click", ("--slate", "impression_id")),
    ("kuairand", "is_click", ()),
    ("avazu", "click", ()),
)
DELAY = ("--delay", "10m")
CANDIDATES = 100


def run(quick: bool) -> str:
    root = datasets()
    if quick or root is None or not (root / "ebnerd").is_dir():
        return "Skipped: this needs `ebnerd` in CTR_DATASETS (see data/README.md), and has no quick form."
    ours, released = ours_and_released()
    for side in (ours, released):
        _ctr(side, "compile")
    with scratch() as folder:
        rows = [
            _losses(root / name, label, options, folder, ours, released)
            for name, label, options in RUNS
            if (root / name).is_dir()
        ]
        header = ("Data", "Frozen", "`--live`", "Replayed", "Its calibration", "Its AUC in requests")
        test = pd.read_csv(root / "ebnerd/test.csv", dtype=str, keep_default_na=False)
        model = folder / "ebnerd.ctr"
        return "\n\n".join(
            [
                "Test log loss. A replay learns each label ten minutes late.",
                table((*header, f"{LAST_RELEASE}, frozen", f"{LAST_RELEASE}, replayed"), rows),
                _next_days(test, model, folder, ours),
                _shuffled_clicks(test, model, folder, ours),
                _ranking_time(test, {model: ours, folder / "ebnerd-released.ctr": released}),
            ]
        )


def _ctr(side: dict[str, str], *arguments: object) -> str:
    return measure(sys.executable, "-m", "ctr", *arguments, env=side).stdout


def _json(side: dict[str, str], *arguments: object) -> dict[str, Any]:
    return json.loads(_ctr(side, *arguments, "--json"))


def _losses(
    data: Path,
    label: str,
    options: tuple[str, ...],
    folder: Path,
    ours: dict[str, str],
    released: dict[str, str],
) -> list[str]:
    name = " ".join((data.name, *options))
    test = data / "test.csv"

    def replayed(side: dict[str, str], model: Path) -> dict[str, Any]:
        _ctr(side, "train", data / "train.csv", "--label", label, *options, "-o", model)
        return _json(side, "replay", model, test, *DELAY)

    model = folder / f"{name}.ctr"
    replay = replayed(ours, model)
    online = replay["online"]
    live = _json(ours, "evaluate", model, test, "--live")
    before = None if options else replayed(released, folder / f"{name}-released.ctr")
    return [
        name,
        *(f"{result['log_loss']:.5f}" for result in (replay["frozen"], live, online)),
        f"{online['calibration']:.3f}",
        f"{online['grouped_auc']:.3f}" if "grouped_auc" in online else "",
        *(f"{before[way]['log_loss']:.5f}" if before else "" for way in ("frozen", "online")),
    ]


def _next_days(test: pd.DataFrame, model: Path, folder: Path, ours: dict[str, str]) -> str:
    times = pd.to_datetime(test.time)
    days = [rows for _, rows in test.groupby((times - times[0]).dt.days)]
    (folder / "days").mkdir()
    frozen = ctr.load(model)
    rows = []
    for number, (day, following) in enumerate(pairwise(days), 1):
        day.to_csv(folder / f"days/{number}.csv", index=False)
        printed = _ctr(ours, "stream", model, folder / "days", "--state", folder / "state", "--json")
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


def _shuffled_clicks(test: pd.DataFrame, model: Path, folder: Path, ours: dict[str, str]) -> str:
    random = np.random.default_rng(0)
    clicks = test.groupby("impression_id").click.transform(lambda own: random.permutation(own.to_numpy()))
    test.assign(click=clicks).to_csv(folder / "shuffled.csv", index=False)
    prompt, late = (
        _json(ours, "replay", model, folder / "shuffled.csv", *delay)["online"]["grouped_auc"]
        for delay in ((), DELAY)
    )
    return (
        "With the clicks shuffled within each request, a replay's AUC in requests is "
        f"{prompt:.3f} with no delay, and {late:.3f} with ten minutes."
    )


def rank_seconds(model: Path, body: bytes) -> float:
    """The median time that the server's own code takes to parse and score a call of /rank."""
    from ctr.serving.calls import parse

    loaded = ctr.load(model, scoring_only=True)
    seconds = []
    for _ in range(2000):
        started = time.perf_counter()
        parse("rank", body).score(loaded)
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def _ranking_time(test: pd.DataFrame, models: dict[Path, dict[str, str]]) -> str:
    context = test.drop(columns=["click", "article_id"]).iloc[0].to_dict()
    candidates = [{"article_id": article} for article in test.article_id.unique()[:CANDIDATES]]
    body = json.dumps({"context": context, "candidates": candidates}).encode()
    rounds = [
        [isolated(rank_seconds, model, body, env=side)[0] for model, side in models.items()] for _ in range(7)
    ]
    now, before = np.median(rounds, axis=0)
    return (
        f"Parsing and scoring a `/rank` call of {CANDIDATES} articles takes {1000 * now:.2f} ms, "
        f"{now / before:.2f} times as long as in {LAST_RELEASE}."
    )
