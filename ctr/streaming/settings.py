"""The settings of a stream."""

import math
from dataclasses import dataclass

from ctr._core.checking import Checked, between
from ctr._core.durations import seconds
from ctr.errors import SettingError
from ctr.readers.values.cells import Cells
from ctr.readers.values.times import read_times

LEAST_REFRESH_ROWS = 1000
_JOIN_OPTIONS = ("id", "time", "event", "max_pending", "complete", "horizon", "positive_event", "row_event")


@dataclass(frozen=True)
class StreamSettings(Checked):
    """The options of a stream, as `ctr stream` takes them.

    Attributes:
        label: The label column of labelled rows, if it is not the model's. It does not go with `window`.
        delay: For labelled rows, how long a label takes to come, written as `window` is. A row is scored
            when it arrives, and learned this much later by the model's time column.
        follow: Whether to wait for more events at the end of the source.
        new_source: Whether to go on although the source has another name, or was replaced.
        kafka_config: A file of librdkafka's `name=value` properties, such as credentials.
        checkpoint_rows: Save and publish after about this many events. By default, as often as the cost
            allows. It changes nothing that is learned.
        report_rows: Report metrics for each run of this many rows.
        half_life: The rows in which evidence fades by half; at least 100. By default it is the model's, and
            the stream tries others unless the model's was set in training.
        refresh_rows: Try new trees every so many rows; at least 1,000. With 0, neither trees nor half-lives
            are tried. By default, the stream finds how often trials pay.
        guard: Whether to withhold rows while the feed looks broken, and models that fail on recent rows.
        accept_rate: A click rate for the guard to take as the usual one. Each value takes effect once.
        window: How long after an impression a click still counts, as seconds, a timedelta or text such as
            "30m". With it, the events are impressions and clicks to join, rather than labelled rows.
        horizon: How long after a row its conversion still counts, written as `window` is. A row is learned
            when its window closes, and corrected later. Defaults to that of a model which was trained with
            `columns.converted_at`. It may not change in a stream's life. Needs `window`.
        positive_event: What the `event` column calls a positive, such as "purchase". Needs `window`.
        row_event: What it calls a row to learn, such as "click" for a model of conversions. Needs `window`.
        id: The column that ties a click to its impression, or several parted by commas. Needs `window`.
        time: The column of the events' time. By default, the model's. Needs `window`.
        event: The column that says "impression" or "click". Needs `window`.
        max_pending: The most open windows. Further impressions are left out. Needs `window`.
        lateness: The longest wait for events that are out of order or behind, written as `window` is.
        complete: Whether no more events will come, so that open windows close at the end of the source.
            Needs `window`, and does not go with `follow`.
        start: Where a new stream begins: "earliest", "latest", or a time such as "2025-01-31T12:00".
        adopt: Whether to go on with the given model although the folder began with another.
        compact: Whether to publish `compact.ctr` too, for serving. Once that exists, it is kept current.
        accept: The number of a hold whose rows the guard should learn after all.
        accept_column: Columns, parted by commas, whose values may really have lost their clicks.
        metrics_port: The port on which to serve Prometheus metrics; 0 picks a free one. By default, none.
        metrics_host: The address on which to serve them. Needs `metrics_port`.

    Raises:
        SettingError: If a value is out of range, or does not go with another.
    """

    label: str | None = None
    follow: bool = False
    new_source: bool = False
    kafka_config: str | None = None
    checkpoint_rows: int | None = between(None, 1)
    report_rows: int = between(10_000, 1)
    half_life: int | None = between(None, 100)
    refresh_rows: int | None = between(None, 0)
    guard: bool = True
    accept_rate: float | None = between(None, 1e-6, 1 - 1e-6)
    window: float | None = between(None, 1e-3)
    id: str = "id"
    time: str | None = None
    event: str = "event"
    max_pending: int = between(5_000_000, 1)
    lateness: float = between(3 * 3600.0, 0)
    complete: bool = False
    start: str = "earliest"
    adopt: bool = False
    compact: bool = False
    accept: int | None = between(None, 1)
    metrics_port: int | None = between(None, 0, 65_535)
    metrics_host: str = "127.0.0.1"
    delay: float = between(0.0, 0)
    accept_column: str = ""
    horizon: float | None = between(None, 1e-3)
    positive_event: str = "click"
    row_event: str = "impression"

    def __post_init__(self) -> None:
        for name in ("window", "lateness", "delay", "horizon"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, seconds(getattr(self, name)))
        super().__post_init__()
        if self.label and self.window:
            raise SettingError("`label` is for labelled rows; with `window`, the clicks give the labels")
        if self.delay and self.window:
            raise SettingError("`delay` is for labelled rows; with `window`, a label comes when that closes")
        for name in _JOIN_OPTIONS:
            if self.window is None and getattr(self, name) != getattr(StreamSettings, name):
                raise SettingError(f"`{name}` applies to joining clicks; add `window`")
        if self.horizon and self.window and self.horizon <= self.window:
            raise SettingError("`horizon` counts from a row's own time, so it must be longer than `window`")
        if len(set(self.event_names)) < 2:
            raise SettingError("`positive_event` and `row_event` must differ")
        if self.complete and self.follow:
            raise SettingError("`complete` says that no more events will come, and `follow` waits for more")
        if (self.accept_rate or self.accept or self.accept_column) and not self.guard:
            raise SettingError(
                "`accept`, `accept_rate` and `accept_column` need the guard, which `guard=False` turns off"
            )
        if self.refresh_rows and self.refresh_rows < LEAST_REFRESH_ROWS:
            raise SettingError(f"`refresh_rows` must be at least {LEAST_REFRESH_ROWS}, or 0 for never")
        if self.metrics_port is None and self.metrics_host != StreamSettings.metrics_host:
            raise SettingError("`metrics_host` needs `metrics_port`")
        if not self.id_columns:
            raise SettingError("`id` must name a column")
        if self.start_time is not None and math.isnan(self.start_time):
            raise SettingError(
                f"`start` must be earliest, latest or a time like 2025-01-31T12:00, not {self.start!r}"
            )

    @property
    def event_names(self) -> tuple[str, str]:
        """`row_event` and `positive_event`, in the form in which cells are compared with them."""
        return self.row_event.strip().casefold(), self.positive_event.strip().casefold()

    @property
    def id_columns(self) -> list[str]:
        """The columns that `id` names."""
        return _names(self.id)

    @property
    def accepted_columns(self) -> list[str]:
        """The columns that `accept_column` names."""
        return _names(self.accept_column)

    @property
    def starts_at_end(self) -> bool:
        """Whether a new stream passes over all that its source already holds."""
        return self.start.lower() == "latest"

    @property
    def start_time(self) -> float | None:
        """The time that `start` names, in epoch seconds, or None for "earliest" and "latest"."""
        if self.start.lower() in ("earliest", "latest"):
            return None
        return read_times(Cells.of([self.start]), "calendar").seconds(None).item()


def _names(listed: str) -> list[str]:
    return [name.strip() for name in listed.split(",") if name.strip()]
