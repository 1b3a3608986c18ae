"""The record of one stretch of withheld rows, and what its warning says."""

from dataclasses import dataclass, field

import numpy as np

from ctr.dataset.rows import Rows
from ctr.streaming.guard.change import grown_values
from ctr.streaming.guard.faults import Fault, Stretch

_DAY, _LONGEST_NIGHT, _SAME_TIME = 86_400, 16 * 3600, 5400
_STALLED = 20  # times below the usual rate


@dataclass
class Hold:
    number: int
    fault: Fault
    rate: float
    """The click rate of its first rows."""
    is_stalled: bool
    start: float | None
    end: float | None = None
    reason: str | None = None
    """Set once it has been announced."""
    column: str | None = None
    rows: int = 0
    files: list[str] = field(default_factory=list)
    is_mixed: bool = False
    """Whether its files hold another fault than its latest rows do."""

    @staticmethod
    def of(fault: Fault, first: Stretch, number: int) -> "Hold":
        is_stalled = first.rate < first.usual.recent_rate / _STALLED
        return Hold(number, fault, first.rate, is_stalled, _time(first.rows, 0.01))

    def add(self, rows: Rows) -> str:
        """Count these rows, and return the name of their file."""
        self.rows, self.end = self.rows + len(rows), _time(rows, 0.99)
        self.files.append(f"{self.number}-{len(self.files) + 1}.npz")
        return self.files[-1]

    def repeats(self, earlier: "Hold") -> bool:
        """Whether this is the same quiet night, or busy hour, as one that came and went on an earlier day."""
        if self.start is None or earlier.start is None or earlier.end is None:
            return False
        apart = self.start - earlier.start + _SAME_TIME
        return (
            self.fault == earlier.fault
            and self.fault.kind in ("fall", "rise")
            and not (self.is_stalled or earlier.is_stalled or self.is_mixed or earlier.is_mixed)
            and 0.5 < self.rate / earlier.rate < 2
            and earlier.end - earlier.start < _LONGEST_NIGHT
            and apart > _DAY
            and apart % _DAY < 2 * _SAME_TIME
        )

    def explain(self, rows: Stretch) -> None:
        kind, accept = self.fault.kind, f"`accept={self.number}`"
        if kind in ("leak", "empty"):
            self.column = rows.buckets.name(self.fault.column)
            what = "is empty" if kind == "empty" else "now gives the label away, as if filled after the click"
            finding = f"Column {self.column!r} {what}"
        elif kind == "no signal":
            self.column = next(iter(grown_values(rows)), None)
            finding = "Clicks no longer follow the columns, as if labels were joined to the wrong rows"
            finding += f"; column {self.column!r} has changed most" if self.column else ""
        else:
            what = f"The click rate has {'fallen' if kind == 'fall' else 'risen'}"
            what = "Clicks have stalled" if self.is_stalled else what
            finding = f"{what}: {rows.rate:.2%} over {len(rows):,} rows"
            finding += f", where {rows.usual.recent_rate:.2%} is usual"
            accept = f"`accept_rate={rows.rate:.3g}`"
        self.reason = (
            f"{finding}. The guard keeps the last good model, and sets the rows aside until that ends."
        )
        self.reason += "" if self.is_stalled else f" If the change is real, restart with {accept}"


def _time(rows: Rows, share: float) -> float | None:
    """A quantile, so that no stray time counts."""
    return None if rows.time is None or np.isnan(rows.time).all() else float(np.nanquantile(rows.time, share))
