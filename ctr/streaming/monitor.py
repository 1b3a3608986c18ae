"""Serve a stream's figures to Prometheus."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ctr.errors import CTRError, require
from ctr.streaming.joiner import COUNTS
from ctr.streaming.reports import QUALITY_FIGURES

_COUNTERS = {
    "events": "Events read.",
    "rows": "Rows learned.",
    "positives": "Clicks among the rows learned.",
    "skipped": "Rows left out for having been learned before.",
    "bad_events": "Events set aside as dead letters.",
    "bad_files": "Files set aside as damaged.",
    "lost_events": "Events that the source dropped before they were read.",
    "other_events": "Events of a step of the funnel that the model does not use.",
    "late_positives": "Conversions that came after their windows, and within the horizon.",
    **{name: f"The joiner's {name.replace('_', ' ')}." for name in COUNTS},
}
_GAUGES = {
    "withheld": "Rows that the guard has set aside.",
    "waiting": "Rows that have been read, and wait to be learned.",
    "pending": "Open windows.",
    "ripening": "Rows that have been learned, and may yet convert.",
    "lag_seconds": "How long ago the latest event happened.",
    "lag_events": "Events in the source that have not been read.",
    "click_lag_seconds": "How far the clicks are behind the impressions.",
    "model_age_seconds": "How long ago the served model was published.",
    "version": "The number of the served model.",
    "holding": "1 while the guard holds.",
    "log_loss": "Over the last report's rows, each predicted before it was learned.",
    "normalized_entropy": "Over the last report's rows.",
    "calibration": "Predicted over observed clicks, in the last report's rows.",
    "reference_calibration": "The same for the model that the stream began with, in recent rows.",
}


@contextmanager
def serving_metrics(host: str, port: int, status: Callable[[], dict[str, Any]]) -> Iterator[None]:
    """Serve `/metrics` on a background thread, until the context ends.

    That thread calls `status`, which must return the contents of status.json as of the last batch.
    """
    prometheus = require("prometheus_client", "serve")
    registry = prometheus.CollectorRegistry()
    registry.register(_Collector(status))
    try:
        server, thread = prometheus.start_http_server(port, host, registry)
    except OSError as error:
        raise CTRError(
            f"cannot serve metrics on {host} port {port}: {error.strerror}; see `metrics_port`"
        ) from None
    logging.getLogger("ctr").info(f"Metrics are at http://{host}:{server.server_port}/metrics")
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


class _Collector:
    """A Prometheus collector that turns a stream's status into metrics at each scrape."""

    def __init__(self, status: Callable[[], dict[str, Any]]) -> None:
        self.status = status

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        status = self.status()
        now = time.time()
        gauges = status | {name: status["latest"].get(name) for name in QUALITY_FIGURES}
        gauges["holding"] = bool(status["holding"])
        for name, since in (("lag_seconds", "event_time"), ("model_age_seconds", "published_at")):
            gauges[name] = status[since] and now - status[since]
        for family, descriptions, values in (
            (CounterMetricFamily, _COUNTERS, status),
            (GaugeMetricFamily, _GAUGES, gauges),
        ):
            for name, description in descriptions.items():
                if values.get(name) is not None:
                    yield family(f"ctr_stream_{name}", description, value=values[name])
