"""Should the candidate replace the incumbent, and would it pay to keep it learning?

    python pipelines/offline_evaluation/run.py [--rows N] [--out FOLDER]

The log is synthetic, and drifts. For your own, replace `periods` and the column names.
The exit status is 1 unless the candidate is better.
"""

import argparse
from pathlib import Path

import pandas as pd

import ctr
from ctr.evaluation import evaluate_model, recalibrate, replay, write_report
from ctr.simulate import Simulation, frame


def periods(rows: int) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Consecutive rows to train, recalibrate and test on. A random split would leak the future."""
    log = frame(Simulation(rows=rows, drift=0.5))
    return log[: rows * 6 // 10], log[rows * 6 // 10 : rows * 7 // 10], log[rows * 7 // 10 :]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=60_000)
    parser.add_argument("--out", type=Path, default=Path("out/offline_evaluation"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)

    past, recent, test = periods(options.rows)
    incumbent = ctr.train(past, {"members": ["ftrl"], "search": False}, label="click")
    trained = ctr.train(past, {"search": False}, label="click")
    # Both get the same fresh rows, so that the comparison is fair.
    incumbent, candidate = recalibrate(incumbent, recent), recalibrate(trained, recent)

    # One user's rows are alike, so `group` also widens the intervals to allow for that.
    result = evaluate_model(
        candidate, test, against=incumbent, name="candidate", against_name="incumbent",
        by=["device", "country"], group="user_id",
    )  # fmt: skip
    write_report(result, options.out / "comparison.html", "a synthetic log")
    (options.out / "comparison.json").write_text(result.to_json())
    verdict, gap = result.comparison.verdict, result.comparison.differences["log_loss"]
    print(f"Candidate against incumbent: {verdict} (log loss moves by {gap.low:+.4f} to {gap.high:+.4f})")

    # A model that keeps learning calibrates itself, so the replay starts from the one as trained.
    replayed = replay(trained, pd.concat([recent, test]), delay="30m", unit="user_id")
    write_report(replayed.online, options.out / "replay.html", "a synthetic log")
    print(f"Online against frozen: {replayed.verdict} (a gain of {replayed.gain:.2%} in log loss)")

    if verdict == "better":
        ctr.save(candidate, options.out / "candidate.ctr")
    print(f"The reports are in {options.out}.")
    return 0 if verdict == "better" else 1


if __name__ == "__main__":
    raise SystemExit(main())
