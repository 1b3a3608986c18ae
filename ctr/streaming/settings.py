"""The settings of a stream."""

import math
from dataclasses import dataclass

from ctr._core.checking import Checked, between
from ctr._core.durations import seconds
from ctr.errors import SettingError
from ctr.readers.values.cells import Cells
from ctr.readers.values.times import read_times

LEAST_REFRESH_ROWS = 1000
_JOIN_OPTIONS = ("id", "time", "event", "max_pending", "lateness", "complete")


@dataclass(frozen=True)
class StreamSettings(Checked):
    """The options of `ctr stream`, which docs/streaming.md describes."""

    label: str | None = None
    follow: bool = False
    new_source: bool = False
    kafka_config: str | None = None
    checkpoint_rows: int | None = between(None, 1)
    report_rows: int = between(10_000, 1)
    half_life: int | None = between(None, 100)
    refresh_rows: int | None = between(None, 0)
    """0 never regrows the trees. With `None`, the stream finds how often that pays."""
    guard: bool = True
    accept_rate: float | None = between(None, 1e-6, 1 - 1e-6)
    window: float | None = between(None, 1e-3)
    """In seconds; "30m" or a timedelta is converted. With it, events are impressions and clicks, not rows."""
    id: str = "id"
    """One column, or several parted by commas."""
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

    def __post_init__(self) -> None:
        for name in ("window", "lateness"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, seconds(getattr(self, name)))
        super().__post_init__()
        if self.label and self.window:
            raise SettingError("`label` is for labelled rows; with `window`, the clicks give the labels")
        for name in _JOIN_OPTIONS:
            if self.window is None and getattr(self, name) != getattr(StreamSettings, name):
                raise SettingError(f"`{name}` applies to joining clicks; add `window`")
        if self.complete and self.follow:
            raise SettingError("`complete` says that no more events will come, and `follow` waits for more")
        if (self.accept_rate or self.accept) and not self.guard:
            raise SettingError("`accept` and `accept_rate` apply to the guard, which `guard=False` turns off")
        if self.refresh_rows and self.refresh_rows < LEAST_REFRESH_ROWS:
            raise SettingError(f"`refresh_rows` must be at least {LEAST_REFRESH_ROWS}, or 0 for never")
        if self.metrics_port is None and self.metrics_host != StreamSettings.metrics_host:
            raise SettingError("`metrics_host` needs `metrics_port`")
        if not self.id_columns:
            raise SettingError("`id` must name a column")
        if (time := self.start_time) is not None and math.isnan(time):
            raise SettingError(
                f"`start` must be earliest, latest or a time like 2025-01-31T12:00, not {self.start!r}"
            )

    @property
    def id_columns(self) -> list[str]:
        return [name.strip() for name in self.id.split(",") if name.strip()]

    @property
    def starts_at_end(self) -> bool:
        return self.start.lower() == "latest"

    @property
    def start_time(self) -> float | None:
        if self.start.lower() in ("earliest", "latest"):
            return None
        return read_times(Cells.of([self.start]), "calendar").seconds(None).item()
