"""The settings of a stream."""

from dataclasses import dataclass

from ctr._core.checking import Checked, between
from ctr._core.durations import seconds
from ctr.errors import SettingError

REFRESH_ROWS = 500_000
_LEAST_REFRESH_ROWS = 1000
_JOIN_OPTIONS = ("id", "time", "event", "max_pending")


@dataclass(frozen=True)
class StreamSettings(Checked):
    """Each is the option of `ctr stream` with the same name; see docs/streaming.md."""

    label: str | None = None
    follow: bool = False
    new_source: bool = False
    kafka_config: str | None = None
    checkpoint_rows: int = between(100_000, 1)
    report_rows: int = between(10_000, 1)
    half_life: int | None = between(None, 100)
    refresh_rows: int | None = between(None, 0)
    """0 never regrows the trees; `None` stands for REFRESH_ROWS, if the model has trees."""
    guard: bool = True
    accept_rate: float | None = between(None, 1e-6, 1 - 1e-6)
    window: float | None = between(None, 1e-3)
    """In seconds; "30m" or a timedelta is converted. With it, events are impressions and clicks, not rows."""
    id: str = "id"
    time: str | None = None
    event: str = "event"
    max_pending: int = between(5_000_000, 1)

    def __post_init__(self) -> None:
        if self.window is not None:
            object.__setattr__(self, "window", seconds(self.window))
        super().__post_init__()
        if self.label and self.window:
            raise SettingError("`label` is for labelled rows; with `window`, the clicks give the labels")
        for name in _JOIN_OPTIONS:
            if self.window is None and getattr(self, name) != getattr(StreamSettings, name):
                raise SettingError(f"`{name}` applies to joining clicks; add `window`")
        if self.accept_rate and not self.guard:
            raise SettingError("`accept_rate` applies to the guard, which `guard=False` turns off")
        if self.refresh_rows and self.refresh_rows < _LEAST_REFRESH_ROWS:
            raise SettingError(f"`refresh_rows` must be at least {_LEAST_REFRESH_ROWS}, or 0 for never")
