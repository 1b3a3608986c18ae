"""One context against many candidates; and a large model's compact file, memory and slowest calls."""

import asyncio
import multiprocessing
import os
import resource
import shutil
import socket
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil

import ctr
from benchmarks.accuracy import trained
from benchmarks.harness import (
    datasets,
    evaluate,
    megabytes,
    run_ctr,
    scratch,
    simulated,
    table,
)
from benchmarks.loopback import Client, for_seconds, post, server
from benchmarks.serving import CRITEO
from ctr.serving.calls import MOST_ROWS
from ctr.simulate import Simulation, frame

OWN = [f"C{number}" for number in range(1, 11)]
CANDIDATES, STALLED, ROUNDS = 1000, 1000, 5


def run(quick: bool) -> str:
    log = Simulation(5_000 if quick else 1_000_000, shape="criteo")
    test, seconds = replace(log, rows=5_000 if quick else 200_000, seed=1), 0.2 if quick else 1.0
    rows = _records(frame(replace(test, rows=MOST_ROWS)).drop(columns="click"))
    with scratch() as folder:
        full, small = folder / "full.ctr", folder / "compact.ctr"
        run_ctr("train", simulated(log), "--label", "click", "-o", full)
        run_ctr("compact", full, "-o", small)
        sizes = [(path.stat().st_size, evaluate(path, simulated(test))["log_loss"]) for path in (full, small)]
        files = [
            (
                name,
                megabytes(size),
                f"{size / sizes[0][0]:.3f}",
                f"{loss:.5f}",
                f"{loss / sizes[0][1] - 1:+.3%}",
            )
            for name, (size, loss) in zip(("Full", "Compact"), sizes, strict=True)
        ]
        return "\n\n".join(
            [
                _beside_peers(quick, seconds),
                f"The default model of {log.rows:,} synthetic Criteo-shaped rows, on {test.rows:,} others.",
                table(("Model", "File", "Ratio", "Log loss", "Change"), files),
                _memory(full, rows),
                _slowest_calls(full, rows, 10 * seconds),
            ]
        )


def _records(rows: pd.DataFrame) -> list[dict[str, Any]]:
    return rows.astype(object).where(rows.notna(), None).to_dict("records")


def _call(rows: list[dict[str, Any]]) -> dict[str, Any]:
    context = {name: value for name, value in rows[0].items() if name not in OWN}
    return {"context": context, "candidates": [{name: row[name] for name in OWN} for row in rows]}


def _beside_peers(quick: bool, seconds: float) -> str:
    from catboost import CatBoostClassifier, FeaturesData

    if (root := datasets()) is None:
        return "Ranking is skipped: set CTR_DATASETS to a folder of real data sets (see data/README.md)."
    both = trained(CRITEO, root / CRITEO.name, quick)
    rows, _, categories = CRITEO.read(root / CRITEO.name / "test.csv")
    rows = rows.head(CANDIDATES).assign(**rows.iloc[0].drop(OWN).to_dict())
    model, peer = ctr.load(both.model), CatBoostClassifier().load_model(str(both.their_model))
    whole, lists = _records(rows), rows.to_numpy(object).tolist()
    call = _call(whole)
    arrays = FeaturesData(
        rows.drop(columns=categories).to_numpy(np.float32), rows[categories].to_numpy(object)
    )
    in_python = {
        "ctr, `Model.rank`": lambda: model.rank(**call),
        "CatBoost, `predict_proba(FeaturesData)`": lambda: peer.predict_proba(arrays, thread_count=1),
        "CatBoost, `predict_proba(list)`": lambda: peer.predict_proba(lists, thread_count=1),
    }
    rounds = [[timeit.timeit(each, number=20) / 20 for each in in_python.values()] for _ in range(ROUNDS)]
    times = dict(zip(in_python, np.median(rounds, axis=0), strict=True))

    with server(both.model) as (port, _):
        over_http = {
            "HTTP, `/rank`": (Client(port), post("rank", **call)),
            "HTTP, `/predict`": (Client(port), post("predict", rows=whole)),
        }
        for _ in range(ROUNDS):
            for client, request in over_http.values():
                asyncio.run(client.send(for_seconds(repeat(request), seconds / 2)))
                assert not client.failed
    served = {name: np.median(client.seconds) for name, (client, _) in over_http.items()}
    lines = [
        (name, f"{1e3 * own:.2f}", f"{own / next(iter(group.values())):.1f}")
        for group in (times, served)
        for name, own in group.items()
    ]
    return (
        f"{CANDIDATES:,} candidates of {len(OWN)} columns in a context of {len(call['context'])}, on default "
        "models of the criteo sample. Medians, turn about, on one thread.\n\n"
    ) + table(("Call", "ms", "Times as long"), lines)


def _memory(path: Path, rows: list[dict[str, Any]]) -> str:
    """Proportional set sizes, which count a shared page once."""
    lines = []
    for workers in (1, 2):
        with server(path, "--workers", workers) as (port, pid):
            for _ in range(8):
                asyncio.run(
                    Client(port).send(iter([post("predict", rows=rows), post("rank", **_call(rows[:1000]))]))
                )
            processes = [psutil.Process(pid), *psutil.Process(pid).children()]
            sizes = [sum(each.memory_full_info().pss for each in processes)]
            os.replace(shutil.copy(path, path.with_name("next")), path)
            while asyncio.run(Client(port).version()) == 1:
                sizes.append(sum(each.memory_full_info().pss for each in processes))
        lines.append((workers, sizes[0], max(sizes)))
    return table(
        ("Workers", "Memory", "Ratio", "Most during a swap"),
        [
            (workers, megabytes(size), f"{size / lines[0][1]:.2f}", megabytes(most))
            for workers, size, most in lines
        ],
    )


def _send_batches(port: int, request: bytes, seconds: float) -> Client:
    client = Client(port)
    asyncio.run(client.send(for_seconds(repeat(request), seconds)))
    return client


def _slowest_calls(path: Path, rows: list[dict[str, Any]], seconds: float) -> str:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(4 * STALLED, most), most))
    small, large = post("rank", **_call(rows[:100])), post("predict", rows=rows)
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    with server(path) as (port, _), pool, ExitStack() as connections:
        _send_batches(port, small, seconds / 10)
        alone = _send_batches(port, small, seconds)
        batches = pool.submit(_send_batches, port, large, 1.2 * seconds)
        for at in range(STALLED):
            stalled = connections.enter_context(socket.create_connection(("127.0.0.1", port)))
            stalled.sendall(large[: (0, 30, 1000)[at % 3]])  # silent, or stalled in the headers or the body
        time.sleep(seconds / 20)
        beside, others = _send_batches(port, small, seconds), batches.result()
    delays = [1e3 * np.percentile(client.seconds, (50, 99)) for client in (alone, beside)]
    names = (
        "Alone",
        f"Beside {len(others.seconds)} requests of {MOST_ROWS:,} rows, and {STALLED:,} stalled connections",
    )
    lines = [
        (name, f"{median:.2f}", f"{slow:.2f}", f"{slow / delays[0][1]:.2f}", failed)
        for name, (median, slow), failed in zip(
            names, delays, (alone.failed, beside.failed + others.failed), strict=True
        )
    ]
    return table(("A call of 100 candidates", "p50, ms", "p99, ms", "Ratio of p99", "Failed"), lines)
