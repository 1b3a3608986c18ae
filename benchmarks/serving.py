"""One row at a time beside CatBoost, and `ctr serve` under load on loopback."""

import asyncio
import os
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, cycle
from pathlib import Path
from typing import Any

import numpy as np

import ctr
from benchmarks.accuracy import DATASETS, trained
from benchmarks.harness import datasets, scratch, table
from benchmarks.loopback import Client, for_seconds, post, server
from ctr.serving.calls import MOST_ROWS

CRITEO = next(dataset for dataset in DATASETS if dataset.name == "criteo")
ROUNDS, SWAP_SECONDS = 5, 2


@dataclass(frozen=True)
class Load:
    name: str
    connections: int
    rows: int = 1
    swaps: bool = False
    beside_large: bool = False


LOADS = (
    Load("One row", 1),
    Load("One row", 16),
    Load("100 rows", 4, rows=100),
    Load("One row, while the model is replaced", 16, swaps=True),
    Load(f"One row, beside requests of {MOST_ROWS:,}", 1, beside_large=True),
)


def run(quick: bool) -> str:
    root = datasets()
    if root is None:
        return "Skipped: set CTR_DATASETS to a folder of real data sets (see data/README.md)."
    both, test = trained(CRITEO, root / CRITEO.name, quick), root / CRITEO.name / "test.csv"
    frame, _, categories = CRITEO.read(test)
    frame = frame.head(200 if quick else 2000)
    rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
    model = ctr.load(both.model)
    times = _one_row_times(
        {"ctr, `predict_one(dict)`": (model.predict_one, rows)}
        | _catboost_calls(both.their_model, frame, categories)
    )
    ours, *theirs = times.values()
    batch, single = model.predict(test)[: len(rows)], np.array([model.predict_one(row) for row in rows])
    with scratch() as folder, server(path := Path(shutil.copy(both.model, folder))) as (port, _):
        served = asyncio.run(_served_scores(port, rows))
        loads = [asyncio.run(_measure(load, port, path, rows, 1 if quick else 10)) for load in LOADS]
    return "\n\n".join(
        [
            f"One row of the criteo sample on default models: CPU time, best of {ROUNDS} rounds. "
            f"We take {ours / min(theirs):.2f} of the time of CatBoost's quickest call.",
            table(("Call", "µs"), [(name, f"{seconds * 1e6:.0f}") for name, seconds in times.items()]),
            f"Over {len(rows):,} rows, the largest difference from the file's batch scores is "
            f"{abs(single - batch).max():.1g} for `predict_one` "
            f"and {abs(served - batch).max():.1g} over HTTP.",
            "One server process on loopback. Each connection sends its next request when it has an answer.",
            table(("Request", "Connections", "Requests/s", "p50, ms", "p99, ms", "Swaps", "Failed"), loads),
        ]
    )


Calls = dict[str, tuple[Callable[[Any], object], Sequence[Any]]]


def _catboost_calls(path: Path, frame: Any, categories: list[str]) -> Calls:
    """Its documented ways to score a row, each on one thread and with its input laid out beforehand."""
    from catboost import CatBoostClassifier, FeaturesData

    model = CatBoostClassifier().load_model(str(path))
    numbers, texts = frame.drop(columns=categories).to_numpy(np.float32), frame[categories].to_numpy(object)
    split = [FeaturesData(numbers[[at]], texts[[at]]) for at in range(len(frame))]

    def predict(row: Any) -> object:
        return model.predict_proba(row, thread_count=1)

    return {
        "CatBoost, `predict_proba(list)`": (predict, frame.to_numpy(object).tolist()),
        "CatBoost, `predict_proba(FeaturesData)`": (predict, split),
    }


def _one_row_times(calls: Calls) -> dict[str, float]:
    best = dict.fromkeys(calls, np.inf)
    for _ in range(ROUNDS):
        for name, (call, rows) in calls.items():
            started = time.process_time()
            for row in rows:
                call(row)
            best[name] = min(best[name], (time.process_time() - started) / len(rows))
    return best


def _request(rows: Sequence[dict[str, Any]]) -> bytes:
    return post("predict", rows=rows)


async def _served_scores(port: int, rows: Sequence[dict[str, Any]]) -> np.ndarray:
    """Shape (2, rows): each row sent alone, and all sent together."""
    answers = await Client(port).send(map(_request, [*([row] for row in rows), rows]), keep=True)
    return np.concatenate([answer["probabilities"] for answer in answers]).reshape(2, -1)


async def _measure(
    load: Load, port: int, path: Path, rows: list[dict[str, Any]], seconds: float
) -> list[Any]:
    """This load's row in the table."""
    requests = cycle([_request(rows[at : at + load.rows]) for at in range(0, len(rows), load.rows)])
    large = cycle([_request(rows * (MOST_ROWS // len(rows)))])
    client, other, version = Client(port), Client(port), await Client(port).version()
    started = time.perf_counter()

    in_time = partial(for_seconds, seconds=seconds)

    async def replace_model() -> None:
        for _ in in_time(count()):
            os.replace(await asyncio.to_thread(shutil.copy, path, path.with_name("next")), path)
            await asyncio.sleep(SWAP_SECONDS)

    beside = asyncio.gather(
        *([replace_model()] if load.swaps else []),
        *([other.send(in_time(large))] if load.beside_large else []),
    )
    await asyncio.gather(*(client.send(in_time(requests)) for _ in range(load.connections)))
    rate = len(client.seconds) / (time.perf_counter() - started)
    await beside
    delays = [f"{1e3 * delay:.2f}" for delay in np.percentile(client.seconds, (50, 99))]
    swaps = await Client(port).version() - version
    return [load.name, load.connections, f"{rate:,.0f}", *delays, swaps, client.failed + other.failed]
