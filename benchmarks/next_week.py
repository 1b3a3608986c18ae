"""A model of six days of news clicks, used in the week after, when most articles are new."""

import ctr
from benchmarks.harness import datasets, evaluate, run_ctr, scratch, table, warm_up
from ctr.evaluation import replay

MEMORIES = {"In memory": "2GB", "Out of core, 256MB": "256MB", "Out of core, 64MB": "64MB"}
HEADER = ("Training", "CPU s", "Reported NE", "Test NE", "Test log loss", "Calibration", "Replayed", "Gain")


def run(quick: bool) -> str:
    root = datasets()
    if quick or root is None or not (root / "ebnerd").is_dir():
        return "Skipped: this needs `ebnerd` in CTR_DATASETS (see data/README.md), and has no quick form."
    train, test = root / "ebnerd/train.csv", root / "ebnerd/test.csv"
    warm_up()
    rows = []
    with scratch() as folder:
        for title, memory in MEMORIES.items():
            path = folder / f"{memory}.ctr"
            usage = run_ctr("train", train, "--label", "click", "--memory", memory, "-o", path)
            model, frozen = ctr.load(path), evaluate(path, test)
            replayed = replay(model, test, delay="10m")
            rows.append(
                (
                    title,
                    f"{usage.cpu:.0f}",
                    f"{model.summary.scores[-1].normalized_entropy:.3f}",
                    f"{frozen['normalized_entropy']:.3f}",
                    f"{frozen['log_loss']:.5f}",
                    f"{frozen['calibration']:.3f}",
                    f"{replayed.online.log_loss:.5f}",
                    f"{replayed.gain:.1%}",
                )
            )
    return (
        "`ctr train` on ebnerd, told only the label and `--memory`. The reported normalized entropy (NE) "
        "is the closing table's. The replay learns each test row ten minutes after it was scored.\n\n"
    ) + table(HEADER, rows)
