"""Training on rows that count impressions, beside as many plain rows."""

import numpy as np

from benchmarks.harness import in_turns, run_ctr, scratch, table, warm_up
from ctr.simulate import Simulation, frame

IMPRESSIONS = 1000


def run(quick: bool) -> str:
    warm_up()
    log = frame(Simulation(3000 if quick else 100_000, shape="criteo", truth=True))
    clicks = np.random.default_rng(0).binomial(IMPRESSIONS, log.pop("true_probability"))
    with scratch() as folder:
        log.to_csv(folder / "plain.csv", index=False)
        log.assign(click=clicks, shown=IMPRESSIONS).to_csv(folder / "counts.csv", index=False)
        options = ("--label", "click", "-o", folder / "model.ctr")
        plain, counts = in_turns(
            1,
            lambda: run_ctr("train", folder / "plain.csv", *options),
            lambda: run_ctr("train", folder / "counts.csv", "--impressions", "shown", *options),
        )
    lines = [
        (f"{len(log) * each:,}", f"{used.wall:.1f}", f"{used.wall / plain.wall:.2f}")
        for each, used in ((1, plain), (IMPRESSIONS, counts))
    ]
    return f"Defaults on {len(log):,} synthetic Criteo-shaped rows, whole process.\n\n" + table(
        ("Impressions", "Seconds", "Ratio"), lines
    )
