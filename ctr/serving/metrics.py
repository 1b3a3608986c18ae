"""What the server tells Prometheus, summed over its processes. No label holds a client's text."""

import mmap
import time
from bisect import bisect_left
from collections.abc import Iterator

import numpy as np
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from ctr.dataset.rows import Array, Rows
from ctr.serving.published import Mapped

_BUCKETS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, float("inf"))
_MOST_COLUMNS = 1000
_HALF_LIFE_SECONDS = 60
_FIGURES = np.dtype(
    [
        *(
            (name, "f8")
            for name in ("seconds", "rows", "clicks", "last_call", "version", "counted_at", "sampled")
        ),
        ("statuses", "f8", 600),
        ("buckets", "f8", len(_BUCKETS)),
        ("columns", "f8", (_MOST_COLUMNS, 2)),
    ]
)


def shared_figures(processes: int) -> Array:
    """A record for each, in memory that forked processes share."""
    return np.frombuffer(mmap.mmap(-1, processes * _FIGURES.itemsize), _FIGURES)


class Tally:
    """Writes one process's record, and reads them all."""

    def __init__(self, figures: Array, process: int) -> None:
        self._all, self._own = figures, figures[process]

    @property
    def last_call(self) -> float:
        return float(self._all["last_call"].max())

    def count_request(self, status: int, seconds: float) -> None:
        self._own["statuses"][status] += 1
        self._own["buckets"][bisect_left(_BUCKETS, seconds)] += 1
        self._own["seconds"] += seconds

    def count_scores(self, probabilities: Array) -> None:
        self._own["rows"] += len(probabilities)
        self._own["clicks"] += probabilities.sum()
        self._own["last_call"] = time.monotonic()

    def count_columns(self, served: Mapped, rows: Rows) -> None:
        counts, own, now = _coverage(served, rows), self._own, time.monotonic()
        keep = 0.5 ** ((now - own["counted_at"]) / _HALF_LIFE_SECONDS) * (own["version"] == served.version)
        own["columns"] *= keep
        own["columns"][: len(counts)] += np.reshape(list(counts.values()), (-1, 2))
        own["sampled"], own["counted_at"], own["version"] = (
            keep * own["sampled"] + len(rows),
            now,
            served.version,
        )

    def metrics(self, served: Mapped, is_refused: bool) -> Iterator[Metric]:
        figures = self._all.copy()
        requests = CounterMetricFamily("ctr_requests", "Requests to /predict and /rank.", labels=["status"])
        for status, count in enumerate(figures["statuses"].sum(axis=0).tolist()):
            if count:
                requests.add_metric([str(status)], count)
        yield requests
        edges = [str(float(edge)).replace("inf", "+Inf") for edge in _BUCKETS]
        buckets = list(zip(edges, figures["buckets"].sum(axis=0).cumsum(), strict=True))
        yield HistogramMetricFamily(
            "ctr_request_seconds", "Time to answer.", buckets, figures["seconds"].sum()
        )
        yield CounterMetricFamily("ctr_rows", "Rows scored.", figures["rows"].sum())
        yield CounterMetricFamily(
            "ctr_expected_clicks", "The sum of the probabilities given.", figures["clicks"].sum()
        )
        yield GaugeMetricFamily("ctr_model_version", "Models loaded since the start.", served.version)
        yield GaugeMetricFamily(
            "ctr_model_loaded_timestamp_seconds", "When the model was loaded.", served.loaded_at
        )
        yield GaugeMetricFamily(
            "ctr_model_file_refused", "1 while the model file is bad or absent.", is_refused
        )
        yield from _column_shares(served, figures[figures["version"] == served.version])


def _coverage(served: Mapped, rows: Rows) -> dict[str, tuple[int, int]]:
    found = served.model.ensembles[0].encoder.coverage(rows)
    for name in served.model.schema.names("time"):
        found[name] = (
            0,
            int(np.isnan(rows.numbers[:, served.model.schema.number_names.index(f"{name}:hour")]).sum()),
        )
    return {name: found.get(name, (0, 0)) for name in _names(served)}


def _names(served: Mapped) -> tuple[str, ...]:
    return served.model.schema.feature_names[:_MOST_COLUMNS]


def _column_shares(served: Mapped, figures: Array) -> Iterator[Metric]:
    if not len(figures):
        return
    weights = 0.5 ** ((figures["counted_at"].max() - figures["counted_at"]) / _HALF_LIFE_SECONDS)
    shares = np.einsum("p,pck->kc", weights, figures["columns"]) / (weights @ figures["sampled"])
    for kind, own in zip(("unseen", "missing"), shares.tolist(), strict=True):
        meaning = f"The share of recent rows in which a column's value is {kind}."
        family = GaugeMetricFamily(f"ctr_column_{kind}_share", meaning, labels=["column"])
        for name, share in zip(_names(served), own, strict=False):
            family.add_metric([name], share)
        yield family
