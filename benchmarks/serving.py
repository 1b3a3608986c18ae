"""One row at a time beside CatBoost, and `ctr serve` under load on loopback."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count, cycle
from pathlib import Path
from typing import Any

import numpy as np

import ctr
from benchmarks.accuracy import DATASETS, trained
from benchmarks.harness import datasets, scratch, table
from ctr.serving.scoring import MOST_ROWS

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
    with scratch() as folder, _server(Path(shutil.copy(both.model, folder))) as (path, port):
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


@contextmanager
def _server(path: Path) -> Iterator[tuple[Path, int]]:
    command = [sys.executable, "-m", "ctr", "serve", str(path), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            said = next(line for line in process.stderr if "Compiling" not in line)
            if not (address := re.search(r"127\.0\.0\.1:(\d+)", said)):
                raise RuntimeError(said)
            yield path, int(address[1])
        finally:
            process.terminate()


def _request(rows: Sequence[dict[str, Any]]) -> bytes:
    body = json.dumps({"rows": rows}).encode()
    return b"POST /predict HTTP/1.1\r\nHost: bench\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


@dataclass
class _Client:
    """Bare HTTP, since a full client library would cost more than the server does."""

    port: int
    seconds: list[float] = field(default_factory=list)
    failed: int = 0

    async def send(self, requests: Iterator[bytes], keep: bool = False) -> list[Any]:
        """Send these in turn on one connection. A broken connection raises."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        answers = []
        for request in requests:
            started = time.perf_counter()
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
            self.seconds.append(time.perf_counter() - started)
            self.failed += not head.startswith(b"HTTP/1.1 200")
            answers += [json.loads(body)] if keep else []
        writer.close()
        return answers


async def _served_scores(port: int, rows: Sequence[dict[str, Any]]) -> np.ndarray:
    """Shape (2, rows): each row sent alone, and all sent together."""
    answers = await _Client(port).send(map(_request, [*([row] for row in rows), rows]), keep=True)
    return np.concatenate([answer["probabilities"] for answer in answers]).reshape(2, -1)


async def _version(port: int) -> int:
    (health,) = await _Client(port).send(iter([b"GET /health HTTP/1.1\r\nHost: bench\r\n\r\n"]), keep=True)
    return health["model"]["version"]


async def _measure(
    load: Load, port: int, path: Path, rows: list[dict[str, Any]], seconds: float
) -> list[Any]:
    """This load's row in the table."""
    requests = cycle([_request(rows[at : at + load.rows]) for at in range(0, len(rows), load.rows)])
    large = cycle([_request(rows * (MOST_ROWS // len(rows)))])
    client, other, version = _Client(port), _Client(port), await _version(port)
    started = time.perf_counter()

    def in_time(source: Iterator[Any]) -> Iterator[Any]:
        while time.perf_counter() < started + seconds:
            yield next(source)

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
    swaps = await _version(port) - version
    return [load.name, load.connections, f"{rate:,.0f}", *delays, swaps, client.failed + other.failed]
