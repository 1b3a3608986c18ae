"""The server's Prometheus metrics, summed over all its processes. No label holds a client's text."""

import mmap
import time
from bisect import bisect_left
from collections.abc import Iterator

import numpy as np
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from ctr.dataset.rows import Array, Rows
from ctr.serving.published import MappedModel

# The upper edges of the latency histogram, in seconds.
_BUCKETS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, float("inf"))
_MOST_COLUMNS = 1000
# Counts of unseen and missing values decay with this half-life, so that their shares describe recent rows.
_HALF_LIFE_SECONDS = 60
# What one process records.
_RECORD = np.dtype(
    [
        ("seconds", "f8"),  # the total time taken to answer
        ("cpu_seconds", "f8"),  # of this process, and of those that it has replaced
        ("rows", "f8"),
        ("clicks", "f8"),  # the sum of the probabilities
        ("last_call", "f8"),  # on the monotonic clock
        ("version", "f8"),  # of the model that `columns` and `sampled` are about
        ("counted_at", "f8"),  # when `columns` and `sampled` were last updated
        ("sampled", "f8"),  # the decayed number of sampled rows
        ("statuses", "f8", 600),  # requests by HTTP status
        ("buckets", "f8", len(_BUCKETS)),  # requests by latency
        ("columns", "f8", (_MOST_COLUMNS, 2)),  # the decayed numbers of unseen and of missing values
    ]
)


def shared_records(processes: int) -> Array:
    """Return an empty record for each process, in memory that forked processes share."""
    return np.frombuffer(mmap.mmap(-1, processes * _RECORD.itemsize), _RECORD)


class ServerMetrics:
    """One process's view of the shared metrics: it writes to its own record, and reads those of all."""

    def __init__(self, records: Array, process: int) -> None:
        self._records = records
        self._record = records[process]
        self._earlier_cpu_seconds = float(self._record["cpu_seconds"])

    @property
    def last_call(self) -> float:
        """The time, on the monotonic clock, at which any process last scored a call."""
        return float(self._records["last_call"].max())

    def count_request(self, status: int, seconds: float) -> None:
        """Record a request's HTTP status and the time taken to answer it."""
        self._record["statuses"][status] += 1
        self._record["buckets"][bisect_left(_BUCKETS, seconds)] += 1
        self._record["seconds"] += seconds

    def count_cpu(self) -> None:
        """Record the CPU time that this process has used so far."""
        self._record["cpu_seconds"] = self._earlier_cpu_seconds + time.process_time()

    def count_scores(self, probabilities: Array) -> None:
        """Record the probabilities that one call was given."""
        self._record["rows"] += len(probabilities)
        self._record["clicks"] += probabilities.sum()
        self._record["last_call"] = time.monotonic()

    def count_columns(self, served: MappedModel, rows: Rows) -> None:
        """Record the unseen and missing values in sampled rows. A new model starts the counts afresh."""
        counts = _unseen_and_missing(served, rows)
        record = self._record
        now = time.monotonic()
        decay = 0.0
        if record["version"] == served.version:
            decay = 0.5 ** ((now - record["counted_at"]) / _HALF_LIFE_SECONDS)
        record["columns"] *= decay
        record["columns"][: len(counts)] += np.reshape(counts, (-1, 2))
        record["sampled"] = decay * record["sampled"] + len(rows)
        record["counted_at"] = now
        record["version"] = served.version

    def collect(self, served: MappedModel, is_refused: bool) -> Iterator[Metric]:
        """Yield the metrics of the whole server. `is_refused` says that the model file failed to load."""
        records = self._records.copy()
        requests = CounterMetricFamily("ctr_requests", "Requests to /predict and /rank.", labels=["status"])
        for status, count in enumerate(records["statuses"].sum(axis=0).tolist()):
            if count:
                requests.add_metric([str(status)], count)
        yield requests
        edges = [str(float(edge)).replace("inf", "+Inf") for edge in _BUCKETS]
        buckets = list(zip(edges, records["buckets"].sum(axis=0).cumsum(), strict=True))
        yield HistogramMetricFamily(
            "ctr_request_seconds", "Time to answer.", buckets, records["seconds"].sum()
        )
        yield CounterMetricFamily(
            "process_cpu_seconds", "CPU time of all the workers.", records["cpu_seconds"].sum()
        )
        yield CounterMetricFamily("ctr_rows", "Rows scored.", records["rows"].sum())
        yield CounterMetricFamily(
            "ctr_expected_clicks", "The sum of the probabilities given.", records["clicks"].sum()
        )
        yield GaugeMetricFamily("ctr_model_version", "Models loaded since the start.", served.version)
        yield GaugeMetricFamily(
            "ctr_model_loaded_timestamp_seconds", "When the model was loaded.", served.loaded_at
        )
        yield GaugeMetricFamily(
            "ctr_model_file_refused", "1 while the model file is bad or absent.", is_refused
        )
        yield from _column_shares(served, records[records["version"] == served.version])


def _unseen_and_missing(served: MappedModel, rows: Rows) -> list[tuple[int, int]]:
    """Return the numbers of unseen and of missing values in each of the reported columns."""
    schema = served.model.schema
    counts = served.model.ensembles[0].encoder.coverage(rows)
    # The encoder sees a time only as numbers such as its hour, which is NaN where the time is missing.
    for name in schema.names("time"):
        hours = rows.numbers[:, schema.number_names.index(f"{name}:hour")]
        counts[name] = (0, int(np.isnan(hours).sum()))
    return [counts.get(name, (0, 0)) for name in _reported_columns(served)]


def _reported_columns(served: MappedModel) -> tuple[str, ...]:
    return served.model.schema.feature_names[:_MOST_COLUMNS]


def _column_shares(served: MappedModel, records: Array) -> Iterator[Metric]:
    """Yield the gauges of each column's unseen and missing shares, pooled over the processes' records."""
    if not len(records):
        return
    # Decay every record to the time of the latest.
    weights = 0.5 ** ((records["counted_at"].max() - records["counted_at"]) / _HALF_LIFE_SECONDS)
    # The axes are p for process, c for column, and k for the kind of count.
    shares = np.einsum("p,pck->kc", weights, records["columns"]) / (weights @ records["sampled"])
    for kind, column_shares in zip(("unseen", "missing"), shares.tolist(), strict=True):
        meaning = f"The share of recent rows in which a column's value is {kind}."
        family = GaugeMetricFamily(f"ctr_column_{kind}_share", meaning, labels=["column"])
        for name, share in zip(_reported_columns(served), column_shares, strict=False):
            family.add_metric([name], share)
        yield family
