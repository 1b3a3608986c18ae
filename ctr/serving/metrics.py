"""What the server tells Prometheus. No label holds a client's text, so the series stay few."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ctr.serving.published import Published

_BUCKETS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class Metrics:
    def __init__(self, published: Published) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self._requests = Counter("ctr_requests", "Requests to /predict.", ["status"], registry=own)
        self._seconds = Histogram("ctr_request_seconds", "Time to answer.", buckets=_BUCKETS, registry=own)
        self._rows = Counter("ctr_rows", "Rows scored.", registry=own)
        self._clicks = Counter("ctr_expected_clicks", "The sum of the probabilities given.", registry=own)
        for name, meaning, read in (
            ("version", "Models loaded since the start.", lambda: published.version),
            ("loaded_timestamp_seconds", "When the model was loaded.", lambda: published.loaded_at),
            ("file_refused", "1 while the model file is bad or absent.", lambda: bool(published.problem)),
        ):
            Gauge(f"ctr_model_{name}", meaning, registry=own).set_function(read)

    def count(self, status: int, seconds: float, probabilities: list[float]) -> None:
        self._requests.labels(status).inc()
        self._seconds.observe(seconds)
        self._rows.inc(len(probabilities))
        self._clicks.inc(sum(probabilities))
