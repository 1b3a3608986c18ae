"""Training on a local Dask cluster: loss by shards, speed by workers, and memory."""

import resource
import sys
import time
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import ctr
from benchmarks.harness import (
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
from ctr import cluster
from ctr.simulate import Simulation

ROWS, MEMORY_ROWS, QUICK_ROWS = 1_000_000, (500_000, 2_000_000), 4_000
# A budget that the smaller input already fills; the search and large trees would only add fixed costs.
LEAN = {"memory": "256MB", "search": False, "gbdt.trees": 20}
QUICK = LEAN | {"members": ["gbdt", "ftrl"], "leaves.trees": 5}


@dataclass(frozen=True)
class Run:
    wall: float
    peak_memory: int
    """Of the largest worker."""
    tasks: Counter[str]
    nbytes: Counter[str]
    """Of the tasks' results."""

    def mean_bytes(self, task: str) -> float:
        return self.nbytes[task] / self.tasks[task]


def run(quick: bool) -> str:
    warm_up()
    settings, rows = (QUICK, QUICK_ROWS) if quick else ({}, ROWS)
    log = simulated(Simulation(rows, shape="criteo"))
    test = simulated(Simulation(rows // 10, seed=1, shape="criteo"))
    _trained(simulated(Simulation(QUICK_ROWS)), QUICK, 1, 2)  # compiles the kernels that merge
    simulation, two = _losses(f"{rows:,} synthetic rows", log, test, settings)
    losses = [simulation]
    if (folder := datasets()) and not quick:
        losses.insert(0, _losses("criteo", folder / "criteo/train.csv", folder / "criteo/test.csv", {})[0])
    one = _trained(log, settings, 1, 8)
    sizes = (QUICK_ROWS, 2 * QUICK_ROWS) if quick else MEMORY_ROWS
    lean = [_trained(simulated(Simulation(n, shape="criteo")), QUICK if quick else LEAN, 2, 8) for n in sizes]
    return "\n\n".join(
        (
            "Test log loss, and its change from one machine's. One shard alone is an eighth of the rows.",
            table(("Data", "One machine", "8 shards", "32 shards", "One shard alone"), losses),
            f"{rows:,} synthetic Criteo-shaped rows in 8 shards, on one-thread workers, with their start.",
            table(
                ("Workers", "Seconds", "Speed-up"),
                [(n, f"{each.wall:.0f}", f"{one.wall / each.wall:.2f}") for n, each in ((1, one), (2, two))],
                text_columns=0,
            ),
            f"Synthetic Criteo-shaped rows in 8 shards on two workers, with `--memory {LEAN['memory']}` "
            "and no search. A round sends the tables to each worker, and each shard's change back.",
            _memory_table(sizes, lean),
        )
    )


def _losses(name: str, log: Path, test: Path, settings: dict) -> tuple[list[str], Run]:
    """A row of the table, and the run with 8 shards."""
    options = [word for key, value in settings.items() for word in ("--set", f"{key}={_toml(value)}")]
    with scratch() as folder:
        models = [folder / name for name in ("whole", "8", "32", "eighth")]
        with log.open("rb") as lines:
            count = sum(1 for _ in lines)
            lines.seek(0)
            (folder / "eighth.csv").write_bytes(b"".join(islice(lines, 1 + count // 8)))
        for data, model in ((log, models[0]), (folder / "eighth.csv", models[3])):
            run_ctr("train", data, "--label", "click", "-o", model, *options)
        eight, _ = (_trained(log, settings, 2, shards, folder / str(shards)) for shards in (8, 32))
        whole, *others = (evaluate(model, test)["log_loss"] for model in models)
    return [name, f"{whole:.5f}", *(f"{loss:.5f} ({loss / whole - 1:+.2%})" for loss in others)], eight


def _toml(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else repr(value)


def _trained(log: Path, settings: dict, workers: int, shards: int, model: Path | None = None) -> Run:
    with scratch() as folder:
        return isolated(train_here, log, settings, workers, shards, model or folder / "model")[0]


def train_here(log: Path, settings: dict, workers: int, shards: int, model: Path) -> Run:
    from distributed import get_task_stream

    started = time.perf_counter()
    with cluster.connect("local", workers) as local:
        with get_task_stream(local.client) as stream:
            ctr.save(cluster.train(local, log, settings, label="click", shards=shards), model)
            wall = time.perf_counter() - started
        usage = local.client.run(resource.getrusage, resource.RUSAGE_SELF)
    peak = max(each.ru_maxrss for each in usage.values()) * (1 if sys.platform == "darwin" else 1024)
    found = Run(wall, peak, Counter(), Counter())
    for task in stream.data:
        name = task["key"].partition("-")[0]
        found.tasks[name] += 1
        found.nbytes[name] += task["nbytes"]
    return found


def _memory_table(sizes: tuple[int, ...], runs: list[Run]) -> str:
    header = ("Rows", "Peak memory of a worker", "Mean tables", "Mean change", "Bytes a round, 8 workers")
    rows = []
    for size, each in zip(sizes, runs, strict=True):
        tables, change = each.mean_bytes("merged"), each.mean_bytes("local_update")
        rows.append((f"{size:,}", *map(megabytes, (each.peak_memory, tables, change, 7 * (tables + change)))))
    return table(header, rows, text_columns=0)
