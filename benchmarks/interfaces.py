"""Every job through every kind of input, on few and many rows, beside pandas and LightGBM."""

import asyncio
import logging
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score

import ctr
from benchmarks.harness import scratch, simulated, table
from benchmarks.loopback import Client, post, server
from ctr.evaluation import evaluate_model, replay
from ctr.schema import Schema
from ctr.serving.calls import MOST_ROWS
from ctr.simulate import Simulation, frame
from ctr.streaming import stream

TREES = 300
# A call is repeated for this long, and its best time counts.
SECONDS = 0.5
# LightGBM's contributions are so slow that they are timed on no more rows than this.
MOST_EXPLAINED_BY_PEER = 10_000

Call = Callable[[Any], object]


class GluedPeer:
    """What users write today: pandas reads the rows and codes their categories, and LightGBM scores them."""

    def __init__(self, log: pd.DataFrame, schema: Schema) -> None:
        self.numbers = list(schema.names("number", "integer"))
        self.categories = {name: pd.Index(log[name].unique()) for name in schema.names("category")}
        rows = lightgbm.Dataset(self.coded(log), log["click"], categorical_feature=list(self.categories))
        self.booster = lightgbm.train({"objective": "binary", "verbosity": -1}, rows, TREES)

    def coded(self, rows: pd.DataFrame) -> pd.DataFrame:
        codes = {name: values.get_indexer(rows[name]) for name, values in self.categories.items()}
        return pd.DataFrame({name: rows[name].astype(float) for name in self.numbers} | codes)

    def predict(self, data: Any) -> np.ndarray:
        return self.booster.predict(self.coded(_as_frame(data)))

    def explain(self, data: Any) -> np.ndarray:
        return self.booster.predict(self.coded(_as_frame(data)), pred_contrib=True)

    def evaluate(self, data: Any) -> tuple[float, float]:
        rows = _as_frame(data)
        scores = self.predict(rows)
        return log_loss(rows["click"], scores), roc_auc_score(rows["click"], scores)


def _as_frame(data: Any) -> pd.DataFrame:
    if isinstance(data, Path):
        return pd.read_csv(data) if data.suffix == ".csv" else pd.read_parquet(data)
    return pd.DataFrame(data)


@dataclass(frozen=True)
class Job:
    name: str
    ours: Call
    theirs: Call | None = None
    inputs: tuple[str, ...] = ("CSV", "Parquet", "frame", "dicts")
    least_rows: int = 1
    most_rows_of_peer: float = np.inf


def run(quick: bool) -> str:
    logging.getLogger("ctr").setLevel(logging.ERROR)
    past = Simulation(5_000 if quick else 200_000)
    sizes = (1, 100, 5_000 if quick else 1_000_000)
    future = frame(replace(past, rows=sizes[-1], start=past.rows))
    model = ctr.train(simulated(past), label="click")
    peer = GluedPeer(frame(past), model.schema)
    cells: dict[tuple[str, str], list[str]] = {}
    with scratch() as folder:
        ctr.save(model, folder / "model.ctr")
        with server(folder / "model.ctr") as (port, _):
            jobs = _jobs(model, peer, folder, port)
            for size in sizes:
                inputs = _inputs(future[:size], folder)
                for job in jobs:
                    for kind in job.inputs:
                        cells.setdefault((job.name, kind), []).append(_cell(job, inputs[kind], size))
    header = ("Job", "Input", *(f"{size:,} row" + "s" * (size > 1) for size in sizes))
    return (
        f"Milliseconds for a call on synthetic ad rows, with the default model of {past.rows:,} earlier ones."
        f" In brackets is how many times as long pandas and LightGBM take, with {TREES} trees.\n\n"
    ) + table(header, [(*names, *line) for names, line in cells.items()], text_columns=2)


def _jobs(model: ctr.Model, peer: GluedPeer, folder: Path, port: int) -> list[Job]:
    def send(requests: list[bytes]) -> None:
        client = Client(port)
        asyncio.run(client.send(iter(requests)))
        assert not client.failed

    def stream_afresh(path: Path) -> object:
        with tempfile.TemporaryDirectory(dir=folder) as state:
            return stream(folder / "model.ctr", path, state)

    train = partial(ctr.train, spec={"effort": "quick"}, label="click")
    return [
        Job("Predict", model.predict, peer.predict),
        Job("Predict", send, inputs=("HTTP",)),
        Job("Evaluate", partial(evaluate_model, model), peer.evaluate, least_rows=100),
        Job("Explain", model.explain, peer.explain, most_rows_of_peer=MOST_EXPLAINED_BY_PEER),
        Job("Train, `quick`", train, least_rows=100),
        Job("Replay", partial(replay, model), least_rows=100),
        Job("Stream", stream_afresh, inputs=("CSV", "JSON Lines")),
    ]


def _inputs(rows: pd.DataFrame, folder: Path) -> dict[str, Any]:
    rows.to_csv(folder / "rows.csv", index=False)
    rows.to_parquet(folder / "rows.parquet")
    rows.to_json(folder / "rows.jsonl", orient="records", lines=True)
    records = rows.astype(object).where(rows.notna(), None).to_dict("records")
    starts = range(0, len(records), MOST_ROWS)
    return {
        "CSV": folder / "rows.csv",
        "Parquet": folder / "rows.parquet",
        "JSON Lines": folder / "rows.jsonl",
        "frame": rows,
        "dicts": records,
        "HTTP": [post("predict", rows=records[start : start + MOST_ROWS]) for start in starts],
    }


def _cell(job: Job, data: Any, rows: int) -> str:
    if rows < job.least_rows:
        return ""
    ours = _best_seconds(job.ours, data)
    text = f"{1000 * ours:,.{1 if ours < 0.1 else 0}f}"
    if job.theirs is None or rows > job.most_rows_of_peer:
        return text
    return f"{text} ({_best_seconds(job.theirs, data) / ours:.1f})"


def _best_seconds(call: Call, data: Any) -> float:
    times: list[float] = []
    while sum(times) < SECONDS:
        started = time.perf_counter()
        call(data)
        times.append(time.perf_counter() - started)
    return min(times)
