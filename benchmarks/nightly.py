"""Three ways to bring yesterday's model up to date with the latest rows of a real timed log."""

from pathlib import Path

import pandas as pd

from benchmarks.harness import datasets, evaluate, run_ctr, scratch, table, warm_up

# The set, its label and its time column.
LOGS = (("avazu", "click", "hour"), ("kuairand", "is_click", "time_ms"), ("ebnerd", "click", "time"))
NEW_SHARE = 0.15


def run(quick: bool) -> str:
    root = datasets()
    if root is None:
        return "Skipped: set CTR_DATASETS to a folder of real data sets (see data/README.md)."
    warm_up()
    present = [log for log in LOGS if (root / log[0]).is_dir()][: 1 if quick else None]
    header = ("Data", "Yesterday's model", "Trained afresh", "With yesterday's spec", "Streamed")
    return (
        f"Test log loss, and seconds. Yesterday's model lacks the latest {NEW_SHARE:.0%} of the rows.\n\n"
        + table(header, [_compare(root / name, label, time) for name, label, time in present])
    )


def _compare(source: Path, label: str, time: str) -> list[str]:
    train, test = source / "train.csv", source / "test.csv"
    rows = pd.read_csv(train, dtype=str, keep_default_na=False).sort_values(time, kind="stable")
    is_new = rows[time] >= rows[time].iloc[int((1 - NEW_SHARE) * len(rows))]
    with scratch() as folder:
        old, new, spec = folder / "old.csv", folder / "new.csv", folder / "spec.toml"
        yesterday, tonight, state = folder / "yesterday.ctr", folder / "tonight.ctr", folder / "live"
        rows[~is_new].to_csv(old, index=False)
        rows[is_new].to_csv(new, index=False)
        run_ctr("train", old, "--label", label, "-o", yesterday)
        spec.write_text(run_ctr("inspect", yesterday, "--toml").stdout)
        ways = (
            (("train", train, "--label", label, "-o", tonight), tonight),
            (("train", train, "--spec", spec, "-o", tonight), tonight),
            (("stream", yesterday, new, "--state", state), state / "model.ctr"),
        )
        cells = [source.name, f"{evaluate(yesterday, test)['log_loss']:.5f}"]
        for command, model in ways:
            seconds = run_ctr(*command).wall
            cells.append(f"{evaluate(model, test)['log_loss']:.5f}, {seconds:.1f} s")
    return cells
