"""The default stack on ever more synthetic Criteo-shaped rows: time, memory, disk and loss."""

from dataclasses import replace

from sklearn.metrics import log_loss

from benchmarks.harness import evaluate, megabytes, run_ctr, scratch, simulated, table, warm_up
from ctr.simulate import Simulation, frame, write

SIZES, QUICK_SIZES, HUGE = (1_000_000, 10_000_000), (5_000, 50_000), 45_000_000


def run(quick: bool, huge: bool = False) -> str:
    test = Simulation(5_000 if quick else 200_000, seed=1, shape="criteo")
    truth = frame(replace(test, truth=True))
    best = log_loss(truth.click, truth.true_probability)
    warm_up()
    rows, seconds = [], []
    sizes = (QUICK_SIZES if quick else SIZES) + (HUGE,) * huge
    for size in sizes:
        with scratch() as folder:
            log, model = folder / "train.csv", folder / "model.ctr"
            write(Simulation(size, shape="criteo"), log)
            used = run_ctr("train", log, "--label", "click", "-o", model)
            loss = evaluate(model, simulated(test))["log_loss"]
            taken = (log.stat().st_size, used.peak_memory, used.peak_disk, model.stat().st_size)
        seconds.append(used.wall)
        rows.append(
            (f"{size:,}", f"{used.wall:.1f}", f"{used.wall / seconds[0]:.1f}",
             *map(megabytes, taken),
             f"{loss:.4f}", f"{loss / best - 1:.1%}")
        )  # fmt: skip
    header = (
        "Rows", "Seconds", "Times the first", "CSV file", "Peak memory", "Peak disk", "Model file",
        "Log loss", "Above the best possible",
    )  # fmt: skip
    return (
        "`ctr train` with defaults on synthetic Criteo-shaped rows, whole process. Peak disk is the growth "
        "of the temporary folder's file system, model file included. "
        f"Log loss is on {test.rows:,} other rows, where the true probabilities score {best:.4f}.\n\n"
    ) + table(header, rows, text_columns=0)
