"""The settings of a stream."""

from dataclasses import dataclass

from ctr.checking import Checked, between
from ctr.errors import SettingError

REFRESH_ROWS = 500_000
_LEAST_REFRESH_ROWS = 1000
_JOIN_OPTIONS = ("id", "time", "event", "max_pending")


@dataclass(frozen=True)
class StreamSettings(Checked):
    """Each is the option of `ctr stream` with the same name; see docs/streaming.md."""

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
    """In seconds. With it, events are impressions and clicks; without, labelled rows."""
    id: str = "id"
    time: str | None = None
    event: str = "event"
    max_pending: int = between(5_000_000, 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in _JOIN_OPTIONS:
            if self.window is None and getattr(self, name) != getattr(StreamSettings, name):
                raise SettingError(f"--{name.replace('_', '-')} applies to joining clicks; add --window")
        if self.accept_rate and not self.guard:
            raise SettingError("--accept-rate applies to the guard, which --no-guard turns off")
        if self.refresh_rows and self.refresh_rows < _LEAST_REFRESH_ROWS:
            raise SettingError(f"--refresh-rows must be at least {_LEAST_REFRESH_ROWS}, or 0 for never")
