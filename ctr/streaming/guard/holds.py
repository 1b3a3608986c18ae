"""The record of one hold, and the wording of its warning."""

from dataclasses import dataclass, field

import numpy as np

from ctr.dataset.rows import Rows
from ctr.streaming.guard.change import grown_values
from ctr.streaming.guard.faults import Fault, Stretch

# In seconds. A hold can be a daily pattern if it lasts at most a night, and recurs at about the same time.
_DAY = 86_400
_LONGEST_NIGHT = 16 * 3600
_TIME_TOLERANCE = 5400
_STALL_FACTOR = 20  # clicks have stalled if their rate is this many times below the usual one


@dataclass
class Hold:
    """A stretch of rows that the guard withholds because of one fault, or of several in a row."""

    number: int
    """Counts the stream's holds from 1. `accept` names a hold by it."""
    fault: Fault
    rate: float
    """The click rate of its first rows."""
    is_stalled: bool
    """Whether its first rows, or those that its warning describes, had next to no clicks."""
    start: float | None
    """The time of its first rows, in epoch seconds, if they have one."""
    end: float | None = None
    """The time of the last rows that were written to its files."""
    reason: str | None = None
    """The warning, once the hold has been announced."""
    column: str | None = None
    """The column that the warning blames."""
    rows: int = 0
    """How many rows its files hold."""
    files: list[str] = field(default_factory=list)
    is_mixed: bool = False
    """Whether the rows in its files have another fault than its latest rows do."""

    @staticmethod
    def of(fault: Fault, first: Stretch, number: int) -> "Hold":
        """Return a new hold that begins with the rows `first`."""
        return Hold(number, fault, first.rate, _is_stalled(first), start=_time_quantile(first.rows, 0.01))

    def add(self, rows: Rows) -> str:
        """Count these rows as withheld, and return the name of the file to write them to."""
        self.rows += len(rows)
        self.end = _time_quantile(rows, 0.99)
        self.files.append(f"{self.number}-{len(self.files) + 1}.npz")
        return self.files[-1]

    def repeats(self, earlier: "Hold") -> bool:
        """Return whether this is the same quiet night as a hold of an earlier day."""
        if self.start is None or earlier.start is None or earlier.end is None:
            return False
        # Shifted by the tolerance, so that one remainder covers both a little earlier and a little later.
        apart = self.start - earlier.start + _TIME_TOLERANCE
        return (
            self.fault == earlier.fault
            and self.fault.kind == "fall"
            and not (self.is_stalled or earlier.is_stalled or self.is_mixed or earlier.is_mixed)
            and 0.5 < self.rate / earlier.rate < 2
            and earlier.end - earlier.start < _LONGEST_NIGHT
            and apart > _DAY
            and apart % _DAY < 2 * _TIME_TOLERANCE
        )

    def explain(self, broken: Stretch) -> None:
        """Set `reason` and `column` from some of the hold's rows."""
        kind = self.fault.kind
        self.is_stalled |= _is_stalled(broken)
        remedy = f"`accept={self.number}`"
        if kind in ("leak", "empty"):
            self.column = broken.buckets.name(self.fault.column)
            what = "is empty" if kind == "empty" else "now gives the label away, as if filled after the click"
            finding = f"Column {self.column!r} {what}"
        elif kind == "no signal":
            self.column = next(iter(grown_values(broken)), None)
            finding = "Clicks no longer follow the columns, as if labels were joined to the wrong rows"
            if self.column:
                finding += f"; column {self.column!r} has changed most"
        else:
            if self.is_stalled:
                what = "Clicks have stalled"
            else:
                what = f"The click rate has {'fallen' if kind == 'fall' else 'risen'}"
            finding = (
                f"{what}: {broken.rate:.2%} over {len(broken):,} rows, "
                f"where {broken.usual.recent_rate:.2%} is usual"
            )
            remedy = f"`accept_rate={broken.rate:.3g}`"
        self.reason = (
            f"{finding}. The guard keeps the last good model, and sets the rows aside until that ends."
        )
        if not self.is_stalled:
            self.reason += f" If the change is real, restart with {remedy}"


def _is_stalled(rows: Stretch) -> bool:
    return rows.rate < rows.usual.recent_rate / _STALL_FACTOR


def _time_quantile(rows: Rows, quantile: float) -> float | None:
    """Return a quantile of the rows' times, which a stray time cannot move as it would the least or most."""
    if rows.time is None or np.isnan(rows.time).all():
        return None
    return float(np.nanquantile(rows.time, quantile))
